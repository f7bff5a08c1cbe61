//! Cache directories that persist between tasks. A task reads the caches of its own trust level and
//! of higher ones, and writes only at its own level.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hotcell_api::{CacheUse, Result, Trust, word};
use hotcell_evidence::Masker;
use hotcell_home::create_dir;
use hotcell_image::{Compression, Limits};
use hotcell_protocol::host::Link;
use hotcell_protocol::{Request, TreePath};
use hotcell_runtime::drive::Drive;
use hotcell_runtime::{fingerprint, remove_path};
use hotcell_store::Digest;
use hotcell_sync::blocking;
use hotcell_tenant::{Tenant, bytes_below};
use tempfile::TempDir;

use super::DriveProvider;
use super::cache_key::{dependency_digest, suits_any_tree};
use super::times::record_sources;
use crate::export::archive;
use crate::plan::Plan;
use crate::unpack::{Product, UnpackJob};

/// GC deletes a cache that has been unused for this long.
pub const UNUSED_LIFE: Duration = Duration::from_hours(7 * 24);

/// The caches that one guest gets. Temporary hard links keep their drives alive until they are
/// linked into the jail.
#[derive(Default)]
pub struct FoundCaches {
    pub uses: Vec<CacheUse>,
    pub drives: Vec<Option<Drive>>,
    _links: Option<TempDir>,
}

impl DriveProvider {
    pub async fn find_caches(&self, tenant: &Arc<Tenant>, plan: &Plan) -> Result<FoundCaches> {
        if plan.containment.policy.caches.is_empty() {
            return Ok(FoundCaches::default());
        }
        let (tenant, plan, scratch) = (tenant.clone(), plan.clone(), self.runtime.scratch());
        blocking(move || {
            let (policy, links, mut found) =
                (&plan.containment.policy, tempfile::tempdir_in(scratch)?, FoundCaches::default());
            for (path, key) in policy.caches.iter().zip(keys(&tenant, &plan, plan.base)?) {
                let link = links.path().join(&key);
                let levels = [Trust::Semi, Trust::Internal]
                    .into_iter()
                    .filter(|level| *level >= policy.trust);
                let newest = levels.clone().filter(|_| suits_any_tree(path)).filter_map(|level| {
                    Some((
                        fs::read_to_string(newest_file(&tenant, &plan, path, level)).ok()?,
                        level,
                    ))
                });
                let keys = levels.map(|level| (key.clone(), level)).chain(newest);
                let mut candidates = keys.flat_map(|(key, level)| {
                    stored(&tenant, &key, level)
                        .into_iter()
                        .map(move |file| (key.clone(), level, file))
                });
                let hit = candidates.find(|(.., (file, _))| fs::hard_link(file, &link).is_ok());
                let fallback =
                    hit.as_ref().map(|(found, ..)| found.clone()).filter(|found| *found != key);
                let (read, digest) = hit.map(|(_, level, (_, digest))| (level, digest)).unzip();
                // A cache that is in use keeps its note from garbage collection, if it has one.
                let note = read.map(|level| File::open(newest_file(&tenant, &plan, path, level)));
                note.into_iter()
                    .flatten()
                    .try_for_each(|note| note.set_modified(SystemTime::now()))?;
                read.map(|_| File::open(&link)?.set_modified(SystemTime::now())).transpose()?;
                found.drives.push(read.map(|_| Drive::open(&link)).transpose()?);
                found.uses.push(CacheUse {
                    path: path.clone(),
                    key,
                    read,
                    digest,
                    fallback,
                    published: false,
                });
            }
            Ok(FoundCaches { _links: Some(links), ..found })
        })
        .await
    }

    /// Returns the caches of a guest with the keys of `tree`, which it has made of its own.
    pub async fn rekey_caches(
        &self,
        tenant: &Arc<Tenant>,
        plan: &Plan,
        (caches, tree): (Vec<CacheUse>, Digest),
    ) -> Result<Vec<CacheUse>> {
        let (tenant, plan) = (tenant.clone(), plan.clone());
        let rekey = |(cache, key): (CacheUse, String)| {
            let fallback =
                cache.read.map(|_| cache.key_read().to_owned()).filter(|read| *read != key);
            CacheUse { key, fallback, ..cache }
        };
        blocking(move || {
            Ok(caches.into_iter().zip(keys(&tenant, &plan, tree)?).map(rekey).collect())
        })
        .await
    }

