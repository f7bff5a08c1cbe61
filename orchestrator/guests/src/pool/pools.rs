//! Keeps a pool for each template, size and profile in use, and charges tenants for snapshots.
//! Built-in templates at their default size are free. Any other snapshot counts against each tenant
//! that uses it, and is deleted when the last one releases it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use hotcell_api::{Code, DEFAULT_TEMPLATE, Profile, Result, TemplateSettings};
use hotcell_home::Disk;
use hotcell_home::config::Config;
use hotcell_locks::Lock;
use hotcell_records::{Record, Table};
use hotcell_runtime::{Runtime, Service};
use hotcell_sync::{Charge, lock};
use hotcell_tenant::{Lifecycle, Tenant, TenantRegistry};

use super::Pool;
use super::allowance::{PoolRequest, share_out};
use super::refill::SpareCores;
use super::target::Target;
use crate::admission::Admission;
use crate::host_size::HostSize;
use crate::plan::Plan;
use crate::profiles::AvailableProfiles;
use crate::resources::HostResources;
use crate::template::{Catalog, SettingsExt, Size, Template, TemplateKey};

/// The most on-demand pools for each tenant. They serve non-default sizes and unnamed templates.
const MAX_POOLS_ON_DEMAND: usize = 8;
const UNUSED_LIFE: Duration = Duration::from_hours(1);
/// This replaces [`UNUSED_LIFE`] while the host's disk is full.
const SHORT_UNUSED_LIFE: Duration = Duration::from_secs(10);
const DISK_CHECK: Duration = Duration::from_millis(100);

/// The last part names a tenant and its service, if that is not the template's own.
type PoolKey = (TemplateKey, Size, Profile, Option<String>);

struct Pooled {
    pool: Arc<Pool>,
    /// The tenants that are charged for the pool, by id.
    users: HashMap<String, Use>,
    /// The least and the most warm guests that the template's names or the configuration ask for.
    usual: (usize, usize),
    holds: Vec<Weak<usize>>,
}

/// Keeps a pool with its snapshot, and with some warm guests, until it is dropped.
pub struct PoolHold {
    _warm: Arc<usize>,
}

struct Use {
    at: Instant,
    charge: Charge,
}

/// The pools of all templates, sizes and profiles.
pub struct Pools {
    pub(super) config: Arc<Config>,
    pub(super) runtime: Arc<Runtime>,
    pub(super) disk: Arc<Disk>,
    pub(super) lifecycle: Lifecycle,
    pub spare_cores: Arc<SpareCores>,
    admission: Arc<Admission>,
    profiles: Arc<AvailableProfiles>,
    emulated: bool,
    registry: Arc<TenantRegistry>,
    catalog: Arc<Catalog>,
    pools: Mutex<HashMap<PoolKey, Pooled>>,
}

impl Pools {
    pub(crate) fn new(
        host: &HostResources,
        registry: &Arc<TenantRegistry>,
        catalog: &Arc<Catalog>,
    ) -> Arc<Self> {
        Arc::new(Self {
            config: host.config.clone(),
            runtime: host.runtime.clone(),
            disk: host.disk.clone(),
            lifecycle: host.lifecycle.clone(),
            spare_cores: Arc::default(),
            admission: host.admission.clone(),
            profiles: host.profiles.clone(),
            emulated: host.emulated,
            registry: registry.clone(),
            catalog: catalog.clone(),
            pools: Mutex::default(),
        })
    }

    pub fn all(&self) -> Vec<Arc<Pool>> {
        lock(&self.pools).values().map(|entry| entry.pool.clone()).collect()
    }

    pub fn get(&self, template: &Template, size: Size, profile: Profile) -> Option<Arc<Pool>> {
        lock(&self.pools)
            .get(&(template.key(), size, profile, None))
            .map(|entry| entry.pool.clone())
    }

    /// Removes a template from the catalog, and retires its pools. Its guests run on.
    pub fn forget_template(&self, template: &Template) {
        self.catalog.remove(template);
        lock(&self.pools)
            .extract_if(|(key, ..), _| *key == template.key())
            .for_each(|(_, entry)| entry.pool.retire());
    }

    pub fn fill_pools(&self) {
        let all: Vec<_> = self.catalog.all();
        all.iter().for_each(|template| self.resize_pool(template));
    }

    /// Resizes the pools of the tenant's templates. Call this after the tenant's floor has changed.
    pub fn resize_pools_of(&self, tenant: &Tenant) {
        self.catalog.of(&tenant.id).iter().for_each(|template| self.resize_pool(template));
    }

