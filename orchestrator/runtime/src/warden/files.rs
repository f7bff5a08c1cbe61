//! The warden's work on files. The daemon can rename and replace all in its directories at any
//! moment, so each check is of an open descriptor, and the same descriptor is then used.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, ResolveFlags, fstat, linkat, makedev, mknodat, openat2,
};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::owners::is_asset;
use super::{Charter, Ids};
use crate::jail::on_own_thread;
use crate::pager;

/// Makes the nodes that the jailer would make, below the `dev` of a jail.
pub fn make_devices(directory: &OwnedFd, ids: &Ids) -> Result<()> {
    let userfaultfd = pager::device_minor().map(|minor| ("userfaultfd", 10, minor));
    on_own_thread(|| {
        // This thread acts as the daemon's user, so no symlink leads where the daemon cannot write.
        setfsgid(Gid::from_raw(ids.daemon));
        setfsuid(Uid::from_raw(ids.daemon));
        let mut held = capabilities(None)?;
        held.effective = CapabilitySet::MKNOD;
        set_capabilities(None, held)?;
        let devices = [("kvm", 10, 232), ("net/tun", 10, 200), ("urandom", 1, 9)];
        devices.into_iter().chain(userfaultfd).try_for_each(|(name, major, minor)| {
            let (kind, mode) = (FileType::CharacterDevice, Mode::from_raw_mode(0o600));
            mknodat(directory, name, kind, mode, makedev(major, minor))
                .with_context(|| format!("cannot make the device {name}"))
        })
    })
}

pub fn link(source: &Path, target: &Path, charter: &Charter) -> Result<()> {
    let own = charter.own_directories().into_iter().map(fs::canonicalize);
    let mut places = own.collect::<Result<Vec<_>, _>>()?;
    let (parent, name) = target.parent().zip(target.file_name()).context("a link needs a name")?;
    let parent = open_below(parent, &places)?;
    places.push(charter.assets.clone());
    let source = open_below(source, &places)?;
    ensure!(
        is_asset(&fstat(&source)?),
        "it is no asset, which is a file of root's with the mode 555"
    );
    Ok(linkat(source, "", parent, name, AtFlags::EMPTY_PATH)?)
}

/// The path is canonical, so it needs no symlink.
fn open_below(path: &Path, places: &[PathBuf]) -> Result<OwnedFd> {
    let below = places.iter().find_map(|place| Some((place, path.strip_prefix(place).ok()?)));
    let (place, rest) =
        below.with_context(|| format!("{} is outside the daemon's directories", path.display()))?;
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let place = rustix::fs::open(place, flags, Mode::empty())?;
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    Ok(openat2(place, Path::new(".").join(rest), flags, Mode::empty(), resolve)?)
}

pub fn open(path: &Path, charter: &Charter) -> Result<OwnedFd> {
    ensure!(charter.readable.iter().any(|it| it == path), "the configuration does not name it");
    let is_daemons = charter.own_directories().iter().any(|it| path.starts_with(it));
    ensure!(!is_daemons, "the daemon could replace it; move it out of data, cache and jails");
    Ok(File::open(path)?.into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_path_leads_out_of_the_daemons_places() {
        let top = tempfile::tempdir().unwrap();
        let (own, secret) = (top.path().join("data"), top.path().join("secret"));
        fs::create_dir(&own).unwrap();
        [&secret, &own.join("file")].into_iter().for_each(|it| fs::write(it, "").unwrap());
        symlink(&secret, own.join("link")).unwrap();
        symlink(top.path(), own.join("up")).unwrap();
        let opens = |name| open_below(&own.join(name), std::slice::from_ref(&own)).is_ok();
        let names = ["file", "", "link", "up/secret", "../secret", "up"];
        assert_eq!(names.map(opens), [true, true, false, false, false, false]);

        let charter = Charter {
            home: top.path().into(),
            assets: "/absent".into(),
            readable: vec![secret.clone(), own.join("link")],
            published: Vec::new(),
            allows_containers: false,
            allows_downloads: false,
        };
        let paths = [secret, own.join("link"), own.join("file")];
        assert_eq!(paths.map(|path| open(&path, &charter).is_ok()), [true, false, false]);
    }
}
