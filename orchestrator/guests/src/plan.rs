//! A plan holds everything needed to start a guest. It is stored with its task or sandbox.

use std::collections::BTreeMap;
use std::sync::Arc;

use hotcell_api::{Origin, Result, Revision, Routing, SandboxSpec, Start, TemplateSettings};
use hotcell_protocol::{Access, CacheMount, ExportOptions};
use hotcell_runtime::drive::Drive;
use hotcell_store::Digest;
use hotcell_sync::blocking;
use hotcell_tenant::{GcPin, Load, Tenant};
use serde::{Deserialize, Serialize};

use crate::containment::Containment;
use crate::template::{Catalog, Template};

#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    /// The template as the client named it.
    pub template: String,
    #[serde(default)]
    pub template_digest: Option<Digest>,
    /// The digest of the template if it is the tenant's own. A built-in template is found by name,
    /// because `hotcell setup` may replace it.
    #[serde(default)]
    pub own_template: Option<Digest>,
    #[serde(default)]
    pub settings: TemplateSettings,
    #[serde(default)]
    pub vcpus: Option<u8>,
    #[serde(default)]
    pub memory_mib: Option<u32>,
    pub start: Start,
    pub base: Digest,
    pub git_dir: Option<Digest>,
    /// Whether the guest's agent exports commits, volumes, synced paths and a sandbox's artifacts,
    /// and keeps its service's output. That of a sandbox from an earlier release does not.
    #[serde(default)]
    pub agent_is_current: bool,
    pub disk_bytes: u64,
    pub read_only: bool,
    pub export: ExportOptions,
    #[serde(default, skip_serializing_if = "Origin::is_default")]
    pub origin: Origin,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<Revision>,
    #[serde(default)]
    pub containment: Containment,
    #[serde(default)]
    pub routing: Routing,
    /// The variables of the task or the sandbox, if the template has commands that get them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
}

impl Plan {
    /// Passes these variables on to `on_claim`, and to a service that starts after the claim.
    pub fn set_variables(&mut self, env: &BTreeMap<String, String>) {
        if self.settings.start.is_some() || self.settings.on_claim.is_some() {
            self.env = env.clone();
        }
    }

    /// The template's settings, with the variables of the claim.
    pub fn claimed_settings(&self) -> TemplateSettings {
        let mut settings = self.settings.clone();
        settings.env.extend(self.env.clone());
        settings
    }

    pub fn access(&self) -> Access {
        if self.read_only { Access::ReadOnly } else { Access::ReadWrite }
    }

    /// Where the guest sees the workspace.
    pub fn workspace(&self) -> &str {
        self.settings.workspace()
    }

    /// Returns a spec that would produce this plan again, except for the secrets.
    pub fn spec(&self) -> SandboxSpec {
        let policy = self.containment.policy.clone();
        SandboxSpec {
            base: Some(self.base),
            git_dir: self.git_dir,
            workspace: self.settings.workspace.clone(),
            template: Some(self.template_name()),
            vcpus: self.vcpus,
            memory_mib: self.memory_mib,
            disk_bytes: Some(self.disk_bytes),
            read_only: self.read_only,
            include_ignored: self.export.include_ignored,
            ignore_rules: self.export.outer_rules.clone(),
            origin: self.origin.clone(),
            revision: self.revision.clone(),
            start: Start::Pool,
            network: policy.network,
            secrets: BTreeMap::new(),
            trust: policy.trust,
            project: Some(policy.project),
            caches: policy.caches,
            volumes: policy.volumes.into_iter().map(Into::into).collect(),
            profile: self.routing.profile.into(),
        }
    }

    fn template_name(&self) -> String {
        self.own_template.map_or(self.template.clone(), |digest| digest.to_string())
    }

    /// Returns the stored trees that the guest needs.
    pub fn trees(&self) -> Vec<Digest> {
        let volumes = self.containment.policy.volumes.iter().map(|volume| volume.tree);
        [self.base].into_iter().chain(self.git_dir).chain(volumes).collect()
    }

    /// Pairs the caches and then the volumes with their `drives`. A guest that only inspects a
    /// workspace has them at paths of its own.
    pub(crate) fn mounts(&self, drives: &[Option<Drive>], access: Access) -> Vec<CacheMount> {
        let policy = &self.containment.policy;
        let volumes = policy.volumes.iter().map(|volume| {
            (
                &volume.path,
                Some(if volume.read_only { Access::ReadOnly } else { Access::ReadWrite }),
            )
        });
        let places = policy.caches.iter().map(|path| (path, None)).chain(volumes);
        let mount =
            |(((path, volume), drive), index): (((&String, _), &Option<Drive>), u8)| CacheMount {
                path: if access == Access::Inspect {
                    format!("/mnt/inspected-{index}")
                } else {
                    path.clone()
                },
                drive: drive.as_ref().map(|drive| drive.identity),
                volume,
            };
        places.zip(drives).zip(0..).map(mount).collect()
    }

    /// Fetches the plan's trees and pins them against GC. Fails if one is missing or damaged.
    pub async fn pin_inputs(&self, tenant: &Arc<Tenant>) -> Result<GcPin> {
        let (pin, trees, tenant) =
            (tenant.fetch_and_pin(&self.trees(), &[]).await?, self.trees(), tenant.clone());
        blocking(move || {
            let mut fields =
                ["base", "git_dir"].into_iter().chain(std::iter::repeat("volumes")).zip(trees);
            fields
                .try_for_each(|(field, tree)| tenant.require_sound_tree(field, tree))
                .map(|()| pin)
        })
        .await
    }

    pub fn find_template(&self, catalog: &Catalog, tenant: &Tenant) -> Result<Arc<Template>> {
        // The tenant may have given a built-in template's name to one of its own since.
        let built_in = self.own_template.is_none().then(|| catalog.of(""));
        let built_in = built_in.into_iter().flatten().find(|it| it.title() == self.template);
        built_in.map_or_else(|| catalog.find_template(tenant, &self.template_name()), Ok)
    }

    pub fn load(&self, catalog: &Catalog, tenant: &Tenant) -> Result<Load> {
        Ok(catalog
            .size_of(&*self.find_template(catalog, tenant)?, self.vcpus, self.memory_mib)
            .load())
    }
}
