//! The on-disk structures of a read-only ext4 image, as the kernel's ext4 documentation gives them.
//!
//! All metadata lies at the start (`flex_bg`) and there are no backups (`sparse_super2`), so the
//! data is one unbroken run and every file is contiguous:
//!
//! ```text
//! superblock | group descriptors | block bitmaps | inode bitmaps | inode tables | data
//! ```

use std::io::{self, Write};
use std::time::Duration;

use crate::inode::{Attributes, Device, Time};

pub const BLOCK_BYTES: u64 = 4096;
pub const INODE_BYTES: u64 = 256;
pub const ROOT_INODE: u64 = 2;
pub const FIRST_FREE_INODE: u64 = 11;
/// Up to this length, a symlink's target lies in its inode.
pub const INLINE_TARGET_BYTES: u64 = 59;
/// One bitmap block covers a group.
pub const GROUP_SIZE: u64 = BLOCK_BYTES * 8;
pub const DESCRIPTOR_BYTES: u64 = 32;
pub const SUPERBLOCK_OFFSET: usize = 1024;
const BLOCKS_PER_EXTENT: u64 = 32_768;
const EXTENTS_IN_INODE: u64 = 4;
pub const MAX_LINKS: u64 = 65_000;

/// The bytes of an on-disk structure, with little-endian access to fields by their offsets.
pub struct Record(pub Vec<u8>);

impl Record {
    pub fn new(bytes: u64) -> Self {
        Self(vec![0; bytes as usize])
    }

    pub fn bytes(&mut self, offset: usize, value: &[u8]) -> &mut Self {
        self.0[offset..offset + value.len()].copy_from_slice(value);
        self
    }

    pub fn u16(&mut self, offset: usize, value: u64) -> &mut Self {
        self.bytes(offset, &value.to_le_bytes()[..2])
    }

    pub fn u32(&mut self, offset: usize, value: u64) -> &mut Self {
        self.bytes(offset, &value.to_le_bytes()[..4])
    }

    pub fn get_u16(&self, offset: usize) -> u64 {
        u64::from(self.0[offset]) | (u64::from(self.0[offset + 1]) << 8)
    }

    pub fn get_u32(&self, offset: usize) -> u64 {
        self.get_u16(offset) | (self.get_u16(offset + 2) << 16)
    }
}

pub struct Layout {
    groups: u64,
    inodes_per_group: u64,
    used_inodes: u64,
    data_blocks: u64,
}

impl Layout {
    pub fn new(used_inodes: u64, data_blocks: u64) -> Self {
        let mut groups = used_inodes.max(data_blocks).div_ceil(GROUP_SIZE);
        loop {
            let inodes_per_group =
                used_inodes.div_ceil(groups).next_multiple_of(BLOCK_BYTES / INODE_BYTES);
            let layout = Self { groups, inodes_per_group, used_inodes, data_blocks };
            if layout.used_blocks() <= groups * GROUP_SIZE {
                return layout;
            }
            groups += 1;
        }
    }

    pub fn first_data_block(&self) -> u64 {
        self.first_table_block() + self.groups * self.table_blocks()
    }

    /// With many inodes, there can be more groups than the data fills. The rest of the image is
    /// then a hole.
    pub fn total_blocks(&self) -> u64 {
        self.used_blocks().max((self.groups - 1) * GROUP_SIZE + 1)
    }

    pub fn unused_inodes(&self) -> u64 {
        self.groups * self.inodes_per_group - self.used_inodes
    }

    /// Writes everything before the inode tables. `directories` gives the inode numbers of all
    /// directories.
    pub fn write_head(
        &self,
        target: &mut impl Write,
        directories: impl Iterator<Item = u64>,
        uuid: [u8; 16],
        time: Duration,
    ) -> io::Result<()> {
        let mut head = Record::new(self.first_bitmap_block() * BLOCK_BYTES);
        head.bytes(SUPERBLOCK_OFFSET, &self.superblock(uuid, time).0);
        let mut directory_counts = vec![0; self.groups as usize];
        for inode in directories {
            directory_counts[((inode - 1) / self.inodes_per_group) as usize] += 1;
        }
        for (group, directories) in (0..).zip(directory_counts) {
            let (blocks, inodes) = (self.blocks_of(group), self.inodes_of(group));
            let at = (BLOCK_BYTES + group * DESCRIPTOR_BYTES) as usize;
            head.u32(at, self.first_bitmap_block() + group)
                .u32(at + 0x4, self.first_bitmap_block() + self.groups + group)
                .u32(at + 0x8, self.first_table_block() + group * self.table_blocks())
                .u16(at + 0xc, blocks.existing - blocks.used)
                .u16(at + 0xe, inodes.existing - inodes.used)
                .u16(at + 0x10, directories);
        }
        target.write_all(&head.0)?;
        let blocks = (0..self.groups).map(|group| self.blocks_of(group));
        let inodes = (0..self.groups).map(|group| self.inodes_of(group));
        blocks.chain(inodes).try_for_each(|usage| target.write_all(&usage.bitmap()))
    }

