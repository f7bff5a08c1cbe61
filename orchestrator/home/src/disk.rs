//! Protects accepted work from a full disk. New work is refused while some space is still free. If
//! the disk fills anyway, a ballast file is deleted to free space, and failed writes are retried.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use hotcell_api::{Code, Error, Result};
use hotcell_runtime::host::free_bytes;
use hotcell_sync::lock;
use rustix::fs::{FallocateFlags, fallocate};

use crate::layout::Home;

const BALLAST_BYTES: u64 = 32 << 20;
const SMALL_SCRATCH_BYTES: u64 = 8 << 20;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub struct Disk {
    home: PathBuf,
    ballast: PathBuf,
    min_free_bytes: u64,
    /// When the disk was last seen so full that writes may have failed.
    last_full: Mutex<Option<Instant>>,
}

impl Disk {
    pub fn new(home: &Home, min_free: ByteSize) -> Self {
        let ballast = home.data().join("ballast");
        Self {
            home: home.0.clone(),
            ballast,
            min_free_bytes: min_free.0,
            last_full: Mutex::default(),
        }
    }

    pub fn free_bytes(&self) -> u64 {
        let free = free_bytes(&self.home);
        if free < BALLAST_BYTES {
            *lock(&self.last_full) = Some(Instant::now());
        }
        free
    }

    /// Fails if writes may have been lost to a full disk at any time from `start` until now.
    pub fn require_no_loss_since(&self, start: Instant) -> Result<()> {
        self.free_bytes();
        match lock(&self.last_full).is_some_and(|full| full >= start) {
            true => Err(Code::HostDiskFull
                .because("the host's disk is full; free some space or run `hotcell gc`")),
            false => Ok(()),
        }
    }

    /// Returns the free bytes above the reserve (`host.min_free_disk`), which new work may use.
    pub fn spare_bytes(&self) -> u64 {
        self.free_bytes().saturating_sub(self.min_free_bytes)
    }

    /// Returns the free bytes if the disk is down to its reserve, and `None` otherwise.
    pub fn rest_of_reserve(&self) -> Option<u64> {
        Some(self.free_bytes()).filter(|free| *free < self.min_free_bytes.max(BALLAST_BYTES))
    }

    /// Fails if the host's disk has no room for a temporary file. Small files may use the reserve,
    /// so that results can be read while new work is refused.
    pub fn require_scratch(&self, bytes: u64) -> Result<()> {
        if bytes <= SMALL_SCRATCH_BYTES { Ok(()) } else { self.require_room(bytes) }
    }

    pub fn has_room(&self) -> bool {
        self.require_room(0).is_ok()
    }

    pub fn require_room(&self, bytes: u64) -> Result<()> {
        if self.free_bytes().saturating_sub(bytes) >= self.min_free_bytes {
            return Ok(());
        }
        Err(Code::HostDiskFull.because(format!(
            "the host's disk is full, and keeps its last {} for accepted work (host.min_free_disk); \
             free some space or run `hotcell gc`",
            ByteSize(self.min_free_bytes)
        )))
    }

    /// Names a full disk as the cause of `error`, if the disk is full. Firecracker, the jailer and
    /// guests fail in many ways then, and none of them says so with a code.
    pub fn blame(&self, error: impl Into<Error>) -> Error {
        self.require_room(0).err().unwrap_or_else(|| error.into())
    }

    /// Creates the ballast file while the disk has room, and deletes it when the disk is full.
    pub fn tend_ballast(&self) {
        if self.free_bytes() < BALLAST_BYTES {
            let _ = fs::remove_file(&self.ballast);
        } else if !self.ballast.exists() && self.require_room(BALLAST_BYTES).is_ok() {
            let laid = File::create(&self.ballast)
                .and_then(|file| Ok(fallocate(&file, FallocateFlags::empty(), 0, BALLAST_BYTES)?));
            if let Err(error) = laid {
                tracing::warn!(%error, "cannot reserve room for a full disk");
            }
        }
    }

    /// Deletes the ballast file, or sleeps if it is gone already. Call this before retrying a
    /// write.
    pub async fn make_room(&self) {
        if fs::remove_file(&self.ballast).is_err() {
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// Retries `attempt` for as long as it fails because the disk is full.
    pub async fn retry_while_full<T, F>(&self, mut attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        loop {
            match attempt().await {
                Err(error) if error.code == Code::HostDiskFull => self.make_room().await,
                outcome => return outcome,
            }
        }
    }
}
