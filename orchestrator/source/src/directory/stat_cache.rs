//! Remembers the digests of one directory's files, by path and stamp. Any failure here only means
//! that files are hashed again.
//!
//! The file is [`MAGIC`], records of a key and a digest, and the BLAKE3 of all that.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hotcell_store::Digest;
use tempfile::NamedTempFile;

use super::root::Stamp;
use super::scan::FoundFile;

const MAGIC: &[u8; 8] = b"hcstat1\n";
const SECOND: i128 = 1_000_000_000;
/// How long a filesystem's timestamps may stay the same: with sub-second precision, and without.
const FINE_TICK: i128 = SECOND / 10;
const COARSE_TICK: i128 = 2 * SECOND + FINE_TICK;
const FORGET_AFTER: Duration = Duration::from_secs(30 * 24 * 3600);

type Key = [u8; 32];
/// A key and a digest.
type Record = [[u8; 32]; 2];

pub(super) struct StatCache {
    file: Option<PathBuf>,
    /// When the reading began, in nanoseconds since the epoch.
    started: i128,
    /// The records of the last run, sorted, and whether each has been looked up in this one.
    stored: Vec<Record>,
    is_used: Vec<AtomicBool>,
    added: Mutex<Vec<Record>>,
}

/// The cache file of the canonical path `root`.
pub(super) fn file_for(directory: &Path, root: &Path) -> PathBuf {
    directory.join(Digest::of_blob(root.as_os_str().as_bytes()).hex())
}

impl StatCache {
    pub fn load(file: Option<PathBuf>, started: SystemTime) -> Self {
        let mut stored = file.as_deref().and_then(read_records).unwrap_or_default();
        stored.sort_by_key(rank);
        let started = started.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let is_used = stored.iter().map(|_| AtomicBool::new(false)).collect();
        Self { file, started: started.cast_signed(), stored, is_used, added: Mutex::default() }
    }

    /// Looks up a file's digest. Only records that are looked up or inserted are saved again.
    pub fn get(&self, file: &FoundFile) -> Option<Digest> {
        let wanted = rank(&[key(file), Key::default()]);
        let index = self.stored.binary_search_by_key(&wanted, rank).ok()?;
        self.is_used[index].store(true, Ordering::Relaxed);
        Some(Digest(self.stored[index][1]))
    }

    /// A file that was written within a tick of the reading could be written again and keep its
    /// stamp, so it is not remembered.
    pub fn insert(&self, file: &FoundFile, digest: Digest) {
        let Stamp { modified, changed, .. } = file.stamp;
        let tick = if changed % SECOND == 0 { COARSE_TICK } else { FINE_TICK };
        if modified.max(changed) + tick < self.started {
            self.added.lock().unwrap_or_else(PoisonError::into_inner).push([key(file), digest.0]);
        }
    }

    pub fn save(self) {
        let mut records = self.added.into_inner().unwrap_or_else(PoisonError::into_inner);
        let is_used = || self.is_used.iter().map(|it| it.load(Ordering::Relaxed));
        if let Some(file) = &self.file
            && (!records.is_empty() || is_used().any(|is_used| !is_used))
        {
            records.extend(self.stored.iter().zip(is_used()).filter(|it| it.1).map(|it| it.0));
            // The stable sort makes use of the order that most records have already.
            records.sort_by_key(rank);
            let _ = write_records(file, &records);
        }
    }
}

fn key(file: &FoundFile) -> Key {
    let Stamp { inode, size, modified, changed } = file.stamp;
    let numbers = [inode.into(), size.into(), modified, changed].map(i128::to_le_bytes);
    blake3::Hasher::new()
        .update(numbers.as_flattened())
        .update(file.path.as_bytes())
        .finalize()
        .into()
}

/// A record's key as numbers, which sort like its bytes and compare without a call of `memcmp`.
fn rank([key, _]: &Record) -> (u128, u128) {
    let (halves, _) = key.as_chunks();
    (u128::from_be_bytes(halves[0]), u128::from_be_bytes(halves[1]))
}

fn read_records(path: &Path) -> Option<Vec<Record>> {
    let mut file = File::open(path).ok()?;
    // Someone else's cache could name any content for a file.
    if file.metadata().ok()?.uid() != rustix::process::geteuid().as_raw() {
        return None;
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).ok()?;
    let (body, checksum) = bytes.split_last_chunk::<32>()?;
    let (halves, _) = body.strip_prefix(MAGIC)?.as_chunks::<32>();
    (blake3::hash(body) == *checksum).then(|| halves.as_chunks().0.to_vec())
}

