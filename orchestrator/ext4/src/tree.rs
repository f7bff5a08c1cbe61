//! Writes a tree of plain files as an image, without ever holding the whole tree in memory: a few
//! stored directories can stand for millions of entries. One walk measures it, and a second writes it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use hotcell_protocol::limits::MAX_FILE_BYTES;

use crate::disk::{
    self, BLOCK_BYTES, FIRST_FREE_INODE, FileType, INLINE_TARGET_BYTES, INODE_BYTES, InodeRecord,
    Layout, ROOT_INODE, Run, Storage,
};
use crate::inode::{Attributes, Device, Time};
use crate::invalid;
use crate::plan::CountingWriter;

const BUFFER_BYTES: usize = 1 << 20;

pub type Entries<C> = BTreeMap<Vec<u8>, Entry<C>>;

/// Every entry belongs to the workspace's owner. `C` identifies a content or a directory in a
/// [`Source`].
pub struct Entry<C> {
    pub kind: EntryKind<C>,
    /// In seconds since 1970. By default, the time of the image.
    pub time: Option<u64>,
}

pub enum EntryKind<C> {
    Directory(Entries<C>),
    /// A directory that is listed from the [`Source`] only when the walk reaches it.
    StoredDirectory(C),
    File {
        executable: bool,
        size: u64,
        content: C,
    },
    /// A file whose content is already in memory.
    Bytes(Vec<u8>),
    Symlink {
        size: u64,
        content: C,
    },
    /// An overlayfs whiteout, which hides a name of the drive below.
    Whiteout,
}

/// Where stored directories and contents come from. It must give the same answer each time.
pub trait Source<C> {
    type Error: From<io::Error>;

    fn list(&self, directory: &C) -> Result<Entries<C>, Self::Error>;
    fn copy(&self, content: &C, target: &mut dyn Write) -> Result<(), Self::Error>;
}

impl<C> From<EntryKind<C>> for Entry<C> {
    fn from(kind: EntryKind<C>) -> Self {
        Self { kind, time: None }
    }
}

impl<C> EntryKind<C> {
    fn file_type(&self) -> FileType {
        match self {
            Self::Directory(_) | Self::StoredDirectory(_) => FileType::Directory,
            Self::File { .. } | Self::Bytes(_) => FileType::Regular,
            Self::Symlink { .. } => FileType::Symlink,
            Self::Whiteout => FileType::CharacterDevice,
        }
    }

    fn mode(&self) -> u16 {
        match self {
            Self::File { executable: false, .. } | Self::Bytes(_) => 0o644,
            Self::Symlink { .. } => 0o777,
            Self::Whiteout => 0,
            _ => 0o755,
        }
    }

    /// Zero for a directory, whose size comes from its listing.
    fn size(&self) -> u64 {
        match self {
            Self::File { size, .. } | Self::Symlink { size, .. } => *size,
            Self::Bytes(bytes) => bytes.len() as u64,
            _ => 0,
        }
    }

    fn data_blocks(&self) -> u64 {
        match self {
            Self::Symlink { size: ..=INLINE_TARGET_BYTES, .. } => 0,
            _ => self.size().div_ceil(BLOCK_BYTES),
        }
    }
}

/// A tree whose image has been measured, and is yet to be written.
pub struct TreePlan<'a, C, S> {
    root: &'a Entry<C>,
    source: &'a S,
    layout: Layout,
}

/// One directory, as a walk meets it. Its entries have consecutive inodes.
struct Visit<'a, C> {
    directory: &'a Entry<C>,
    number: u64,
    entries: &'a Entries<C>,
    first_number: u64,
    listing: Vec<u8>,
}

impl<'a, C, S: Source<C>> TreePlan<'a, C, S> {
    pub fn new(root: &'a Entry<C>, source: &'a S) -> Result<Self, S::Error> {
        let (mut next_number, mut blocks) = (FIRST_FREE_INODE, 0);
        walk(source, root, [ROOT_INODE; 2], &mut next_number, &mut |visit| {
            let kinds = || visit.entries.values().map(|entry| &entry.kind);
            if kinds().any(|kind| kind.size() > MAX_FILE_BYTES) {
                return Err(invalid("a file is too large for a drive").into());
            }
            let runs = kinds().map(EntryKind::data_blocks);
            let runs = runs.chain([visit.listing.len() as u64 / BLOCK_BYTES]);
            blocks += runs.map(|data_blocks| Run { start: 0, data_blocks }.blocks()).sum::<u64>();
            Ok(())
        })?;
        let layout = Layout::new(next_number - 1, blocks);
        if layout.total_blocks() > u32::MAX.into() {
            return Err(invalid("the files are too large for a drive").into());
        }
        Ok(Self { root, source, layout })
    }

    /// The size of the image.
    pub fn bytes(&self) -> u64 {
        self.layout.total_blocks() * BLOCK_BYTES
    }

    /// `file` must be empty. `time` is in seconds since 1970, and `owner` is a uid and a gid.
    pub fn write(
        &self,
        mut file: &File,
        uuid: [u8; 16],
        time: u64,
        owner: (u32, u32),
    ) -> Result<(), S::Error> {
        file.set_len(self.bytes())?;
        let bytes = file.seek(SeekFrom::Start(self.layout.first_data_block() * BLOCK_BYTES))?;
        let mut writer = Writer {
            file,
            data: CountingWriter { target: BufWriter::with_capacity(BUFFER_BYTES, file), bytes },
            tables: self.layout.first_table_block() * BLOCK_BYTES,
            time,
            owner,
            directories: Vec::new(),
        };
        let mut next_number = FIRST_FREE_INODE;
        walk(self.source, self.root, [ROOT_INODE; 2], &mut next_number, &mut |visit| {
            writer.add_directory(visit, self.source)
        })?;
        writer.data.flush()?;
        file.rewind()?;
        let (directories, time) = (writer.directories.into_iter(), Duration::from_secs(time));
        Ok(self.layout.write_head(&mut file, directories, uuid, time)?)
    }
}

