//! Files that never change, and the check that they have not.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{FallocateFlags, fallocate};

use crate::fingerprint;

/// An empty marker file here records that a file with a given inode and modification time matched
/// its digest. All homes share the markers. A reboot clears them, so a decaying disk is noticed
/// then.
pub(crate) const VERIFIED: &str = "/run/hotcell/verified";
/// Hashing is very slow in the emulated host. So the built-in images are verified before it starts,
/// and this file, which only that host has, lists their digests.
const VERIFIED_OUTSIDE: &str = "/opt/hotcell/verified";
pub const BLOCK_BYTES: usize = 64 << 10;

#[derive(Debug, Clone)]
pub struct Sealed {
    pub path: PathBuf,
    /// In hex: the BLAKE3 of the length, and of each block that is not all zeros with its offset.
    /// So a hole costs nothing, and a copy that has none is still the same.
    pub digest: String,
}

impl Sealed {
    pub fn of(path: PathBuf) -> Result<Self> {
        let sealed = Self {
            digest: hash(&path).with_context(|| format!("cannot read {}", path.display()))?,
            path,
        };
        sealed.mark_as_verified();
        Ok(sealed)
    }

    /// Like [`Sealed::of`], and turns the file's blocks of zeros into holes.
    pub fn without_zeros(path: PathBuf) -> Result<Self> {
        let file = File::options().read(true).write(true).open(&path)?;
        let (length, mut end) = (file.metadata()?.len(), 0);
        // On a filesystem that has no holes, the zeros stay.
        let punch = |start: u64, end: u64| {
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            (start < end).then(|| fallocate(&file, flags, start, end - start));
        };
        let digest = read_blocks(&file, length, |offset, block| {
            punch(std::mem::replace(&mut end, offset + block.len() as u64), offset);
            Ok(())
        })?;
        punch(end, length);
        let sealed = Self { digest, path };
        sealed.mark_as_verified();
        Ok(sealed)
    }

    pub fn verify(&self) -> Result<()> {
        if !self.marker_path().is_ok_and(|marker| marker.exists()) && !self.was_verified_outside() {
            let found = Self::of(self.path.clone())?;
            ensure!(
                found.digest == self.digest,
                "{} is damaged: it does not match its digest",
                self.path.display()
            );
        }
        Ok(())
    }

    fn was_verified_outside(&self) -> bool {
        fs::read_to_string(VERIFIED_OUTSIDE)
            .is_ok_and(|list| list.lines().any(|digest| digest == self.digest))
    }

    fn marker_path(&self) -> std::io::Result<PathBuf> {
        let file = fs::metadata(&self.path)?;
        let identity =
            format!("{:?}", (file.dev(), file.ino(), file.len(), file.modified()?, &self.digest));
        Ok(Path::new(VERIFIED).join(fingerprint(&[identity.as_bytes()])))
    }

    /// A failure is harmless: without the marker, the file is only hashed again.
    fn mark_as_verified(&self) {
        // Root gets here too, and `create_new` follows no symlink of the daemon's.
        let _ = fs::create_dir_all(VERIFIED).and_then(|()| File::create_new(self.marker_path()?));
    }
}

fn hash(path: &Path) -> Result<String> {
    let file = File::open(path)?;
    read_blocks(&file, file.metadata()?.len(), |_, _| Ok(()))
}

/// Returns the digest of a file's first `length` bytes. `visit` gets each block that is not all
/// zeros, with its offset.
pub fn read_blocks(
    file: &File,
    length: u64,
    mut visit: impl FnMut(u64, &[u8]) -> std::io::Result<()>,
) -> Result<String> {
    let (mut hasher, mut next, zeros) = (blake3::Hasher::new(), 0, vec![0; BLOCK_BYTES]);
    let mut buffer = zeros.clone();
    hasher.update(&length.to_le_bytes());
    for run in crate::drive::data_runs(file)? {
        for offset in (next.max(run.start - run.start % BLOCK_BYTES as u64)..run.end.min(length))
            .step_by(BLOCK_BYTES)
        {
            let block = &mut buffer[..(length - offset).min(BLOCK_BYTES as u64) as usize];
            file.read_exact_at(block, offset)?;
            if *block != zeros[..block.len()] {
                hasher.update(&offset.to_le_bytes()).update(blake3::hash(block).as_bytes());
                visit(offset, block)?;
            }
            next = offset + BLOCK_BYTES as u64;
        }
    }
    Ok(hasher.finalize().to_hex().to_string())
}

/// Makes a file read-only and the daemon's, so that every jail can read it and none can change it.
pub fn make_immutable(path: &Path) -> Result<File> {
    let file = File::open(path)?;
    fchown(&file, Some(0), Some(0))?;
    file.set_permissions(Permissions::from_mode(0o444))?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_change_nothing_and_a_byte_or_the_length_does() {
        let dir = tempfile::tempdir().unwrap();
        let digest = |length: usize, offset: usize, is_sparse: bool| {
            let path = dir.path().join("file");
            fs::write(&path, vec![0; if is_sparse { 0 } else { length }]).unwrap();
            let file = File::options().write(true).open(&path).unwrap();
            file.set_len(length as u64).unwrap();
            [offset, 300_000].iter().for_each(|&at| file.write_all_at(b"x", at as u64).unwrap());
            let (content, digest) = (fs::read(&path).unwrap(), hash(&path).unwrap());
            assert_eq!(Sealed::without_zeros(path.clone()).unwrap().digest, digest);
            assert_eq!(fs::read(&path).unwrap(), content);
            assert!(file.metadata().unwrap().blocks() * 512 < 2 * BLOCK_BYTES as u64);
            digest
        };
        assert_eq!(digest(500_000, 270_000, true), digest(500_000, 270_000, false));
        assert_ne!(digest(500_000, 270_000, true), digest(500_000, 270_001, true));
        assert_ne!(digest(500_000, 270_000, true), digest(500_001, 270_000, true));
    }
}
