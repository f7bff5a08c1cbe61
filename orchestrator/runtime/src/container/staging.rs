//! The staging namespace: a private mount namespace in which the host assembles one container. An
//! idle holder process keeps it alive across restarts of the daemon. The holder dies with the
//! jail's cgroup, so no mount or loop device is ever left behind.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hotcell_protocol::container::{HOLD, IDS, USERS};
use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, Uid, chownat, mkdirat, openat};
use rustix::io::Errno;
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, mount, mount_change,
    move_mount, open_tree,
};

use super::Images;
use super::mounts::BindMount;
use crate::jail::{Cgroup, Jail, Network, NewNamespaces, RUN_DIR, Spawn, on_own_thread};
use crate::warden::{self, Request};

/// The staging directory. Inside the namespace it is a tmpfs, and the working directory.
pub const DIR: &str = RUN_DIR;
/// The container's root.
pub const ROOT: &str = "root";
const HOLDER_FILE: &str = "holder.pid";

/// A uid and a gid, as the container sees them.
pub type Ids = (u32, u32);
pub const ROOT_IDS: Ids = (0, 0);

pub struct Staging {
    pub jail: Jail,
    pub holder: i32,
    mounts: File,
    /// The holder's user namespace, which maps ids in the same way as the container's.
    users: File,
}

impl Staging {
    /// Starts the holder. It runs in `network`, and so keeps that namespace alive too.
    pub fn create(jail: &Jail, agent: &Path, network: &Network) -> Result<Self> {
        helper_cgroup(jail).create()?;
        let mut holder = Command::new(agent);
        holder.arg(HOLD);
        let holder = on_own_thread(|| {
            setns(&network.namespace, CloneFlags::CLONE_NEWNET)?;
            unshare(CloneFlags::CLONE_NEWNS)?;
            // Unmounts on the host propagate into the namespace, but nothing propagates out.
            mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
            mount("stage", DIR, "tmpfs", MountFlags::NODEV | MountFlags::NOSUID, c"mode=755")?;
            let spawn = Spawn { namespaces: NewNamespaces::User, ..Spawn::default() };
            spawn.start(&holder, Some(&helper_cgroup(jail))).context("cannot make a user namespace")
        })?;
        let pid = holder.0.as_raw_nonzero();
        holder.detach()?;
        for map in ["uid_map", "gid_map"] {
            fs::write(format!("/proc/{pid}/{map}"), format!("0 {} {IDS}", jail.uid()))?;
        }
        fs::write(jail.dir().join(HOLDER_FILE), pid.to_string())?;
        Self::find(jail)
    }

    /// Opens the namespaces of a jail's running holder.
    pub fn find(jail: &Jail) -> Result<Self> {
        let pid: i32 = fs::read_to_string(jail.dir().join(HOLDER_FILE))?.parse()?;
        let [mounts, users] =
            ["mnt", "user"].map(|name| File::open(format!("/proc/{pid}/ns/{name}")));
        // If the pid is still in our cgroup, the namespaces cannot belong to a process that reused
        // it.
        ensure!(
            helper_cgroup(jail).processes().contains(&pid),
            "the holder of its namespaces has ended"
        );
        Ok(Self { jail: jail.clone(), holder: pid, mounts: mounts?, users: users? })
    }

