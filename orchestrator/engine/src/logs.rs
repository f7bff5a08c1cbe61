//! The files that a task or a sandbox leaves: its output, its ledger and its checkpoints.

use std::path::PathBuf;

use hotcell_api::Result;
use hotcell_guests::{Log, artifacts};
use hotcell_runtime::remove_path;
use hotcell_tenant::{TenantPaths, bytes_below};

pub fn log_paths(paths: &TenantPaths, id: &str) -> Vec<PathBuf> {
    let stem = paths.logs_of(id);
    Log::all_paths(&stem)
        .into_iter()
        .chain([artifacts::spool_file(&stem), paths.ledger_of(id), stem])
        .collect()
}

/// Removes the logs and checkpoints of a task or sandbox. Returns the size of the logs.
pub fn remove_logs(paths: &TenantPaths, id: &str) -> Result<u64> {
    // Checkpoints can be left over if the daemon died just as the sandbox ended.
    remove_path(&paths.checkpoints_of(id))?;
    let remove = |path: PathBuf| {
        let bytes = bytes_below(&path);
        Ok(remove_path(&path).map(|()| bytes)?)
    };
    log_paths(paths, id).into_iter().map(remove).sum()
}
