//! What a daemon does while it is root, before it has read a byte from anybody else.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::PipeWriter;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns};
use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid};
use rustix::fs::Mode;
use rustix::mount::mount_bind;
use rustix::process::{
    DumpableBehavior, Resource, Rlimit, Signal, getrlimit, kill_process, set_dumpable_behavior,
    setrlimit,
};

use super::{COMMAND, Charter, Ids, client, view, wire};
use crate::assets::Assets;
use crate::jail::{self, Cgroup, Child, NewNamespaces, Spawn, UID_LEASES, sys};
use crate::{JailConfig, confine, host, seal};

/// Holds the map of the ids that the home's files were last given.
const IDS_FILE: &str = "run/ids";
const TOOLS: [&str; 3] = ["mke2fs", "runc", "runsc"];

/// Starts the warden, and makes this process the daemon's user. It must have only one thread.
pub fn drop_root(charter: Charter, config: &JailConfig, lock: &File) -> Result<()> {
    let (ids, cgroup) = (Ids::of(config), Cgroup::of_home(&charter.home));
    rustix::process::umask(Mode::from_raw_mode(0o022));
    raise_limits()?;
    hand_over_files(&charter, &ids, &cgroup).context("cannot give the daemon's user its files")?;
    let users = user_namespace(&cgroup, &ids).context(
        "cannot make a user namespace, which the daemon needs; see the sysctl user.max_user_namespaces",
    )?;

    let (ours, theirs) = wire::pair()?;
    let mut warden = Command::new("/proc/self/exe");
    warden.arg0("hotcell").arg(COMMAND).current_dir("/").stdin(theirs).stdout(Stdio::null());
    // In a process group of its own, it is not ended by Ctrl-C before the daemon has drained.
    warden.process_group(0).spawn().context("cannot start the warden")?;
    drop(warden);
    wire::send(&ours, &(&charter, &ids), &[lock.as_fd()])?;
    client::connect(ours);

    cgroup.delegate(ids.daemon).context("cannot give the daemon's user its cgroup")?;
    let named_in_variables = std::env::vars_os().filter(|(name, _)| {
        name.to_str().is_some_and(|it| it.starts_with("AWS_") && it.ends_with("_FILE"))
    });
    let named = confine::certificate_variables().chain(named_in_variables).map(|it| it.1.into());
    let tools = TOOLS.into_iter().flat_map(host::find_tool);
    view::reveal([charter.home, charter.assets].into_iter().chain(tools).chain(named), ids.daemon)?;

    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    sys::leave_terminal();
    setgroups(&[])?;
    // Others in the namespace must not trace this process while it has root's id.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    setns(users, CloneFlags::CLONE_NEWUSER)?;
    let (user, group) = (Uid::from_raw(0), Gid::from_raw(0));
    setresgid(group, group, group)?;
    setresuid(user, user, user)?;
    sys::leave_session_keyring();
    rustix::thread::set_no_new_privs(true)?;
    // A change of user closes `/proc/PID/fd`, through which the jailer and runc get namespaces.
    Ok(set_dumpable_behavior(DumpableBehavior::Dumpable)?)
}

fn raise_limits() -> Result<()> {
    // The usual 1024 descriptors are enough for about a hundred VMs.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    // Root may lack the right to raise these two. Cgroups limit the guests' processes, and the
    // checks of the host refuse a container that needs the other.
    let _ = setrlimit(Resource::Nproc, Rlimit { current: None, maximum: None });
    let _ = host::raise_core_file_limit();
    Ok(())
}

fn hand_over_files(charter: &Charter, ids: &Ids, cgroup: &Cgroup) -> Result<()> {
    let record = charter.home.join(IDS_FILE);
    let earlier = fs::read_to_string(&record).ok();
    let is_first_time = earlier.as_ref() != Some(&ids.map());
    if is_first_time {
        ensure!(
            earlier.is_none() || cgroup.guests().iter().all(|it| it.processes().is_empty()),
            "guests run with other ids than [jail] now gives; restore those, and run `hotcell down` before you change them"
        );
        jail::forget_user_namespace(cgroup)?;
    }
    fs::create_dir_all(jail::RUN_DIR)?;
    fs::set_permissions(jail::RUN_DIR, Permissions::from_mode(0o755))?;
    let other_user =
        fs::metadata(UID_LEASES).ok().filter(|it| ![0, ids.daemon].contains(&it.uid()));
    ensure!(
        other_user.is_none() || fs::read_dir(UID_LEASES)?.next().is_none(),
        "another home's guests run under another jail.daemon_uid; give all homes of a machine the same"
    );
    for shared in [UID_LEASES, seal::VERIFIED] {
        DirBuilder::new().recursive(true).mode(0o700).create(shared)?;
        chown(shared, Some(ids.daemon), Some(ids.daemon))?;
    }
    for directory in charter.own_directories() {
        DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
        ids.take_over(&directory, is_first_time)?;
    }
    if is_first_time {
        fs::write(record, ids.map())?;
    }
    Assets(charter.assets.clone()).make_readable();
    let_enter(&charter.home, ids)
}

/// Opens a private home to the daemon's group alone.
fn let_enter(home: &Path, ids: &Ids) -> Result<()> {
    let found = fs::metadata(home)?;
    if found.mode() & 0o001 == 0 {
        ensure!(
            found.mode() & 0o070 == 0 || [0, ids.daemon].contains(&found.gid()),
            "the daemon's user cannot enter {0}; run `chmod o+x {0}`",
            home.display()
        );
        chown(home, None, Some(ids.daemon))?;
        fs::set_permissions(home, Permissions::from_mode(found.mode() & !0o070 | 0o010))?;
    }
    Ok(())
}

/// Only a daemon in the namespace of the last one can take over its guests. A mount keeps it.
fn user_namespace(cgroup: &Cgroup, ids: &Ids) -> Result<File> {
    let kept = jail::user_namespace_file(cgroup);
    let is_namespace =
        |path| rustix::fs::statfs(path).is_ok_and(|it| it.f_type == libc::NSFS_MAGIC);
    if !is_namespace(&kept) {
        let holder = Holder::start()?;
        ["uid_map", "gid_map"]
            .into_iter()
            .try_for_each(|it| fs::write(holder.file(it), ids.map()))?;
        File::create(&kept)?;
        mount_bind(holder.file("ns/user"), &kept)?;
    }
    Ok(File::open(kept)?)
}

/// A process in a new user and mount namespace. It only waits, until this is dropped.
pub struct Holder {
    child: Option<Child>,
    _stdin: PipeWriter,
}

impl Holder {
    pub fn start() -> Result<Self> {
        let (stdin, _stdin) = std::io::pipe()?;
        let spawn = Spawn {
            stdin: Some(stdin.as_fd()),
            namespaces: NewNamespaces::UserAndMount,
            ..Spawn::default()
        };
        Ok(Self { child: Some(spawn.start(&Command::new("/bin/sh"), None)?), _stdin })
    }

    pub fn file(&self, name: &str) -> PathBuf {
        let pid = self.child.as_ref().map_or(0, |it| it.0.as_raw_pid());
        format!("/proc/{pid}/{name}").into()
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        if let Some(child) = self.child.take() {
            let _ = kill_process(child.0, Signal::KILL).map(|()| child.wait());
        }
    }
}
