//! Keeps downloaded layers, so that images on one base download it once.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tempfile::NamedTempFile;

use crate::Digest;

const MAX_BYTES: u64 = 10 << 30;
const MAX_AGE: Duration = Duration::from_secs(30 * 24 * 3600);

/// The cached layers of one registry. Registries share none, because a hostile one could name the
/// digest of a private layer and so get that layer into its own image.
pub struct LayerCache {
    dir: PathBuf,
    registry: String,
}

impl LayerCache {
    /// Fails if `dir` cannot be written.
    pub fn open(dir: &Path, registry: &str) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        tempfile::tempfile_in(dir)?;
        Ok(Self { dir: dir.into(), registry: registry.into() })
    }

    /// The caller must check the file against `digest`.
    pub fn get(&self, digest: &Digest) -> Option<File> {
        let file = File::open(self.path(digest)).ok()?;
        file.set_modified(SystemTime::now()).ok()?;
        Some(file)
    }

    pub fn new_file(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::new_in(&self.dir)
    }

    /// The returned file stays readable even if another process has trimmed it away.
    pub fn insert(&self, digest: &Digest, file: NamedTempFile) -> File {
        file.persist(self.path(digest)).unwrap_or_else(|failure| failure.file.into_file())
    }

    pub fn trim(&self) {
        trim(&self.dir, MAX_BYTES);
    }

    fn path(&self, digest: &Digest) -> PathBuf {
        let key = Digest::sha256(format!("{} {digest}", self.registry).as_bytes());
        self.dir.join(key.to_string().replace(':', "-"))
    }
}

/// Keeps the most recently used files that fit in `max_bytes`. What an interrupted download has
/// left goes the same way.
fn trim(dir: &Path, max_bytes: u64) {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut files = Vec::from_iter(entries.filter_map(|entry| {
        let metadata = entry.metadata().ok()?;
        Some((metadata.modified().ok()?, metadata.len(), entry.path()))
    }));
    files.sort_by_key(|&(used, ..)| Reverse(used));
    let mut total = 0;
    for (used, bytes, path) in files {
        total += bytes;
        if total > max_bytes || used.elapsed().is_ok_and(|age| age > MAX_AGE) {
            let _ = fs::remove_file(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trimming_keeps_what_was_used_last() {
        let dir = tempfile::tempdir().unwrap();
        let cache = LayerCache::open(dir.path(), "a.test").unwrap();
        let layers = [1, 2, 3, 31].map(|days: u8| {
            let digest = Digest::sha256(&[days]);
            let file = cache.insert(&digest, cache.new_file().unwrap());
            file.set_len(10).unwrap();
            file.set_modified(SystemTime::now() - MAX_AGE / 30 * days.into()).unwrap();
            digest
        });
        let kept = || layers.each_ref().map(|digest| cache.path(digest).exists());
        trim(dir.path(), 100);
        assert_eq!(kept(), [true, true, true, false]);
        cache.get(&layers[2]).unwrap();
        trim(dir.path(), 25);
        assert_eq!(kept(), [true, false, true, false]);
    }
}
