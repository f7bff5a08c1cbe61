//! The catalog of templates, and the machine configuration that each one resolves to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use bytesize::ByteSize;
use hotcell_api::{Code, DEFAULT_TEMPLATE, OPTIONAL_TEMPLATES, Profile, Result, Signature};
use hotcell_home::config::{self, Config, drive_bytes};
use hotcell_protocol::escape_start;
use hotcell_runtime::{Machine, remove_path};
use hotcell_sync::lock;
use hotcell_tenant::{Tenant, TenantRegistry};

use super::settings::SettingsExt;
use super::size::Size;
use super::{Template, TemplateKey, TemplateRecord};
use crate::resources::HostResources;

/// Every template that this host knows of.
pub struct Catalog {
    config: Arc<Config>,
    emulated: bool,
    templates: Mutex<BTreeMap<TemplateKey, Arc<Template>>>,
}

impl Catalog {
    pub(crate) fn new(host: &HostResources) -> Arc<Self> {
        Arc::new(Self {
            config: host.config.clone(),
            emulated: host.emulated,
            templates: Mutex::default(),
        })
    }

    pub fn all(&self) -> Vec<Arc<Template>> {
        lock(&self.templates).values().cloned().collect()
    }

    /// Returns a tenant's templates or, for an empty `owner`, the built-in ones.
    pub fn of(&self, owner: &str) -> Vec<Arc<Template>> {
        lock(&self.templates).values().filter(|template| template.owner == owner).cloned().collect()
    }

    /// Adds a template and returns it. If the catalog already has it, the existing entry is
    /// returned.
    pub fn insert(&self, template: Arc<Template>) -> Arc<Template> {
        lock(&self.templates).entry(template.key()).or_insert(template).clone()
    }

    pub(crate) fn remove(&self, template: &Template) {
        lock(&self.templates).remove(&template.key());
    }

    /// Fails if the template lacks a required signature. Built-in templates are the operator's own,
    /// and need none.
    pub fn require_trust(&self, template: &Template) -> Result<()> {
        let trust = &self.config.trust;
        let is_trusted = |signature: &Signature| trust.keys.contains(&signature.public_key);
        if !trust.require_signatures
            || template.is_built_in()
            || lock(&template.record).signatures.iter().any(is_trusted)
        {
            return Ok(());
        }
        let digest = template.digest;
        Err(Code::Untrusted.because(format!(
            "this host runs only templates that a key in trust.keys has signed; run `hotcell template sign {digest} --key FILE`"
        )))
    }

    /// Loads all templates, and deletes the directories of builds that never got a record.
    pub(crate) fn load(
        &self,
        host: &HostResources,
        registry: &TenantRegistry,
    ) -> anyhow::Result<()> {
        let templates = host.runtime.templates().iter().map(Template::built_in);
        let mut templates = templates.collect::<anyhow::Result<Vec<_>>>()?;
        anyhow::ensure!(!templates.is_empty(), "there is no template; run `hotcell setup`");
        if let Some(name) = self
            .config
            .templates
            .keys()
            .filter(|name| !OPTIONAL_TEMPLATES.contains(&name.as_str()))
            .find(|name| templates.iter().all(|it| it.title() != **name))
        {
            anyhow::bail!(
                "config.toml has [templates.{name:?}], but there is no such template; remove it"
            );
        }
        for tenant in registry.all() {
            let root = tenant.paths.templates();
            for record in host.records.all::<TemplateRecord>(Some(&tenant.id), "") {
                templates.push(Template::of(&tenant, record?));
            }
            let directories =
                std::fs::read_dir(root).into_iter().flatten().flatten().map(|entry| entry.path());
            directories
                .filter(|path| templates.iter().all(|it| it.directory() != path))
                .try_for_each(|path| remove_path(&path))?;
        }
        lock(&self.templates)
            .extend(templates.into_iter().map(|template| (template.key(), Arc::new(template))));
        if host.profiles.strictest() != Profile::Microvm {
            return Ok(());
        }
        let named = lock(&self.templates)
            .values()
            .filter(|it| !lock(&it.record).names.is_empty())
            .cloned()
            .collect::<Vec<_>>();
        let machines = named
            .iter()
            .filter_map(|template| self.machine(template, self.size_of(template, None, None)).ok());
        host.runtime.keep_snapshots(machines.collect::<Vec<_>>().iter())
    }

    /// Finds a template by name or digest. Another tenant's template is reported as unknown.
    pub fn find_template(&self, tenant: &Tenant, name: &str) -> Result<Arc<Template>> {
        let (digest, visible) = (name.parse().ok(), [self.of(&tenant.id), self.of("")].concat());
        let is_it = |template: &&Arc<Template>| {
            Some(template.digest) == digest || lock(&template.record).goes_by(name)
        };
        visible.iter().find(is_it).cloned().ok_or_else(|| {
            if OPTIONAL_TEMPLATES.contains(&name) {
                return Code::UnknownTemplate.because(format!(
                    "this host has not made the template {name} yet; run a task with it, or `hotcell setup --template {name}`"
                ));
            }
            let names = visible.iter().flat_map(|it| lock(&it.record).names.clone().into_keys());
            let known = Vec::from_iter(BTreeSet::from_iter(names).into_iter().take(20));
            let name = escape_start(name.as_bytes(), 100);
            Code::UnknownTemplate.because(format!(
                "there is no template \"{name}\"; choose one of: {}",
                known.join(", ")
            ))
        })
    }

    /// The template of guests that must never have run a tenant's code.
    pub fn default_built_in(&self) -> Result<Arc<Template>> {
        let template =
            self.of("").into_iter().min_by_key(|it| it.title() != hotcell_api::DEFAULT_TEMPLATE);
        template.ok_or_else(|| Code::Internal.because("there is no built-in template"))
    }

    pub fn own_template(&self, tenant: &Tenant, name: &str) -> Result<Arc<Template>> {
        let template =
            Some(self.find_template(tenant, name)?).filter(|template| !template.is_built_in());
        template.ok_or_else(|| {
            Code::Conflict
                .because("a built-in template belongs to the host; build one with it as the parent")
        })
    }

    pub fn size_of(&self, template: &Template, vcpus: Option<u8>, memory_mib: Option<u32>) -> Size {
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

    /// Returns a template's settings from `config.toml`. A tenant's template uses those of `base`.
    /// Other built-in ones inherit the size of `base`, and by default have no warm VMs until they
    /// are used.
    pub fn configured(&self, template: &Template) -> config::Template {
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
            working_set: own.working_set.or(base.working_set),
        }
    }

    pub fn machine(&self, template: &Template, size: Size) -> Result<Machine> {
        let (drives, memory_bytes) = (&self.config.drives, size.load().memory_bytes);
        let working_set = self.configured(template).working_set.map(|size| size.0);
        let working_set = working_set.unwrap_or(memory_bytes / 4).min(memory_bytes / 2);
        Ok(Machine {
            vcpus: size.vcpus,
            memory_mib: size.memory_mib,
            scratch_bytes: size.root_disk_bytes,
            root_image: template.root(),
            steps_image: template.steps(),
            service: template.manifest.settings.pooled_service(&self.config.tasks)?,
            working_set: template.manifest.settings.working_set(working_set, &self.config.tasks)?,
            owner: format!("{} {}", template.owner, template.digest),
            drive_rate: drives.rate(),
            is_for_build: false,
        })
    }
}
