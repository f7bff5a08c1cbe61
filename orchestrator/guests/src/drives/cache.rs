//! Caches drives for later guests. A drive in use counts against its tenant's quota. An idle one is
//! evicted when the tenant's quota, the cache's size or the host's disk runs short.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Instant;

use bytesize::ByteSize;
use hotcell_api::{Code, Result};
use hotcell_home::{Disk, create_dir};
use hotcell_locks::{Lock, MeteredMutex};
use hotcell_protocol::TreePath;
use hotcell_runtime::drive::Drive;
use hotcell_runtime::{random_hex, remove_path};
use hotcell_store::Digest;
use hotcell_sync::{ByteCounter, Charge, KeyedMutex};
use hotcell_tenant::Tenant;

use super::delta::{Base, memory_of, outermost};

/// A new tree is compared with this many of the most recently used bases.
const CANDIDATES: usize = 8;
/// A drive up to this size may use the room that the host keeps for accepted work.
const SMALL_DRIVE_BYTES: u64 = 8 << 20;
/// The most memory that the index may use for one tenant's drives.
const MAX_INDEX_MEMORY: u64 = 16 << 20;
const LEAST_INDEX_MEMORY: u64 = 16 << 10;
/// After a GC, a tenant's idle drives may take up to this many times the size of its store.
const KEPT_PER_STORED_BYTE: u64 = 4;

/// Protects a drive from eviction and edits. Its tenant is charged once, however many guests use
/// it.
pub type Pin = Arc<Charge>;

/// The tenant and the kind of guest that drives are requested for.
pub struct Requester {
    pub tenant: Arc<Tenant>,
    pub is_vm: bool,
    /// Whether to refuse a drive that would exceed the tenant's quota.
    pub is_within_quota: bool,
}

pub enum DriveContent {
    Base(Arc<Base>),
    Delta { base: PathBuf, trees: Vec<Digest> },
    Volume(Digest),
}

/// Quota and disk space reserved for a drive that is being written.
pub struct Room<'a> {
    requester: &'a Requester,
    charge: Charge,
    _on_disk: Charge,
}

pub struct DriveCache {
    dir: PathBuf,
    max_bytes: u64,
    disk: Arc<Disk>,
    pub(super) locks: KeyedMutex,
    /// The cached drives, by tenant id.
    index: MeteredMutex<HashMap<String, TenantDrives>>,
    being_written: ByteCounter,
}

/// One tenant's drives.
struct TenantDrives {
    tenant: Weak<Tenant>,
    drives: Vec<Cached>,
}

struct Cached {
    path: PathBuf,
    bytes: u64,
    memory: u64,
    content: DriveContent,
    used_at: Instant,
    pin: Weak<Charge>,
    /// Whether a container has used the drive. The host keeps it mounted after the container ends.
    is_mounted_by_host: bool,
}

impl Cached {
    fn is_idle(&self) -> bool {
        self.pin.strong_count() == 0
    }

    /// Returns whether nothing else uses the file. Warm VMs, checkpoints and jails that are being
    /// removed hold hard links instead of pins, so the link count matters too.
    fn may_be_edited(&self) -> bool {
        self.is_idle()
            && !self.is_mounted_by_host
            && fs::metadata(&self.path).is_ok_and(|file| file.nlink() == 1)
    }

    fn trees(&self) -> &[Digest] {
        match &self.content {
            DriveContent::Base(base) => std::slice::from_ref(&base.tree),
            DriveContent::Delta { trees, .. } => trees,
            DriveContent::Volume(tree) => std::slice::from_ref(tree),
        }
    }
}

impl TenantDrives {
    fn idle_bytes(&self) -> u64 {
        self.drives.iter().filter(|it| it.is_idle()).map(|it| it.bytes).sum()
    }

    /// Removes the least recently used idle drive from the index.
    fn take_oldest(&mut self) -> Option<Cached> {
        let idle = self.drives.iter().enumerate().filter(|(_, it)| it.is_idle());
        let (oldest, _) = idle.min_by_key(|(_, it)| it.used_at)?;
        Some(self.drives.swap_remove(oldest))
    }

    /// Removes idle drives from the index until the rest take at most `bytes` and the index fits
    /// its memory limit.
    fn trim_to(&mut self, bytes: u64) -> Vec<Cached> {
        let mut evicted = Vec::new();
        while self.idle_bytes() > bytes
            || self.drives.iter().map(|it| it.memory).sum::<u64>() > MAX_INDEX_MEMORY
        {
            let Some(oldest) = self.take_oldest() else { break };
            evicted.push(oldest);
        }
        evicted
    }
}

impl DriveCache {
    /// Opens the cache and deletes its old files. Guests of an earlier daemon keep their drives
    /// through their own hard links or mounts.
    pub fn open(cache: &Path, max_size: ByteSize, disk: Arc<Disk>) -> Result<Self> {
        let dir = cache.join("drives");
        remove_path(&dir)?;
        create_dir(&dir, 0o700)?;
        let (locks, being_written) = Default::default();
        let index = MeteredMutex::new(Lock::Drives, HashMap::new());
        Ok(Self { dir, max_bytes: max_size.0, disk, locks, index, being_written })
    }

