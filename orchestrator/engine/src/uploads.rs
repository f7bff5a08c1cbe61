//! Stores what clients send as plain bytes: one blob, or an archive. A confined process reads the
//! archive, as the CLI would.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read, Seek};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hotcell_api::{Code, Error, Imported, Origin, Result};
use hotcell_guests::{ARCHIVE_COMMAND, Child, HostResources};
use hotcell_runtime::escape_for_message;
use hotcell_store::{Digest, pack};
use hotcell_sync::{Charge, KeyedMutex, blocking};
use hotcell_tenant::Tenant;

pub struct Uploads {
    scratch: PathBuf,
    /// A tenant's archives are unpacked one at a time, since each may take much memory.
    unpacking: KeyedMutex,
}

impl Uploads {
    pub(crate) fn new(host: &HostResources) -> Self {
        Self { scratch: host.runtime.scratch(), unpacking: KeyedMutex::default() }
    }

    /// Returns the blob's digest and its size.
    pub async fn store_blob(
        &self,
        tenant: &Arc<Tenant>,
        content: impl Read + Send + 'static,
    ) -> Result<(Digest, u64)> {
        let (mut file, charge) = spool(tenant, &self.scratch, content).await?;
        let (blob, pack) = blocking(move || {
            file.rewind()?;
            let (digest, size) = (
                blake3::Hasher::new().update_reader(&file)?.finalize().into(),
                file.stream_position()?,
            );
            file.rewind()?;
            let mut pack = pack::Writer::new(Vec::new())?;
            let head = std::mem::take(pack.blob(size)?);
            pack.end()?;
            Ok((
                (digest, size),
                Cursor::new(head).chain(file).chain(Cursor::new(std::mem::take(pack.target()))),
            ))
        })
        .await?;
        // The upload counts the same bytes from here on.
        drop(charge);
        tenant.upload(pack).await.map(|_| blob)
    }

    pub async fn store_archive(
        &self,
        tenant: &Arc<Tenant>,
        archive: impl Read + Send + 'static,
    ) -> Result<Imported> {
        let (file, _charge) = spool(tenant, &self.scratch, archive).await?;
        let _alone = self.unpacking.lock(&tenant.id).await;
        let (scratch, room) = (self.scratch.clone(), [tenant.room_for_layers().to_string()]);
        let (child, pack) =
            blocking(move || Ok(Child::spawn((ARCHIVE_COMMAND, &room), &scratch, file)?)).await?;
        let uploaded = tenant.upload(BufReader::new(pack)).await;
        // Any other failure is not the child's, and it may still be at work.
        if let Err(error) = &uploaded
            && !matches!(error.code, Code::InvalidRequest | Code::Internal)
        {
            return Err(error.clone());
        }
        let (status, report) = blocking(move || Ok(child.wait()?)).await?;
        match report.trim().strip_prefix("hotcell: ") {
            Some(complaint) => Err(Code::InvalidRequest.because(escape_for_message(complaint))),
            None if status.signal() == Some(rustix::process::Signal::XFSZ.as_raw()) => Err(no_room()),
            None if status.signal().is_some() => Err(Code::LimitExceeded
                .because("the archive takes too much memory or time to read; unpack it, and upload its files")),
            None => {
                let (base, notices) = uploaded.and_then(|_| Ok(serde_json::from_str(&report)?))?;
                Ok(Imported { base, git_dir: None, commit: None, origin: Origin::default(), notices })
            }
        }
    }
}

/// Receives content of unknown length into a file without a name, which counts against the tenant.
async fn spool(
    tenant: &Arc<Tenant>,
    scratch: &Path,
    content: impl Read + Send + 'static,
) -> Result<(File, Charge)> {
    tenant.require_room()?;
    let (mut file, turn) = (tempfile::tempfile_in(scratch)?, tenant.upload_turn().await);
    let (tenant, room) = (tenant.clone(), tenant.room_for_layers());
    blocking(move || {
        let _turn = turn;
        let size = io::copy(&mut content.take(room), &mut file).map_err(|error| {
            let unreadable =
                |error| Code::InvalidRequest.because(format!("cannot take the upload: {error}"));
            error.downcast().unwrap_or_else(unreadable)
        })?;
        if size == room { Err(no_room()) } else { Ok((file, tenant.charged.add(size))) }
    })
    .await
}

fn no_room() -> Error {
    Code::QuotaExceeded.because("it passes the tenant's quota, or the room on the host")
}
