//! Baselines that run the benchmark's command under plain runc and runsc, without the daemon.

use anyhow::{Result, ensure};
use hotcell_api::Status;
use hotcell_runtime::{OciRuntime, assets, host};
use tempfile::TempDir;

use super::bare::Bare;
use super::workload::{Workload, write_repository};
use crate::places;

pub struct Runtime {
    pub kind: OciRuntime,
    pub bare: Bare,
    /// The bundle, and the copy of the repository that the command edits.
    _directories: [TempDir; 2],
}

/// Prepares the runtimes that can run here, and adds the reason for each other one to `skipped`.
pub fn prepare(
    workload: &Workload,
    daemon: &Status,
    skipped: &mut Vec<String>,
) -> Result<Vec<Runtime>> {
    let mut runtimes = Vec::new();
    for kind in [OciRuntime::Runc, OciRuntime::Runsc] {
        match prepare_one(kind, workload, daemon) {
            Ok(runtime) => runtimes.push(runtime),
            Err(error) => skipped.push(format!("{}_run: {error:#}", kind.program())),
        }
    }
    Ok(runtimes)
}

/// Fails unless this process can run a baseline beside the daemon.
pub fn require_same_host(workload: &Workload, daemon: &Status) -> Result<()> {
    ensure!(
        workload.client.is_unix_socket() && daemon.emulated == host::is_emulated(),
        "it must run on the daemon's host; benches/run sees to that"
    );
    ensure!(places::is_root(), "it needs root");
    Ok(())
}

fn prepare_one(kind: OciRuntime, workload: &Workload, daemon: &Status) -> Result<Runtime> {
    require_same_host(workload, daemon)?;
    let image = places::assets()?.require(&assets::template("base"))?.dir.join("root.ext4");
    // This avoids /tmp, which is often mounted nodev.
    let (scratch, repository) = (tempfile::tempdir_in("/var/tmp")?, write_repository(0)?);
    let (bundle, argv) = (scratch.path().join("bundle"), &workload.request.command.argv);
    let bare = Bare::new(kind, bundle, &image, repository.path(), argv)?;
    // A warm-up run loads the runtime from the disk.
    bare.run()?;
    Ok(Runtime { kind, bare, _directories: [scratch, repository] })
}