    fn superblock(&self, uuid: [u8; 16], time: Duration) -> Record {
        let mut superblock = Record::new(1024);
        superblock
            .u32(0x00, self.groups * self.inodes_per_group)
            .u32(0x04, self.total_blocks())
            .u32(0x0c, self.total_blocks() - self.used_blocks())
            .u32(0x10, self.unused_inodes())
            .u32(0x18, 2) // Blocks of 2^(10 + 2) bytes,
            .u32(0x1c, 2) // and clusters of the same.
            .u32(0x20, GROUP_SIZE)
            .u32(0x24, GROUP_SIZE)
            .u32(0x28, self.inodes_per_group)
            .u32(0x30, time.as_secs())
            .u16(0x36, 0xffff) // No check after so many mounts.
            .u16(0x38, 0xef53) // The magic number.
            .u16(0x3a, 1) // Cleanly unmounted.
            .u16(0x3c, 1) // Continue after an error.
            .u32(0x40, time.as_secs())
            .u32(0x4c, 1) // The revision with variable inode sizes.
            .u32(0x54, FIRST_FREE_INODE)
            .u16(0x58, INODE_BYTES)
            .u32(0x5c, 0x208) // ext_attr, sparse_super2
            .u32(0x60, 0x242) // filetype, extent, flex_bg
            .u32(0x64, 0x6b) // sparse_super, large_file, huge_file, dir_nlink, extra_isize
            .bytes(0x68, &uuid)
            .u16(0x15c, 32) // The least and the wanted
            .u16(0x15e, 32) // size of an inode's extra fields.
            .u32(0x160, 1); // Signed directory hashes.
        superblock
    }

    fn first_bitmap_block(&self) -> u64 {
        1 + (self.groups * DESCRIPTOR_BYTES).div_ceil(BLOCK_BYTES)
    }

    pub fn first_table_block(&self) -> u64 {
        self.first_bitmap_block() + 2 * self.groups
    }

    fn table_blocks(&self) -> u64 {
        self.inodes_per_group * INODE_BYTES / BLOCK_BYTES
    }

    fn used_blocks(&self) -> u64 {
        self.first_data_block() + self.data_blocks
    }

    fn blocks_of(&self, group: u64) -> GroupUsage {
        let within = |total: u64| total.saturating_sub(group * GROUP_SIZE).min(GROUP_SIZE);
        GroupUsage { used: within(self.used_blocks()), existing: within(self.total_blocks()) }
    }

    fn inodes_of(&self, group: u64) -> GroupUsage {
        let existing = self.inodes_per_group;
        GroupUsage {
            used: self.used_inodes.saturating_sub(group * existing).min(existing),
            existing,
        }
    }
}

/// How many blocks or inodes a group has, and how many at its start are in use.
struct GroupUsage {
    used: u64,
    existing: u64,
}

