//! Directories that later tasks find again. Trust flows only down: a task reads the caches of its own
//! level and of those above, and writes only at its own.

mod key;

use std::fs::{self, File};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hotcell_api::{CacheUse, Code, Result, Trust, word};
use hotcell_evidence::Masker;
use hotcell_home::create_dir;
use hotcell_image::{Compression, Limits};
use hotcell_protocol::host::Link;
use hotcell_protocol::{Request, Slot, TreePath, WORKSPACE_DIR, escape_start, is_git_dir};
use hotcell_runtime::drive::Drive;
use hotcell_runtime::{fingerprint, remove_path};
use hotcell_sync::blocking;
use tempfile::TempDir;

use self::key::dependency_digest;
use crate::drives::record_sources;
use crate::engine::Engine;
use crate::guest::{Plan, archive};
use crate::template::UnpackJob;
use crate::tenancy::{Tenant, bytes_below};

/// One that nothing has used for this long is collected.
pub const UNUSED_LIFE: Duration = Duration::from_hours(7 * 24);
const MAX_PATH_BYTES: usize = 1024;
const MAX_PROJECT_BYTES: usize = 200;

/// The caches that one guest gets. Its own links keep their drives until the jail has them.
#[derive(Default)]
pub struct FoundCaches {
    pub uses: Vec<CacheUse>,
    pub drives: Vec<Option<Drive>>,
    _links: Option<TempDir>,
}

pub fn project(name: Option<&str>) -> Result<String> {
    match name.unwrap_or("default") {
        name if (1..=MAX_PROJECT_BYTES).contains(&name.len())
            && !name.contains(char::is_control) =>
        {
            Ok(name.into())
        }
        _ => Err(Code::InvalidRequest
            .because(format!("project: a name has 1 to {MAX_PROJECT_BYTES} bytes of plain text"))),
    }
}

/// Checks them, and makes them absolute.
pub fn paths(given: &[String]) -> Result<Vec<String>> {
    if given.len() > Slot::CACHES.len() {
        return Err(Code::LimitExceeded
            .because("there can be at most 2 caches; name a directory that holds several"));
    }
    let mut paths = Vec::<String>::new();
    for text in given {
        let path: PathBuf = Path::new(WORKSPACE_DIR).join(text).components().collect();
        let is_odd = |part: Component<'_>| {
            part == Component::ParentDir || is_git_dir(part.as_os_str().as_encoded_bytes())
        };
        let advice = if text.starts_with('~') {
            "write the guest's own path, such as /home/user/.cache"
        } else if text.len() > MAX_PATH_BYTES
            || text.contains(char::is_control)
            || path.components().any(is_odd)
        {
            "write up to 1,024 bytes, without .. and .git"
        } else if Path::new(WORKSPACE_DIR).starts_with(&path)
            || ["/artifacts", "/dev", "/proc", "/run", "/sys"]
                .iter()
                .any(|own| path.starts_with(own))
        {
            "that place is Hotcell's own"
        } else if paths
            .iter()
            .any(|other| path.starts_with(other) || Path::new(other).starts_with(&path))
        {
            "one cache cannot lie within the other"
        } else {
            paths.push(path.to_string_lossy().into());
            continue;
        };
        return Err(Code::InvalidRequest.because(format!(
            "no cache can be at \"{}\": {advice}",
            escape_start(text.as_bytes(), 100)
        )));
    }
    Ok(paths)
}

impl Engine {
    pub(crate) async fn find_caches(
        &self,
        tenant: &Arc<Tenant>,
        plan: &Plan,
    ) -> Result<FoundCaches> {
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

    /// It leaves the guest as an archive, and a confined child makes the drive anew. Returns whether
    /// the task had changed it.
    pub(crate) async fn publish_cache(
        &self,
        tenant: &Arc<Tenant>,
        plan: &Plan,
        (index, cache, written): (u8, &CacheUse, &[TreePath]),
        link: &Link,
        masker: &Masker,
    ) -> Result<bool> {
        let work = tempfile::tempdir_in(self.runtime.scratch())?;
        let (layer, room) =
            (work.path().join("layer"), self.room_for_layers(tenant).min(2 * plan.disk_bytes));
        let export = link.call(Request::ExportCache { index });
        let digest = archive::receive(&export, &layer, room, "it", masker).await?;
        if bytes_below(&layer) == 0 {
            return Ok(false);
        }
        let limits = Limits { bytes: room, ..Limits::default() };
        let job = UnpackJob {
            layers: vec![(layer, Compression::None, digest)],
            is_overlay: false,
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

/// Each file is named by its key, its level and its own digest.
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