    /// Runs `work` on a thread inside the namespace, and blocks until it is done. Methods that
    /// mount or make directories may be called only from there.
    pub fn run_inside<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_FS)?;
            setns(&self.mounts, CloneFlags::CLONE_NEWNS)?;
            rustix::process::umask(Mode::from_raw_mode(0o022));
            std::env::set_current_dir(DIR)?;
            work()
        })
    }

    /// A path by which threads outside the namespace can reach `name`, while the holder lives.
    pub fn path_from_host(&self, name: &str) -> String {
        format!("/proc/{}/root{DIR}/{name}", self.holder)
    }

    /// Makes a directory whose owner and group are `id` as the container sees it.
    pub fn directory(&self, name: impl AsRef<Path>, id: u32) -> Result<PathBuf> {
        self.directory_of(name, (id, id))
    }

    pub fn directory_of(&self, name: impl AsRef<Path>, (uid, gid): Ids) -> Result<PathBuf> {
        let (path, first) = (Path::new(DIR).join(name), self.jail.uid());
        fs::create_dir_all(&path)?;
        std::os::unix::fs::chown(&path, Some(first + uid), Some(first + gid))?;
        Ok(path)
    }

    /// The owner of a staged file, as the container sees it.
    pub fn owner_of(&self, path: &Path) -> Result<Ids> {
        let inside = |id: u32| id.checked_sub(self.jail.uid()).filter(|id| USERS.contains(id));
        let found = fs::metadata(path)?;
        let too_high = format!("a container's ids are below {}; choose another user", USERS.end);
        let owner = inside(found.uid()).zip(inside(found.gid()));
        Ok(owner.ok_or_else(|| hotcell_api::Code::InvalidRequest.because(too_high))?)
    }

    pub fn attach(&self, mount: &OwnedFd, name: &str) -> Result<PathBuf> {
        let path = self.directory(name, 0)?;
        move_mount(mount, "", CWD, &path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        Ok(path)
    }

    /// Mounts a read-only image, so that its files belong to the container's ids.
    pub fn attach_image(&self, images: &Images, path: &Path, name: &str) -> Result<PathBuf> {
        self.attach(&images.mount(path, &self.users)?, name)
    }

    /// Mounts `lower`, topmost first, below an upper and a work directory if there are any.
    pub fn attach_overlay(
        &self,
        lower: &[PathBuf],
        written: Option<[PathBuf; 2]>,
        name: &str,
        is_read_only: bool,
    ) -> Result<()> {
        let layers = lower.iter().chain(written.iter().flatten()).map(File::open);
        let layers = layers.collect::<Result<Vec<_>, _>>()?;
        let descriptors =
            Vec::from_iter([&self.mounts].into_iter().chain(&layers).map(AsFd::as_fd));
        let request = Request::MountOverlay { has_upper: written.is_some(), is_read_only };
        let [mount] = warden::ask_for(&request, &descriptors)?;
        self.attach(&mount, name).map(drop)
    }

    /// Mounts a tmpfs. `mode` and `size` are its mount options.
    pub fn attach_tmpfs(
        &self,
        name: &str,
        flags: MountFlags,
        mode: &str,
        size: &str,
    ) -> Result<PathBuf> {
        let (path, id) = (self.directory(name, 0)?, self.jail.uid());
        let options = std::ffi::CString::new(format!(
            "mode={mode},size={size},nr_inodes=16k,uid={id},gid={id}"
        ))?;
        mount(
            "tmpfs",
            &path,
            "tmpfs",
            flags | MountFlags::NODEV | MountFlags::NOSUID,
            options.as_c_str(),
        )?;
        Ok(path)
    }

    /// Bind-mounts the staged directory `name` at `path` in the staged root.
    pub fn bind_into_root(&self, name: &str, path: &str, owner: Ids) -> Result<()> {
        mount_on(clone_mount(CWD, name)?, self.find_in_root(path, owner)?)
    }

    /// Repeats bind mounts in the running container of `pid`, and leaves this thread in its namespace.
    /// They cannot propagate there, since many versions of runc make a container's root private.
    pub fn repeat_in_container(&self, pid: i32, mounts: &[BindMount]) -> Result<()> {
        let clones = mounts.iter().map(|it| clone_mount(CWD, it.name));
        let clones = clones.collect::<Result<Vec<_>>>()?;
        let namespace = File::open(format!("/proc/{pid}/ns/mnt"))?;
        let is_ours = self.jail.cgroup().processes().contains(&pid);
        ensure!(is_ours, "the container has stopped");
        setns(namespace, CloneFlags::CLONE_NEWNS)?;
        std::iter::zip(clones, mounts)
            .try_for_each(|(clone, it)| mount_on(clone, self.find_below("/", &it.path, ROOT_IDS)?))
    }

    /// Opens a directory in the container without following symlinks, and makes any that are
    /// missing.
    pub fn find_in_root(&self, path: &str, owner: Ids) -> Result<OwnedFd> {
        self.find_below(ROOT, path, owner)
    }

    fn find_below(&self, root: &str, path: &str, (uid, gid): Ids) -> Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let (first, mut directory) = (self.jail.uid(), openat(CWD, root, flags, Mode::empty())?);
        for name in path.split('/').filter(|name| !name.is_empty()) {
            if mkdirat(&directory, name, Mode::from_raw_mode(0o755)).is_ok() {
                chownat(
                    &directory,
                    name,
                    Some(Uid::from_raw(first + uid)),
                    Some(Gid::from_raw(first + gid)),
                    AtFlags::SYMLINK_NOFOLLOW,
                )?;
            }
            directory =
                openat(&directory, name, flags, Mode::empty()).map_err(|error| match error {
                    Errno::NOTDIR | Errno::LOOP => bad_mount_point(path).into(),
                    error => anyhow::Error::from(error).context(format!("cannot mount at {path}")),
                })?;
        }
        Ok(directory)
    }
}

/// Returns a detached recursive bind mount of a directory.
pub fn clone_mount(parent: impl AsFd, name: impl AsRef<Path>) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE;
    Ok(open_tree(parent, name.as_ref(), flags)?)
}

fn mount_on(mount: OwnedFd, directory: OwnedFd) -> Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(mount, "", directory, "", flags)?)
}

/// The cgroup of the holder and of the OCI runtime's own processes.
pub fn helper_cgroup(jail: &Jail) -> Cgroup {
    jail.cgroup().child("helpers")
}

/// A file or a symlink at `path` could lead a mount anywhere.
fn bad_mount_point(path: &str) -> hotcell_api::Error {
    hotcell_api::Code::InvalidRequest.because(format!(
        "nothing can be mounted at {path}, as a file or a symlink is in the way; choose another path"
    ))
}
