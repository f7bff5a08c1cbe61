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
use hotcell_sync::blocking;
use hotcell_tenant::{Tenant, bytes_below};
use tempfile::TempDir;

use super::DriveProvider;
use super::cache_key::dependency_digest;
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
            let inputs = serde_json::to_vec(&(
                &policy.project,
                plan.template_digest,
                dependency_digest(&tenant.store, plan.base)?,
            ))?;
            for path in &policy.caches {
                let key = fingerprint(&[&inputs, path.as_bytes()]);
                let link = links.path().join(&key);
                let levels = [Trust::Semi, Trust::Internal]
                    .into_iter()
                    .filter(|level| *level >= policy.trust);
                let mut candidates = levels.flat_map(|level| {
                    stored(&tenant, &key, level).into_iter().map(move |file| (level, file))
                });
                let hit = candidates.find(|(_, (file, _))| fs::hard_link(file, &link).is_ok());
                let (read, digest) = hit.map(|(level, (_, digest))| (level, digest)).unzip();
                read.map(|_| File::open(&link)?.set_modified(SystemTime::now())).transpose()?;
                found.drives.push(read.map(|_| Drive::open(&link)).transpose()?);
                found.uses.push(CacheUse {
                    path: path.clone(),
                    key,
                    read,
                    digest,
                    published: false,
                });
            }
            Ok(FoundCaches { _links: Some(links), ..found })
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
            drop(work);
            Ok(true)
        })
        .await
    }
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
