//! Receives the archive from which a shared image is built. This module only counts, hashes and
//! scans its bytes for secrets. The confined unpacker parses them.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use hotcell_api::{Code, Error, Result};
use hotcell_evidence::{MaskStream, Masker};
use hotcell_image::{Digest, Hasher};
use hotcell_protocol::Channel;
use hotcell_protocol::host::Call;
use hotcell_sync::blocking;

use crate::agent::{expect_done, with_timeout};

/// Saves an archive to `path`, and returns its digest. Errors refer to the archive as `what`.
pub async fn receive(
    export: &Call,
    path: &Path,
    room: u64,
    what: &str,
    masker: &Masker,
) -> Result<Digest> {
    let mut receiver = Receiver::create(path, room, what, masker)?;
    while let Some(bytes) = with_timeout(export.read(Channel::Main)).await? {
        receiver.take(&bytes)?;
    }
    expect_done(with_timeout(export.reply()).await?)?;
    blocking(move || receiver.finish()).await
}

pub(crate) struct Receiver {
    file: File,
    hasher: Hasher,
    search: MaskStream,
    room: u64,
    what: String,
    /// Why a write through [`Write`] failed.
    refusal: Option<Error>,
}

impl Receiver {
    pub fn create(path: &Path, room: u64, what: &str, masker: &Masker) -> Result<Self> {
        let (file, hasher, search) = (File::create(path)?, Hasher::sha256(), masker.stream());
        Ok(Self { file, hasher, search, room, what: what.into(), refusal: None })
    }

    /// Makes the file durable, and returns its digest. This call blocks.
    pub fn finish(self) -> Result<Digest> {
        self.refusal.map_or(Ok(()), Err)?;
        self.file.sync_all()?;
        Ok(self.hasher.finish())
    }

    fn take(&mut self, bytes: &[u8]) -> Result<()> {
        let what = &self.what;
        let too_large = || {
            Code::LimitExceeded
                .because(format!("{what} passes the tenant's quota, or the room on the host"))
        };
        self.room = self.room.checked_sub(bytes.len() as u64).ok_or_else(too_large)?;
        if self.search.finds_in(bytes) {
            return Err(Code::InvalidRequest.because(format!("{what} holds a secret")));
        }
        self.hasher.update(bytes);
        Ok(self.file.write_all(bytes)?)
    }
}

impl Write for Receiver {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.refusal.is_none() {
            self.refusal = self.take(bytes).err();
        }
        self.refusal.as_ref().map_or(Ok(bytes.len()), |it| Err(io::Error::other(it.to_string())))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
