//! Exports what has changed in a guest's root filesystem, as an OCI layer.
//!
//! The host applies the layers of all steps to one tree, which becomes an overlay layer above the
//! root image. So a deletion in a lower layer is exported as an overlayfs whiteout, and an opaque
//! directory keeps its attribute.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hotcell_protocol::limits::{MAX_DEPTH, MAX_TREE_ENTRIES};
use hotcell_protocol::{ARTIFACTS_DIR, BROKER_FILES, escape_start};
use hotcell_tar::{Attributes, Writer};

use crate::marks::{Marks, OPAQUE};

/// A mounted root. Nothing may write to it during an export, so no path can turn into a symlink.
pub struct RootOverlay<'a> {
    pub upper: &'a Path,
    pub merged: &'a Path,
    /// The layer of the earlier steps, below `upper`.
    pub steps: Option<&'a Path>,
    /// The id that the guest's root has in `upper`. It is not 0 for a container seen from the host.
    pub first_id: u32,
}

/// What earlier exports have seen. The next one holds only what has changed since.
#[derive(Default)]
pub struct Baseline(Children);

type Children = BTreeMap<OsString, Seen>;

struct Seen {
    /// The inode, the size and the time of the last change.
    stamp: (u64, u64, i64, i64),
    directory: Option<(Directory, Children)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Directory {
    /// The lower layers' directories at the same path show through it.
    Merged,
    Opaque,
    /// Its content is in a lower layer, at another path.
    Renamed,
}

/// The directory that a walk is in.
#[derive(Clone)]
struct Place<'a> {
    /// The upper directory or, below a renamed directory, the merged root.
    root: &'a Path,
    path: PathBuf,
    in_steps: Option<PathBuf>,
    is_below_opaque: bool,
}

impl RootOverlay<'_> {
    pub fn export(&self, baseline: &mut Baseline, target: impl Write) -> io::Result<()> {
        let archive = Writer::new(target);
        let mut walk = Walk { overlay: self, archive, unwritten: Vec::new(), entries: 0 };
        let in_steps = self.steps.map(Into::into);
        let top = Place { root: self.upper, path: "".into(), in_steps, is_below_opaque: false };
        baseline.0 = walk.visit_children(&top, std::mem::take(&mut baseline.0))?;
        walk.archive.finish()
    }
}

struct Walk<'a, W: Write> {
    overlay: &'a RootOverlay<'a>,
    archive: Writer<W>,
    /// The entries on the way to the current one that have not been written. A parent is written
    /// only if something below it has changed. The flag marks it as opaque.
    unwritten: Vec<(PathBuf, PathBuf, Metadata, bool)>,
    entries: u64,
}

