//! Templates as the API shows them.

use hotcell_api::{PoolStatus, Result, TemplatePage, TemplateStatus};
use hotcell_guests::{PoolState, Template};
use hotcell_records::Paging;
use hotcell_sync::lock;
use hotcell_tenant::Tenant;

use super::Templates;

impl Templates {
    pub fn template(&self, tenant: &Tenant, name: &str) -> Result<TemplateStatus> {
        Ok(self.describe(&*self.catalog.find_template(tenant, name)?, name.to_owned()))
    }

    pub fn template_page(
        &self,
        tenant: &Tenant,
        cursor: Option<&str>,
        limit: Option<u32>,
    ) -> Result<TemplatePage> {
        let mut rest = self
            .templates(Some(tenant))
            .into_iter()
            .filter(|template| Some(template.name.as_str()) > cursor);
        let templates: Vec<_> = rest.by_ref().take(Paging::limit(limit)? as usize).collect();
        let next_cursor = rest.next().and(templates.last()).map(|last| last.name.clone());
        Ok(TemplatePage { templates, next_cursor })
    }

    /// Lists the built-in templates and the tenant's own.
    pub(crate) fn templates(&self, tenant: Option<&Tenant>) -> Vec<TemplateStatus> {
        let mut described = Vec::new();
        for template in tenant
            .map(|tenant| tenant.id.as_str())
            .into_iter()
            .chain([""])
            .flat_map(|owner| self.catalog.of(owner))
        {
            let more_names: Vec<_> = lock(&template.record).names.keys().skip(1).cloned().collect();
            described.extend(
                more_names
                    .into_iter()
                    .chain([template.title()])
                    .map(|name| self.describe(&template, name)),
            );
        }
        described.sort_by(|one, other| one.name.cmp(&other.name));
        // The tenant's own comes first, and hides a built-in one of the same name.
        described.dedup_by(|later, earlier| later.name == earlier.name);
        described
    }

    pub(super) fn describe(&self, template: &Template, name: String) -> TemplateStatus {
        let size = self.catalog.size_of(template, None, None);
        let record = lock(&template.record).clone();
        let pools = self
            .profiles
            .warm
            .iter()
            .filter_map(|&profile| self.pools.get(template, size, profile));
        let states: Vec<_> = pools.map(|pool| pool.state()).collect();
        let sum = |part: fn(&PoolState) -> usize| states.iter().map(part).sum();
        TemplateStatus {
            name,
            digest: record.digest,
            built_in: template.is_built_in(),
            source: record.source,
            settings: record.manifest.settings,
            signed_by: record
                .signatures
                .into_iter()
                .map(|signature| signature.public_key)
                .collect(),
            stored_bytes: record.stored_bytes,
            vcpus: size.vcpus,
            memory_mib: size.memory_mib,
            pool: PoolStatus {
                ready: sum(|it| it.status.ready),
                target: sum(|it| it.status.target),
            },
            min_pool: sum(|it| it.least),
            max_pool: sum(|it| it.most),
            error: self
                .catalog
                .require_trust(template)
                .err()
                .or(states.into_iter().find_map(|it| it.error))
                .map(|error| error.message),
        }
    }
}