    /// Evicts idle drives until the cache is within its limits.
    pub fn trim(&self) {
        self.trim_for(0);
    }

    /// Evicts the idle drives of trees that GC has deleted, and more if the rest are far larger
    /// than the tenant's store. Returns the bytes freed.
    pub fn forget_lost_trees(&self, tenant: &Tenant) -> Result<u64> {
        let trees = self.with_drives_of(tenant, |drives_of_tenant| {
            drives_of_tenant.drives.iter().flat_map(Cached::trees).copied().collect::<Vec<_>>()
        });
        let lost = tenant.store.missing(&trees)?;
        let kept = KEPT_PER_STORED_BYTE * tenant.store.stored_bytes() + SMALL_DRIVE_BYTES;
        Ok(discard(self.with_drives_of(tenant, |drives_of_tenant| {
            let is_lost = |it: &mut Cached| it.trees().iter().any(|tree| lost.contains(tree));
            let mut gone: Vec<_> =
                drives_of_tenant.drives.extract_if(.., |it| it.is_idle() && is_lost(it)).collect();
            gone.extend(drives_of_tenant.trim_to(kept));
            gone
        })))
    }

    pub fn forget_tenant(&self, tenant: &Tenant) -> Result<()> {
        self.index.lock().remove(&tenant.id);
        Ok(remove_path(&self.dir.join(&tenant.id))?)
    }

    /// Returns the bases to compare with `tree`, its own base first, and whether each could be
    /// edited in place.
    pub(super) fn candidates(
        &self,
        tenant: &Tenant,
        tree: Digest,
        oldest: u64,
        owner: (u32, u32),
    ) -> Vec<(Arc<Base>, bool)> {
        self.with_drives_of(tenant, |drives_of_tenant| {
            let bases = drives_of_tenant.drives.iter().filter_map(|cached| match &cached.content {
                DriveContent::Base(base) if base.time >= oldest && base.owner == owner => {
                    Some((base, cached))
                }
                _ => None,
            });
            let mut bases: Vec<_> = bases.collect();
            bases.sort_by_key(|(base, cached)| (base.tree != tree, Reverse(cached.used_at)));
            let best = bases.into_iter().take(CANDIDATES);
            best.map(|(base, cached)| (base.clone(), cached.may_be_edited())).collect()
        })
    }

    /// Pins a cached drive, or returns `None` if it is gone.
    pub(super) fn pin(&self, requester: &Requester, path: &Path) -> Result<Option<Pin>> {
        let pinned = self.with_drives_of(&requester.tenant, |drives_of_tenant| {
            let at = drives_of_tenant.drives.iter().position(|it| it.path == path)?;
            if !path.exists() {
                drives_of_tenant.drives.swap_remove(at);
                return None;
            }
            let cached = &mut drives_of_tenant.drives[at];
            let pin = cached.pin.upgrade().map(Ok);
            Some(pin.unwrap_or_else(|| requester.charge(cached.bytes).map(Arc::new)).inspect(
                |pin| {
                    (cached.pin, cached.used_at) = (Arc::downgrade(pin), Instant::now());
                    cached.is_mounted_by_host |= !requester.is_vm;
                },
            ))
        });
        pinned.transpose()
    }

    /// Makes a version of `base` without the `foreign` paths. It edits the drive in place if
    /// nothing uses it, and otherwise copies it. Returns `None` on any failure.
    pub(super) fn shrink(
        &self,
        requester: &Requester,
        base: &Base,
        mut foreign: BTreeSet<TreePath>,
    ) -> Option<(Arc<Base>, Pin)> {
        let mut shrink = || -> Result<_> {
            let (target, paths) = (self.new_base_path(&requester.tenant)?, outermost(&foreign));
            let (bytes, charge) = (base.drive.identity.bytes, requester.charge(0)?);
            let (room, drive) = if self.take_out(&requester.tenant, &base.drive.path) {
                let drive = base.drive.take_without(&paths, &target)?;
                charge.set(bytes);
                (Room { requester, charge, _on_disk: self.being_written.add(0) }, drive)
            } else {
                (self.make_room(requester, bytes)?, base.drive.copy_without(&paths, &target)?)
            };
            foreign.extend(base.left_out.iter().cloned());
            let (left_out, mapped) = (std::mem::take(&mut foreign), base.mapped.clone());
            let smaller = Arc::new(Base { drive, left_out, mapped, ..*base });
            let pin = self.insert(room, &smaller.drive, DriveContent::Base(smaller.clone()));
            Ok((smaller, pin))
        };
        shrink().inspect_err(|error| tracing::debug!(%error, "a drive cannot be reused")).ok()
    }

    /// Removes a base from the index if it may be edited, and deletes the deltas built on it.
    fn take_out(&self, tenant: &Tenant, path: &Path) -> bool {
        let deltas = self.with_drives_of(tenant, |drives_of_tenant| {
            let at = drives_of_tenant.drives.iter().position(|it| it.path == path && it.may_be_edited())?;
            drives_of_tenant.drives.swap_remove(at);
            let lies_on_it = |it: &mut Cached| {
                matches!(&it.content, DriveContent::Delta { base, .. } if base == path)
            };
            Some(drives_of_tenant.drives.extract_if(.., lies_on_it).collect())
        });
        deltas.map(discard).is_some()
    }

