//! Applies layers to a tree in memory, and writes that as an ext4 image. Contents wait in a scratch
//! file, so memory grows only with the metadata.

mod difference;
mod error;
mod limits;
mod sparse;
mod stream;
mod tree;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::time::Duration;

use hotcell_ext4::{Attributes, Device, Inode, Kind, Plan, Time, Xattrs};
use hotcell_protocol::limits::{MAX_FILE_BYTES, MAX_PATH_BYTES};
use hotcell_tar::{Entry, EntryKind, Reader};
use serde::{Deserialize, Serialize};

use self::difference::Difference;
pub use self::error::{LayerError, UnpackError};
pub use self::limits::Limits;
use self::limits::{Budget, check_limit};
use self::sparse::SparseWriter;
use self::stream::{Stream, read_error};
use self::tree::{Content, Tree};
use crate::file_range::FileRange;
use crate::{Compression, Digest, MAX_TAR_HEADER_BYTES, escaped};

const BUFFER_BYTES: usize = 128 << 10;
const UNKNOWN_KIND: &str = "of an unknown kind";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    /// The size of the ext4 image.
    pub image_bytes: u64,
    /// The size of all layers, decompressed.
    pub layer_bytes: u64,
    pub inodes: u64,
    /// How many extended attributes were left out, because they are meaningless or harmful in a
    /// guest.
    pub dropped_xattrs: u64,
}

/// Applies `layers`, lowest first and each with its diff id, and writes the image to `target`. The
/// same layers give the same bytes.
///
/// `scratch` is open for reading and writing. It and `target` are emptied first, and after an error
/// neither holds anything of use. No descriptor's position matters or changes.
pub fn unpack(
    layers: &[(File, Compression, Digest)],
    limits: &Limits,
    scratch: &File,
    target: &File,
) -> Result<Summary, UnpackError> {
    unpack_as(false, layers, limits, scratch, target)
}

/// Like [`unpack`], for an image that will be an overlay layer on another. It keeps the attribute
/// that marks a directory as opaque.
pub fn unpack_overlay(
    layers: &[(File, Compression, Digest)],
    limits: &Limits,
    scratch: &File,
    target: &File,
) -> Result<Summary, UnpackError> {
    unpack_as(true, layers, limits, scratch, target)
}

/// Writes to `target` the one layer that, unpacked as an overlay on the image of the `lower` first
/// layers, gives the image of them all.
pub fn write_upper_layer(
    layers: &[(File, Compression, Digest)],
    lower: usize,
    limits: &Limits,
    scratch: &File,
    target: impl Write,
) -> Result<(), UnpackError> {
    let mut unpacker = Unpacker::new(false, layers.len(), limits, scratch)?;
    unpacker.apply_layers(layers, 0..lower, limits)?;
    let before: Vec<_> = unpacker.tree.inodes().iter().map(|it| it.children().cloned()).collect();
    unpacker.touched.clear();
    unpacker.apply_layers(layers, lower..layers.len(), limits)?;
    scratch.set_len(unpacker.spool.offset())?;
    let Unpacker { tree, touched, xattrs, .. } = &unpacker;
    let archive = hotcell_tar::Writer::new(BufWriter::with_capacity(BUFFER_BYTES, target));
    let inodes = tree.inodes();
    Ok(Difference { inodes, scratch, before: &before, touched, xattrs, archive }.write()?)
}

fn unpack_as(
    is_overlay: bool,
    layers: &[(File, Compression, Digest)],
    limits: &Limits,
    scratch: &File,
    target: &File,
) -> Result<Summary, UnpackError> {
    let mut unpacker = Unpacker::new(is_overlay, layers.len(), limits, scratch)?;
    let mut image = BufWriter::with_capacity(BUFFER_BYTES, SparseWriter::new(target)?);
    unpacker.apply_layers(layers, 0..layers.len(), limits)?;

    let Unpacker { tree, spool, mut buffer, layer_bytes, dropped_xattrs, .. } = unpacker;
    scratch.set_len(spool.offset())?;
    let inodes = tree.finish();
    let plan = Plan::new(&inodes)?;
    plan.write(&mut image, uuid(layers), Duration::ZERO, |content, image| match *content {
        Content::Target(ref target) => image.write_all(target),
        Content::Spooled { offset, size } => {
            let mut content = FileRange::new(scratch, offset, size);
            loop {
                match content.read(&mut buffer)? {
                    0 => return Ok(()),
                    read => image.write_all(&buffer[..read])?,
                }
            }
        }
    })?;
    image.flush()?;
    target.set_len(plan.bytes())?;
    Ok(Summary { image_bytes: plan.bytes(), layer_bytes, inodes: plan.inodes(), dropped_xattrs })
}

struct Unpacker<'a> {
    tree: Tree,
    spool: SparseWriter<'a>,
    buffer: Vec<u8>,
    layer_bytes: u64,
    dropped_xattrs: u64,
    is_overlay: bool,
    /// The directories that have had an entry of their own.
    touched: BTreeSet<usize>,
    /// The extended attributes of the few inodes that have any, as a layer would give them.
    xattrs: BTreeMap<usize, hotcell_tar::Xattrs>,
}

impl<'a> Unpacker<'a> {
    fn new(
        is_overlay: bool,
        layers: usize,
        limits: &Limits,
        scratch: &'a File,
    ) -> Result<Self, UnpackError> {
        if layers > limits.layers {
            return Err(UnpackError::TooManyLayers { found: layers, limit: limits.layers });
        }
        Ok(Self {
            tree: Tree::new(Budget::new(*limits)),
            spool: SparseWriter::new(scratch)?,
            buffer: vec![0; BUFFER_BYTES],
            layer_bytes: 0,
            dropped_xattrs: 0,
            is_overlay,
            touched: BTreeSet::new(),
            xattrs: BTreeMap::new(),
        })
    }