    pub async fn fetch_template(&self, tenant: &Tenant, template: &Arc<Template>) -> Result<()> {
        if !template.is_here() {
            let key = lock(&template.record).key();
            tenant.fetch_files(Table::Template, &key, template.directory()).await?;
            template.is_here.store(true, std::sync::atomic::Ordering::Relaxed);
            self.resize_pool(template);
        }
        Ok(())
    }

    pub fn pool_for(&self, tenant: &Tenant, plan: &Plan) -> Result<Arc<Pool>> {
        let template = plan.find_template(&self.catalog, tenant)?;
        self.catalog.require_trust(&template)?;
        tenant.require_within_floor(plan.routing.profile)?;
        let size = self.catalog.size_of(&template, plan.vcpus, plan.memory_mib);
        if let Some(service) = self.other_service(&template, &plan.settings)? {
            return self.pool_with(tenant, &template, (size, plan.routing.profile), Some(service));
        }
        let is_new = self.get(&template, size, plan.routing.profile).is_none();
        let pool = self.pool(tenant, &template, size, plan.routing.profile)?;
        if is_new && !template.is_built_in() {
            // The quota may have had no room for this pool when the daemon started.
            self.resize_pool(&template);
        }
        Ok(pool)
    }

    /// Returns the service that warm guests need for these settings, unless that is the template's.
    fn other_service(
        &self,
        template: &Template,
        wanted: &TemplateSettings,
    ) -> Result<Option<Service>> {
        let (own, TemplateSettings { start, ready, start_in, .. }) =
            (&template.manifest.settings, wanted);
        if (start, ready, start_in) == (&own.start, &own.ready, &own.start_in) {
            return Ok(None);
        }
        let wanted = TemplateSettings {
            start: start.clone(),
            ready: ready.clone(),
            start_in: *start_in,
            ..own.clone()
        };
        let service = wanted.pooled_service(&self.config.tasks)?;
        Ok((service != own.pooled_service(&self.config.tasks)?).then_some(service))
    }

    /// Keeps the plan's pool, with at least `warm` guests if the tenant pays for them.
    pub async fn hold(&self, tenant: &Tenant, plan: &Plan, warm: usize) -> Result<PoolHold> {
        self.fetch_template(tenant, &plan.find_template(&self.catalog, tenant)?).await?;
        let pool = self.pool_for(tenant, plan)?;
        let hold = Arc::new(if pool.owner.is_empty() { 0 } else { warm });
        for entry in lock(&self.pools).values_mut().filter(|it| Arc::ptr_eq(&it.pool, &pool)) {
            entry.holds.push(Arc::downgrade(&hold));
            self.retarget(entry);
        }
        self.share_out_warm_vms();
        Ok(PoolHold { _warm: hold })
    }

    fn retarget(&self, Pooled { pool, usual: (least, most), holds, .. }: &Pooled) {
        let held: usize = holds.iter().filter_map(|hold| hold.upgrade().map(|warm| *warm)).sum();
        let most = (*most).max(held * self.growth());
        pool.retarget(Target::new((*least).max(held), most, self.config.host.pool_idle));
    }

    /// How many times its least size a pool may grow.
    fn growth(&self) -> usize {
        if self.emulated { 2 } else { 4 }
    }

    /// Returns the pool of a built-in template, for VMs that must never have run a tenant's code.
    pub fn clean_pool(&self) -> Result<Arc<Pool>> {
        let template = self.catalog.default_built_in()?;
        let size = self.catalog.size_of(&template, None, None);
        self.pool(&self.registry.default, &template, size, Profile::Microvm)
    }

    /// Returns the pool, and creates it if needed. A new pool is empty, and builds its snapshot on
    /// its first claim.
    pub fn pool(
        &self,
        tenant: &Tenant,
        template: &Arc<Template>,
        size: Size,
        profile: Profile,
    ) -> Result<Arc<Pool>> {
        self.pool_with(tenant, template, (size, profile), None)
    }

