//! Chooses the modification times of a tree's files, so that tools like `make` rebuild exactly what
//! is stale.
//!
//! A template or a cache may hold outputs built from other sources. So every file is newer than the
//! template, and each cache has a record of the tree that it was built from. A file that differs
//! from that tree is newer than everything in the cache. Times are whole seconds since 1970,
//! because some tools compare no finer.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hotcell_api::{CacheUse, Result};
use hotcell_protocol::TreePath;
use hotcell_runtime::remove_path;
use hotcell_store::{Digest, Kind, Store, visit_changes};
use hotcell_sync::blocking;
use hotcell_tenant::Tenant;
use serde::{Deserialize, Serialize};

use crate::export::{MAX_TIMED_PATHS, PathLookup};
use crate::template::Template;

const MAX_TIMED_PATH_BYTES: usize = 1 << 20;
/// How long the record of a replaced cache is kept. A task that started from that cache needs the
/// record to publish its own version.
const REPLACED_RECORD_LIFE: Duration = Duration::from_hours(1);

#[derive(Default)]
pub struct Times {
    /// The minimum time of every file.
    pub oldest: u64,
    /// Later minimum times for individual paths.
    pub newer: BTreeMap<TreePath, u64>,
    /// Whether the guest gets a stored cache. If so, a needlessly late time causes a rebuild.
    pub has_cache: bool,
    path_bytes: usize,
}

/// What a cache was built from. It is a file beside the cache's drive.
#[derive(Serialize, Deserialize)]
struct Sources {
    /// The source tree, or `None` if it is unknown.
    tree: Option<Digest>,
    /// A time later than every file in the cache.
    published: u64,
    /// The [`Times`] of that tree. The task that published need not have rebuilt everything, so the
    /// cache may still hold outputs of yet earlier sources.
    oldest: u64,
    newer: Vec<(TreePath, u64)>,
}

impl Times {
    /// Computes times that are later than the template and the caches. It waits up to a second, so
    /// that none of them lies in the future.
    pub async fn after(
        tenant: &Arc<Tenant>,
        template: &Template,
        caches: &[CacheUse],
        tree: Digest,
    ) -> Result<Self> {
        let mut times = Self { oldest: seconds(template.written_at()) + 1, ..Self::default() };
        if caches.iter().any(|cache| cache.digest.is_some()) {
            let (tenant, caches) = (tenant.clone(), caches.to_vec());
            times = blocking(move || {
                caches.iter().for_each(|cache| times.follow_cache(&tenant, cache, tree));
                Ok(times)
            })
            .await?;
        }
        let newest = UNIX_EPOCH + Duration::from_secs(times.newest());
        if let Ok(ahead) = newest.duration_since(SystemTime::now()) {
            // A longer gap means that the host's clock was set back. A future time still triggers
            // the right rebuilds.
            tokio::time::sleep(ahead.min(Duration::from_secs(1))).await;
        }
        Ok(times)
    }

    pub fn newest(&self) -> u64 {
        self.newer.values().copied().fold(self.oldest, u64::max)
    }

    fn follow_cache(&mut self, tenant: &Tenant, cache: &CacheUse, tree: Digest) {
        let Some(digest) = &cache.digest else { return };
        let path = Sources::path(tenant, cache.key_read(), digest);
        let sources = Sources::load(&path).unwrap_or_else(|| {
            let unknown = Sources { tree: None, published: now() + 1, oldest: 0, newer: vec![] };
            // If saving fails, the next guest just gets even later times.
            let _ = unknown.save(tenant, &path);
            unknown
        });
        self.follow(&tenant.store, sources, tree);
    }

