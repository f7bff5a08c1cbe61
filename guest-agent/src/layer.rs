//! Exports what a build step has changed in the root filesystem, as an OCI layer.
//!
//! The host applies the layers of all steps to one tree, which becomes an overlay layer above the
//! root image. So deletions are exported as overlayfs whiteouts, and opaque directories keep their
//! attribute.

use std::collections::HashMap;
use std::ffi::CString;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use rustix::fs::{lgetxattr, llistxattr, major, minor};
use tar::{Builder, EntryType, Header};

const OPAQUE: &str = "trusted.overlay.opaque";
const REDIRECT: &str = "trusted.overlay.redirect";
const MAX_XATTR_BYTES: usize = 64 << 10;

/// Descriptors of the root's upper directory and of the earlier steps. Neither can be reached by a
/// path once the root has been switched.
static LAYERS: OnceLock<[File; 2]> = OnceLock::new();

pub fn save_layers(upper: &Path, steps: &Path) -> io::Result<()> {
    let layers = [File::open(upper)?, File::open(steps)?];
    LAYERS.get_or_init(|| layers);
    Ok(())
}

/// Returns paths to the root's upper directory and to the earlier steps.
pub fn root_layers() -> Result<[PathBuf; 2]> {
    let layers = LAYERS.get().context("the root has no layers")?.each_ref();
    Ok(layers.map(|layer| PathBuf::from(format!("/proc/self/fd/{}/", layer.as_raw_fd()))))
}

pub fn export(target: impl Write) -> Result<()> {
    let [upper, steps] = root_layers()?;
    archive(&upper, Some(steps), target)
}

/// Exports a whole directory as a standalone layer.
pub fn export_directory(directory: &Path, target: impl Write) -> Result<()> {
    archive(directory, None, target)
}

fn archive(root: &Path, steps: Option<PathBuf>, target: impl Write) -> Result<()> {
    let mut exporter = Exporter { archive: Builder::new(target), steps, links: HashMap::new() };
    exporter.add_children(root, Path::new(""))?;
    Ok(exporter.archive.into_inner()?.flush()?)
}

struct Exporter<W: Write> {
    archive: Builder<W>,
    steps: Option<PathBuf>,
    /// The first path of each hard-linked file, by device and inode.
    links: HashMap<(u64, u64), PathBuf>,
}

impl<W: Write> Exporter<W> {
    fn add_children(&mut self, root: &Path, directory: &Path) -> Result<()> {
        let mut names = fs::read_dir(root.join(directory))?
            .map(|entry| Ok(entry?.file_name()))
            .collect::<io::Result<Vec<_>>>()?;
        names.sort();
        names.iter().try_for_each(|name| {
            anyhow::ensure!(
                !name.as_bytes().starts_with(b".wh."),
                "a layer cannot hold a name that starts with .wh."
            );
            self.add(root, &directory.join(name))
        })
    }

    fn add(&mut self, root: &Path, path: &Path) -> Result<()> {
        let (source, earlier) =
            (root.join(path), self.steps.as_ref().map(|steps| steps.join(path)));
        let metadata = fs::symlink_metadata(&source)
            .with_context(|| format!("cannot read /{}", path.display()))?;
        if !metadata.is_dir() {
            return Ok(self.write(&source, path, &metadata, false)?);
        }
        // The content of a renamed directory is in a lower layer, so it is read from the merged
        // root.
        let is_renamed = xattr(&source, REDIRECT.as_bytes()).is_some();
        let replaces = is_renamed || is_opaque(&source);
        let was_opaque = earlier.is_some_and(|earlier| {
            fs::symlink_metadata(&earlier).is_ok_and(|found| !found.is_dir() || is_opaque(&earlier))
        });
        self.write(&source, path, &metadata, replaces || was_opaque)?;
        if replaces {
            self.append(Header::new_ustar(), &path.join(".wh..wh..opq"), Vec::new(), io::empty())?;
        }
        self.add_children(if is_renamed { Path::new("/") } else { root }, path)
    }

    fn write(
        &mut self,
        source: &Path,
        path: &Path,
        metadata: &Metadata,
        is_opaque: bool,
    ) -> io::Result<()> {
        let (mut header, mut records, kind) =
            (Header::new_ustar(), xattrs(source), metadata.file_type());
        records.extend(is_opaque.then(|| (format!("SCHILY.xattr.{OPAQUE}"), b"y".to_vec())));
        let mtime = format!("{}.{:09}", metadata.mtime().max(0), metadata.mtime_nsec());
        records.extend(
            [
                ("uid", metadata.uid().to_string()),
                ("gid", metadata.gid().to_string()),
                ("mtime", mtime),
            ]
            .map(|(key, value)| (key.into(), value.into())),
        );
        header.set_mode(metadata.mode() & 0o7777);
        let mut link = |target: &Path, kind| {
            records.push(("linkpath".into(), target.as_os_str().as_bytes().into()));
            kind
        };
        let first_name = (kind.is_file() && metadata.nlink() > 1)
            .then(|| self.links.entry((metadata.dev(), metadata.ino())).or_insert(path.into()));
        header.set_entry_type(match first_name.filter(|first| *first != path) {
            Some(first) => link(first, EntryType::Link),
            None if kind.is_symlink() => link(&fs::read_link(source)?, EntryType::Symlink),
            None if kind.is_file() => EntryType::Regular,
            None if kind.is_dir() => EntryType::Directory,
            None if kind.is_fifo() => EntryType::Fifo,
            None if kind.is_char_device() => EntryType::Char,
            None if kind.is_block_device() => EntryType::Block,
            None => return Ok(()),
        });
        header.set_device_major(major(metadata.rdev()))?;
        header.set_device_minor(minor(metadata.rdev()))?;
        if header.entry_type() != EntryType::Regular {
            return self.append(header, path, records, io::empty());
        }
        header.set_size(metadata.len());
        self.append(header, path, records, File::open(source)?.take(metadata.len()))
    }

    fn append(
        &mut self,
        mut header: Header,
        path: &Path,
        mut records: Vec<(String, Vec<u8>)>,
        content: impl Read,
    ) -> io::Result<()> {
        records.push(("path".into(), path.as_os_str().as_bytes().into()));
        self.archive.append_pax_extensions(
            records.iter().map(|(key, value)| (key.as_str(), value.as_slice())),
        )?;
        header.set_size(header.size().unwrap_or(0));
        header.set_cksum();
        self.archive.append(&header, content)
    }
}

fn is_opaque(path: &Path) -> bool {
    xattr(path, OPAQUE.as_bytes()).is_some_and(|value| value == b"y")
}

fn xattr(path: &Path, name: &[u8]) -> Option<Vec<u8>> {
    let mut value = Vec::with_capacity(MAX_XATTR_BYTES);
    lgetxattr(path, CString::new(name).ok()?, rustix::buffer::spare_capacity(&mut value)).ok()?;
    Some(value)
}

fn xattrs(path: &Path) -> Vec<(String, Vec<u8>)> {
    let mut names = Vec::with_capacity(MAX_XATTR_BYTES);
    let _ = llistxattr(path, rustix::buffer::spare_capacity(&mut names));
    let wanted = names
        .split(|&byte| byte == 0)
        .filter(|name| !name.is_empty() && !name.starts_with(b"trusted.overlay."));
    wanted
        .filter_map(|name| {
            Some((format!("SCHILY.xattr.{}", str::from_utf8(name).ok()?), xattr(path, name)?))
        })
        .collect()
}
