//! A task's artifacts. They go to a spool file as they arrive, so that they survive whatever the
//! guest or the daemon does next, and from there to the store when the task ends.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{BufReader, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytesize::ByteSize;
use hotcell_api::{Artifact, Code, Error, JsonPath, Result, Withheld};
use hotcell_evidence::Masker;
use hotcell_home::Disk;
use hotcell_protocol::host::Call;
use hotcell_protocol::limits::{MAX_ARTIFACTS, MAX_FILE_BYTES, MAX_MANIFEST_BYTES};
use hotcell_protocol::{Channel, TreePath, export};
use hotcell_store::Store;

use super::reader::{guest_fault, store_content};

#[derive(Default)]
pub struct Collected {
    pub artifacts: Vec<Artifact>,
    pub withheld: Vec<Withheld>,
    /// The first file that was closed after the budget for intermediate versions had run out.
    pub deferred: Option<TreePath>,
    /// The error that ended collection early, so that artifacts may be missing.
    pub stopped_by: Option<Error>,
}

/// Returns the spool file of the task whose logs have the path prefix `stem`.
pub fn spool_file(stem: &Path) -> PathBuf {
    stem.with_extension("artifacts")
}

/// Copies the artifact stream to `path` until it ends, the link closes, or it exceeds what a task
/// may send.
pub async fn spool(disk: Arc<Disk>, path: PathBuf, call: Call, max_bytes: u64) -> Result<()> {
    let (mut offset, mut file) = (call.position(Channel::Main), None);
    while offset <= 2 * max_bytes + MAX_MANIFEST_BYTES as u64
        && let Ok(Some(bytes)) = call.read(Channel::Main).await
    {
        let mut write = || {
            let open = || OpenOptions::new().write(true).create(true).truncate(false).open(&path);
            let opened = file.take().map_or_else(open, Ok)?;
            Ok(file.insert(opened).write_all_at(&bytes, offset)?)
        };
        disk.retry_while_full(|| std::future::ready(write())).await?;
        offset += bytes.len() as u64;
    }
    Ok(())
}

/// Moves the spooled artifacts into the store. Only a full disk is an error; other problems are
/// reported in `stopped_by`.
pub fn collect(store: &Store, spool: &Path, max_bytes: u64, masker: &Masker) -> Result<Collected> {
    let mut collected = Collected::default();
    let received = match File::open(spool) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error.into()),
        Ok(file) => receive(store, BufReader::new(file), max_bytes, masker, &mut collected),
    };
    match received {
        Err(error) if error.code == Code::HostDiskFull => Err(error),
        received => Ok(Collected { stopped_by: received.err(), ..collected }),
    }
}

fn receive(
    store: &Store,
    mut stream: impl Read,
    max_bytes: u64,
    masker: &Masker,
    collected: &mut Collected,
) -> Result<()> {
    let mut latest = HashMap::new();
    // The limits apply twice: to files sent when they are closed, and to files sent at the end.
    let (max_count, max_bytes) = (2 * MAX_ARTIFACTS, 2 * max_bytes);
    let (mut count, mut room) = (0, max_bytes);
    while let Some((record, _)) = export::read_record(&mut stream).map_err(guest_fault)? {
        let (path, size) = match record {
            export::Artifact::File { path, size } => (path, size),
            export::Artifact::Deferred { path } => {
                collected.deferred.get_or_insert(path);
                continue;
            }
        };
        count += 1;
        if count > max_count || size > room.min(MAX_FILE_BYTES) {
            return Err(Code::LimitExceeded.because(format!(
                "at \"{path}\" they pass the limit of {max_count} versions, {} in all or {} for one",
                ByteSize(max_bytes),
                ByteSize(MAX_FILE_BYTES)
            )));
        }
        room -= size;
        let mut batch = store.batch();
        let Some(digest) = store_content(&mut batch, &mut stream, (path.as_bytes(), size), masker)?
        else {
            let file = Withheld { path: JsonPath::masked(&path, masker), artifact: true };
            if !collected.withheld.contains(&file) {
                super::import::note(&mut collected.withheld, file);
            }
            continue;
        };
        batch.commit()?;
        let (version, last_digest) = latest.entry(path.clone()).or_insert((0, None));
        if last_digest.replace(digest) != Some(digest) {
            *version += 1;
            collected.artifacts.push(Artifact {
                path: (&path).into(),
                version: *version,
                size,
                digest,
            });
        }
    }
    Ok(())
}