impl GroupUsage {
    /// ext4 requires the bits past the group's end to be set too.
    fn bitmap(&self) -> Vec<u8> {
        let mut bitmap = vec![0xff; BLOCK_BYTES as usize];
        for bit in self.used..self.existing {
            bitmap[(bit / 8) as usize] &= !(1 << (bit % 8));
        }
        bitmap
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FileType {
    Regular = 1,
    Directory = 2,
    CharacterDevice = 3,
    BlockDevice = 4,
    Fifo = 5,
    Symlink = 7,
}

impl FileType {
    /// Decodes the type byte of a directory entry.
    pub fn from_code(code: u8) -> Option<Self> {
        use FileType::*;
        let all = [Regular, Directory, CharacterDevice, BlockDevice, Fifo, Symlink];
        all.into_iter().find(|kind| *kind as u8 == code)
    }

    fn mode(self) -> u64 {
        match self {
            Self::Fifo => 0o010_000,
            Self::CharacterDevice => 0o020_000,
            Self::Directory => 0o040_000,
            Self::BlockDevice => 0o060_000,
            Self::Regular => 0o100_000,
            Self::Symlink => 0o120_000,
        }
    }
}

/// The contiguous blocks of one inode. If its extents do not fit in the inode, a block of extents
/// comes before the data.
#[derive(Clone, Copy)]
pub struct Run {
    pub start: u64,
    pub data_blocks: u64,
}

impl Run {
    pub fn blocks(&self) -> u64 {
        self.data_blocks + u64::from(self.has_extent_block())
    }

    /// One block holds 340 extents, which is more than the largest file needs.
    pub fn extent_block(&self) -> Option<Vec<u8>> {
        self.has_extent_block().then(|| self.extents(BLOCK_BYTES).0)
    }

    fn has_extent_block(&self) -> bool {
        self.data_blocks > EXTENTS_IN_INODE * BLOCKS_PER_EXTENT
    }

    fn extents(&self, room: u64) -> Record {
        let count = self.data_blocks.div_ceil(BLOCKS_PER_EXTENT);
        let mut node = extent_node(room, count, 0);
        for index in 0..count {
            let (at, logical) = (12 + 12 * index as usize, index * BLOCKS_PER_EXTENT);
            node.u32(at, logical)
                .u16(at + 4, (self.data_blocks - logical).min(BLOCKS_PER_EXTENT))
                .u32(at + 8, self.start + u64::from(self.has_extent_block()) + logical);
        }
        node
    }

    fn root_node(&self) -> Record {
        const ROOM: u64 = 12 + 12 * EXTENTS_IN_INODE;
        if !self.has_extent_block() {
            return self.extents(ROOM);
        }
        let mut index = extent_node(ROOM, 1, 1);
        index.u32(16, self.start);
        index
    }
}

fn extent_node(room: u64, entries: u64, depth: u64) -> Record {
    let mut node = Record::new(room);
    node.u16(0, 0xf30a).u16(2, entries).u16(4, room / 12 - 1).u16(6, depth);
    node
}

pub enum Storage<'a> {
    Blocks(Run),
    Inline(&'a [u8]),
    Device(Device),
}

pub struct InodeRecord<'a> {
    pub file_type: FileType,
    pub attributes: &'a Attributes,
    pub time: Time,
    pub size: u64,
    pub links: u64,
    pub storage: Storage<'a>,
    pub xattr_block: Option<u64>,
}

impl InodeRecord<'_> {
    pub fn encode(&self) -> Vec<u8> {
        let (uid, gid) = (u64::from(self.attributes.uid), u64::from(self.attributes.gid));
        let mut inode = Record::new(INODE_BYTES);
        inode
            .u16(0x00, self.file_type.mode() | u64::from(self.attributes.mode & 0o7777))
            .u16(0x02, uid)
            .u32(0x04, self.size)
            .u16(0x18, gid)
            .u16(0x1a, if self.links > MAX_LINKS { 1 } else { self.links })
            .u32(0x68, self.xattr_block.unwrap_or(0))
            .u32(0x6c, self.size >> 32)
            .u16(0x78, uid >> 16)
            .u16(0x7a, gid >> 16)
            .u16(0x80, 32)
            .bytes(0xa0, self.attributes.xattrs.in_inode());
        // The seconds are signed 32-bit, and two bits beside the nanoseconds add multiples of 2^32.
        // e2fsck treats the value 3 there as an old kernel's bug, so the latest time is in 2310.
        let seconds = self.time.seconds.clamp(-(1 << 31), (5 << 31) - 1);
        let extra = (u64::from(self.time.nanos) << 2) | ((seconds + (1 << 31)) >> 32) as u64;
        for (seconds_at, extra_at) in [(0x08, 0x8c), (0x0c, 0x84), (0x10, 0x88), (0x90, 0x94)] {
            inode.u32(seconds_at, seconds as u64).u32(extra_at, extra);
        }
        let mut blocks = u64::from(self.xattr_block.is_some());
        match self.storage {
            Storage::Inline(bytes) => inode.bytes(0x28, bytes),
            Storage::Device(device) => match (u64::from(device.major), u64::from(device.minor)) {
                (major @ ..256, minor @ ..256) => inode.u32(0x28, (major << 8) | minor),
                (major, minor) => {
                    inode.u32(0x2c, (minor & 0xff) | (major << 8) | ((minor & !0xff) << 12))
                }
            },
            Storage::Blocks(run) => {
                blocks += run.blocks();
                inode.u32(0x20, 0x8_0000).bytes(0x28, &run.root_node().0) // It uses extents.
            }
        };
        inode.u32(0x1c, blocks * (BLOCK_BYTES / 512));
        inode.0
    }
}

/// The blocks of a linear directory.
pub fn directory<'a>(entries: impl Iterator<Item = (&'a [u8], u64, FileType)>) -> Vec<u8> {
    const BLOCK: usize = BLOCK_BYTES as usize;
    // The last entry of each block reaches to the block's end.
    fn close_block(blocks: &mut Record, last_entry: usize) {
        blocks.0.resize(blocks.0.len().next_multiple_of(BLOCK), 0);
        blocks.u16(last_entry + 4, (blocks.0.len() - last_entry) as u64);
    }
    let (mut blocks, mut at) = (Record::new(0), 0);
    for (name, inode, file_type) in entries {
        let length = 8 + name.len().next_multiple_of(4);
        if blocks.0.len() % BLOCK + length > BLOCK {
            close_block(&mut blocks, at);
        }
        at = blocks.0.len();
        blocks.0.resize(at + length, 0);
        blocks.u32(at, inode).u16(at + 4, length as u64);
        blocks.bytes(at + 6, &[name.len() as u8, file_type as u8]).bytes(at + 8, name);
    }
    close_block(&mut blocks, at);
    blocks.0
}
