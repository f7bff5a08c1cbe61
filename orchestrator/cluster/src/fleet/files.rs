//! Stores logs, ledgers, images and checkpoints in S3.
//!
//! A file is named by its content digest (its seal), so memory and images that checkpoints share
//! are stored once. The format is a zstd stream: the file's length, and then the offset, length and
//! bytes of each block that is not all zeros.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex};

use hotcell_api::{Code, Error, Result};
use hotcell_home::create_dir;
use hotcell_records::Table;
use hotcell_runtime::BuiltIn;
use hotcell_runtime::seal::{self, BLOCK_BYTES};
use hotcell_runtime::warden::hard_link;
use hotcell_sync::{blocking, lock};
use hotcell_tenant::Tenant;
use serde::{Deserialize, Serialize};
use tempfile::SpooledTempFile;

use super::objects::each;
use super::row::RowMetadata;
use super::{Fleet, tenant_prefix};

/// A smaller file is uploaded without an existence check, and its digest is not cached.
const LARGE_BYTES: u64 = 1 << 20;
const MAX_KNOWN: usize = 4096;

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredFile {
    pub digest: String,
    pub bytes: u64,
    mode: u32,
    /// The file's byte range within a bundle, if `digest` names a bundle.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    part: Option<Range<u32>>,
}

impl StoredFile {
    pub(super) fn in_bundle(parcel: &str, part: Range<u32>) -> Self {
        Self { digest: parcel.into(), bytes: 0, mode: 0o600, part: Some(part) }
    }
}

pub(super) type StoredFiles = BTreeMap<String, StoredFile>;
/// A file's device, inode, length and modification time (seconds and nanoseconds).
type Identity = (u64, u64, u64, i64, i64);

/// Caches the digest and one path of each large, immutable file on this host.
#[derive(Default)]
pub(super) struct Known(Mutex<HashMap<Identity, (String, PathBuf)>>);

fn identity(path: &Path) -> Option<Identity> {
    let file = fs::metadata(path).ok().filter(|file| file.len() >= LARGE_BYTES)?;
    Some((file.dev(), file.ino(), file.len(), file.mtime(), file.mtime_nsec()))
}

impl Known {
    pub fn learn_built_in(&self, templates: &[BuiltIn]) {
        templates.iter().for_each(|it| self.learn(&it.root.path, &it.root.digest));
    }

    fn learn(&self, path: &Path, digest: &str) {
        let Some(found) = identity(path) else { return };
        let mut known = lock(&self.0);
        if known.len() >= MAX_KNOWN {
            known.retain(|was, (_, path)| identity(path) == Some(*was));
        }
        known.entry(found).or_insert_with(|| (digest.into(), path.into()));
    }

    fn seal_of(&self, path: &Path) -> Option<String> {
        Some(lock(&self.0).get(&identity(path)?)?.0.clone())
    }

    /// Hard-links a local file with this digest to `target`, and returns whether that worked.
    fn link(&self, digest: &str, target: &Path) -> bool {
        let known = lock(&self.0);
        let mut same =
            known.iter().filter(|(was, it)| it.0 == digest && identity(&it.1) == Some(**was));
        same.any(|(_, (_, path))| hard_link(path, target).is_ok())
    }
}

pub(super) fn file_key(tenant: &str, digest: &str) -> String {
    format!("{}/files/{digest}", tenant_prefix(tenant))
}

impl Fleet {
    /// Uploads the files at or in `paths`. An entry of `earlier` is reused if the files are
    /// immutable (`is_fixed`), or if this host lacks the path.
    pub(super) async fn store_files(
        self: &Arc<Self>,
        tenant: &Tenant,
        paths: &[PathBuf],
        earlier: &StoredFiles,
        is_fixed: bool,
    ) -> Result<StoredFiles> {
        let (root, mut files, mut wanted) = (&tenant.paths.0, StoredFiles::new(), Vec::new());
        for path in paths {
            let kept = earlier.iter().filter(|(name, _)| root.join(name).starts_with(path));
            let kept: Vec<_> = kept.map(|(name, file)| (name.clone(), file.clone())).collect();
            if !path.exists() || (is_fixed && !kept.is_empty()) {
                files.extend(kept);
            } else if let Ok(entries) = fs::read_dir(path) {
                wanted.extend(entries.flatten().map(|entry| entry.path()));
            } else {
                wanted.push(path.clone());
            }
        }
        let store = |path: PathBuf| async move {
            let name = path.strip_prefix(root).unwrap_or(&path).to_string_lossy().into_owned();
            Ok((name, self.store_file(&tenant.id, path, is_fixed).await?))
        };
        files.extend(each(wanted, store).await?);
        Ok(files)
    }