    fn pool_with(
        &self,
        tenant: &Tenant,
        template: &Arc<Template>,
        (size, profile): (Size, Profile),
        service: Option<Service>,
    ) -> Result<Arc<Pool>> {
        self.profiles.require(profile)?;
        let variant =
            service.as_ref().map(|it| serde_json::to_string(&(&tenant.id, it))).transpose()?;
        let (key, mut pools) = ((template.key(), size, profile, variant), lock(&self.pools));
        let is_hosts = template.is_built_in() && !self.is_on_demand(template, &key);
        let known = pools.get_mut(&key).and_then(|entry| entry.users.remove(&tenant.id));
        let charge = match known {
            Some(known) => Some(known.charge),
            None if is_hosts => None,
            None => Some(self.charge_for_snapshot(&mut pools, tenant, template, &key)?),
        };
        if !pools.contains_key(&key) {
            let (mut machine, service_of) =
                (self.catalog.machine(template, size)?, service.as_ref().map(|_| tenant));
            if let Some(service) = service {
                (machine.service, machine.owner) =
                    (service, format!("{} {}", machine.owner, tenant.id));
            }
            let pool = Pool::new(self, template.clone(), machine, profile, service_of);
            self.lifecycle
                .spawn_until_halted(Lock::Refilling.meter_polls(pool.clone().keep_filled()));
            self.lifecycle.spawn_until_halted(pool.clone().shrink_when_idle());
            pools.insert(
                key.clone(),
                Pooled { pool, users: HashMap::new(), usual: (0, 0), holds: Vec::new() },
            );
        }
        let entry = pools.get_mut(&key).ok_or_else(|| Code::Internal.because("a pool is gone"))?;
        entry
            .users
            .extend(charge.map(|it| (tenant.id.clone(), Use { at: Instant::now(), charge: it })));
        Ok(entry.pool.clone())
    }

    /// Charges the tenant for a snapshot. To make room, it releases the tenant's on-demand
    /// snapshots, least recently used first.
    fn charge_for_snapshot(
        &self,
        pools: &mut HashMap<PoolKey, Pooled>,
        tenant: &Tenant,
        template: &Template,
        key @ (_, size, profile, _): &PoolKey,
    ) -> Result<Charge> {
        let bytes = if *profile == Profile::Microvm { size.load().memory_bytes } else { 0 };
        let (charge, quota) = (tenant.charged.add(bytes), tenant.quota().stored_bytes);
        let mut own: Vec<_> = (pools.iter())
            .filter(|(key, entry)| self.may_release(key, entry))
            .filter_map(|(key, entry)| Some((entry.users.get(&tenant.id)?.at, key.clone())))
            .collect();
        own.sort_by_key(|(used_at, _)| std::cmp::Reverse(*used_at));
        let most = MAX_POOLS_ON_DEMAND - usize::from(self.is_on_demand(template, key));
        let passes_quota = || bytes > 0 && tenant.stored_bytes() > quota;
        while own.len() > most || passes_quota() {
            let Some((_, oldest)) = own.pop() else {
                return Err(Code::QuotaExceeded.because(format!(
                    "this template and size need a snapshot of {}, which passes the tenant's quota \
                     of {} stored; choose less memory, or free some storage",
                    ByteSize(bytes),
                    ByteSize(quota)
                )));
            };
            let is_unused = pools.get_mut(&oldest).is_some_and(|entry| {
                entry.users.remove(&tenant.id);
                entry.users.is_empty()
            });
            if is_unused {
                pools.remove(&oldest).inspect(|entry| entry.pool.retire());
            }
        }
        Ok(charge)
    }

    /// Returns whether the pool is on demand: it has no warm VMs, and keeps its snapshot only while
    /// it is used.
    fn is_on_demand(&self, template: &Template, (_, size, _, service): &PoolKey) -> bool {
        *size != self.catalog.size_of(template, None, None)
            || service.is_some()
            || lock(&template.record).names.is_empty()
    }

    fn may_release(&self, key: &PoolKey, entry: &Pooled) -> bool {
        entry.holds.is_empty() && self.is_on_demand(&entry.pool.template, key)
    }

    /// Releases the tenant's idle on-demand snapshots. Their next use builds them again.
    pub fn release_snapshots(&self, tenant: &Tenant) {
        self.release_where(|user, at| user == tenant.id && at.elapsed() > SHORT_UNUSED_LIFE);
    }

    fn release_where(&self, is_done: impl Fn(&str, Instant) -> bool) {
        let is_unused = |key: &PoolKey, entry: &mut Pooled| {
            // A pool that is taking its snapshot is in use, however long that takes.
            self.may_release(key, entry) && !entry.pool.is_busy() && {
                entry.users.retain(|user, used| !is_done(user, used.at));
                entry.users.is_empty()
            }
        };
        lock(&self.pools).extract_if(is_unused).for_each(|(_, it)| it.pool.retire());
    }

    /// Releases unused pools, updates the charges, and fits warm VMs to the free memory. Call this
    /// regularly.
    pub fn tend_pools(&self) {
        let life = if self.disk.has_room() { UNUSED_LIFE } else { SHORT_UNUSED_LIFE };
        self.release_where(|user, at| at.elapsed() > life || self.registry.with_id(user).is_none());
        for entry in lock(&self.pools).values_mut() {
            if entry.holds.extract_if(.., |hold| hold.strong_count() == 0).count() > 0 {
                self.retarget(entry);
            }
            if let Some(bytes) = entry.pool.snapshot_bytes() {
                entry.users.values().for_each(|used| used.charge.set(bytes));
            }
        }
        self.share_out_warm_vms();
    }

