//! The Merkle tree: one node for each directory, with one canonical encoding.

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use hotcell_protocol::limits::{
    MAX_DEPTH, MAX_DIRECTORY_ENTRIES, MAX_FILE_BYTES, MAX_PATH_BYTES, MAX_TREE_BYTES,
    MAX_TREE_ENTRIES,
};
use hotcell_protocol::{TreePath, check_name, escape};

use crate::{Digest, Error, Result};

const FORMAT_VERSION: u8 = 1;
/// Hashes nodes in a domain of their own, so that no file can have the digest of a node.
const DIGEST_CONTEXT: &str = "hotcell tree node";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    File = 1,
    Executable = 2,
    Symlink = 3,
    Directory = 4,
}

impl Kind {
    pub fn file(executable: bool) -> Self {
        if executable { Self::Executable } else { Self::File }
    }
}

/// A directory entry without its name. A symlink's blob is its target, and a directory's size is 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Item {
    pub kind: Kind,
    pub size: u64,
    pub digest: Digest,
}

impl Item {
    pub fn directory(digest: Digest) -> Self {
        Self { kind: Kind::Directory, size: 0, digest }
    }

    pub fn empty_directory() -> Self {
        Self::directory(Node::empty_digest())
    }

    pub fn is_directory(&self) -> bool {
        self.kind == Kind::Directory
    }

    pub(crate) fn check_size(&self, name: &[u8]) -> Result<()> {
        let (sizes, what) = match self.kind {
            Kind::File | Kind::Executable => (0..=MAX_FILE_BYTES, "file"),
            Kind::Symlink => (1..=MAX_PATH_BYTES as u64, "symlink"),
            Kind::Directory => (0..=0, "directory"),
        };
        if sizes.contains(&self.size) {
            return Ok(());
        }
        Err(Error::Limit(format!(
            "the {what} \"{}\" has {} bytes; the limit is {} to {}",
            escape(name),
            self.size,
            sizes.start(),
            sizes.end()
        )))
    }
}

/// One directory, whose names and sizes have been checked.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Node(BTreeMap<Vec<u8>, Item>);

impl Node {
    pub fn new(entries: BTreeMap<Vec<u8>, Item>) -> Result<Self> {
        for (index, (name, item)) in entries.iter().enumerate() {
            if index >= MAX_DIRECTORY_ENTRIES {
                return Err(Error::Limit(format!(
                    "the directory of \"{}\" has more than the limit of {MAX_DIRECTORY_ENTRIES} entries",
                    escape(name)
                )));
            }
            check_name(name)?;
            item.check_size(name)?;
        }
        Ok(Self(entries))
    }

    pub fn empty_digest() -> Digest {
        static EMPTY: LazyLock<Digest> = LazyLock::new(|| Node::default().digest());
        *EMPTY
    }

    pub fn entries(&self) -> &BTreeMap<Vec<u8>, Item> {
        &self.0
    }

    pub fn into_entries(self) -> BTreeMap<Vec<u8>, Item> {
        self.0
    }

    pub fn digest(&self) -> Digest {
        Self::digest_of_encoding(&self.encode())
    }

    pub(crate) fn digest_of_encoding(encoding: &[u8]) -> Digest {
        Digest(blake3::derive_key(DIGEST_CONTEXT, encoding))
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![FORMAT_VERSION];
        for (name, item) in &self.0 {
            bytes.push(item.kind as u8);
            bytes.extend(item.size.to_le_bytes());
            bytes.extend(item.digest.0);
            bytes.push(name.len() as u8);
            bytes.extend(name);
        }
        bytes
    }

    /// Accepts only what [`Node::encode`] writes, so that a directory has one digest.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let malformed = |why: &str| Error::Invalid(format!("a tree node is malformed: {why}"));
        let Some((&FORMAT_VERSION, mut rest)) = bytes.split_first() else {
            return Err(malformed("its format version is unknown"));
        };
        let mut entries = BTreeMap::<Vec<u8>, Item>::new();
        while !rest.is_empty() {
            let (name, item) = take_entry(&mut rest)
                .ok_or_else(|| malformed("an entry is cut short or unknown"))?;
            if entries.last_key_value().is_some_and(|(last, _)| last.as_slice() >= name) {
                return Err(malformed("its names are not in ascending order"));
            }
            entries.insert(name.to_vec(), item);
        }
        Self::new(entries)
    }
}

fn take_entry<'a>(bytes: &mut &'a [u8]) -> Option<(&'a [u8], Item)> {
    let (code, rest) = bytes.split_first()?;
    let kind = [Kind::File, Kind::Executable, Kind::Symlink, Kind::Directory]
        .into_iter()
        .find(|kind| *kind as u8 == *code)?;
    let (size, rest) = rest.split_first_chunk()?;
    let (digest, rest) = rest.split_first_chunk()?;
    let (name_length, rest) = rest.split_first()?;
    let (name, rest) = rest.split_at_checked(usize::from(*name_length))?;
    *bytes = rest;
    Some((name, Item { kind, size: u64::from_le_bytes(*size), digest: Digest(*digest) }))
}

/// The size of a tree when it is checked out. A few nodes that refer to each other many times can
/// expand to a huge tree, so the store keeps these sums and limits them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    pub entries: u64,
    pub bytes: u64,
    pub depth: u64,
    pub longest_path: u64,
}

impl Totals {
    /// Adds one entry of a directory. `below` holds the entry's own totals if it is a directory.
    pub(crate) fn add(&mut self, name: &[u8], item: &Item, below: Self) -> Result<()> {
        let separator = u64::from(below.entries > 0);
        self.entries += 1 + below.entries;
        self.bytes += item.size + below.bytes;
        self.depth = self.depth.max(1 + below.depth);
        self.longest_path =
            self.longest_path.max(name.len() as u64 + separator + below.longest_path);
        for (value, limit, unit) in [
            (self.entries, MAX_TREE_ENTRIES, "entries"),
            (self.bytes, MAX_TREE_BYTES, "bytes"),
            (self.depth, MAX_DEPTH as u64, "levels"),
            (self.longest_path, MAX_PATH_BYTES as u64, "bytes in a path"),
        ] {
            if value > limit {
                return Err(Error::Limit(format!(
                    "the tree passes the limit of {limit} {unit} at \"{}\"",
                    escape(name)
                )));
            }
        }
        Ok(())
    }
}

/// A source of tree nodes. Every source has the empty node.
pub trait Nodes {
    fn node(&self, digest: Digest) -> Result<Node>;
}

/// Holds nodes in memory that are not in a store yet.
#[derive(Debug, Default)]
pub struct MemoryNodes(HashMap<Digest, Node>);

impl MemoryNodes {
    pub fn insert(&mut self, node: Node) -> Digest {
        let digest = node.digest();
        self.0.insert(digest, node);
        digest
    }
}

impl Nodes for MemoryNodes {
    fn node(&self, digest: Digest) -> Result<Node> {
        match self.0.get(&digest) {
            Some(node) => Ok(node.clone()),
            None if digest == Node::empty_digest() => Ok(Node::default()),
            None => Err(Error::Missing(digest)),
        }
    }
}

/// Returns the entry at `path` in the tree `root`. Symlinks are not followed.
pub fn lookup(nodes: &impl Nodes, root: Digest, path: &TreePath) -> Result<Option<Item>> {
    let mut item = Item::directory(root);
    for name in path.names() {
        if !item.is_directory() {
            return Ok(None);
        }
        match nodes.node(item.digest)?.entries().get(name) {
            Some(child) => item = *child,
            None => return Ok(None),
        }
    }
    Ok(Some(item))
}
