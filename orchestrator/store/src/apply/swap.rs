//! Moves one file or symlink between the target and its slot in the staging directory. A file that
//! leaves the target is inspected after the move, when nobody can open it any more, and is moved
//! back if it was edited. A check before the move would race with the edit.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, RenameFlags, linkat, readlinkat, renameat, renameat_with, symlinkat};
use rustix::io::Errno;

use super::check::FileState;
use super::cursor::open_file;
use super::names::{EXCHANGE_TEMP, STAGING};
use super::staging::{copy_extended_attributes, keep_owner, recreate_file, remove_if_present};

/// A name in an open directory.
#[derive(Clone, Copy)]
pub(super) struct DirEntry<'a> {
    pub directory: BorrowedFd<'a>,
    pub name: &'a [u8],
}

#[derive(Clone, Copy)]
pub(super) enum Move {
    /// Moves from the slot to the path, which must not exist.
    In,
    /// Moves from the path to the slot.
    Out,
    Exchange,
}

impl Move {
    pub fn reverse(self) -> Self {
        match self {
            Self::In => Self::Out,
            Self::Out => Self::In,
            Self::Exchange => Self::Exchange,
        }
    }

    /// Performs the move. Returns false, and changes nothing, if `path` does not hold what is
    /// expected.
    pub fn make(
        self,
        slot: DirEntry<'_>,
        path: DirEntry<'_>,
        is_expected: impl Fn(DirEntry<'_>) -> io::Result<bool>,
    ) -> io::Result<bool> {
        match self.on_one_mount(slot, path, &is_expected) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
            outcome => return outcome,
        }
        // The path is on another mount, so the move goes through a copy next to it. The copy has a
        // fixed name, which lets the next run replace a leftover.
        let nearby = DirEntry { name: STAGING.as_bytes(), ..path };
        let brought = match self {
            Self::Out => remove_if_present(nearby.directory, nearby.name),
            _ => copy(slot, nearby),
        };
        brought.inspect_err(|_| drop(remove_if_present(nearby.directory, nearby.name)))?;
        let moved = self.on_one_mount(nearby, path, &is_expected)?;
        if moved && !matches!(self, Self::In) {
            copy(nearby, slot).inspect_err(|_| drop(self.reverse().rename(nearby, path)))?;
        }
        remove_if_present(nearby.directory, nearby.name).map(|()| moved)
    }