    pub(super) fn new_base_path(&self, tenant: &Tenant) -> Result<PathBuf> {
        let dir = self.dir.join(&tenant.id);
        create_dir(&dir, 0o700)?;
        Ok(dir.join(format!("{}.base", random_hex::<8>()?)))
    }

    pub(super) fn make_room<'a>(&self, requester: &'a Requester, bytes: u64) -> Result<Room<'a>> {
        let room = Room {
            requester,
            charge: requester.charge(bytes)?,
            _on_disk: self.being_written.add(bytes),
        };
        let needed = self.being_written.total();
        self.trim_for(needed);
        if bytes > SMALL_DRIVE_BYTES && needed > self.disk.spare_bytes() {
            return Err(Code::HostDiskFull.because(format!(
                "the tree needs a drive of {}, for which the host's disk has no room; free some \
                 space or run `hotcell gc`",
                ByteSize(bytes)
            )));
        }
        Ok(room)
    }

    pub(super) fn insert(&self, room: Room<'_>, drive: &Drive, content: DriveContent) -> Pin {
        let (pin, tenant) = (Arc::new(room.charge), &room.requester.tenant);
        let paths = match &content {
            DriveContent::Base(it) => {
                it.mapped.memory + it.left_out.iter().map(memory_of).sum::<u64>()
            }
            DriveContent::Delta { .. } | DriveContent::Volume(_) => 0,
        };
        let cached = Cached {
            path: drive.path.clone(),
            bytes: drive.identity.bytes,
            memory: paths.max(LEAST_INDEX_MEMORY),
            content,
            used_at: Instant::now(),
            pin: Arc::downgrade(&pin),
            is_mounted_by_host: !room.requester.is_vm,
        };
        let mut index = self.index.lock();
        let new = || TenantDrives { tenant: Arc::downgrade(tenant), drives: Vec::new() };
        index.entry(tenant.id.clone()).or_insert_with(new).drives.push(cached);
        pin
    }

    /// Evicts idle drives to make room for `coming` more bytes. Idle drives never take more disk
    /// space than they leave spare. The tenant with the most idle bytes loses a drive first.
    fn trim_for(&self, coming: u64) {
        let (spare, mut index) = (self.disk.spare_bytes(), self.index.lock());
        let mut evicted = Vec::new();
        for drives_of_tenant in index.values_mut() {
            let room = |it: Arc<Tenant>| it.quota().stored_bytes.saturating_sub(it.stored_bytes());
            evicted.extend(
                drives_of_tenant.trim_to(drives_of_tenant.tenant.upgrade().map_or(0, room)),
            );
        }
        let mut idle: u64 = index.values().map(TenantDrives::idle_bytes).sum();
        let all: u64 = index
            .values()
            .flat_map(|drives_of_tenant| &drives_of_tenant.drives)
            .map(|it| it.bytes)
            .sum();
        let freed: u64 = evicted.iter().map(|it| it.bytes).sum();
        let by_size = self.max_bytes.saturating_sub(all.saturating_sub(idle) + coming);
        let by_disk = (spare + freed + idle).saturating_sub(coming) / 2;
        while idle > by_size.min(by_disk) {
            let fullest =
                index.values_mut().max_by_key(|drives_of_tenant| drives_of_tenant.idle_bytes());
            let Some(oldest) = fullest.and_then(TenantDrives::take_oldest) else { break };
            idle = idle.saturating_sub(oldest.bytes);
            evicted.push(oldest);
        }
        drop(index);
        discard(evicted);
    }

    fn with_drives_of<T: Default>(
        &self,
        tenant: &Tenant,
        work: impl FnOnce(&mut TenantDrives) -> T,
    ) -> T {
        self.index.lock().get_mut(&tenant.id).map(work).unwrap_or_default()
    }
}

impl Requester {
    fn charge(&self, bytes: u64) -> Result<Charge> {
        let (charge, limit) = (self.tenant.charged.add(bytes), self.tenant.quota().stored_bytes);
        // Small drives are exempt: they cannot fill a disk, and accepted work should not fail over
        // one.
        if self.is_within_quota && bytes > SMALL_DRIVE_BYTES && self.tenant.stored_bytes() > limit {
            return Err(Code::QuotaExceeded.because(format!(
                "the tree needs a drive of {}, which passes the tenant's quota of {} stored; send a \
                 smaller tree, or delete tasks or sandboxes and run `hotcell gc`",
                ByteSize(bytes),
                ByteSize(limit)
            )));
        }
        Ok(charge)
    }
}

/// Removes drives that have left the index, and returns their bytes.
fn discard(drives: Vec<Cached>) -> u64 {
    for drive in &drives {
        if let Err(error) = remove_path(&drive.path) {
            tracing::error!("cannot remove a drive: {error:#}");
        }
    }
    drives.iter().map(|drive| drive.bytes).sum()
}
