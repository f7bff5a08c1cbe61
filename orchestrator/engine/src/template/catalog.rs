//! The templates that there are, and the machine that each of them stands for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use bytesize::ByteSize;
use hotcell_api::{
    Code, DEFAULT_TEMPLATE, PoolStatus, Profile, Result, TemplatePage, TemplateSettings,
    TemplateStatus,
};
use hotcell_home::config::{self, drive_bytes};
use hotcell_protocol::escape_start;
use hotcell_records::Paging;
use hotcell_runtime::{BuiltIn, Machine, remove_path};
use hotcell_store::Digest;
use hotcell_sync::lock;

use super::pools::Pools;
use super::settings::SettingsExt;
use super::{MANIFEST_VERSION, Manifest, Template, TemplateRecord};
use crate::engine::Engine;
use crate::guest::Size;
use crate::pool::{Pool, PoolState};
use crate::tenancy::Tenant;

/// The id of the owner, and the digest.
pub(super) type TemplateKey = (String, Digest);

#[derive(Default)]
pub struct Catalog {
    pub(super) templates: Mutex<BTreeMap<TemplateKey, Arc<Template>>>,
    pub(super) pools: Pools,
}

impl Template {
    pub(super) fn key(&self) -> TemplateKey {
        (self.owner.clone(), self.digest)
    }
}

impl Catalog {
    pub fn pools(&self) -> Vec<Arc<Pool>> {
        self.pools.all()
    }

    pub(super) fn of(&self, owner: &str) -> Vec<Arc<Template>> {
        lock(&self.templates).values().filter(|template| template.owner == owner).cloned().collect()
    }

    /// Its guests run on.
    pub(super) fn forget(&self, template: &Template) {
        lock(&self.templates).remove(&template.key());
        self.pools.retire_all_of(template);
    }

    pub fn forget_tenant(&self, tenant: &Tenant) {
        self.of(&tenant.id).iter().for_each(|template| self.forget(template));
    }
}

impl Engine {
    /// Also removes what a build left that never got its record.
    pub(crate) fn load_templates(&self) -> anyhow::Result<()> {
        let mut templates = Vec::new();
        for BuiltIn { name, root, steps, layers } in self.runtime.templates() {
            let layers = layers.iter().map(|file| file.replacen('-', ":", 1).parse());
            let manifest = Manifest {
                version: MANIFEST_VERSION,
                root: root.digest.clone(),
                steps: steps.clone(),
                layers: layers.collect::<Result<_, _>>().map_err(anyhow::Error::msg)?,
                settings: TemplateSettings::default(),
            };
            let record = TemplateRecord {
                names: [(name.clone(), 0)].into(),
                ..TemplateRecord::new("", manifest, "built in".into(), 0)?
            };
            templates.push(Template::new(record, root.path.clone()));
        }
        anyhow::ensure!(!templates.is_empty(), "there is no template; run `hotcell setup`");
        if let Some(name) = self
            .config
            .templates
            .keys()
            .find(|name| templates.iter().all(|it| it.title() != **name))
        {
            anyhow::bail!(
                "config.toml has [templates.{name:?}], but there is no such template; remove it"
            );
        }
        for tenant in self.tenants.all() {
            let root = tenant.paths.templates();
            for record in self.records.all::<TemplateRecord>(Some(&tenant.id), "") {
                templates.push(Template::of(&tenant, record?));
            }
            let directories =
                std::fs::read_dir(root).into_iter().flatten().flatten().map(|entry| entry.path());
            directories
                .filter(|path| templates.iter().all(|it| it.directory() != path))
                .try_for_each(|path| remove_path(&path))?;
        }
        lock(&self.catalog.templates)
            .extend(templates.into_iter().map(|template| (template.key(), Arc::new(template))));
        if self.offer.strictest() != Profile::Microvm {
            return Ok(());
        }
        let named = lock(&self.catalog.templates)
            .values()
            .filter(|it| !lock(&it.record).names.is_empty())
            .cloned()
            .collect::<Vec<_>>();
        let machines = named
            .iter()
            .filter_map(|template| self.machine(template, self.size_of(template, None, None)).ok());
        self.runtime.keep_snapshots(machines.collect::<Vec<_>>().iter())
    }

    pub(crate) fn fill_pools(&self) {
        let all: Vec<_> = lock(&self.catalog.templates).values().cloned().collect();
        all.iter().for_each(|template| self.resize_pool(template));
    }

