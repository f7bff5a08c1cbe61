//! The cache of repository drives. A tree that is close to a cached one gets a small delta drive
//! that lies on that one's drive; a delta never lies on a delta.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use hotcell_runtime::drive::{Drive, Image, ImageEntry};
use hotcell_runtime::remove_path;
use hotcell_store::{Digest, Item, Kind, Node, visit_changes};

use crate::home::create_dir;
use crate::{Result, Tenant, config, lock};

/// Below this, a drive of its own costs less than one more mount in every task.
const SMALL_TREE_ENTRIES: u64 = 256;
const SMALL_TREE_BYTES: u64 = 4 << 20;
/// A delta may hold up to this fraction of its tree.
const DELTA_DIVISOR: u64 = 4;
/// How many of the drives last used are compared with a new tree.
const CANDIDATES: usize = 8;

/// The drives that show a tree. The cache keeps them for as long as this lives.
#[derive(Debug, Clone)]
pub struct Layers {
    pub repository: Drive,
    pub delta: Option<Drive>,
    _pins: Vec<Pin>,
}

/// Shared by all who use or write one drive, and locked while it is written.
type Pin = Arc<Mutex<()>>;

pub struct DriveCache {
    dir: PathBuf,
    config: config::Drives,
    pins: Mutex<HashMap<PathBuf, Pin>>,
}

impl DriveCache {
    /// Drives are not flushed to disk, so those of an earlier boot of the host are thrown away.
    pub fn open(root: &Path, config: config::Drives) -> Result<Self> {
        let dir = root.join(hotcell_runtime::host::boot_id()?);
        if !dir.exists() {
            remove_path(root)?;
        }
        create_dir(&dir, 0o700)?;
        let cache = Self { dir, config, pins: Mutex::default() };
        for file in cache.files().filter(|file| file.path.extension().is_none()) {
            remove_path(&file.path)?;
        }
        Ok(cache)
    }

    /// Without `may_borrow`, the drives hold nothing but this tree. With it, a guest that gains root
    /// could read the files of a similar tree of the same tenant below the delta.
    pub fn layers(
        &self,
        tenant: &Tenant,
        tree: Digest,
        git_dir: Option<Digest>,
        may_borrow: bool,
    ) -> Result<Layers> {
        let dir = self.dir.join(&tenant.id);
        let full_path = |tree: Digest| dir.join(format!("{}.full", tree.hex()));
        let mut below = tree;
        if may_borrow && self.config.deltas && !full_path(tree).exists() {
            below = close_tree(tenant, &dir, tree)?.unwrap_or(tree);
        }
        let mut pins = Vec::new();
        let repository = self.drive(tenant, &full_path(below), &mut pins, |image| {
            add_changes(tenant, Node::empty_digest(), below, |path, entry| image.add(path, entry))
        })?;
        let mut delta = None;
        if below != tree || git_dir.is_some() {
            let git = git_dir.map(|git_dir| git_dir.hex()).unwrap_or_default();
            let path = dir.join(format!("{}-{}-{git}.delta", below.hex(), tree.hex()));
            delta = Some(self.drive(tenant, &path, &mut pins, |image| {
                add_changes(tenant, below, tree, |path, entry| image.add(path, entry))?;
                let git_dir = git_dir.unwrap_or_else(Node::empty_digest);
                add_changes(tenant, Node::empty_digest(), git_dir, |path, entry| {
                    image.add_to_git_dir(path, entry);
                })
            })?);
        }
        Ok(Layers { repository, delta, _pins: pins })
    }

    /// Removes the unused drives that show a tree which the tenant no longer has, and returns their
    /// bytes.
    pub fn forget_lost_trees(&self, tenant: &Tenant) -> Result<u64> {
        let mut freed = 0;
        for file in files_in(&self.dir.join(&tenant.id)) {
            if !tenant.store.missing(&trees_of(&file.path))?.is_empty() {
                freed += self.evict(&file)?;
            }
        }
        Ok(freed)
    }

    pub fn forget_tenant(&self, tenant: &Tenant) -> Result<()> {
        Ok(remove_path(&self.dir.join(&tenant.id))?)
    }