impl<'a, W: Write> Walk<'a, W> {
    fn visit_children(&mut self, place: &Place<'a>, mut before: Children) -> io::Result<Children> {
        let names = fs::read_dir(place.root.join(&place.path))?.map(|it| Ok(it?.file_name()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        names.sort();
        self.entries += names.len() as u64;
        if self.entries > MAX_TREE_ENTRIES || place.path.iter().count() > MAX_DEPTH {
            return Err(io::Error::other("it has too many files, or too many levels of them"));
        }
        let mut seen = Children::new();
        for name in names {
            let path = place.path.join(&name);
            if name.as_bytes().starts_with(b".wh.") {
                let path = escape_start(path.as_os_str().as_bytes(), 200);
                return Err(io::Error::other(format!("no layer can hold the name /{path}")));
            } else if !self.is_only_this_guests(&path) {
                let visited = self.visit(place, path, before.remove(&name))?;
                seen.insert(name, visited);
            }
        }
        // These had nothing below them in the overlay, or it would have left whiteouts.
        for name in before.into_keys() {
            let marker = OsString::from_iter([".wh.".into(), name]);
            self.write_unwritten()?;
            self.archive.append_marker(&place.path.join(marker))?;
        }
        Ok(seen)
    }

    fn visit(
        &mut self,
        parent: &Place<'a>,
        path: PathBuf,
        before: Option<Seen>,
    ) -> io::Result<Seen> {
        let source = parent.root.join(&path);
        let metadata = fs::symlink_metadata(&source)?;
        let stamp = (metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec());
        let is_changed = before.as_ref().is_none_or(|before| before.stamp != stamp);
        if !metadata.is_dir() {
            if is_changed {
                self.unwritten.push((source, path, metadata, false));
                self.write_unwritten()?;
            }
            return Ok(Seen { stamp, directory: None });
        }

        let earlier = before.map(|before| before.directory);
        let was_merged = matches!(earlier, None | Some(Some((Directory::Merged, _))));
        let kind = kind_of(&source, &path, was_merged && !parent.is_below_opaque)?;
        let in_steps = parent.in_steps.as_ref().zip(path.file_name());
        let in_steps = in_steps.map(|(steps, name)| steps.join(name));
        let found = in_steps.as_ref().and_then(|path| fs::symlink_metadata(path).ok());
        let in_steps = in_steps.filter(|_| found.as_ref().is_some_and(Metadata::is_dir));
        let marks_in_steps = in_steps.as_deref().map(marks_of).transpose()?;
        let was_opaque = found.is_some() && marks_in_steps.is_none_or(|it| it.is_opaque);

        let (is_whole, depth) = (kind != Directory::Merged, self.unwritten.len());
        self.unwritten.push((source, path.clone(), metadata, is_whole || was_opaque));
        let children = match earlier {
            Some(Some((same, children))) if same == kind => Some(children),
            None if !is_whole => Some(Children::new()),
            _ => None,
        };
        if is_changed || children.is_none() {
            self.write_unwritten()?;
        }
        if children.is_none() {
            self.archive.append_marker(&path.join(".wh..wh..opq"))?;
        }
        let root = if kind == Directory::Renamed { self.overlay.merged } else { parent.root };
        let is_below_opaque = parent.is_below_opaque || is_whole;
        let place = Place { root, path, in_steps, is_below_opaque };
        let children = self.visit_children(&place, children.unwrap_or_default())?;
        self.unwritten.truncate(depth);
        Ok(Seen { stamp, directory: Some((kind, children)) })
    }

    /// Whether `path` is one of a broker's files, or an artifact. A cache has no steps, and no such
    /// files either.
    fn is_only_this_guests(&self, path: &Path) -> bool {
        let is_brokers = path.as_os_str().as_bytes().starts_with(&BROKER_FILES.as_bytes()[1..]);
        self.overlay.steps.is_some() && (is_brokers || path.starts_with(&ARTIFACTS_DIR[1..]))
    }

    fn write_unwritten(&mut self) -> io::Result<()> {
        let first_id = self.overlay.first_id;
        for (source, path, metadata, is_opaque) in std::mem::take(&mut self.unwritten) {
            let mut attributes = Attributes::of(&source, &metadata);
            attributes.uid = attributes.uid.saturating_sub(first_id);
            attributes.gid = attributes.gid.saturating_sub(first_id);
            // The other kinds of attributes hold ids of the host's.
            attributes.xattrs.retain(|name, _| first_id == 0 || name.starts_with(b"user."));
            attributes.xattrs.extend(is_opaque.then(|| (OPAQUE.into(), b"y".into())));
            let path = path.as_os_str().as_bytes();
            self.archive.append_from((&source, &metadata), path, &attributes)?;
        }
        Ok(())
    }
}

/// With `may_be_back`, a directory that was moved away and back again counts as not moved.
fn kind_of(source: &Path, path: &Path, may_be_back: bool) -> io::Result<Directory> {
    let is_own_place = |origin: &[u8]| match origin.strip_prefix(b"/") {
        Some(origin) => origin == path.as_os_str().as_bytes(),
        None => path.file_name().is_some_and(|name| name.as_bytes() == origin),
    };
    let Marks { is_opaque, redirect } = marks_of(source)?;
    Ok(match redirect {
        _ if is_opaque => Directory::Opaque,
        Some(origin) if !(may_be_back && is_own_place(&origin)) => Directory::Renamed,
        _ => Directory::Merged,
    })
}

fn marks_of(directory: &Path) -> io::Result<Marks> {
    Marks::of(fs::File::open(directory)?.as_fd())
}
