//! The state directory of one instance. `docs/architecture.md` shows its layout.

use std::fs::{DirBuilder, File, OpenOptions, TryLockError};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};

#[derive(Debug, Clone)]
pub struct Home(pub PathBuf);

impl Home {
    pub fn config_file(&self) -> PathBuf {
        self.0.join("config.toml")
    }

    /// The directory of users' data. This is the one to back up.
    pub fn data(&self) -> PathBuf {
        self.0.join("data")
    }

    /// The directory of files that the daemon can recreate.
    pub fn cache(&self) -> PathBuf {
        self.0.join("cache")
    }

    /// The directory of the running daemon's socket, endpoint file and lock.
    pub fn run(&self) -> PathBuf {
        self.0.join("run")
    }

    /// Takes the lock that lets one daemon, or one emulated host, use this home.
    pub fn lock(&self) -> Result<File> {
        let unusable = || {
            let home = self.0.display();
            format!("cannot use {home}; use sudo, or set HOTCELL_HOME to a directory of your own")
        };
        create_dir(&self.run(), 0o755).with_context(unusable)?;
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).mode(0o600);
        let file = options.open(self.lock_file()).with_context(unusable)?;
        // Retry, because `is_locked` in another process takes the lock for an instant.
        for _ in 0..20 {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
                Err(TryLockError::Error(error)) => return Err(error).with_context(unusable),
            }
        }
        bail!("a daemon already uses {}; stop it with `hotcell down`", self.0.display())
    }

    pub fn is_locked(&self) -> bool {
        let file = File::open(self.lock_file());
        file.is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    fn lock_file(&self) -> PathBuf {
        self.run().join("lock")
    }
}

/// Makes a directory and its missing parents, all with `mode`.
pub fn create_dir(path: &Path, mode: u32) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(mode).create(path);
    made.with_context(|| format!("cannot make {}", path.display()))
}