    fn apply_layers(
        &mut self,
        layers: &[(File, Compression, Digest)],
        range: std::ops::Range<usize>,
        limits: &Limits,
    ) -> Result<(), UnpackError> {
        for (number, (file, compression, diff_id)) in (1..=range.end).zip(layers).skip(range.start)
        {
            let stream =
                Stream::new(compression.decode(file)?, diff_id, self.layer_bytes, limits.bytes);
            self.apply_layer(stream).map_err(|cause| UnpackError::Layer { number, cause })?;
        }
        Ok(())
    }

    fn apply_layer(&mut self, stream: Stream<'_>) -> Result<(), LayerError> {
        let mut layer = Reader::new(stream, MAX_TAR_HEADER_BYTES);
        self.tree.begin_layer();
        // Some tools write no end marker. If entries are missing, the diff id shows it.
        while let Some(entry) = layer.next_entry()? {
            if entry.is_sparse() {
                return Err(unsupported(&entry, "stored as a sparse file"));
            } else if let EntryKind::Other(_) = entry.kind {
                return Err(unsupported(&entry, UNKNOWN_KIND));
            }
            self.apply(&entry, &mut layer).map_err(|cause| LayerError::Entry {
                path: escaped(&entry.path),
                cause: Box::new(cause),
            })?;
        }
        self.layer_bytes = layer.into_input().finish()?;
        Ok(())
    }

    /// As in container runtimes, only a file has content, whatever size another entry claims.
    fn apply(&mut self, entry: &Entry, layer: &mut Reader<Stream<'_>>) -> Result<(), LayerError> {
        let ((uid, gid), (seconds, nanos)) = (entry.owner()?, entry.mtime()?);
        let path = self.tree.clean(&entry.path)?;
        let xattrs = self.meaningful(entry.xattrs());
        let mut attributes = Attributes {
            mode: entry.mode()?,
            uid,
            gid,
            time: Some(Time { seconds, nanos }),
            xattrs: Xattrs::new(&xattrs)
                .map_err(|error| LayerError::Unsupported(error.to_string()))?,
        };
        self.tree.budget.spend_entry(entry.path.len() + attributes.xattrs.bytes())?;
        // A whiteout is known by its name, whatever its kind and content.
        if tree::is_whiteout(&path) {
            if let EntryKind::File = entry.kind {
                self.spool(entry.stored_size()?, layer)?;
            }
            return self.tree.white_out(&path);
        }
        let kind = match entry.kind {
            EntryKind::File => {
                let size = entry.stored_size()?;
                Kind::File { size, content: self.spool(size, layer)? }
            }
            EntryKind::HardLink(ref target) => return self.tree.link(&path, target),
            EntryKind::Symlink(ref target) => {
                if target.is_empty() || target.len() > MAX_PATH_BYTES || target.contains(&0) {
                    return Err(LayerError::Malformed(
                        "a symlink's target is none that Linux takes",
                    ));
                }
                self.tree.budget.spend_metadata(target.len())?;
                attributes.mode = 0o777;
                Kind::Symlink {
                    size: target.len() as u64,
                    content: Content::Target(target.clone()),
                }
            }
            EntryKind::Directory => Kind::Directory(BTreeMap::new()),
            EntryKind::CharacterDevice => Kind::CharacterDevice(entry.device(Device::new)?),
            EntryKind::BlockDevice => Kind::BlockDevice(entry.device(Device::new)?),
            EntryKind::Fifo => Kind::Fifo,
            EntryKind::Other(_) => return Err(unsupported(entry, UNKNOWN_KIND)),
        };
        let index = self.tree.insert(&path, Inode { kind, attributes })?;
        self.touched.extend(matches!(entry.kind, EntryKind::Directory).then_some(index));
        self.xattrs.remove(&index);
        self.xattrs.extend((!xattrs.is_empty()).then_some((index, xattrs)));
        Ok(())
    }

    fn spool(&mut self, size: u64, layer: &mut Reader<Stream<'_>>) -> Result<Content, LayerError> {
        // Refuse a decompression bomb by the size in its header, before reading any of it.
        layer.input().expect(size)?;
        check_limit(size, MAX_FILE_BYTES, "bytes in a file")?;
        let offset = self.spool.offset();
        for start in (0..size).step_by(BUFFER_BYTES) {
            let chunk = &mut self.buffer[..BUFFER_BYTES.min((size - start) as usize)];
            layer.read_exact(chunk).map_err(read_error)?;
            self.spool.write_all(chunk).map_err(LayerError::Scratch)?;
        }
        Ok(Content::Spooled { offset, size })
    }

    fn meaningful(&mut self, mut kept: hotcell_tar::Xattrs) -> hotcell_tar::Xattrs {
        let count = kept.len();
        // Overlay attributes would change how the guest's overlay treats the image, and an SELinux
        // label only has meaning on the host that built it.
        kept.retain(|name, _| {
            Xattrs::supports(name)
                && (!name.starts_with(b"trusted.overlay.")
                    || (self.is_overlay && name == b"trusted.overlay.opaque"))
                && name != b"security.selinux"
        });
        self.dropped_xattrs += (count - kept.len()) as u64;
        kept
    }
}

fn unsupported(entry: &Entry, what: &str) -> LayerError {
    LayerError::Unsupported(format!("`{}` is {what}", escaped(&entry.path)))
}

fn uuid(layers: &[(File, Compression, Digest)]) -> [u8; 16] {
    let diff_ids: String = layers.iter().map(|(.., diff_id)| diff_id.to_string()).collect();
    let hash = ring::digest::digest(&ring::digest::SHA256, diff_ids.as_bytes());
    std::array::from_fn(|index| hash.as_ref()[index])
}
