//! Extended attributes. They all lie in the inode's spare bytes, or else all in one block.

use std::collections::BTreeMap;
use std::io;

use crate::disk::{BLOCK_BYTES, Record};
use crate::invalid;

const MAGIC: u64 = 0xea02_0000;
const SPARE_INODE_BYTES: usize = 96;
const INODE_HEADER_BYTES: usize = 4;
const BLOCK_HEADER_BYTES: usize = 32;
const ENTRY_BYTES: usize = 16;
const END_MARK_BYTES: usize = 4;

/// One inode's attributes, as they lie on the disk.
#[derive(Default)]
pub struct Xattrs(Box<[u8]>);

struct Xattr<'a> {
    namespace: u8,
    name: &'a [u8],
    value: Vec<u8>,
}

impl Xattrs {
    /// Whether Linux lets a file on ext4 have an attribute of this name.
    pub fn supports(name: &[u8]) -> bool {
        split(name).is_some()
    }

    /// Takes names and values as `setxattr` does.
    pub fn new(xattrs: &BTreeMap<Vec<u8>, Vec<u8>>) -> io::Result<Self> {
        if xattrs.is_empty() {
            return Ok(Self::default());
        }
        let mut list = Vec::new();
        for (name, value) in xattrs {
            let (namespace, name) =
                split(name).ok_or_else(|| invalid("ext4 has no such extended attribute"))?;
            let value = if name.is_empty() { acl(value) } else { Some(value.clone()) };
            let value = value.ok_or_else(|| invalid("its access control list is malformed"))?;
            list.push(Xattr { namespace, name, value });
        }
        // The kernel's search of a block relies on this order.
        list.sort_by_key(|xattr| (xattr.namespace, xattr.name.len(), xattr.name));
        let needed = END_MARK_BYTES
            + list.iter().map(|xattr| xattr.entry_bytes() + xattr.value_bytes()).sum::<usize>();
        let record = if INODE_HEADER_BYTES + needed <= SPARE_INODE_BYTES {
            encode(&list, INODE_HEADER_BYTES, INODE_HEADER_BYTES, SPARE_INODE_BYTES)
        } else if BLOCK_HEADER_BYTES + needed <= BLOCK_BYTES as usize {
            let mut block = encode(&list, BLOCK_HEADER_BYTES, 0, BLOCK_BYTES as usize);
            block.u32(4, 1).u32(8, 1); // One user, one block.
            block
        } else {
            return Err(invalid("its extended attributes pass the limit of 4 KiB"));
        };
        Ok(Self(record.0.into()))
    }

    /// The memory that these attributes take.
    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn in_inode(&self) -> &[u8] {
        if self.block().is_some() { &[] } else { &self.0 }
    }

    pub(crate) fn block(&self) -> Option<&[u8]> {
        (self.0.len() > SPARE_INODE_BYTES).then_some(&self.0)
    }
}

impl Xattr<'_> {
    fn entry_bytes(&self) -> usize {
        ENTRY_BYTES + self.name.len().next_multiple_of(4)
    }

    fn value_bytes(&self) -> usize {
        self.value.len().next_multiple_of(4)
    }

    fn hash(&self) -> u32 {
        let name = self.name.iter().fold(0u32, |hash, &byte| hash.rotate_left(5) ^ u32::from(byte));
        self.value.chunks(4).fold(name, |hash, word| {
            hash.rotate_left(16) ^ word.iter().rfold(0, |word, &byte| (word << 8) | u32::from(byte))
        })
    }
}

/// Entries grow up from `at`, and values down from `end`. Their offsets count from `origin`.
fn encode(list: &[Xattr<'_>], mut at: usize, origin: usize, mut end: usize) -> Record {
    let mut record = Record::new(end as u64);
    record.u32(0, MAGIC);
    for xattr in list {
        end -= xattr.value_bytes();
        record
            .bytes(at, &[xattr.name.len() as u8, xattr.namespace])
            .u16(at + 2, if xattr.value.is_empty() { 0 } else { (end - origin) as u64 })
            .u32(at + 8, xattr.value.len() as u64)
            .u32(at + 12, xattr.hash().into())
            .bytes(at + ENTRY_BYTES, xattr.name)
            .bytes(end, &xattr.value);
        at += xattr.entry_bytes();
    }
    record
}

/// Splits an attribute's name into ext4's number for its namespace and the rest. The rest is empty
/// only for access control lists.
fn split(name: &[u8]) -> Option<(u8, &[u8])> {
    match name {
        b"system.posix_acl_access" => Some((2, &[])),
        b"system.posix_acl_default" => Some((3, &[])),
        _ if name.len() > 255 || name.contains(&0) => None,
        _ => [(1, "user."), (4, "trusted."), (6, "security.")]
            .into_iter()
            .find_map(|(number, prefix)| Some((number, name.strip_prefix(prefix.as_bytes())?)))
            .filter(|(_, rest)| !rest.is_empty()),
    }
}

/// Converts an access control list to ext4's format, which has another version number and stores an
/// id only for named users and groups.
fn acl(value: &[u8]) -> Option<Vec<u8>> {
    let (entries, []) = value.strip_prefix(&[2, 0, 0, 0])?.as_chunks::<8>() else { return None };
    let mut disk = vec![1, 0, 0, 0];
    for entry in entries {
        disk.extend_from_slice(match entry {
            [0x02 | 0x08, 0, ..] => entry,
            [0x01 | 0x04 | 0x10 | 0x20, 0, ..] => &entry[..4],
            _ => return None,
        });
    }
    Some(disk)
}
