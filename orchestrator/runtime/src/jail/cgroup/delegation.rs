//! Where a home's cgroup is, and how root hands it to the daemon's user.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::process::{Pid, getpid};

use super::{Cgroup, IS_HYBRID, UNIFIED, directories_in};
use crate::fingerprint;
use crate::host::{CGROUP_ROOT, CONTROLLERS};

/// The slice of the systemd unit. Its limits hold for the daemon and the guests together.
const SLICE: &str = "hotcell.slice";
/// The child that holds the daemon and its helpers, unless systemd's unit does.
const DAEMON: &str = "daemon";
/// The highest weight, since one daemon serves all the guests beside it.
const DAEMON_CPU_WEIGHT: u16 = 10_000;

impl Cgroup {
    /// The parent of the cgroups of a home's guests. It stays where it is for as long as it exists.
    pub fn of_home(home: &Path) -> Self {
        let name =
            format!("hotcell-{}", &fingerprint(&[home.as_os_str().as_encoded_bytes()])[..12]);
        let (in_slice, at_top) = (Self { name: format!("{SLICE}/{name}") }, Self { name });
        let exists = |it: &Self| it.path(UNIFIED).exists();
        match exists(&in_slice) || (!exists(&at_top) && runs_in_slice()) {
            true => in_slice,
            false => at_top,
        }
    }

    /// `process` is a name in `/proc`.
    pub fn of_process(process: &str) -> Result<Self> {
        Self::named_in(&fs::read_to_string(format!("/proc/{process}/cgroup"))?)
    }

    /// `listing` is the content of a process's file `cgroup`.
    pub fn named_in(listing: &str) -> Result<Self> {
        let name = listing.lines().find_map(|line| line.strip_prefix("0::/"));
        Ok(Self { name: name.context("cgroup version 2 is not mounted")?.into() })
    }

    pub fn guests(&self) -> Vec<Self> {
        let daemon = self.child(DAEMON);
        self.children().into_iter().filter(|it| it.name != daemon.name).collect()
    }

    pub fn take_in(&self, process: Pid) -> Result<()> {
        self.set("cgroup.procs", process.as_raw_pid())
    }

    /// Makes a home's cgroup, and lets this process manage all below it once it runs as `owner`.
    pub fn delegate(&self, owner: u32) -> Result<()> {
        self.create()?;
        if !*IS_HYBRID {
            let controllers = CONTROLLERS.map(|name| format!("+{name}")).join(" ");
            let levels = Vec::from_iter(Path::new(&self.name).ancestors());
            for name in levels.into_iter().rev().map(|it| it.to_string_lossy().into()) {
                Self { name }.set("cgroup.subtree_control", &controllers)?;
            }
        }
        // To start a process in a cgroup, the daemon must own an ancestor of both that and its own.
        if self.name.starts_with(SLICE) && runs_in_slice() {
            chown(Self { name: SLICE.into() }.file("cgroup.procs"), Some(owner), Some(owner))?;
        } else {
            let daemon = self.child(DAEMON);
            fs::create_dir_all(daemon.path(UNIFIED))?;
            if !*IS_HYBRID {
                daemon.set_cpu_weight(DAEMON_CPU_WEIGHT)?;
            }
            daemon.take_in(getpid())?;
        }
        // An OCI runtime makes its cgroup in every hierarchy.
        let roots: Vec<PathBuf> = match *IS_HYBRID {
            true => directories_in(Path::new(CGROUP_ROOT)).collect(),
            false => vec![CGROUP_ROOT.into()],
        };
        roots.into_iter().map(|root| root.join(&self.name)).try_for_each(|directory| {
            fs::create_dir_all(&directory)?;
            give(&directory, owner)
        })
    }
}

/// With version 1, systemd moves processes out of cgroups in its slices that it does not know.
fn runs_in_slice() -> bool {
    let own = Cgroup::of_process("self");
    !*IS_HYBRID && own.is_ok_and(|it| Path::new(&it.name).starts_with(SLICE))
}

fn give(path: &Path, owner: u32) -> Result<()> {
    let found = fs::metadata(path)?;
    if found.uid() != owner {
        if found.is_dir() {
            fs::read_dir(path)?.try_for_each(|entry| give(&entry?.path(), owner))?;
        }
        chown(path, Some(owner), Some(owner))?;
    }
    Ok(())
}