    async fn store_file(
        self: &Arc<Self>,
        tenant: &str,
        path: PathBuf,
        is_fixed: bool,
    ) -> Result<StoredFile> {
        let metadata = fs::metadata(&path)?;
        let stored = |digest| StoredFile {
            digest,
            bytes: metadata.len(),
            mode: metadata.mode() & 0o777,
            part: None,
        };
        if let Some(digest) = self.known_files.seal_of(&path)
            && self.bucket.has(&file_key(tenant, &digest)).await?
        {
            return Ok(stored(digest));
        }
        let (source, spool) =
            (path.clone(), SpooledTempFile::new_in(LARGE_BYTES as usize, self.home.cache()));
        let (digest, packed, bytes) = blocking(move || pack(&source, spool)).await?;
        let key = file_key(tenant, &digest);
        if bytes < LARGE_BYTES || !self.bucket.has(&key).await? {
            self.bucket.put_from(&key, Box::new(packed), bytes).await?;
        }
        if is_fixed {
            self.known_files.learn(&path, &digest);
        }
        Ok(stored(digest))
    }

    /// Downloads those files of a record that lie at or in `under`, unless this host has them.
    pub async fn fetch_files(
        self: &Arc<Self>,
        tenant: &Tenant,
        kind: Table,
        id: &str,
        under: &Path,
    ) -> Result<()> {
        let key = id.to_owned();
        let replica = self.read(move |tables| tables.replica(kind, &key)).await?;
        let is_plain =
            |name: &str| Path::new(name).components().all(|it| matches!(it, Component::Normal(_)));
        let files = RowMetadata::of(&replica)?.files.into_iter().filter(|(name, _)| is_plain(name));
        let files = files.map(|(name, file)| (tenant.paths.0.join(name), file));
        let wanted =
            files.filter(|(path, _)| replica.tenant == tenant.id && path.starts_with(under));
        each(wanted.collect(), |(path, file)| self.fetch_file(&tenant.id, path, file))
            .await
            .map(drop)
    }

    async fn fetch_file(
        self: &Arc<Self>,
        tenant: &str,
        path: PathBuf,
        file: StoredFile,
    ) -> Result<()> {
        let (key, name) =
            (file_key(tenant, &file.digest), path.file_name().unwrap_or_default().to_owned());
        let _turn = self.locks.lock(&key).await;
        if path.exists() {
            return Ok(());
        }
        create_dir(&path.with_file_name(""), 0o700)?;
        let is_fixed = file.mode & 0o222 == 0;
        if is_fixed && self.known_files.link(&file.digest, &path) {
            return Ok(());
        }
        let damaged = move || {
            Code::ObjectDamaged.because(format!(
                "the file {} is missing or damaged in S3, at {key}; restore it from a backup",
                name.display()
            ))
        };
        let target = tempfile::NamedTempFile::new_in(self.home.cache())?;
        let source = match file.part.clone() {
            Some(part) => {
                let content =
                    self.part_of_bundle(tenant, &file.digest, part).await?.ok_or_else(&damaged)?;
                target.as_file().write_all(&content)?;
                None
            }
            None => {
                let download =
                    self.bucket.get(&file_key(tenant, &file.digest)).await?.ok_or_else(&damaged)?;
                self.engine()?.host.disk.require_scratch(download.bytes)?;
                Some(download.reader())
            }
        };
        let fleet = self.clone();
        blocking(move || {
            match source.map(|source| unpack(source, target.as_file())) {
                None => {}
                Some(Err(error)) if error.raw_os_error().is_some() || is_outage(&error) => {
                    return Err(error.into());
                }
                Some(Ok(())) if seal_of(target.as_file())? == file.digest => {}
                Some(_) => return Err(damaged()),
            }
            target.as_file().set_permissions(Permissions::from_mode(file.mode & 0o777))?;
            target.as_file().sync_all()?;
            target.persist(&path).map_err(io::Error::from)?;
            if is_fixed {
                fleet.known_files.learn(&path, &file.digest);
            }
            Ok(())
        })
        .await
    }
}

