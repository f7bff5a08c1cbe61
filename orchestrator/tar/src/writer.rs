//! Writes archives in the pax format, from memory or from a filesystem.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use rustix::buffer::spare_capacity;
use rustix::fs::{lgetxattr, llistxattr, major, minor};
use tar::{Builder, EntryType, Header};

/// Linux's limit on the value of an extended attribute, and on the list of their names.
const MAX_XATTR_BYTES: usize = 64 << 10;

pub type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

#[derive(Debug, Clone, Default)]
pub struct Attributes {
    /// The permissions, with the setuid, setgid and sticky bits.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    /// Seconds since 1970, and nanoseconds.
    pub mtime: (i64, u32),
    pub xattrs: Xattrs,
}

pub enum NewEntry<'a> {
    File { size: u64, content: &'a mut dyn Read },
    HardLink(&'a [u8]),
    Symlink(&'a [u8]),
    Directory,
    CharacterDevice { major: u32, minor: u32 },
    BlockDevice { major: u32, minor: u32 },
    Fifo,
}

pub struct Writer<W: Write> {
    archive: Builder<W>,
    /// The first path of each hard-linked file, by device and inode.
    links: HashMap<(u64, u64), Vec<u8>>,
}

impl Attributes {
    /// Attributes of root's, dated 1970.
    pub fn with_mode(mode: u16) -> Self {
        Self { mode, ..Self::default() }
    }

    /// Reads a file's attributes, except those that overlayfs keeps for itself.
    pub fn of(path: &Path, metadata: &Metadata) -> Self {
        let mut names = Vec::with_capacity(MAX_XATTR_BYTES);
        let _ = llistxattr(path, spare_capacity(&mut names));
        let names = names.split(|&byte| byte == 0);
        let xattrs = names
            .filter(|name| !name.is_empty() && !name.starts_with(b"trusted.overlay."))
            .filter_map(|name| Some((name.to_vec(), read_xattr(path, name)?)));
        Self {
            mode: (metadata.mode() & 0o7777) as u16,
            uid: metadata.uid(),
            gid: metadata.gid(),
            mtime: (metadata.mtime(), metadata.mtime_nsec() as u32),
            xattrs: xattrs.collect(),
        }
    }
}

/// Reads an extended attribute, without following a symlink.
pub fn read_xattr(path: &Path, name: &[u8]) -> Option<Vec<u8>> {
    let mut value = Vec::with_capacity(MAX_XATTR_BYTES);
    lgetxattr(path, name, spare_capacity(&mut value)).ok()?;
    Some(value)
}

impl<W: Write> Writer<W> {
    pub fn new(target: W) -> Self {
        Self { archive: Builder::new(target), links: HashMap::new() }
    }

    pub fn append(
        &mut self,
        path: &[u8],
        entry: NewEntry<'_>,
        attributes: &Attributes,
    ) -> io::Result<()> {
        let (mut header, mut records) = (Header::new_ustar(), Vec::<(String, Vec<u8>)>::new());
        let mut set_name =
            |field: &mut [u8; 100], key: &str, name: &[u8]| match field.get_mut(..name.len()) {
                Some(field) => field.copy_from_slice(name),
                None => records.push((key.into(), name.into())),
            };
        set_name(&mut header.as_old_mut().name, "path", path);
        if let NewEntry::HardLink(target) | NewEntry::Symlink(target) = entry {
            set_name(&mut header.as_old_mut().linkname, "linkpath", target);
        }
        let (seconds, nanos) = (attributes.mtime.0.max(0), attributes.mtime.1);
        records
            .extend((nanos > 0).then(|| ("mtime".into(), format!("{seconds}.{nanos:09}").into())));
        records.extend(attributes.xattrs.iter().filter_map(|(name, value)| {
            Some((format!("SCHILY.xattr.{}", str::from_utf8(name).ok()?), value.clone()))
        }));
        self.archive.append_pax_extensions(
            records.iter().map(|(key, value)| (key.as_str(), value.as_slice())),
        )?;

        let mut nothing = io::empty();
        let (kind, size, content, (major, minor)): (_, _, &mut dyn Read, _) = match entry {
            NewEntry::File { size, content } => (EntryType::Regular, size, content, (0, 0)),
            NewEntry::HardLink(_) => (EntryType::Link, 0, &mut nothing, (0, 0)),
            NewEntry::Symlink(_) => (EntryType::Symlink, 0, &mut nothing, (0, 0)),
            NewEntry::Directory => (EntryType::Directory, 0, &mut nothing, (0, 0)),
            NewEntry::Fifo => (EntryType::Fifo, 0, &mut nothing, (0, 0)),
            NewEntry::CharacterDevice { major, minor } => {
                (EntryType::Char, 0, &mut nothing, (major, minor))
            }
            NewEntry::BlockDevice { major, minor } => {
                (EntryType::Block, 0, &mut nothing, (major, minor))
            }
        };
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(attributes.mode.into());
        header.set_uid(attributes.uid.into());
        header.set_gid(attributes.gid.into());
        header.set_mtime(seconds.cast_unsigned());
        header.set_device_major(major)?;
        header.set_device_minor(minor)?;
        header.set_cksum();
        let mut content = content.take(size);
        self.archive.append(&header, &mut content)?;
        match content.limit() {
            0 => Ok(()),
            _ => Err(io::Error::other("it shrank while it was read")),
        }
    }

    /// Adds whatever is at `source`, but not a directory's contents. A socket is left out.
    pub fn append_from(
        &mut self,
        (source, metadata): (&Path, &Metadata),
        path: &[u8],
        attributes: &Attributes,
    ) -> io::Result<()> {
        let kind = metadata.file_type();
        let (major, minor) = (major(metadata.rdev()), minor(metadata.rdev()));
        if kind.is_file() && metadata.nlink() > 1 {
            let first = self.links.entry((metadata.dev(), metadata.ino())).or_insert(path.into());
            if first != path {
                let first = first.clone();
                return self.append(path, NewEntry::HardLink(&first), attributes);
            }
        }
        let (mut file, target);
        let entry = if kind.is_file() {
            file = File::open(source)?;
            NewEntry::File { size: metadata.len(), content: &mut file }
        } else if kind.is_symlink() {
            target = fs::read_link(source)?.into_os_string().into_vec();
            NewEntry::Symlink(&target)
        } else if kind.is_dir() {
            NewEntry::Directory
        } else if kind.is_fifo() {
            NewEntry::Fifo
        } else if kind.is_char_device() {
            NewEntry::CharacterDevice { major, minor }
        } else if kind.is_block_device() {
            NewEntry::BlockDevice { major, minor }
        } else {
            return Ok(());
        };
        self.append(path, entry, attributes)
    }

    /// Adds an empty file. OCI layers mark deletions with these.
    pub fn append_marker(&mut self, path: &Path) -> io::Result<()> {
        let empty = NewEntry::File { size: 0, content: &mut io::empty() };
        self.append(path.as_os_str().as_bytes(), empty, &Attributes::default())
    }

    /// Writes the end marker.
    pub fn finish(self) -> io::Result<()> {
        self.archive.into_inner()?.flush()
    }
}

/// The size of an archive without entries, which is only its end marker.
pub const EMPTY_ARCHIVE_BYTES: u64 = 1024;
