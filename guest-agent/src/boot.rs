//! Takes a guest from the initramfs to the point where it can run commands. This runs before a
//! template's snapshot, and when a sandbox boots again on its old drives.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{PermissionsExt, chown, chroot, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use hotcell_protocol::{DEFAULT_UID, Slot, WORKSPACE_DIR};
use rustix::mount::{MountFlags, mount_bind, mount_move};
use rustix::process::{DumpableBehavior, Resource, Rlimit, set_dumpable_behavior, setrlimit};

use crate::build::IS_BUILD;
use crate::{artifacts, cgroup, etc, flushes, layer, modules, network, trust, workspace};

/// Holds the agent's own mounts. Only root can enter it.
pub const PRIVATE_DIR: &str = "/run/hotcell";
const NEW_ROOT: &str = "/mnt/root";
/// Container engines make overlays in these directories, and an overlay cannot be on another.
const CONTAINER_STORAGE: [&str; 3] = ["docker", "containerd", "containers"];

pub fn prepare_machine() -> Result<()> {
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, "")?;
    let optional_modules = modules::load_at_boot()?;
    switch_root()?;

    let hardened = MountFlags::NOSUID | MountFlags::NODEV;
    mount("proc", "/proc", "proc", hardened, "")?;
    mount("sysfs", "/sys", "sysfs", hardened, "")?;
    flushes::set_durable(false)?;
    // Without `favordynmods`, each move into a cgroup waits for an RCU grace period.
    mount("cgroup2", "/sys/fs/cgroup", "cgroup2", hardened, "favordynmods")?;
    mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, "mode=620,gid=5,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", "tmpfs", hardened, "mode=1777")?;
    mount("tmpfs", PRIVATE_DIR, "tmpfs", hardened, "mode=700")?;
    optional_modules.map(modules::keep_optional).transpose()?;
    mount("mqueue", "/dev/mqueue", "mqueue", hardened, "")?;
    symlink("/proc/self/fd", "/dev/fd")?;
    for (descriptor, name) in ["stdin", "stdout", "stderr"].into_iter().enumerate() {
        symlink(format!("/proc/self/fd/{descriptor}"), format!("/dev/{name}"))?;
    }
    prepare_root()?;
    workspace::prepare()?;
    // The directory gets its own mount, so that one fanotify mark covers exactly its contents.
    mount_bind(artifacts::DIR, artifacts::DIR)?;
    rustix::system::sethostname(etc::HOSTNAME.as_bytes())?;
    network::prepare().context("cannot set up the network")?;
    setrlimit(Resource::Nofile, Rlimit { current: Some(65_536), maximum: Some(524_288) })?;
    // The default of 256 bytes makes renaming a deep directory fail with EXDEV.
    fs::write("/sys/module/overlay/parameters/redirect_max", "4096")?;
    cgroup::prepare().context("cannot set up cgroups")?;
    // Without this sync, every clone of the snapshot would write the same dirty pages back.
    rustix::fs::sync();
    Ok(())
}

/// Finishes setting up a container. The host and the OCI runtime have already made the mounts.
pub fn prepare_container() -> Result<()> {
    // This keeps a command that runs as root from reading the agent's memory. A failure under
    // gVisor is harmless, since gVisor requires the agent's capabilities for that anyway.
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
    prepare_root()
}

fn prepare_root() -> Result<()> {
    ["/tmp", artifacts::DIR].into_iter().try_for_each(fs::create_dir_all)?;
    fs::set_permissions("/tmp", Permissions::from_mode(0o1777))?;
    chown(artifacts::DIR, Some(DEFAULT_UID), Some(DEFAULT_UID))?;
    etc::prepare_network_files();
    let _ = trust::remove_stale();
    // A build must find the image as it is: its steps may well add a user with this id.
    if !*IS_BUILD {
        fs::create_dir_all(WORKSPACE_DIR)?;
        let _ = etc::add_default_user();
        let _ = etc::add_git_defaults();
        let _ = etc::keep_path_in_login_shells();
    }
    Ok(())
}

/// Switches to a root that overlays this VM's scratch drive on the template's image.
fn switch_root() -> Result<()> {
    let read_only = MountFlags::RDONLY | MountFlags::NOATIME;
    mount(&Slot::Root.device(), "/mnt/template", "ext4", read_only, "")?;
    mount(
        &Slot::Scratch.device(),
        "/mnt/scratch",
        "ext4",
        MountFlags::NOATIME,
        "discard,noinit_itable",
    )?;
    let (upper, work) = (Path::new("/mnt/scratch/upper"), Path::new("/mnt/scratch/work"));
    for directory in [upper, work, Path::new(NEW_ROOT)] {
        fs::create_dir_all(directory)?;
    }
    let mut template = vec![Path::new("/mnt/template")];
    fs::create_dir("/mnt/steps")?;
    if File::open(Slot::Steps.device())?.seek(SeekFrom::End(0))? > 0 {
        mount(&Slot::Steps.device(), "/mnt/steps", "ext4", read_only, "")?;
        template.insert(0, Path::new("/mnt/steps"));
    }
    layer::save_layers(upper, Path::new("/mnt/steps"))?;
    hotcell_overlay::mount_workspace(&template, upper, work, Path::new(NEW_ROOT), false)
        .context("cannot mount the root overlay")?;
    if !*IS_BUILD {
        CONTAINER_STORAGE.into_iter().try_for_each(bypass_overlay)?;
    }
    fs::create_dir_all(format!("{NEW_ROOT}/dev"))?;
    mount_move("/dev", format!("{NEW_ROOT}/dev"))?;
    std::env::set_current_dir(NEW_ROOT)?;
    mount_move(".", "/")?;
    chroot(".")?;
    Ok(std::env::set_current_dir("/")?)
}

/// Puts a directory of `/var/lib` straight on the scratch drive, if the image has it and it is empty.
fn bypass_overlay(name: &str) -> Result<()> {
    let (target, own) = (format!("{NEW_ROOT}/var/lib/{name}"), format!("/mnt/scratch/{name}"));
    if fs::read_dir(&target).is_ok_and(|mut entries| entries.next().is_none()) {
        fs::create_dir_all(&own)?;
        mount_bind(own, target)?;
    }
    Ok(())
}

pub fn mount(
    source: &str,
    target: &str,
    filesystem: &str,
    flags: MountFlags,
    options: &str,
) -> Result<()> {
    fs::create_dir_all(target)?;
    rustix::mount::mount(source, target, filesystem, flags, CString::new(options)?.as_c_str())
        .with_context(|| format!("cannot mount {source} on {target}"))
}