    /// After its floor has changed.
    pub(crate) fn resize_pools_of(&self, tenant: &Tenant) {
        self.catalog.of(&tenant.id).iter().for_each(|template| self.resize_pool(template));
    }

    /// By a name or a digest. Another tenant's looks like one that does not exist.
    pub(crate) fn find_template(&self, tenant: &Tenant, name: &str) -> Result<Arc<Template>> {
        let (digest, visible) =
            (name.parse().ok(), [self.catalog.of(&tenant.id), self.catalog.of("")].concat());
        let is_it = |template: &&Arc<Template>| {
            Some(template.digest) == digest || lock(&template.record).names.contains_key(name)
        };
        visible.iter().find(is_it).cloned().ok_or_else(|| {
            let names = visible.iter().flat_map(|it| lock(&it.record).names.clone().into_keys());
            let known = Vec::from_iter(BTreeSet::from_iter(names).into_iter().take(20));
            let name = escape_start(name.as_bytes(), 100);
            Code::UnknownTemplate.because(format!(
                "there is no template \"{name}\"; choose one of: {}",
                known.join(", ")
            ))
        })
    }

    pub(super) fn own_template(&self, tenant: &Tenant, name: &str) -> Result<Arc<Template>> {
        let template =
            Some(self.find_template(tenant, name)?).filter(|template| !template.is_built_in());
        template.ok_or_else(|| {
            Code::Conflict
                .because("a built-in template belongs to the host; build one with it as the parent")
        })
    }

    pub(crate) fn size_of(
        &self,
        template: &Template,
        vcpus: Option<u8>,
        memory_mib: Option<u32>,
    ) -> Size {
        let (settings, configured) = (&template.manifest.settings, self.configured(template));
        let configured_mib = configured.memory.map(|memory| (memory.0 >> 20) as u32);
        Size {
            vcpus: vcpus.or(settings.vcpus).or(configured.vcpus).unwrap_or(if self.emulated {
                1
            } else {
                2
            }),
            memory_mib: memory_mib
                .or(settings.memory_mib)
                .or(configured_mib)
                .unwrap_or(if self.emulated { 512 } else { 1024 }),
            root_disk_bytes: drive_bytes(configured.root_disk.unwrap_or(ByteSize::gib(10)).0),
        }
    }

    /// Any other has the size of `base` unless it has its own, and no warm VMs until it is used.
    pub(super) fn configured(&self, template: &Template) -> config::Template {
        let of = |name: &str| self.config.templates.get(name).cloned().unwrap_or_default();
        let (base, title) = (of(DEFAULT_TEMPLATE), template.title());
        if !template.is_built_in() || title == DEFAULT_TEMPLATE {
            return base;
        }
        let own = of(&title);
        config::Template {
            pool: own.pool.or(Some(0)),
            max_pool: own.max_pool.or(base.max_pool.filter(|_| own.pool.is_none())),
            vcpus: own.vcpus.or(base.vcpus),
            memory: own.memory.or(base.memory),
            root_disk: own.root_disk.or(base.root_disk),
        }
    }

    pub(super) fn machine(&self, template: &Template, size: Size) -> Result<Machine> {
        let drives = &self.config.drives;
        Ok(Machine {
            vcpus: size.vcpus,
            memory_mib: size.memory_mib,
            scratch_bytes: size.root_disk_bytes,
            root_image: template.root(),
            steps_image: template.steps(),
            service: template.manifest.settings.service(&self.config.tasks)?,
            owner: format!("{} {}", template.owner, template.digest),
            drive_rate: drives.rate(),
        })
    }

    pub fn template(&self, tenant: &Tenant, name: &str) -> Result<TemplateStatus> {
        Ok(self.describe(&*self.find_template(tenant, name)?, name.to_owned()))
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

    /// The built-in ones, and the tenant's.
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
        described
    }

    pub(super) fn describe(&self, template: &Template, name: String) -> TemplateStatus {
        let size = self.size_of(template, None, None);
        let record = lock(&template.record).clone();
        let pools = self
            .offer
            .warm
            .iter()
            .filter_map(|&profile| self.catalog.pools.get(template, size, profile));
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
                .require_trust(template)
                .err()
                .or(states.into_iter().find_map(|it| it.error))
                .map(|error| error.message),
        }
    }
}
