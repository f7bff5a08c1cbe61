//! Everything that touches the host to run a guest: jails, Firecracker, snapshots, OCI runtimes and drives.

pub mod assets;
mod attachment;
mod cell;
mod checkpoint;
mod cold;
pub mod confine;
mod connection;
mod container;
pub mod drive;
mod enclosure;
mod firecracker;
pub mod host;
pub mod initramfs;
mod jail;
mod machine;
mod memory;
mod netlink;
pub mod pager;
mod rehearsal;
pub mod seal;
mod seccomp;
mod service;
mod shared_memory;
mod snapshot;
mod vm;
pub mod warden;
mod working_set;
mod writable_drives;

pub use attachment::Attachment;
pub use cell::{Cell, CpuShare};
pub use checkpoint::{Checkpoint, Clones, Drives, Memory};
pub use cold::ColdStart;
pub use container::{Container, ContainerDrives, Images, OciRuntime, RootBaseline};
pub use enclosure::{Enclosure, Entrance};
pub use hotcell_overlay::Error as ExportError;
pub use jail::{JailConfig, Jails, LimitHits, Network, remove_all_of as remove_jails_of};
pub use machine::{BuiltIn, DriveRate, Machine, Runtime};
pub use service::{Readiness, Service, connect, reseed, run_to_end};
pub use shared_memory::Reservation;
pub use snapshot::Snapshot;
pub use vm::{Priority, Tracking, Vm, escape_for_message, expect_done, renewal};
pub use working_set::WorkingSet;
pub use writable_drives::WritableDrives;

use anyhow::Result;

/// Runs file work off the async threads.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Random bytes from the kernel.
pub fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| anyhow::anyhow!("no randomness: {error}"))?;
    Ok(bytes)
}

/// `N` random bytes in hex.
pub fn random_hex<const N: usize>() -> Result<String> {
    Ok(random_bytes::<N>()?.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// A short name for a list of inputs, which changes when any of them does.
pub fn fingerprint(inputs: &[&[u8]]) -> String {
    let mut hasher = blake3::Hasher::new();
    for input in inputs {
        hasher.update(&(input.len() as u64).to_le_bytes()).update(input);
    }
    hasher.finalize().to_hex()[..24].to_owned()
}

/// Removes a file or a whole directory. One that is not there counts as removed.
pub fn remove_path(path: &std::path::Path) -> Result<()> {
    use anyhow::Context;
    use std::io::ErrorKind;
    let removed = match std::fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::IsADirectory => std::fs::remove_dir_all(path),
        removed => removed,
    };
    match removed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    }
}