    /// Saves a guest's cache for later tasks, and returns whether the task had changed it. The
    /// guest sends an archive, from which a confined child process builds a new drive.
    pub async fn publish_cache(
        &self,
        tenant: &Arc<Tenant>,
        plan: &Plan,
        (index, cache, written): (u8, &CacheUse, &[TreePath]),
        link: &Link,
        masker: &Masker,
    ) -> Result<bool> {
        let work = tempfile::tempdir_in(self.runtime.scratch())?;
        let (layer, room) =
            (work.path().join("layer"), tenant.room_for_layers().min(2 * plan.disk_bytes));
        let export = link.call(Request::ExportCache { index });
        let digest = archive::receive(&export, &layer, room, "it", masker).await?;
        if bytes_below(&layer) == 0 {
            return Ok(false);
        }
        let limits = Limits { bytes: room, ..Limits::default() };
        let job = UnpackJob {
            layers: vec![(layer, Compression::None, digest)],
            product: Product::RootImage,
            limits,
            target: work.path().join("drive"),
        };
        let (drive, tenant) = (job.run(work.path()).await?, tenant.clone());
        let (key, level) = (cache.key.clone(), plan.containment.policy.trust);
        let newest = newest_file(&tenant, plan, &cache.path, level);
        let (cache, base, written) = (cache.clone(), plan.base, written.to_vec());
        blocking(move || {
            let (earlier, target) = (
                stored(&tenant, &key, level),
                tenant.paths.caches().join(prefix(&key, level) + &drive.digest),
            );
            create_dir(&tenant.paths.caches(), 0o700)?;
            record_sources(&tenant, &cache, &drive.digest, (base, &written))?;
            File::open(&drive.path)?.sync_all()?;
            tenant.count_bytes(bytes_below(&drive.path));
            fs::rename(&drive.path, &target)?;
            for (file, _) in earlier.iter().filter(|(file, _)| *file != target) {
                tenant.discount_bytes(bytes_below(file));
                remove_path(file)?;
            }
            // A note that is cut short names no cache, so it need not be written atomically.
            fs::write(newest, key)?;
            drop(work);
            Ok(true)
        })
        .await
    }
}

/// Returns the key of each of the plan's caches, for the dependency files of `tree`. It blocks.
fn keys(tenant: &Tenant, plan: &Plan, tree: Digest) -> Result<Vec<String>> {
    let (policy, dependencies) =
        (&plan.containment.policy, dependency_digest(&tenant.store, tree)?);
    let inputs = serde_json::to_vec(&(&policy.project, plan.template_digest, dependencies))?;
    Ok(policy.caches.iter().map(|path| fingerprint(&[&inputs, path.as_bytes()])).collect())
}

/// The file that notes the key of the project's newest cache at `path`.
fn newest_file(tenant: &Tenant, plan: &Plan, path: &str, level: Trust) -> PathBuf {
    let inputs =
        serde_json::json!([plan.containment.policy.project, plan.template_digest, path, level]);
    tenant.paths.caches().join(format!("newest-{}", fingerprint(&[inputs.to_string().as_bytes()])))
}

fn prefix(key: &str, level: Trust) -> String {
    format!("{key}-{}-", word(level))
}

/// Returns the path and digest of each stored drive of a cache. A file's name consists of the key,
/// the trust level and the digest.
fn stored(tenant: &Tenant, key: &str, level: Trust) -> Vec<(PathBuf, String)> {
    let prefix = prefix(key, level);
    let describe = |entry: fs::DirEntry| {
        Some((entry.path(), entry.file_name().to_str()?.strip_prefix(&prefix)?.to_owned()))
    };
    fs::read_dir(tenant.paths.caches())
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(describe)
        .collect()
}
