//! Gives each inode its number and its blocks, and writes them in that order.

use std::io::{self, Read, Write};
use std::time::Duration;

use hotcell_protocol::limits::MAX_FILE_BYTES;

use crate::disk::{
    self, BLOCK_BYTES, FIRST_FREE_INODE, INLINE_TARGET_BYTES, INODE_BYTES, InodeRecord, Layout,
    MAX_LINKS, ROOT_INODE, Run, Storage,
};
use crate::inode::{Inode, Kind, ROOT, Time};
use crate::invalid;

/// An image whose size is known, and which is yet to be written.
pub struct Plan<'a, C> {
    inodes: &'a [Inode<C>],
    allocations: Vec<Allocation>,
    layout: Layout,
}

#[derive(Clone, Copy, Default)]
struct Allocation {
    /// Zero for an inode that no name leads to.
    links: u64,
    parent: usize,
    number: u64,
    size: u64,
    /// Counted from the first data block. A block of extended attributes follows the data.
    start: u64,
    data_blocks: u64,
}

impl<'a, C> Plan<'a, C> {
    /// Inodes that no name leads to are left out. The others keep their order.
    pub fn new(inodes: &'a [Inode<C>]) -> io::Result<Self> {
        let mut allocations = count_links(inodes)?;
        let numbers = [ROOT_INODE].into_iter().chain(FIRST_FREE_INODE..);
        let (mut last_number, mut blocks) = (ROOT_INODE, 0);
        for (allocation, number) in
            allocations.iter_mut().filter(|allocation| allocation.links > 0).zip(numbers)
        {
            (allocation.number, last_number) = (number, number);
        }
        for (index, inode) in inodes.iter().enumerate() {
            if allocations[index].links == 0 {
                continue;
            }
            let size = match inode.kind {
                Kind::Directory(_) => listing(inodes, &allocations, index).len() as u64,
                Kind::File { size, .. } | Kind::Symlink { size, .. } => size,
                _ => 0,
            };
            if size > MAX_FILE_BYTES {
                return Err(invalid("a file is too large for a drive"));
            }
            let inline = matches!(inode.kind, Kind::Symlink { .. }) && size <= INLINE_TARGET_BYTES;
            let data_blocks = if inline { 0 } else { size.div_ceil(BLOCK_BYTES) };
            allocations[index] =
                Allocation { size, start: blocks, data_blocks, ..allocations[index] };
            blocks += Run { start: blocks, data_blocks }.blocks();
            blocks += u64::from(inode.attributes.xattrs.block().is_some());
        }
        let layout = Layout::new(last_number.max(FIRST_FREE_INODE - 1), blocks);
        if layout.total_blocks() > u32::MAX.into() {
            return Err(invalid("the files are too large for a drive"));
        }
        Ok(Self { inodes, allocations, layout })
    }

    /// The size of the image.
    pub fn bytes(&self) -> u64 {
        self.layout.total_blocks() * BLOCK_BYTES
    }

    /// How many inodes the image holds.
    pub fn inodes(&self) -> u64 {
        self.used().count() as u64
    }

