//! What builds keep for later ones: layers, copied files, cache mounts and root images. An entry's
//! name is its key followed by its value, and its modification time is that of its last use.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::SystemTime;

use hotcell_api::Result;
use hotcell_home::create_dir;
use hotcell_runtime::remove_path;
use hotcell_tenant::{Tenant, bytes_below};

pub struct StepCache<'a>(pub &'a Tenant);

impl StepCache<'_> {
    /// Finds an entry, and marks it as used. Another build may replace it at any time.
    pub fn find<V: FromStr>(&self, key: &str) -> Option<(PathBuf, V)> {
        let mut entries = fs::read_dir(self.0.paths.cached_steps()).ok()?.flatten();
        let (path, value) = entries.find_map(|entry| {
            Some((entry.path(), entry.file_name().to_str()?.strip_prefix(key)?.parse().ok()?))
        })?;
        File::open(&path).and_then(|entry| entry.set_modified(SystemTime::now())).ok()?;
        Some((path, value))
    }

    /// Moves `source`, a file or a directory, into the cache.
    pub fn insert(&self, key: &str, value: impl std::fmt::Display, source: &Path) -> Result<()> {
        let directory = self.0.paths.cached_steps();
        create_dir(&directory, 0o700)?;
        if let Some((earlier, _)) = self.find::<String>(key) {
            self.0.discount_bytes(bytes_below(&earlier));
            remove_path(&earlier)?;
        }
        self.0.count_bytes(bytes_below(source));
        Ok(fs::rename(source, directory.join(format!("{key}{value}")))?)
    }
}

/// Gives a file a second name, unless that exists. Names in a build's directory are digests, so the
/// content is then the same.
pub fn link(file: &Path, name: &Path) -> std::io::Result<()> {
    if name.exists() { Ok(()) } else { hotcell_runtime::warden::hard_link(file, name) }
}
