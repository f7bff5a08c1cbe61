//! The objects of a capture: its nodes, and for each blob the place where it can be read again.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use hotcell_protocol::TreePath;
use hotcell_store::{Digest, Item, Kind, Node};
use tempfile::TempDir;

use crate::directory::Root;
use crate::draft::{Draft, Listing};
use crate::error::{Error, Result};
use crate::git::database::Database;
use crate::git::pack_cache;
use crate::spool::Spool;

const CHUNK_BYTES: u64 = 128 << 10;

pub(crate) enum Origin {
    Memory(Vec<u8>),
    File { root: Arc<Root>, path: TreePath },
    Pack { dir: PathBuf, name: &'static str },
    Spool { spool: Arc<Spool>, offset: u64 },
    Git { database: Arc<Database>, id: gix::ObjectId },
}

pub(crate) enum Object {
    Tree(Node),
    Blob { size: u64, origin: Origin },
}

#[derive(Default)]
pub(crate) struct Objects {
    known: HashMap<Digest, Object>,
    /// A directory and its tree. Its files are indexed only when one is asked for, and usually the
    /// daemon has them all.
    directory: Option<(Arc<Root>, Digest)>,
    files: OnceLock<HashMap<Digest, Object>>,
    /// Directories that hold blobs, and vanish with this.
    temporary: Vec<TempDir>,
}

impl Objects {
    pub fn keep(&mut self, directory: TempDir) {
        self.temporary.push(directory);
    }

    pub fn leak_memory(self) {
        std::mem::forget(self.files);
        self.known
            .into_values()
            .filter(|it| matches!(it, Object::Tree(_)))
            .for_each(std::mem::forget);
    }

    pub fn get(&self, digest: Digest) -> Result<&Object> {
        let known = self.known.get(&digest);
        // A file on disk is quicker to read than the same blob in git.
        let is_cheap =
            |it: &&Object| !matches!(it, Object::Blob { origin: Origin::Git { .. }, .. });
        let found = known.filter(is_cheap).or_else(|| self.files().get(&digest)).or(known);
        Ok(found.ok_or(hotcell_store::Error::Missing(digest))?)
    }

    /// Adds the files of `tree`, whose nodes are here already, as they lie below `root`.
    pub fn add_files(&mut self, root: Arc<Root>, tree: Digest) {
        (self.directory, self.files) = (Some((root, tree)), OnceLock::new());
    }

    fn files(&self) -> &HashMap<Digest, Object> {
        self.files.get_or_init(|| {
            let mut files = HashMap::new();
            let Some((root, top)) = &self.directory else { return files };
            let mut pending = vec![(None, *top)];
            while let Some((parent, tree)) = pending.pop() {
                let Some(Object::Tree(node)) = self.known.get(&tree) else { continue };
                for (name, &Item { kind, size, digest }) in node.entries() {
                    let Ok(path) = TreePath::child(parent.as_ref(), name) else { continue };
                    if kind == Kind::Directory {
                        pending.push((Some(path), digest));
                    } else if kind != Kind::Symlink {
                        let origin = Origin::File { root: root.clone(), path };
                        files.entry(digest).or_insert(Object::Blob { size, origin });
                    }
                }
            }
            files
        })
    }

    /// What `tree` has at `path`, unless that is a directory.
    pub fn leaf_at(&self, tree: Digest, path: &TreePath) -> Option<Item> {
        let below = |item: Item, name| match self.known.get(&item.digest)? {
            Object::Tree(node) => node.entries().get(name).copied(),
            Object::Blob { .. } => None,
        };
        path.names().try_fold(Item::directory(tree), below).filter(|item| !item.is_directory())
    }

    pub fn contains(&self, digest: Digest) -> bool {
        self.get(digest).is_ok()
    }

    pub fn add_blob(&mut self, item: Item, origin: Origin) -> Item {
        self.known.entry(item.digest).or_insert(Object::Blob { size: item.size, origin });
        item
    }

    pub fn add_bytes(&mut self, kind: Kind, bytes: Vec<u8>) -> Item {
        let item = Item { kind, size: bytes.len() as u64, digest: Digest::of_blob(&bytes) };
        self.add_blob(item, Origin::Memory(bytes))
    }

    /// Adds the nodes of `listing`. `add_leaf` adds each blob.
    pub fn add_tree<L>(
        &mut self,
        listing: Listing<L>,
        add_leaf: &mut impl FnMut(&mut Self, L) -> Result<Item>,
    ) -> Result<Digest> {
        let entries = listing.into_iter().map(|(name, draft)| {
            let item = match draft {
                Draft::Leaf(leaf) => add_leaf(self, leaf)?,
                Draft::Directory(inner) => Item::directory(self.add_tree(inner, add_leaf)?),
            };
            Ok((name, item))
        });
        let node = Node::new(entries.collect::<Result<_>>()?)?;
        let digest = node.digest();
        self.add_node(digest, node);
        Ok(digest)
    }

    pub fn add_node(&mut self, digest: Digest, node: Node) {
        self.known.insert(digest, Object::Tree(node));
    }
}

impl Origin {
    /// Writes the blob to `out`, and fails unless it still has this size and digest.
    pub fn send(&self, digest: Digest, size: u64, out: &mut impl Write) -> Result<()> {
        let mut write = |chunk: &[u8]| out.write_all(chunk).map_err(Error::Send);
        match self {
            Self::Memory(bytes) => write(bytes),
            Self::File { root, path } => root.send(path, digest, size, write),
            Self::Pack { dir, name } => pack_cache::send((dir, name), digest, size, write),
            Self::Spool { spool, offset } => spool.send(*offset, digest, size, write),
            Self::Git { database, id } => database.send(*id, digest, write),
        }
    }
}

/// Hashes the next `size` bytes in constant memory, and hands each chunk to `consume`.
/// `read_failed` gets `UnexpectedEof` if there are fewer.
pub(crate) fn hash_stream(
    mut source: impl Read,
    size: u64,
    read_failed: impl Fn(io::Error) -> Error,
    mut consume: impl FnMut(&[u8]) -> Result<()>,
) -> Result<Digest> {
    let mut hasher = blake3::Hasher::new();
    let mut buffer = vec![0; size.min(CHUNK_BYTES) as usize];
    while hasher.count() < size {
        let chunk = &mut buffer[..(size - hasher.count()).min(CHUNK_BYTES) as usize];
        source.read_exact(chunk).map_err(&read_failed)?;
        hasher.update(chunk);
        consume(chunk)?;
    }
    Ok(hasher.finalize().into())
}
