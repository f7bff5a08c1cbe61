//! Writes a tree straight into a read-only ext4 image. Unlike `mke2fs -d`, this needs no copy of the
//! tree on the host, so root never creates a name that a tenant chose.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail};
use hotcell_ext4::{Entries, Entry, Removals, TreePlan};
pub use hotcell_ext4::{Entries as ImageEntries, EntryKind as ImageEntry, Source as ImageSource};
use hotcell_protocol::{DEFAULT_UID, TreePath};
use rustix::fs::{FallocateFlags, fallocate};
use tempfile::NamedTempFile;

use super::{Drive, copy_sparse};
use crate::host::require_room;

const TREE: &[u8] = b"tree";

/// The contents of a drive: `/lost+found`, and a tree below `/tree`. `C` identifies a file's
/// content or a stored directory, which is fetched only while the image is written.
pub struct Image<C> {
    root: Entry<C>,
}

/// An image whose size is known.
pub struct MeasuredImage<'a, C, S>(TreePlan<'a, C, S>);

impl<C> Default for Image<C> {
    fn default() -> Self {
        Self::of(empty_directory())
    }
}

impl<C> Image<C> {
    pub fn of(tree: ImageEntry<C>) -> Self {
        let top = [(b"lost+found".as_slice(), empty_directory()), (TREE, tree)];
        let top = top.map(|(name, kind)| (name.to_vec(), kind.into()));
        Self { root: ImageEntry::Directory(top.into()).into() }
    }

    /// Adds an entry and its missing parents. If a parent exists and is not a directory, the entry
    /// is left out.
    pub fn add(&mut self, path: &TreePath, kind: ImageEntry<C>) {
        self.add_with_time(path, kind, None);
    }

    /// Like [`Image::add`], with a modification time of its own. Add a directory before its
    /// contents.
    pub fn add_with_time(&mut self, path: &TreePath, kind: ImageEntry<C>, time: Option<u64>) {
        self.put([TREE].into_iter().chain(path.names()), Entry { kind, time });
    }

    /// Adds a stored directory as `.git`, a name that a [`TreePath`] cannot have.
    pub fn add_git_dir(&mut self, stored: C) {
        self.put([TREE, b".git"], ImageEntry::StoredDirectory(stored).into());
    }

    /// Lists the files that [`hotcell_overlay::copy_up_mapped_files`] is to copy up.
    pub fn list_mapped_files<'a>(&mut self, paths: impl Iterator<Item = &'a TreePath>) {
        let list = ImageEntry::Bytes(hotcell_overlay::encode_mapped_files(paths));
        self.put([hotcell_overlay::MAPPED_FILES.as_bytes()], list.into());
    }

    pub fn measure<'a, S>(&'a self, source: &'a S) -> Result<MeasuredImage<'a, C, S>>
    where
        S: ImageSource<C, Error = anyhow::Error>,
    {
        TreePlan::new(&self.root, source).map(MeasuredImage)
    }

    /// Writes an image that has no stored directories. `fetch` writes the content of one file.
    pub fn write(
        &self,
        path: &Path,
        fetch: impl Fn(&C, &mut dyn Write) -> Result<()>,
    ) -> Result<Drive> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH)?;
        self.measure(&OnlyContents(fetch))?.write(path, now.as_secs(), (DEFAULT_UID, DEFAULT_UID))
    }

    fn put<'a>(&mut self, names: impl IntoIterator<Item = &'a [u8]>, entry: Entry<C>) {
        let place = names.into_iter().try_fold(&mut self.root, |parent, name| {
            let ImageEntry::Directory(entries) = &mut parent.kind else { return None };
            Some(entries.entry(name.to_vec()).or_insert_with(|| empty_directory().into()))
        });
        if let Some(place) = place {
            *place = entry;
        }
    }
}

impl<C, S: ImageSource<C, Error = anyhow::Error>> MeasuredImage<'_, C, S> {
    pub fn bytes(&self) -> u64 {
        self.0.bytes()
    }

    /// The drive appears at `path` only when it is whole. `time` is in seconds since 1970.
    pub fn write(&self, path: &Path, time: u64, owner: (u32, u32)) -> Result<Drive> {
        require_room(path, self.bytes()).context("cannot write a drive")?;
        let file = temporary_beside(path)?;
        self.0.write(file.as_file(), uuid::Uuid::new_v4().into_bytes(), time, owner)?;
        publish(file, path)
    }
}

/// These methods work only on drives that [`Image`] wrote. None of `paths` may lie inside another.
impl Drive {
    /// Makes a drive at `target` that holds no byte of `paths`. Where the filesystem has reflinks,
    /// that costs only what is removed.
    pub fn copy_without(&self, paths: &[&TreePath], target: &Path) -> Result<Self> {
        let copy = temporary_beside(target)?;
        copy_sparse(&File::open(&self.path)?, copy.as_file())?;
        remove_from(copy.as_file(), paths)?;
        publish(copy, target)
    }

    /// Like [`Drive::copy_without`], but cheap on any filesystem because it edits this drive in
    /// place. Nobody may have the drive open, and its old path is gone afterwards, even after a
    /// failure.
    pub fn take_without(&self, paths: &[&TreePath], target: &Path) -> Result<Self> {
        let taken = temporary_beside(target)?.into_temp_path();
        fs::rename(&self.path, &taken)?;
        // A jail may have linked the file just before the rename. Then it must not be edited.
        if fs::metadata(&taken)?.nlink() > 1 {
            return Self { path: taken.to_path_buf(), ..*self }.copy_without(paths, target);
        }
        fs::set_permissions(&taken, Permissions::from_mode(0o600))?;
        let file = File::options().read(true).write(true).open(&taken)?;
        remove_from(&file, paths)?;
        publish(NamedTempFile::from_parts(file, taken), target)
    }
}

fn remove_from(file: &File, paths: &[&TreePath]) -> Result<()> {
    let mut removals = Removals::default();
    paths.iter().for_each(|path| removals.add([TREE].into_iter().chain(path.names())));
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    let removed = removals.apply(file, uuid::Uuid::new_v4().into_bytes(), |bytes| {
        Ok(fallocate(file, punch, bytes.start, bytes.end - bytes.start)?)
    });
    removed.context("cannot remove files from a drive")
}

fn temporary_beside(path: &Path) -> Result<NamedTempFile> {
    Ok(NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?)
}

fn publish(file: NamedTempFile, path: &Path) -> Result<Drive> {
    file.as_file().set_permissions(Permissions::from_mode(0o444))?;
    file.persist(path)?;
    Drive::open(path)
}

fn empty_directory<C>() -> ImageEntry<C> {
    ImageEntry::Directory(Entries::new())
}

struct OnlyContents<F>(F);

impl<C, F: Fn(&C, &mut dyn Write) -> Result<()>> ImageSource<C> for OnlyContents<F> {
    type Error = anyhow::Error;

    fn list(&self, _: &C) -> Result<Entries<C>> {
        bail!("the image has a stored directory, and no store")
    }

    fn copy(&self, content: &C, target: &mut dyn Write) -> Result<()> {
        self.0(content, target)
    }
}
