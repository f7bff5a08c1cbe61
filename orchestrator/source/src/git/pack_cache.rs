//! Keeps the packs of earlier uploads, so that the same history gives the same bytes at no cost.
//! Each is a directory, named by a hash of what it holds.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use gix::ObjectId;
use hotcell_protocol::TreePath;
use hotcell_store::{Digest, Item, Kind};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::packer::{INDEX_FILE, PACK_FILE};
use crate::directory::Root;
use crate::draft::{Draft, Listing};
use crate::error::{Error, Result};
use crate::objects::{Objects, Origin};

const DESCRIPTION_FILE: &str = "description.json";
const TRIMMED_FILE: &str = "trimmed";
const MAX_BYTES: u64 = 2 << 30;
const MAX_AGE: Duration = Duration::from_hours(30 * 24);
/// Another run may still be uploading a pack that was used this recently.
const IN_USE: Duration = Duration::from_hours(1);

pub(super) struct PackCache {
    pub dir: PathBuf,
    temporary: Option<TempDir>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Pack {
    key: String,
    checksum: String,
    /// The digest and the size of the pack, and of its index.
    files: [(Digest, u64); 2],
    pub span: Span,
}

/// The part of the history that a pack holds.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Span {
    #[serde(with = "hex_ids")]
    pub commits: Vec<ObjectId>,
    /// Pairs of a commit of the pack, and a parent of it that is not in the pack.
    #[serde(with = "hex_ids")]
    pub edges: Vec<ObjectId>,
    /// The commits that follow its tip along first parents, down to the first that it lacks.
    #[serde(with = "hex_ids")]
    pub line: Vec<ObjectId>,
}

impl PackCache {
    /// Without a `dir` that can be written, the packs last as long as the objects that list them.
    pub fn open(dir: Option<PathBuf>) -> Result<Self> {
        let is_usable = |dir: &PathBuf| {
            DirBuilder::new().recursive(true).mode(0o700).create(dir).is_ok()
                && rustix::fs::access(dir, rustix::fs::Access::WRITE_OK).is_ok()
        };
        if let Some(dir) = dir.filter(is_usable) {
            return Ok(Self { dir, temporary: None });
        }
        let temporary =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir();
        let temporary = temporary.map_err(Error::Temporary)?;
        Ok(Self { dir: temporary.path().into(), temporary: Some(temporary) })
    }

    pub fn get(&self, key: Digest) -> Option<Pack> {
        let dir = self.dir.join(key.hex());
        let pack: Pack =
            serde_json::from_slice(&fs::read(dir.join(DESCRIPTION_FILE)).ok()?).ok()?;
        let sizes = [PACK_FILE, INDEX_FILE].map(|name| Some(dir.join(name).metadata().ok()?.len()));
        let _ = File::open(&dir).and_then(|dir| dir.set_modified(SystemTime::now()));
        (sizes == pack.files.map(|(_, size)| Some(size))).then_some(pack)
    }

    /// `write` puts a pack and its index into a directory, and returns the pack's checksum.
    pub fn insert(
        &self,
        key: Digest,
        span: Span,
        write: impl FnOnce(&Path) -> Result<String>,
    ) -> Result<Pack> {
        let partial = tempfile::tempdir_in(&self.dir).map_err(Error::Temporary)?;
        let (checksum, files) = (write(partial.path())?, Root::open(partial.path(), None)?);
        let measure = |name| files.measure(&TreePath::new(name)?);
        let files = [measure(PACK_FILE)?, measure(INDEX_FILE)?];
        let (pack, dir) = (Pack { key: key.hex(), checksum, files, span }, &self.dir);
        let publish = || {
            fs::write(partial.path().join(DESCRIPTION_FILE), serde_json::to_vec(&pack)?)?;
            if self.get(key).is_none() {
                let _ = fs::remove_dir_all(dir.join(&pack.key));
            }
            fs::rename(&partial, dir.join(&pack.key))
        };
        // Another run may have been faster.
        match publish() {
            Ok(()) => Ok(pack),
            Err(cause) => self.get(key).ok_or(Error::Temporary(cause)),
        }
    }

    /// Returns the listing of `objects/pack`.
    pub fn list(self, packs: &[Pack], objects: &mut Objects) -> Listing<Item> {
        let mut listing = Listing::new();
        for pack in packs {
            for (name, (digest, size)) in [PACK_FILE, INDEX_FILE].into_iter().zip(pack.files) {
                let origin = Origin::Pack { dir: self.dir.join(&pack.key), name };
                let item = objects.add_blob(Item { kind: Kind::File, size, digest }, origin);
                listing.insert(format!("pack-{}.{name}", pack.checksum).into(), Draft::Leaf(item));
            }
        }
        self.temporary.into_iter().for_each(|directory| objects.keep(directory));
        listing
    }

    /// Removes the packs that were used least recently. That reads the whole cache, so it is done at
    /// most once in [`IN_USE`].
    pub fn trim(&self) {
        let marker = self.dir.join(TRIMMED_FILE);
        let since = marker.metadata().ok().and_then(|it| it.modified().ok()?.elapsed().ok());
        if since.is_some_and(|since| since < IN_USE) {
            return;
        }
        let _ = fs::write(marker, "\n");
        let describe = |entry: fs::DirEntry| {
            let age = entry.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default();
            let bytes = entry.path().join(PACK_FILE).metadata().map_or(0, |file| file.len());
            Some((Reverse(age), bytes, entry.path()))
        };
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let mut entries = Vec::from_iter(entries.filter_map(describe));
        entries.sort();
        let mut total: u64 = entries.iter().map(|(_, bytes, _)| bytes).sum();
        for (Reverse(age), bytes, path) in entries {
            if age > MAX_AGE || (total > MAX_BYTES && age > IN_USE) {
                total -= fs::remove_dir_all(path).map_or(0, |()| bytes);
            }
        }
    }
}

/// Hands a file of the pack in `dir` to `write`. Packs are not synced, so a loss of power may have
/// damaged it. Then this fails, and the next run makes the pack again.
pub(crate) fn send(
    (dir, name): (&Path, &str),
    digest: Digest,
    size: u64,
    write: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    Root::open(dir, Some(dir.join(DESCRIPTION_FILE)))?.send(
        &TreePath::new(name)?,
        digest,
        size,
        write,
    )
}

impl Pack {
    pub fn bytes(&self) -> u64 {
        self.files[0].1
    }
}

mod hex_ids {
    use gix::ObjectId;
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(ids: &[ObjectId], target: S) -> Result<S::Ok, S::Error> {
        target.collect_seq(ids.iter().map(ObjectId::to_string))
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(source: D) -> Result<Vec<ObjectId>, D::Error> {
        let parse = |hex: &str| ObjectId::from_hex(hex.as_bytes()).map_err(D::Error::custom);
        Vec::<&str>::deserialize(source)?.into_iter().map(parse).collect()
    }
}
