//! Receives the archive from which a shared image is built. This module only counts, hashes and
//! scans its bytes for secrets. The confined unpacker parses them.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use hotcell_api::{Code, Result};
use hotcell_evidence::Masker;
use hotcell_image::{Digest, Hasher};
use hotcell_protocol::Channel;
use hotcell_protocol::host::Call;
use hotcell_sync::blocking;

use crate::agent::{expect_done, with_timeout};

/// Saves an archive to `path`, and returns its digest. Errors refer to the archive as `what`.
pub async fn receive(
    export: &Call,
    path: &Path,
    mut room: u64,
    what: &str,
    masker: &Masker,
) -> Result<Digest> {
    let (mut file, mut hasher, mut search) =
        (File::create(path)?, Hasher::sha256(), masker.stream());
    while let Some(bytes) = with_timeout(export.read(Channel::Main)).await? {
        let too_large = || {
            Code::LimitExceeded
                .because(format!("{what} passes the tenant's quota, or the room on the host"))
        };
        room = room.checked_sub(bytes.len() as u64).ok_or_else(too_large)?;
        if search.finds_in(&bytes) {
            return Err(Code::InvalidRequest.because(format!("{what} holds a secret")));
        }
        hasher.update(&bytes);
        file.write_all(&bytes)?;
    }
    expect_done(with_timeout(export.reply()).await?)?;
    blocking(move || Ok(file.sync_all()?)).await?;
    Ok(hasher.finish())
}