    fn on_one_mount(
        self,
        slot: DirEntry<'_>,
        path: DirEntry<'_>,
        is_expected: &impl Fn(DirEntry<'_>) -> io::Result<bool>,
    ) -> io::Result<bool> {
        match self.rename(slot, path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(false),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            renamed => renamed?,
        }
        let verdict = if matches!(self, Self::In) { Ok(true) } else { is_expected(slot) };
        if !matches!(verdict, Ok(true)) {
            self.reverse().rename(slot, path)?;
        }
        verdict
    }

    fn rename(self, slot: DirEntry<'_>, path: DirEntry<'_>) -> io::Result<()> {
        let (from, to, flags) = match self {
            Self::In => (slot, path, RenameFlags::NOREPLACE),
            Self::Out => (path, slot, RenameFlags::empty()),
            Self::Exchange => (slot, path, RenameFlags::EXCHANGE),
        };
        match renameat_with(from.directory, from.name, to.directory, to.name, flags) {
            // Some file systems do not support the flags of `renameat2`.
            Err(Errno::INVAL | Errno::NOSYS) => self.rename_without_flags(from, to),
            outcome => Ok(outcome?),
        }
    }

    fn rename_without_flags(self, from: DirEntry<'_>, to: DirEntry<'_>) -> io::Result<()> {
        let rename = |from: DirEntry<'_>, to: DirEntry<'_>| {
            Ok(renameat(from.directory, from.name, to.directory, to.name)?)
        };
        match self {
            Self::In if FileState::at(to.directory, to.name)?.is_some() => Err(Errno::EXIST.into()),
            Self::In | Self::Out => rename(from, to),
            Self::Exchange => {
                let aside = DirEntry { name: EXCHANGE_TEMP.as_bytes(), ..from };
                remove_if_present(aside.directory, aside.name)?;
                linkat(to.directory, to.name, aside.directory, aside.name, AtFlags::empty())
                    .or_else(|_| copy(to, aside))?;
                rename(from, to).and_then(|()| rename(aside, from))
            }
        }
    }
}

fn copy(from: DirEntry<'_>, to: DirEntry<'_>) -> io::Result<()> {
    if let Ok(target) = readlinkat(from.directory, from.name, []) {
        remove_if_present(to.directory, to.name)?;
        return Ok(symlinkat(target, to.directory, to.name)?);
    }
    let mut source = open_file(from.directory, from.name)?;
    let mut copy = recreate_file(to.directory, to.name, 0o600)?;
    io::copy(&mut source, &mut copy)?;
    let metadata = source.metadata()?;
    keep_owner(&copy, (metadata.uid(), metadata.gid()));
    copy_extended_attributes(&source, &copy);
    copy.set_permissions(metadata.permissions())?;
    copy.sync_data()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::fd::AsFd;
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::path::Path;

    use super::*;

    #[test]
    fn a_copy_keeps_the_mode_and_follows_no_leftover_link() {
        let dir = tempfile::tempdir().unwrap();
        let (root, at) = (fs::File::open(&dir).unwrap(), |name| dir.path().join(name));
        let place =
            |name: &'static str| DirEntry { directory: root.as_fd(), name: name.as_bytes() };
        fs::write(at("file"), "x").unwrap();
        fs::set_permissions(at("file"), fs::Permissions::from_mode(0o751)).unwrap();
        symlink("elsewhere", at("link")).unwrap();

        copy(place("link"), place("copy")).unwrap();
        assert_eq!(fs::read_link(at("copy")).unwrap(), Path::new("elsewhere"));
        copy(place("file"), place("copy")).unwrap();
        assert_eq!(fs::read(at("copy")).unwrap(), b"x");
        assert_eq!(fs::symlink_metadata(at("copy")).unwrap().mode(), 0o100751);
        assert!(!at("elsewhere").exists());
    }

    #[test]
    fn what_is_not_expected_goes_back_also_on_another_mount() {
        for mount in [std::env::temp_dir(), "/dev/shm".into()] {
            let dirs = [tempfile::tempdir().unwrap(), tempfile::tempdir_in(mount).unwrap()];
            let files = dirs.each_ref().map(|dir| dir.path().join("f"));
            let open = dirs.each_ref().map(|dir| fs::File::open(dir).unwrap());
            let [slot, path] =
                open.each_ref().map(|it| DirEntry { directory: it.as_fd(), name: b"f" });
            let contents = || files.each_ref().map(|it| fs::read_to_string(it).unwrap_or_default());
            fs::write(&files[0], "new").and_then(|()| fs::write(&files[1], "old")).unwrap();

            assert!(!Move::In.make(slot, path, |_| Ok(true)).unwrap());
            assert!(!Move::Exchange.make(slot, path, |_| Ok(false)).unwrap());
            assert_eq!(contents(), ["new", "old"]);
            assert!(Move::Exchange.make(slot, path, |_| Ok(true)).unwrap());
            assert_eq!(contents(), ["old", "new"]);
            assert!(!Move::Out.make(slot, path, |_| Ok(false)).unwrap());
            assert_eq!(contents()[1], "new");
            assert!(Move::Out.make(slot, path, |_| Ok(true)).unwrap());
            assert_eq!(contents(), ["new", ""]);
            assert_eq!(fs::read_dir(&dirs[1]).unwrap().count(), 0);
        }
    }

    #[test]
    fn files_are_exchanged_where_rename_has_no_flags() {
        let dir = tempfile::tempdir().unwrap();
        let root = fs::File::open(&dir).unwrap();
        let [a, b] = ["a", "b"].map(|name| {
            fs::write(dir.path().join(name), name).unwrap();
            DirEntry { directory: root.as_fd(), name: name.as_bytes() }
        });
        assert!(Move::In.rename_without_flags(a, b).is_err());
        Move::Exchange.rename_without_flags(a, b).unwrap();
        let contents = ["a", "b"].map(|name| fs::read_to_string(dir.path().join(name)).unwrap());
        assert_eq!(contents, ["b", "a"]);
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 2);
    }
}
