//! Writes what an image's upper layers change as one layer for overlayfs. Images that share their
//! lower layers can then share one root image.
//!
//! The upper layers themselves would not do. They may write through a lower layer's symlinks, link
//! to its files, or leave out their parent directories.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Write};

use hotcell_ext4::{Children, Device, Inode, Kind, ROOT};
use hotcell_tar::{Attributes, NewEntry, Writer, Xattrs};

use super::tree::Content;
use crate::file_range::FileRange;

pub struct Difference<'a, W: Write> {
    pub inodes: &'a [Inode<Content>],
    pub scratch: &'a File,
    /// The children that each inode had after the lower layers, or `None` if it is no directory.
    pub before: &'a [Option<Children>],
    /// The inodes to which an upper layer gave attributes.
    pub touched: &'a BTreeSet<usize>,
    pub xattrs: &'a BTreeMap<usize, Xattrs>,
    pub archive: Writer<W>,
}

#[derive(Default)]
struct Walk {
    /// The entries on the way to the current one that have not been written.
    unwritten: Vec<(Vec<u8>, usize)>,
    first_names: HashMap<usize, Vec<u8>>,
}

impl<W: Write> Difference<'_, W> {
    pub fn write(mut self) -> io::Result<()> {
        self.visit(&mut Walk::default(), b"", ROOT)?;
        self.archive.finish()
    }

    fn visit(&mut self, walk: &mut Walk, path: &[u8], index: usize) -> io::Result<()> {
        let Some(children) = self.inodes[index].children() else { return Ok(()) };
        let before = self.before.get(index).and_then(Option::as_ref);
        for (name, &child) in children {
            let (path, depth) = ([path, name].concat(), walk.unwritten.len());
            walk.unwritten.push((path.clone(), child));
            if before.and_then(|it| it.get(name)) != Some(&child) || self.touched.contains(&child) {
                self.write_unwritten(walk)?;
            }
            self.visit(walk, &[&path[..], b"/"].concat(), child)?;
            walk.unwritten.truncate(depth);
        }
        for name in before.into_iter().flat_map(Children::keys) {
            if !children.contains_key(name) {
                self.write_unwritten(walk)?;
                let whiteout = NewEntry::CharacterDevice { major: 0, minor: 0 };
                self.archive.append(&[path, name].concat(), whiteout, &Attributes::default())?;
            }
        }
        Ok(())
    }

    fn write_unwritten(&mut self, walk: &mut Walk) -> io::Result<()> {
        for (path, index) in walk.unwritten.drain(..) {
            let Inode { kind, attributes: own } = &self.inodes[index];
            let mut attributes = Attributes {
                mode: own.mode,
                uid: own.uid,
                gid: own.gid,
                mtime: own.time.map_or((0, 0), |time| (time.seconds, time.nanos)),
                xattrs: self.xattrs.get(&index).cloned().unwrap_or_default(),
            };
            let (first_name, mut content);
            first_name = walk.first_names.entry(index).or_insert_with(|| path.clone());
            let entry = match *kind {
                _ if *first_name != path => NewEntry::HardLink(first_name),
                Kind::Directory(_) => {
                    // A new directory hides any that it has replaced.
                    let opaque = (b"trusted.overlay.opaque".into(), b"y".into());
                    attributes.xattrs.extend((index >= self.before.len()).then_some(opaque));
                    NewEntry::Directory
                }
                Kind::File { content: ref stored, .. }
                | Kind::Symlink { content: ref stored, .. } => match *stored {
                    Content::Target(ref target) => NewEntry::Symlink(target),
                    Content::Spooled { offset, size } => {
                        content = FileRange::new(self.scratch, offset, size);
                        NewEntry::File { size, content: &mut content }
                    }
                },
                Kind::CharacterDevice(Device { major, minor }) => {
                    NewEntry::CharacterDevice { major, minor }
                }
                Kind::BlockDevice(Device { major, minor }) => {
                    NewEntry::BlockDevice { major, minor }
                }
                Kind::Fifo => NewEntry::Fifo,
            };
            self.archive.append(&path, entry, &attributes)?;
        }
        Ok(())
    }
}