    fn drive(
        &self,
        tenant: &Tenant,
        path: &Path,
        pins: &mut Vec<Pin>,
        fill: impl FnOnce(&mut Image<Digest>) -> Result<()>,
    ) -> Result<Drive> {
        let pin = {
            let mut all = lock(&self.pins);
            all.retain(|_, pin| Arc::strong_count(pin) > 1);
            all.entry(path.to_owned()).or_default().clone()
        };
        pins.push(pin.clone());
        let _writing = lock(&pin);
        if let Ok(file) = File::open(path) {
            file.set_modified(SystemTime::now())?;
            return Ok(Drive::open(path)?);
        }
        create_dir(&self.dir.join(&tenant.id), 0o700)?;
        let mut image = Image::default();
        fill(&mut image)?;
        let copy = |digest: &Digest, mut target: &mut dyn Write| {
            Ok(tenant.store.copy_blob(*digest, &mut target)?)
        };
        let drive = image.write(path, copy)?;
        self.trim()?;
        Ok(drive)
    }

    /// Removes the drives that were used longest ago until the rest fit the budget.
    fn trim(&self) -> Result<()> {
        let mut files: Vec<_> =
            self.files().filter(|file| file.path.extension().is_some()).collect();
        files.sort_by_key(|file| file.used_at);
        let mut total: u64 = files.iter().map(|file| file.bytes).sum();
        for file in &files {
            if total > self.config.cache_size.0 {
                total -= self.evict(file)?;
            }
        }
        Ok(())
    }

    fn evict(&self, file: &CachedFile) -> Result<u64> {
        let pins = lock(&self.pins);
        if pins.get(&file.path).is_some_and(|pin| Arc::strong_count(pin) > 1) {
            return Ok(0);
        }
        remove_path(&file.path)?;
        Ok(file.bytes)
    }

    /// Those without an extension are still being written.
    fn files(&self) -> impl Iterator<Item = CachedFile> {
        let tenants = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        tenants.flat_map(|tenant| files_in(&tenant.path()))
    }
}

struct CachedFile {
    path: PathBuf,
    bytes: u64,
    used_at: SystemTime,
}

fn files_in(dir: &Path) -> Vec<CachedFile> {
    let describe = |entry: fs::DirEntry| {
        let metadata = entry.metadata().ok()?;
        let (bytes, used_at) = (metadata.blocks() * 512, metadata.modified().ok()?);
        Some(CachedFile { path: entry.path(), bytes, used_at })
    };
    fs::read_dir(dir).into_iter().flatten().flatten().filter_map(describe).collect()
}

/// The trees that a drive's name lists.
fn trees_of(path: &Path) -> Vec<Digest> {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    stem.split('-').filter_map(|hex| format!("blake3:{hex}").parse().ok()).collect()
}

/// A tree with a full drive, from which `tree` differs little.
fn close_tree(tenant: &Tenant, dir: &Path, tree: Digest) -> Result<Option<Digest>> {
    let totals = tenant.store.totals(tree)?;
    if totals.entries < SMALL_TREE_ENTRIES && totals.bytes < SMALL_TREE_BYTES {
        return Ok(None);
    }
    let mut files = files_in(dir);
    files.retain(|file| file.path.extension().is_some_and(|extension| extension == "full"));
    files.sort_by_key(|file| std::cmp::Reverse(file.used_at));
    let is_close = |candidate: &Digest| {
        let (mut entries, mut bytes) = (0, 0);
        let compared = visit_changes(&tenant.store, *candidate, tree, |change| {
            entries += 1;
            bytes += change.after.map_or(0, |item| item.size);
            let fits = entries <= totals.entries.div_ceil(DELTA_DIVISOR)
                && bytes <= totals.bytes / DELTA_DIVISOR;
            Ok(if fits { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        });
        // A candidate whose tree was collected is no candidate.
        compared.is_ok_and(|flow| flow.is_continue())
    };
    Ok(files.iter().take(CANDIDATES).flat_map(|file| trees_of(&file.path)).find(is_close))
}

/// Hands `add` what a layer needs to turn `before` into `after`.
fn add_changes(
    tenant: &Tenant,
    before: Digest,
    after: Digest,
    mut add: impl FnMut(&hotcell_protocol::TreePath, ImageEntry<Digest>),
) -> Result<()> {
    let _ = visit_changes(&tenant.store, before, after, |change| {
        add(&change.path, change.after.map_or(ImageEntry::Whiteout, image_entry));
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(())
}

fn image_entry(Item { kind, size, digest: content }: Item) -> ImageEntry<Digest> {
    match kind {
        Kind::Directory => ImageEntry::Directory,
        Kind::Symlink => ImageEntry::Symlink { size, content },
        _ => ImageEntry::File { executable: kind == Kind::Executable, size, content },
    }
}