    fn share_out_warm_vms(&self) {
        let (hosts, tenants_pools): (Vec<_>, Vec<_>) =
            self.all().into_iter().partition(|pool| pool.owner.is_empty());
        let (mut places, mut tenant_room) = (HashMap::new(), Vec::new());
        let mut wish_of = |pool: &Arc<Pool>| {
            let tenant = *places.entry(pool.owner.clone()).or_insert_with_key(|owner| {
                tenant_room
                    .push(self.registry.with_id(owner).map_or(0, |it| self.free_memory_of(&it)));
                tenant_room.len() - 1
            });
            let (now, most) = pool.wanted();
            PoolRequest { tenant, memory: pool.machine.memory_bytes(), now, most }
        };
        let wishes: Vec<_> = tenants_pools.iter().map(&mut wish_of).collect();
        let hosts_own = hosts.iter().map(|it| it.wanted().0 as u64 * it.machine.memory_bytes());
        let taken = self.admission.running().memory_bytes + hosts_own.sum::<u64>();
        let host_room = self.admission.capacity().memory_bytes.saturating_sub(taken);
        for (pool, allowed) in tenants_pools.iter().zip(share_out(&wishes, tenant_room, host_room))
        {
            pool.allow(allowed);
        }
    }

    /// Returns the memory that a tenant's warm VMs may use. It is zero above the storage quota,
    /// because warm VMs have drives too.
    fn free_memory_of(&self, tenant: &Tenant) -> u64 {
        let (quota, usage) = (tenant.quota(), self.admission.usage(tenant));
        match usage.stored_bytes <= quota.stored_bytes {
            true => quota.memory_bytes.saturating_sub(usage.memory_bytes),
            false => 0,
        }
    }

    /// Replaces all warm guests after each full disk. A guest that has lost a write to it would tell
    /// only when its task uses the drive.
    pub async fn empty_after_a_full_disk(self: Arc<Self>) {
        let mut since = Instant::now();
        loop {
            tokio::time::sleep(DISK_CHECK).await;
            let earlier = std::mem::replace(&mut since, Instant::now());
            if self.disk.require_no_loss_since(earlier).is_err() {
                self.all().iter().for_each(|pool| pool.empty());
            }
        }
    }

    /// Sets the targets of a template's pools, from the configuration or from the sizes set on its
    /// names.
    pub fn resize_pool(&self, template: &Arc<Template>) {
        let size = self.catalog.size_of(template, None, None);
        let host = HostSize::with_memory(self.admission.capacity().memory_bytes);
        let usual = if self.emulated { 2 } else { host.pool(size.load().memory_bytes) };
        let (least, most) = if template.is_built_in() {
            let wanted = self.catalog.configured(template);
            let least = wanted.pool.unwrap_or(wanted.max_pool.unwrap_or(usual).min(usual));
            let waits_for_use = least == 0 && template.title() != DEFAULT_TEMPLATE;
            (least, wanted.max_pool.or(waits_for_use.then_some(usual)))
        } else {
            let least = lock(&template.record).names.values().copied().max();
            (
                least
                    .filter(|_| template.is_here() && self.catalog.require_trust(template).is_ok())
                    .unwrap_or(0),
                None,
            )
        };
        let most = most.map_or(usize::from(least) * self.growth(), usize::from);
        // The owner's floor applies to warm guests too. They already run the template's service,
        // and for a container the host mounts the template's filesystem.
        let owner = self.registry.with_id(&template.owner);
        let floor = owner.as_ref().map(|tenant| tenant.floor());
        for &profile in &self.profiles.warm {
            let (least, most) = if Some(profile) < floor { (0, 0) } else { (least.into(), most) };
            // A named template keeps its snapshot even without warm VMs, so it needs a pool to be
            // charged for.
            let key = (template.key(), size, profile, None);
            let has_snapshot = profile == Profile::Microvm
                && template.is_here()
                && !self.is_on_demand(template, &key);
            if least > 0 || template.is_built_in() || has_snapshot {
                let tenant = owner.as_ref().unwrap_or(&self.registry.default);
                let _ = self.pool(tenant, template, size, profile);
            }
            if let Some(entry) = lock(&self.pools).get_mut(&key) {
                entry.usual = (least, most);
                self.retarget(entry);
            }
        }
        self.share_out_warm_vms();
    }
}