    /// Writes the image without its trailing zeros, so the caller must extend it to
    /// [`Plan::bytes`]. `fetch` writes the content of one file.
    pub fn write<E: From<io::Error>>(
        &self,
        target: impl Write,
        uuid: [u8; 16],
        time: Duration,
        mut fetch: impl FnMut(&C, &mut dyn Write) -> Result<(), E>,
    ) -> Result<(), E> {
        let target = &mut CountingWriter { target, bytes: 0 };
        let directories = self.used().filter(|(_, inode, ..)| inode.children().is_some());
        self.layout.write_head(
            target,
            directories.map(|(.., allocation, _)| allocation.number),
            uuid,
            time,
        )?;

        let time = Time { seconds: time.as_secs() as i64, nanos: time.subsec_nanos() };
        let tables_start = target.bytes;
        for (_, inode, allocation, run) in self.used() {
            let mut inline = Vec::new();
            let storage = match &inode.kind {
                Kind::Symlink { content, size } if run.data_blocks == 0 => {
                    fetch(content, &mut inline)?;
                    if inline.len() as u64 != *size {
                        return Err(invalid("a symlink has another size").into());
                    }
                    Storage::Inline(&inline)
                }
                Kind::CharacterDevice(device) | Kind::BlockDevice(device) => {
                    Storage::Device(*device)
                }
                Kind::Fifo => Storage::Inline(&[]),
                _ => Storage::Blocks(run),
            };
            let record = InodeRecord {
                file_type: inode.file_type(),
                attributes: &inode.attributes,
                time: inode.attributes.time.unwrap_or(time),
                size: allocation.size,
                links: allocation.links,
                storage,
                xattr_block: inode.attributes.xattrs.block().map(|_| run.start + run.blocks()),
            };
            target.pad_to(tables_start + (allocation.number - 1) * INODE_BYTES)?;
            target.write_all(&record.encode())?;
        }

        for (index, inode, allocation, run) in self.used() {
            if run.data_blocks > 0 {
                target.pad_to(run.start * BLOCK_BYTES)?;
                target.write_all(&run.extent_block().unwrap_or_default())?;
                let start = target.bytes;
                match &inode.kind {
                    Kind::File { content, .. } | Kind::Symlink { content, .. } => {
                        fetch(content, target)?;
                    }
                    _ => target.write_all(&listing(self.inodes, &self.allocations, index))?,
                }
                if target.bytes - start != allocation.size {
                    return Err(invalid("a file has another size than its entry").into());
                }
            }
            if let Some(block) = inode.attributes.xattrs.block() {
                target.pad_to((run.start + run.blocks()) * BLOCK_BYTES)?;
                target.write_all(block)?;
            }
        }
        Ok(())
    }

    fn used(&self) -> impl Iterator<Item = (usize, &Inode<C>, &Allocation, Run)> {
        let first = self.layout.first_data_block();
        let used =
            self.allocations.iter().enumerate().filter(|(_, allocation)| allocation.links > 0);
        used.map(move |(index, allocation)| {
            let run = Run { start: first + allocation.start, data_blocks: allocation.data_blocks };
            (index, &self.inodes[index], allocation, run)
        })
    }
}

fn count_links<C>(inodes: &[Inode<C>]) -> io::Result<Vec<Allocation>> {
    let root = inodes.get(ROOT).and_then(Inode::children);
    let mut pending = vec![(ROOT, root.ok_or_else(|| invalid("the root is no directory"))?)];
    let mut allocations = vec![Allocation::default(); inodes.len()];
    allocations[ROOT].links = 2;
    while let Some((parent, children)) = pending.pop() {
        for &child in children.values() {
            allocations[child].links += 1;
            if let Some(children) = inodes[child].children() {
                if allocations[child].links > 1 {
                    return Err(invalid("a directory has two names"));
                }
                // A directory's `.` links to itself, and its `..` to its parent.
                allocations[child].links += 1;
                allocations[parent].links += 1;
                allocations[child].parent = parent;
                pending.push((child, children));
            } else if allocations[child].links > MAX_LINKS {
                return Err(invalid("a file passes the limit of 65000 hard links"));
            }
        }
    }
    Ok(allocations)
}

fn listing<C>(inodes: &[Inode<C>], allocations: &[Allocation], index: usize) -> Vec<u8> {
    let own = [(b".".as_slice(), index), (b"..", allocations[index].parent)];
    let children = inodes[index].children().into_iter().flatten();
    let entries = own.into_iter().chain(children.map(|(name, &child)| (name.as_slice(), child)));
    disk::directory(
        entries.map(|(name, at)| (name, allocations[at].number, inodes[at].file_type())),
    )
}

pub(crate) struct CountingWriter<W> {
    pub target: W,
    pub bytes: u64,
}

impl<W: Write> CountingWriter<W> {
    pub fn pad_to(&mut self, offset: u64) -> io::Result<()> {
        io::copy(&mut io::repeat(0).take(offset - self.bytes), self).map(drop)
    }
}

impl<W: Write> Write for CountingWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.target.write(bytes)?;
        self.bytes += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.target.flush()
    }
}
