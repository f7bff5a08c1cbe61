//! Removes entries from an image that [`TreePlan`](crate::TreePlan) wrote, in time proportional to
//! what is removed. Their names, inodes and contents are all zeroed. It relies on that writer's
//! layout, and cannot edit other ext4 images.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::disk::{
    self, BLOCK_BYTES, DESCRIPTOR_BYTES, FileType, GROUP_SIZE, INODE_BYTES, MAX_LINKS, ROOT_INODE,
    Record, SUPERBLOCK_OFFSET,
};
use crate::invalid;

/// The paths to remove, as a trie of their components. Each leaf is removed with everything below
/// it.
#[derive(Default)]
pub struct Removals(BTreeMap<Vec<u8>, Removals>);

impl Removals {
    /// No path may lie inside another.
    pub fn add<'a>(&mut self, names: impl Iterator<Item = &'a [u8]>) {
        names.fold(self, |parent, name| parent.0.entry(name.to_vec()).or_default());
    }

    /// Removes the paths, and gives the image a new UUID. `erase` must make a byte range of the
    /// file read as zeros. After an error, the image must be discarded.
    pub fn apply(
        &self,
        file: &File,
        uuid: [u8; 16],
        erase: impl FnMut(Range<u64>) -> io::Result<()>,
    ) -> io::Result<()> {
        let start = read(file, 0, BLOCK_BYTES + DESCRIPTOR_BYTES)?;
        let tables = start.get_u32(BLOCK_BYTES as usize + 0x8) * BLOCK_BYTES;
        let mut editor = Editor { file, head: read(file, 0, tables)?, erase };
        editor.remove_from(ROOT_INODE, self)?;
        editor.head.bytes(SUPERBLOCK_OFFSET + 0x68, &uuid);
        file.write_all_at(&editor.head.0, 0)
    }
}

struct Editor<'a, E> {
    file: &'a File,
    /// The superblock, the group descriptors and the bitmaps. The inode tables follow.
    head: Record,
    erase: E,
}

type Listing = Vec<(Vec<u8>, u64, FileType)>;

