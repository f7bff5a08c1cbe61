//! Git LFS: a commit holds a pointer, and the content is an object beside the repository's own.

use std::sync::Arc;

use hotcell_protocol::TreePath;
use hotcell_store::{Item, Kind};

use crate::directory::Root;
use crate::objects::{Objects, Origin};

const MAX_POINTER_BYTES: usize = 1023;
pub(super) const FILTER_FILE: &str = "lfs-filter";
pub(super) const FILTER: &str = include_str!("lfs-filter.sh");
/// The filter for a guest without Git LFS. If that is installed, its `process` setting takes
/// precedence.
pub(super) const CONFIG: &str = r#"[filter "lfs"]
	clean = sh \"$(git rev-parse --git-common-dir)/lfs-filter\" clean
	smudge = sh \"$(git rev-parse --git-common-dir)/lfs-filter\" smudge
	required = true
"#;

pub(super) struct Pointer {
    /// The content's SHA-256, in hex.
    oid: String,
    size: u64,
}

impl Pointer {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        if bytes.len() > MAX_POINTER_BYTES {
            return None;
        }
        let text = str::from_utf8(bytes).ok()?;
        let rest = text.strip_prefix("version https://git-lfs.github.com/spec/v1\noid sha256:")?;
        let (oid, size) = rest.strip_suffix('\n')?.split_once("\nsize ")?;
        let is_hex = oid.len() == 64 && oid.bytes().all(|digit| digit.is_ascii_hexdigit());
        Some(Self { oid: is_hex.then(|| oid.into())?, size: size.parse().ok()? })
    }

    /// The path of the pointer's object inside a `.git`.
    pub fn object_path(&self) -> String {
        format!("lfs/objects/{}/{}/{}", &self.oid[..2], &self.oid[2..4], self.oid)
    }

    /// Whether the file at `path`, which `item` describes, has the content that this pointer names.
    pub fn points_to(&self, root: &Root, path: &TreePath, item: Item) -> bool {
        let mut hasher = gix::hash::hasher(gix::hash::Kind::Sha256);
        let hash = |chunk: &[u8]| {
            hasher.update(chunk);
            Ok(())
        };
        item.size == self.size
            && root.send(path, item.digest, item.size, hash).is_ok()
            && hasher.try_finalize().is_ok_and(|id| {
                gix::ObjectId::from_hex(self.oid.as_bytes()).is_ok_and(|oid| oid == id)
            })
    }

    /// Adds the pointer's object from the user's repository, if it has been downloaded there.
    pub fn add_object(&self, git_dir: &Arc<Root>, objects: &mut Objects) -> Option<Item> {
        let path = TreePath::new(self.object_path()).ok()?;
        let (digest, size) = git_dir.measure(&path).ok()?;
        let item = Item { kind: Kind::File, size, digest };
        self.points_to(git_dir, &path, item)
            .then(|| objects.add_blob(item, Origin::File { root: git_dir.clone(), path }))
    }
}
