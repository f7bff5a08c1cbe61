//! Names move from one template to another, and a template without a name is collected.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hotcell_api::{
    Code, NameRequest, OPTIONAL_TEMPLATES, Result, TemplateStatus, age_of, check_template_name,
    timestamp,
};
use hotcell_guests::{BuildStamp, Template, TemplateRecord};
use hotcell_records::Durability;
use hotcell_runtime::remove_path;
use hotcell_sync::{blocking, lock};
use hotcell_tenant::{Caller, Tenant};

use super::Templates;
use super::build::MAX_TEMPLATES;

/// How long an unnamed template is kept, so that it can be signed, named or rolled back to.
const GRACE: Duration = Duration::from_hours(1);
const MAX_NAMES: usize = MAX_TEMPLATES;
const NAMING_TIMEOUT: Duration = Duration::from_secs(1);

impl Templates {
    /// Points a name at a template. New work gets it at once; the old template's guests keep
    /// running, and its pool empties.
    pub async fn name_template(
        self: &Arc<Self>,
        caller: &Caller,
        name: String,
        request: NameRequest,
    ) -> Result<TemplateStatus> {
        let name = check_template_name(&name)?.to_owned();
        self.give_names(caller, vec![name.clone()], request.template, (request.pool, 1), |_| ())
            .await?;
        self.template(&caller.tenant, &name)
    }

    /// Moves all of `names` to a template, or none. Each gets a pool of `wanted`, or else the one
    /// that it had, or else one of `usual`.
    pub(super) async fn give_names(
        self: &Arc<Self>,
        caller: &Caller,
        names: Vec<String>,
        template: String,
        (wanted, usual): (Option<u16>, u16),
        edit_builds: impl FnOnce(&mut Vec<BuildStamp>) + Send + 'static,
    ) -> Result<()> {
        let (service, caller) = (self.clone(), caller.clone());
        let tenant = caller.tenant.clone();
        let named = async move {
            let (tenant, catalog) = (&caller.tenant, &service.catalog);
            let _alone = service.naming(tenant).await?;
            let new = catalog.own_template(tenant, &template)?;
            catalog.require_trust(&new)?;
            let (mut record, mut losers) = (lock(&new.record).clone(), BTreeMap::new());
            for name in &names {
                let old = service.holder_of(tenant, name)?;
                let had = old.as_ref().and_then(|old| lock(&old.record).names.get(name).copied());
                let pool = wanted.or(had).unwrap_or(usual);
                service.require_room_for_pool(tenant, name, &new, pool)?;
                record.names.insert(name.clone(), pool);
                if let Some(old) = old.filter(|old| old.digest != new.digest) {
                    let left = losers
                        .remove(&old.digest)
                        .map_or_else(|| lock(&old.record).clone(), |(_, it)| it);
                    losers.insert(old.digest, (old, TemplateRecord::without_name(left, name)));
                }
            }
            edit_builds(&mut record.builds);
            let detail = format!("{} is {}", names.join(", "), new.digest);
            let changes = [(new, record)].into_iter().chain(losers.into_values()).collect();
            service.save_templates(&caller, "template.name", detail, changes).await
        };
        tenant.run_detached(named).await
    }