fn write_records(path: &Path, records: &[Record]) -> io::Result<()> {
    let directory = path.parent().ok_or(io::ErrorKind::NotFound)?;
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    if !path.exists() {
        forget_old_caches(directory)?;
    }
    let mut bytes = [MAGIC, records.as_flattened().as_flattened()].concat();
    bytes.extend(*blake3::hash(&bytes).as_bytes());
    // No fsync: the checksum catches a file that a crash has torn.
    let mut file = NamedTempFile::new_in(directory)?;
    file.write_all(&bytes)?;
    file.persist(path)?;
    Ok(())
}

/// Keeps the caches of directories that are long gone from piling up.
fn forget_old_caches(directory: &Path) -> io::Result<()> {
    for entry in fs::read_dir(directory)?.flatten() {
        let written = entry.metadata().and_then(|metadata| metadata.modified());
        if blake3::Hash::from_hex(entry.file_name().as_bytes()).is_ok()
            && written.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > FORGET_AFTER))
        {
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use hotcell_protocol::TreePath;
    use hotcell_store::Kind;

    use super::*;

    const DIGEST: Digest = Digest([7; 32]);
    const NOW: i128 = 1000 * SECOND;
    const OLD: Stamp = Stamp { inode: 1, size: 2, modified: 3, changed: 4 };

    fn found(stamp: Stamp) -> FoundFile {
        FoundFile { path: TreePath::new("file").unwrap(), kind: Kind::File, stamp }
    }

    fn load(path: &Path) -> StatCache {
        StatCache::load(Some(path.to_owned()), UNIX_EPOCH + Duration::from_secs(1000))
    }

    fn saved(stamp: Stamp) -> (tempfile::TempDir, PathBuf) {
        let dir = tempfile::tempdir().unwrap();
        let path = file_for(dir.path(), Path::new("/input"));
        let cache = load(&path);
        cache.insert(&found(stamp), DIGEST);
        cache.save();
        (dir, path)
    }

    #[test]
    fn every_part_of_the_stamp_counts() {
        let (_dir, path) = saved(OLD);
        assert_eq!(load(&path).get(&found(OLD)), Some(DIGEST));
        for other in [
            Stamp { inode: 9, ..OLD },
            Stamp { size: 9, ..OLD },
            Stamp { modified: 9, ..OLD },
            Stamp { changed: 9, ..OLD },
        ] {
            assert_eq!(load(&path).get(&found(other)), None, "{other:?}");
        }
    }

    #[test]
    fn a_file_that_could_be_written_again_in_the_same_tick_is_not_remembered() {
        for (stamp, remembered) in [
            (Stamp { changed: NOW - 1, ..OLD }, false),
            (Stamp { changed: NOW - 2 * SECOND, ..OLD }, false),
            (Stamp { modified: NOW + SECOND, ..OLD }, false),
            (Stamp { changed: NOW - SECOND / 2, ..OLD }, true),
            (Stamp { changed: NOW - 3 * SECOND, ..OLD }, true),
        ] {
            let (_dir, path) = saved(stamp);
            assert_eq!(load(&path).get(&found(stamp)).is_some(), remembered, "{stamp:?}");
        }
    }

    #[test]
    fn damage_anywhere_empties_the_cache() {
        let (_dir, path) = saved(OLD);
        let good = fs::read(&path).unwrap();
        for index in 0..good.len() {
            let mut flipped = good.clone();
            flipped[index] ^= 1;
            for damaged in [&flipped, &good[..index]] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(load(&path).get(&found(OLD)), None, "{index}");
            }
        }
    }

    #[test]
    fn the_file_is_private_and_written_only_after_a_change() {
        let (_dir, path) = saved(OLD);
        let before = fs::metadata(&path).unwrap();
        assert_eq!(before.mode() & 0o077, 0);
        let cache = load(&path);
        cache.get(&found(OLD)).unwrap();
        cache.save();
        assert_eq!(fs::metadata(&path).unwrap().ino(), before.ino());
        load(&path).save();
        assert_eq!(load(&path).get(&found(OLD)), None);
    }

    #[test]
    fn a_cache_inside_the_input_is_not_used() {
        let dir = tempfile::tempdir().unwrap();
        let options = crate::Options { cache_dir: Some(dir.path().join("cache")), git: None };
        assert_eq!(options.cache_outside(&dir.path().canonicalize().unwrap(), "stat"), None);
    }
}
