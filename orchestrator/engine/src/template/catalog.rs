//! The templates that there are, and a pool for each of them in each size and profile that is used.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bytesize::ByteSize;
use hotcell_protocol::escape_start;
use hotcell_runtime::{BuiltIn, DriveRate, Machine, remove_path};
use hotcell_store::Digest;

use super::{MANIFEST_VERSION, Manifest, Template, TemplateRecord};
use crate::config::drive_bytes;
use crate::guest::{Plan, Size};
use crate::model::{PoolStatus, Profile, TemplatePage, TemplateSettings, TemplateStatus};
use crate::pool::{Pool, State, Target};
use crate::{Code, Engine, Paging, Result, Tenant, lock};

/// Each has a snapshot as large as its memory. Past this many, the one unused for longest goes.
const MAX_POOLS_ON_DEMAND: usize = 8;

/// The id of the owner, and the digest.
type Key = (String, Digest);

#[derive(Default)]
pub struct Catalog {
    pub(super) templates: Mutex<BTreeMap<Key, Arc<Template>>>,
    pools: Mutex<HashMap<(Key, Size, Profile), Pooled>>,
}

struct Pooled {
    pool: Arc<Pool>,
    template: Arc<Template>,
    used_at: Instant,
}

impl Template {
    pub(super) fn key(&self) -> Key {
        (self.owner.clone(), self.digest)
    }
}

impl Catalog {
    pub fn pools(&self) -> Vec<Arc<Pool>> {
        lock(&self.pools).values().map(|entry| entry.pool.clone()).collect()
    }

    pub(super) fn of(&self, owner: &str) -> Vec<Arc<Template>> {
        lock(&self.templates).values().filter(|template| template.owner == owner).cloned().collect()
    }

    /// Its guests run on.
    pub(super) fn forget(&self, template: &Template) {
        lock(&self.templates).remove(&template.key());
        lock(&self.pools)
            .extract_if(|(key, ..), _| *key == template.key())
            .for_each(|(_, entry)| entry.pool.retire());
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
            let root = tenant.places.templates();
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
    fn configured(&self, template: &Template) -> crate::config::Template {
        let of = |name: &str| self.config.templates.get(name).cloned().unwrap_or_default();
        let (base, title) = (of(super::DEFAULT_TEMPLATE), template.title());
        if !template.is_built_in() || title == super::DEFAULT_TEMPLATE {
            return base;
        }
        let own = of(&title);
        crate::config::Template {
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
            drive_rate: DriveRate {
                bytes: drives.bytes_per_second.0,
                operations: drives.operations_per_second,
            },
        })
    }

    pub(crate) fn pool_for(&self, tenant: &Tenant, plan: &Plan) -> Result<Arc<Pool>> {
        let template = plan.find_template(self, tenant)?;
        self.require_trust(&template)?;
        tenant.require_within_floor(plan.routing.profile)?;
        self.pool(
            &template,
            self.size_of(&template, plan.vcpus, plan.memory_mib),
            plan.routing.profile,
        )
    }

    /// For VMs that must never have run a tenant's code.
    pub(crate) fn clean_pool(&self) -> Result<Arc<Pool>> {
        let template = self
            .catalog
            .of("")
            .into_iter()
            .min_by_key(|template| template.title() != super::DEFAULT_TEMPLATE);
        let template =
            template.ok_or_else(|| Code::Internal.because("there is no built-in template"))?;
        self.pool(&template, self.size_of(&template, None, None), Profile::Microvm)
    }

    /// A new one is empty, and makes its snapshot on its first claim.
    pub(super) fn pool(
        &self,
        template: &Arc<Template>,
        size: Size,
        profile: Profile,
    ) -> Result<Arc<Pool>> {
        self.offer.require(profile)?;
        let (key, mut pools) = ((template.key(), size, profile), lock(&self.catalog.pools));
        if let Some(entry) = pools.get_mut(&key) {
            entry.used_at = Instant::now();
            return Ok(entry.pool.clone());
        }
        let is_on_demand = |size: Size, template: &Template| {
            size != self.size_of(template, None, None) || lock(&template.record).names.is_empty()
        };
        let on_demand: Vec<_> = pools
            .iter()
            .filter(|(key, entry)| is_on_demand(key.1, &entry.template))
            .map(|(key, entry)| (entry.used_at, key.clone()))
            .collect();
        if let Some((_, oldest)) = on_demand
            .iter()
            .min_by_key(|(used_at, _)| *used_at)
            .filter(|_| on_demand.len() >= MAX_POOLS_ON_DEMAND)
        {
            pools.remove(oldest).inspect(|entry| entry.pool.retire());
        }
        let pool = Pool::new(self, template.clone(), self.machine(template, size)?, profile);
        self.until_halted(pool.clone().keep_filled());
        self.until_halted(pool.clone().shrink_when_idle());
        pools.insert(
            key,
            Pooled { pool: pool.clone(), template: template.clone(), used_at: Instant::now() },
        );
        Ok(pool)
    }

    /// Gives its pools the size that its names ask for.
    pub(super) fn resize_pool(&self, template: &Arc<Template>) {
        let (usual, growth) = if self.emulated { (2, 2) } else { (4, 4) };
        let (least, most) = if template.is_built_in() {
            let wanted = self.configured(template);
            let least = wanted.pool.unwrap_or(wanted.max_pool.unwrap_or(usual).min(usual));
            let waits_for_use = least == 0 && template.title() != super::DEFAULT_TEMPLATE;
            (least, wanted.max_pool.or(waits_for_use.then_some(usual)))
        } else {
            let least = lock(&template.record).names.values().copied().max();
            (
                least
                    .filter(|_| template.is_here() && self.require_trust(template).is_ok())
                    .unwrap_or(0),
                None,
            )
        };
        let most = most.map_or(usize::from(least) * growth, usize::from);
        // A tenant's template brings its code: a service, and a filesystem that a container's host mounts.
        let floor = self.tenants.with_id(&template.owner).map(|tenant| tenant.floor());
        let (size, idle) = (self.size_of(template, None, None), self.config.host.pool_idle);
        for &profile in &self.offer.warm {
            let (least, most) = if Some(profile) < floor { (0, 0) } else { (least.into(), most) };
            let pool = if least > 0 || template.is_built_in() {
                self.pool(template, size, profile).ok()
            } else {
                self.existing_pool(template, size, profile)
            };
            pool.inspect(|pool| pool.retarget(Target::new(least, most, idle)));
        }
    }

    fn existing_pool(
        &self,
        template: &Template,
        size: Size,
        profile: Profile,
    ) -> Option<Arc<Pool>> {
        lock(&self.catalog.pools)
            .get(&(template.key(), size, profile))
            .map(|entry| entry.pool.clone())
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
            .filter_map(|&profile| self.existing_pool(template, size, profile));
        let states: Vec<_> = pools.map(|pool| pool.state()).collect();
        let sum = |part: fn(&State) -> usize| states.iter().map(part).sum();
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