    /// Returns the tenant's template that has `name`. Fails if the name is the host's for good.
    pub fn holder_of(&self, tenant: &Tenant, name: &str) -> Result<Option<Arc<Template>>> {
        match self.catalog.find_template(tenant, name) {
            Ok(found) if !(found.is_built_in() && OPTIONAL_TEMPLATES.contains(&name)) => {
                self.catalog.own_template(tenant, name).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Removes a name or, given a digest, all of a template's names. An unnamed template is deleted
    /// once no task or sandbox needs it.
    pub async fn remove_template(self: &Arc<Self>, caller: &Caller, name: String) -> Result<()> {
        let (service, caller) = (self.clone(), caller.clone());
        caller
            .tenant
            .clone()
            .run_detached(async move {
                let _alone = service.naming(&caller.tenant).await?;
                let template = service.catalog.own_template(&caller.tenant, &name)?;
                let mut record = lock(&template.record)
                    .clone()
                    .without_name(check_template_name(&name).unwrap_or(&name));
                record.names.retain(|_, _| name != template.digest.to_string());
                record.touched_at = timestamp(SystemTime::UNIX_EPOCH);
                service
                    .save_templates(&caller, "template.remove", name, vec![(template, record)])
                    .await?;
                let (collector, tenant) = (service.clone(), caller.tenant.clone());
                blocking(move || collector.collect_templates(&tenant)).await?;
                service.publish_templates(&caller.tenant).await
            })
            .await
    }

    /// Deletes unnamed, unused templates. If a build holds the naming lock, this leaves them to the
    /// next collection.
    pub(crate) async fn collect_idle_templates(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
    ) -> Result<u64> {
        if self.catalog.of(&tenant.id).iter().all(|it| !lock(&it.record).names.is_empty()) {
            return Ok(0);
        }
        let (service, owner) = (self.clone(), tenant.clone());
        tenant
            .run_detached(async move {
                let Ok(naming) = tokio::time::timeout(NAMING_TIMEOUT, service.naming(&owner)).await
                else {
                    return Ok(0);
                };
                let (_alone, collector, tenant) = (naming?, service.clone(), owner.clone());
                let freed = blocking(move || collector.collect_templates(&tenant)).await?;
                service.publish_templates(&owner).await.map(|()| freed)
            })
            .await
    }

    /// The caller holds the tenant's naming lock. Returns the bytes freed.
    fn collect_templates(&self, tenant: &Tenant) -> Result<u64> {
        let (in_use, mut freed) =
            (self.records.read_now(|tables| tables.templates_in_use(&tenant.id))?, 0);
        for template in self.catalog.of(&tenant.id) {
            let record = lock(&template.record).clone();
            if record.names.is_empty()
                && age_of(&record.touched_at) > GRACE
                && !in_use.contains(&record.digest.to_string())
            {
                let heir = self.heir_of(&record);
                self.records.write_now(Durability::PowerLoss, |tables| {
                    heir.iter().try_for_each(|(_, record)| tables.update(record))?;
                    tables.delete(&record)
                })?;
                let mut bytes = record.stored_bytes;
                if let Some((heir, charged)) = heir {
                    bytes = bytes.saturating_sub(
                        std::mem::replace(&mut *lock(&heir.record), charged).borrowed_bytes,
                    );
                }
                self.pools.forget_template(&template);
                remove_path(template.directory())?;
                tenant.discount_bytes(bytes);
                freed += bytes;
            }
        }
        Ok(freed)
    }

    /// If `record` is charged for a root image that others share, returns the one to charge next,
    /// with its new record.
    fn heir_of(&self, record: &TemplateRecord) -> Option<(Arc<Template>, TemplateRecord)> {
        let others = self.catalog.of(&record.owner).into_iter().filter(|other| {
            other.digest != record.digest && other.manifest.root == record.manifest.root
        });
        let heir = others.min_by_key(|other| lock(&other.record).borrowed_bytes)?;
        let mut charged = lock(&heir.record).clone();
        charged.stored_bytes += std::mem::take(&mut charged.borrowed_bytes);
        Some((heir, charged))
    }

    pub(super) async fn save_templates(
        &self,
        caller: &Caller,
        action: &'static str,
        detail: String,
        changes: Vec<(Arc<Template>, TemplateRecord)>,
    ) -> Result<()> {
        let (actor, records): (_, Vec<_>) =
            (caller.clone(), changes.iter().map(|(_, record)| record.clone()).collect());
        let saved = self.records.write(Durability::PowerLoss, move |tables| {
            records.iter().try_for_each(|record| tables.update(record))?;
            actor.audit(tables, action, (&actor.tenant.id, &actor.tenant.name), &detail)
        });
        saved.await?;
        for (template, record) in changes {
            *lock(&template.record) = record;
            self.pools.resize_pool(&template);
        }
        self.publish_templates(&caller.tenant).await
    }

    /// Checks the limit on names, and that all of a tenant's pools together fit its quota.
    fn require_room_for_pool(
        &self,
        tenant: &Tenant,
        name: &str,
        template: &Template,
        pool: u16,
    ) -> Result<()> {
        let others: Vec<_> = self
            .templates(Some(tenant))
            .into_iter()
            .filter(|it| !it.built_in && it.name != name && it.has_name())
            .collect();
        if others.len() >= MAX_NAMES {
            return Err(Code::LimitExceeded.because(format!(
                "a tenant can have at most {MAX_NAMES} names of templates; remove one"
            )));
        }
        let pools = others.iter().map(|other| (other.min_pool as u64, other.memory_mib));
        let pools =
            pools.chain([(pool.into(), self.catalog.size_of(template, None, None).memory_mib)]);
        let (vms, memory) = pools.fold((0, 0), |(vms, memory), (count, mib)| {
            (vms + count, memory + count * (u64::from(mib) << 20))
        });
        if vms > tenant.quota().sandboxes || memory > tenant.quota().memory_bytes {
            return Err(Code::LimitExceeded.because("the tenant's pools together would pass its quota of sandboxes or memory; choose a smaller pool"));
        }
        Ok(())
    }
}