/// Visits a directory, and then each directory in it.
fn walk<C, S: Source<C>>(
    source: &S,
    directory: &Entry<C>,
    [number, parent]: [u64; 2],
    next_number: &mut u64,
    visit: &mut impl FnMut(Visit<'_, C>) -> Result<(), S::Error>,
) -> Result<(), S::Error> {
    let listed;
    let entries = match &directory.kind {
        EntryKind::Directory(entries) => entries,
        EntryKind::StoredDirectory(name) => {
            listed = source.list(name)?;
            &listed
        }
        _ => return Ok(()),
    };
    let first_number = *next_number;
    *next_number += entries.len() as u64;
    let own = [(b".".as_slice(), number), (b"..", parent)];
    let children = entries.iter().zip(first_number..);
    let listing = disk::directory(
        own.map(|(name, number)| (name, number, FileType::Directory)).into_iter().chain(
            children.map(|((name, entry), number)| (&name[..], number, entry.kind.file_type())),
        ),
    );
    visit(Visit { directory, number, entries, first_number, listing })?;
    entries
        .values()
        .zip(first_number..)
        .try_for_each(|(entry, child)| walk(source, entry, [child, number], next_number, visit))
}

/// Appends to the data, and puts each inode in its place in the tables.
struct Writer<'a> {
    file: &'a File,
    data: CountingWriter<BufWriter<&'a File>>,
    /// The offset of the first inode.
    tables: u64,
    time: u64,
    owner: (u32, u32),
    directories: Vec<u64>,
}

impl Writer<'_> {
    fn add_directory<C, S: Source<C>>(
        &mut self,
        Visit { directory, number, entries, first_number, listing }: Visit<'_, C>,
        source: &S,
    ) -> Result<(), S::Error> {
        let size = listing.len() as u64;
        let run = self.append(size, |target| target.write_all(&listing))?;
        let is_directory = |entry: &&Entry<C>| entry.kind.file_type() == FileType::Directory;
        let links = 2 + entries.values().filter(is_directory).count() as u64;
        self.put_inodes(number, &self.inode(directory, size, links, Storage::Blocks(run)))?;
        self.directories.push(number);

        let (mut inodes, mut first_number) = (Vec::new(), first_number);
        for entry in entries.values() {
            inodes.extend(self.add_leaf(entry, source)?);
            if inodes.len() >= BUFFER_BYTES {
                self.put_inodes(first_number, &inodes)?;
                first_number += inodes.drain(..).len() as u64 / INODE_BYTES;
            }
        }
        Ok(self.put_inodes(first_number, &inodes)?)
    }

    /// Writes an entry's data, and returns its encoded inode. A directory's stays blank until the
    /// walk visits it.
    fn add_leaf<C, S: Source<C>>(
        &mut self,
        entry: &Entry<C>,
        source: &S,
    ) -> Result<Vec<u8>, S::Error> {
        let (size, mut inline) = (entry.kind.size(), Vec::new());
        let storage = match &entry.kind {
            EntryKind::Directory(_) | EntryKind::StoredDirectory(_) => {
                return Ok(vec![0; INODE_BYTES as usize]);
            }
            EntryKind::Whiteout => Storage::Device(Device::default()),
            EntryKind::Symlink { content, .. } if entry.kind.data_blocks() == 0 => {
                source.copy(content, &mut inline)?;
                if inline.len() as u64 != size {
                    return Err(invalid("a symlink has another size").into());
                }
                Storage::Inline(&inline)
            }
            EntryKind::File { content, .. } | EntryKind::Symlink { content, .. } => {
                Storage::Blocks(self.append(size, |target| source.copy(content, target))?)
            }
            EntryKind::Bytes(bytes) => {
                Storage::Blocks(self.append(size, |target| target.write_all(bytes))?)
            }
        };
        Ok(self.inode(entry, size, 1, storage))
    }

    fn append<E: From<io::Error>>(
        &mut self,
        size: u64,
        write: impl FnOnce(&mut dyn Write) -> Result<(), E>,
    ) -> Result<Run, E> {
        let run =
            Run { start: self.data.bytes / BLOCK_BYTES, data_blocks: size.div_ceil(BLOCK_BYTES) };
        if size > 0 {
            self.data.write_all(&run.extent_block().unwrap_or_default())?;
            let start = self.data.bytes;
            write(&mut self.data)?;
            if self.data.bytes - start != size {
                return Err(invalid("a file has another size than its entry").into());
            }
            self.data.pad_to((run.start + run.blocks()) * BLOCK_BYTES)?;
        }
        Ok(run)
    }

    fn inode<C>(&self, entry: &Entry<C>, size: u64, links: u64, storage: Storage<'_>) -> Vec<u8> {
        let (mode, (uid, gid)) = (entry.kind.mode(), self.owner);
        let record = InodeRecord {
            file_type: entry.kind.file_type(),
            attributes: &Attributes { mode, uid, gid, ..Attributes::default() },
            time: Time { seconds: entry.time.unwrap_or(self.time).cast_signed(), nanos: 0 },
            size,
            links,
            storage,
            xattr_block: None,
        };
        record.encode()
    }

    fn put_inodes(&self, first_number: u64, inodes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(inodes, self.tables + (first_number - 1) * INODE_BYTES)
    }
}