    fn follow(&mut self, store: &Store, sources: Sources, tree: Digest) {
        self.has_cache = true;
        self.oldest = self.oldest.max(sources.oldest);
        let mut is_exact = sources.newer.into_iter().all(|(path, time)| self.raise(path, time));
        let compared = sources.tree.map(|built| {
            visit_changes(store, built, tree, |change| {
                // A new symlink can make any old file a source, so then all files count as changed.
                let is_link = change.after.is_some_and(|item| item.kind == Kind::Symlink);
                let is_renamed = change.before.is_none() || change.after.is_none();
                let parent = change.path.parent().filter(|_| is_renamed);
                let mut paths = parent.into_iter().chain(change.after.map(|_| change.path));
                let fits = !is_link && paths.all(|path| self.raise(path, sources.published));
                Ok(if fits { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
            })
        });
        // The comparison also fails if GC has deleted the tree that the cache was built from.
        is_exact &= matches!(compared, Some(Ok(ControlFlow::Continue(()))));
        if !is_exact {
            self.raise_all(sources.published);
        }
    }

    /// Raises the minimum time of `path`. Returns false if too many paths have their own time.
    fn raise(&mut self, path: TreePath, time: u64) -> bool {
        if time > self.oldest {
            let bytes = path.as_bytes().len();
            let known = self.newer.entry(path).or_insert_with(|| {
                self.path_bytes += bytes;
                time
            });
            *known = time.max(*known);
        }
        self.newer.len() <= MAX_TIMED_PATHS && self.path_bytes <= MAX_TIMED_PATH_BYTES
    }

    fn raise_all(&mut self, time: u64) {
        *self = Self { oldest: self.newest().max(time), has_cache: true, ..Self::default() };
    }
}

/// Writes the record of the cache that is about to be published as `digest`. The task ran on `tree`
/// and wrote to the paths `written`, so outputs may stem from edits that it has undone since.
pub fn record_sources(
    tenant: &Tenant,
    cache: &CacheUse,
    digest: &str,
    (tree, written): (Digest, &[TreePath]),
) -> Result<()> {
    let mut times = Times::default();
    times.follow_cache(tenant, cache, tree);
    let (published, mut finder) = (now() + 1, PathLookup::new(&tenant.store, tree));
    let mut is_exact = written.len() <= MAX_TIMED_PATHS;
    for path in written {
        is_exact =
            is_exact && (finder.find(path)?.is_none() || times.raise(path.clone(), published));
    }
    if !is_exact {
        times.raise_all(published);
    }
    let published = published.max(times.newest());
    let newer = times.newer.into_iter().collect();
    let sources = Sources { tree: Some(tree), published, oldest: times.oldest, newer };
    Sources::remove_replaced(tenant, &cache.key)?;
    sources.save(tenant, &Sources::path(tenant, &cache.key, digest))
}

impl Sources {
    fn prefix(key: &str) -> String {
        format!("sources-{key}-")
    }

    fn path(tenant: &Tenant, key: &str, digest: &str) -> PathBuf {
        tenant.paths.caches().join(Self::prefix(key) + digest)
    }

    /// Reads the record, and touches its file so that GC sees it as recently used.
    fn load(path: &Path) -> Option<Self> {
        let _ = File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
        serde_json::from_slice(&fs::read(path).ok()?).ok()
    }

    /// Writes the record without fsync, because a lost or truncated one just counts as unknown.
    fn save(&self, tenant: &Tenant, path: &Path) -> Result<()> {
        let bytes = serde_json::to_vec(self)?;
        let file = tempfile::NamedTempFile::new_in(tenant.paths.caches())?;
        fs::write(&file, &bytes)?;
        file.persist(path).map_err(std::io::Error::from)?;
        tenant.count_bytes(bytes.len() as u64);
        Ok(())
    }

    fn remove_replaced(tenant: &Tenant, key: &str) -> Result<()> {
        let names = fs::read_dir(tenant.paths.caches())?.flatten().map(|it| it.file_name());
        let names: Vec<_> = names.flat_map(|name| name.into_string()).collect();
        for digest in names.iter().filter_map(|name| name.strip_prefix(&Self::prefix(key))) {
            let path = Self::path(tenant, key, digest);
            if !names.iter().any(|name| name.starts_with(key) && name.ends_with(digest))
                && let Ok(file) = path.metadata()
                && file.modified()?.elapsed().is_ok_and(|age| age > REPLACED_RECORD_LIFE)
            {
                remove_path(&path)?;
                tenant.discount_bytes(file.len());
            }
        }
        Ok(())
    }
}

pub fn now() -> u64 {
    seconds(SystemTime::now())
}

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
