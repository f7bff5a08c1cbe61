//! Where a tenant's files are.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hotcell_home::Home;

pub struct TenantPaths(pub PathBuf);

impl TenantPaths {
    pub fn of(home: &Home, tenant: &str) -> Self {
        Self(home.data().join("tenants").join(tenant))
    }

    pub fn logs(&self) -> PathBuf {
        self.0.join("logs")
    }

    /// Returns the path prefix of a task's log files, or the directory of a sandbox's command logs.
    pub fn logs_of(&self, id: &str) -> PathBuf {
        self.logs().join(id)
    }

    pub fn ledger_of(&self, id: &str) -> PathBuf {
        self.logs_of(id).with_extension("ledger")
    }

    pub fn checkpoints_of(&self, sandbox: &str) -> PathBuf {
        self.0.join("checkpoints").join(sandbox)
    }

    pub fn snapshots(&self) -> PathBuf {
        self.0.join("snapshots")
    }

    pub fn templates(&self) -> PathBuf {
        self.0.join("templates")
    }

    pub fn cached_steps(&self) -> PathBuf {
        self.0.join("steps")
    }

    pub fn caches(&self) -> PathBuf {
        self.0.join("caches")
    }
}

/// Returns the size of a file, or the total size of the files under a directory.
pub fn bytes_below(path: &Path) -> u64 {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| bytes_below(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |file| file.len()),
    }
}

/// Like [`bytes_below`], without the files that have another name, such as in a template.
pub fn unshared_bytes_below(path: &Path) -> u64 {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| unshared_bytes_below(&entry.path())).sum(),
        Err(_) => {
            path.metadata().ok().filter(|file| file.nlink() == 1).map_or(0, |file| file.len())
        }
    }
}