/// Compresses a file, which may still be growing. Returns its digest, the stream and the stream's
/// length.
fn pack(path: &Path, spool: SpooledTempFile) -> Result<(String, SpooledTempFile, u64)> {
    let (file, mut packer) = (File::open(path)?, zstd::Encoder::new(spool, 1)?);
    let length = file.metadata()?.len();
    packer.write_all(&length.to_le_bytes())?;
    let digest = seal::read_blocks(&file, length, |offset, block| {
        packer.write_all([offset, block.len() as u64].map(u64::to_le_bytes).as_flattened())?;
        packer.write_all(block)
    })?;
    let mut packed = packer.finish()?;
    let bytes = packed.stream_position()?;
    packed.rewind()?;
    Ok((digest, packed, bytes))
}

fn seal_of(file: &File) -> Result<String> {
    Ok(seal::read_blocks(file, file.metadata()?.len(), |_, _| Ok(()))?)
}

fn unpack(source: impl Read, target: &File) -> io::Result<()> {
    let mut source = io::BufReader::new(zstd::Decoder::new(source)?);
    let number = |source: &mut dyn Read| {
        let mut bytes = [0; 8];
        source.read_exact(&mut bytes).map(|()| u64::from_le_bytes(bytes))
    };
    let (length, mut buffer, mut next) = (number(&mut source)?, vec![0; BLOCK_BYTES], 0);
    let malformed = || io::Error::from(io::ErrorKind::InvalidData);
    target.set_len(length).map_err(|_| malformed())?;
    while !io::BufRead::fill_buf(&mut source)?.is_empty() {
        let (offset, bytes) = (number(&mut source)?, number(&mut source)?);
        let fits = offset >= next && offset.saturating_add(bytes) <= length;
        let block = buffer
            .get_mut(..bytes as usize)
            .filter(|it| fits && !it.is_empty())
            .ok_or_else(malformed)?;
        source.read_exact(block)?;
        target.write_all_at(block, offset)?;
        next = offset + bytes;
    }
    Ok(())
}

fn is_outage(error: &io::Error) -> bool {
    let ours = error.get_ref().and_then(|cause| cause.downcast_ref::<Error>());
    ours.is_some_and(|error| error.code == Code::Unavailable)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 32, rng_seed: RngSeed::Fixed(10), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn a_sparse_file_comes_back_exactly_and_a_changed_byte_never_passes(
            length in 0..400_000_u64,
            writes in vec((0..400_000_u64, vec(any::<u8>(), 0..200)), 0..6),
            flip in any::<prop::sample::Index>(),
        ) {
            let dir = tempfile::tempdir().unwrap();
            let [source, target] = ["source", "target"].map(|name| dir.path().join(name));
            let file = File::create(&source).unwrap();
            file.set_len(length).unwrap();
            writes.iter().for_each(|(offset, bytes)| file.write_all_at(bytes, *offset).unwrap());
            let (digest, mut spool, _) = pack(&source, SpooledTempFile::new(1 << 20)).unwrap();
            let mut packed = Vec::new();
            spool.read_to_end(&mut packed).unwrap();
            let passes = |packed: &[u8]| {
                unpack(packed, &File::create(&target).unwrap()).is_ok()
                    && seal_of(&File::open(&target).unwrap()).unwrap() == digest
            };
            let is_same = || fs::read(&source).unwrap() == fs::read(&target).unwrap();
            prop_assert!(passes(&packed) && is_same());
            *flip.get_mut(&mut packed) ^= 1;
            prop_assert!(!passes(&packed) || is_same());
        }
    }
}