impl<E: FnMut(Range<u64>) -> io::Result<()>> Editor<'_, E> {
    fn remove_from(&mut self, directory: u64, removals: &Removals) -> io::Result<()> {
        let mut inode = self.inode(directory)?;
        let (listing, mut kept, mut found) = (self.list(&inode)?, Listing::new(), 0);
        let count = listing.len();
        for (name, number, file_type) in listing {
            let below = removals.0.get(&name);
            found += usize::from(below.is_some());
            match below {
                None => {}
                Some(below) if below.0.is_empty() => {
                    self.free(number, file_type)?;
                    continue;
                }
                Some(below) if file_type == FileType::Directory => {
                    self.remove_from(number, below)?;
                }
                Some(_) => return Err(invalid("a path to remove leads through a file")),
            }
            kept.push((name, number, file_type));
        }
        if found != removals.0.len() {
            return Err(invalid("a path to remove is not in the image"));
        } else if kept.len() == count {
            return Ok(());
        }
        let entries = kept.iter().map(|(name, number, kind)| (name.as_slice(), *number, *kind));
        let mut blocks = Record(disk::directory(entries));
        while (blocks.0.len() as u64) < inode.get_u32(0x04) {
            // One unused entry fills a block that is left over.
            blocks.0.extend(&Record::new(BLOCK_BYTES).u16(4, BLOCK_BYTES).0);
        }
        self.file.write_all_at(&blocks.0, blocks_of(&inode).start * BLOCK_BYTES)?;
        let links = kept.iter().filter(|(.., kind)| *kind == FileType::Directory).count() as u64;
        inode.u16(0x1a, if links > MAX_LINKS { 1 } else { links });
        self.file.write_all_at(&inode.0, self.offset_of(directory))
    }

    fn free(&mut self, number: u64, file_type: FileType) -> io::Result<()> {
        let inode = self.inode(number)?;
        let per_group = self.head.get_u32(SUPERBLOCK_OFFSET + 0x28);
        let descriptor = descriptor_of((number - 1) / per_group);
        if file_type == FileType::Directory {
            // The first two are `.` and `..`.
            for (_, child, file_type) in self.list(&inode)?.into_iter().skip(2) {
                self.free(child, file_type)?;
            }
            self.head.u16(descriptor + 0x10, self.head.get_u16(descriptor + 0x10) - 1);
        }
        self.mark_free(descriptor + 0x4, (number - 1) % per_group, descriptor + 0xe, 0x10);
        self.file.write_all_at(&Record::new(INODE_BYTES).0, self.offset_of(number))?;
        let blocks = blocks_of(&inode);
        for block in blocks.clone() {
            let descriptor = descriptor_of(block / GROUP_SIZE);
            self.mark_free(descriptor, block % GROUP_SIZE, descriptor + 0xc, 0x0c);
        }
        if blocks.is_empty() {
            return Ok(());
        }
        (self.erase)(blocks.start * BLOCK_BYTES..blocks.end * BLOCK_BYTES)
    }

    /// Clears `bit` in a bitmap, and increments the free counts. `bitmap`, `group_count` and
    /// `total_count` are the offsets of the fields with the bitmap's block, the group's count and
    /// the superblock's count.
    fn mark_free(&mut self, bitmap: usize, bit: u64, group_count: usize, total_count: usize) {
        let (head, total_count) = (&mut self.head, SUPERBLOCK_OFFSET + total_count);
        let byte = head.get_u32(bitmap) * BLOCK_BYTES + bit / 8;
        head.0[byte as usize] &= !(1 << (bit % 8));
        head.u16(group_count, head.get_u16(group_count) + 1);
        head.u32(total_count, head.get_u32(total_count) + 1);
    }

    /// No directory is large enough for a block of extents, so all its blocks are its listing.
    fn list(&self, directory: &Record) -> io::Result<Listing> {
        let start = blocks_of(directory).start * BLOCK_BYTES;
        let blocks = read(self.file, start, directory.get_u32(0x04))?;
        let (mut listing, mut at) = (Listing::new(), 0);
        while at < blocks.0.len() {
            let (number, length) = (blocks.get_u32(at), blocks.get_u16(at + 4));
            if number != 0 {
                let name = blocks.0[at + 8..][..blocks.0[at + 6].into()].to_vec();
                let file_type = FileType::from_code(blocks.0[at + 7]);
                listing.push((name, number, file_type.ok_or_else(damaged)?));
            } else if length == 0 {
                return Err(damaged());
            }
            at += length.max(8) as usize;
        }
        Ok(listing)
    }

    fn inode(&self, number: u64) -> io::Result<Record> {
        read(self.file, self.offset_of(number), INODE_BYTES)
    }

    fn offset_of(&self, inode: u64) -> u64 {
        self.head.0.len() as u64 + (inode - 1) * INODE_BYTES
    }
}

/// An inode's blocks are contiguous. They start at its first extent, or at its block of extents if
/// it has one.
fn blocks_of(inode: &Record) -> Range<u64> {
    let has_extent_block = inode.get_u16(0x28 + 6) > 0;
    let start = inode.get_u32(0x28 + if has_extent_block { 16 } else { 20 });
    start..start + inode.get_u32(0x1c) / (BLOCK_BYTES / 512)
}

fn descriptor_of(group: u64) -> usize {
    (BLOCK_BYTES + group * DESCRIPTOR_BYTES) as usize
}

fn read(file: &File, offset: u64, bytes: u64) -> io::Result<Record> {
    let mut record = Record::new(bytes);
    file.read_exact_at(&mut record.0, offset).map(|()| record)
}

fn damaged() -> io::Error {
    invalid("a directory of the image is damaged")
}
