//! Starts Firecracker through the jailer. The process holds no pipe of ours, so it outlives us.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::{
    API_SOCKET, Binaries, Console, FIXED_MAC_FILE, Jail, KERNEL_FILE, Network, Spawn, sys,
};
use crate::warden::{self, Request};
use crate::{confine, pager, seccomp};

#[derive(Default)]
pub struct Process {
    /// `None` if Firecracker had already exited when the VM was adopted.
    pidfd: Option<OwnedFd>,
    console: Option<Console>,
    /// The pidfd of the page server, if the VM has one. It is `Some(None)` if the server had
    /// already exited when the VM was adopted.
    pager: Option<Option<OwnedFd>>,
    pub network: Option<Arc<Network>>,
}

impl Process {
    pub(super) fn start(jail: &Jail, binaries: &Binaries) -> Result<Self> {
        let config = &jail.jails.config;
        let devices = jail.root().join("dev");
        fs::create_dir_all(devices.join("net"))?;
        warden::ask(&Request::MakeDevices, &[File::open(&devices)?.as_fd()])?;
        let has_fixed_mac = jail.dir().join(FIXED_MAC_FILE).exists();
        let network = Network::with_tap(&devices.join("net/tun"), jail.uid, has_fixed_mac)
            .context("cannot make a network namespace")?;
        let console = Console::new(config.console_size.0).context("cannot make a console")?;
        let has_pager = jail.dir().join(pager::WORKING_SET_FILE).exists();
        let pager = has_pager.then(|| start_pager(jail, &console).map(Some)).transpose()?;
        let uid = jail.uid.to_string();
        let network_path =
            format!("/proc/{}/fd/{}", std::process::id(), network.namespace.as_raw_fd());
        // The jailer gets no cgroup flags: it starts in its cgroup, and would only move there again.
        let mut jailer = Command::new(&binaries.jailer);
        jailer
            .args(["--id", &jail.id, "--uid", &uid, "--gid", &uid, "--new-pid-ns"])
            .args(["--netns", &network_path])
            .args(["--resource-limit", &format!("no-file={}", config.max_open_files)])
            .args(["--resource-limit", &format!("fsize={}", config.max_file_size.0)])
            .arg("--exec-file")
            .arg(&binaries.firecracker)
            .arg("--chroot-base-dir")
            .arg(&jail.jails.base)
            .args(["--", "--api-sock", API_SOCKET, "--level", "Error"]);
        // Transparent huge pages speed up a boot. A restored VM's memory cannot use them, and each
        // of its thread stacks would waste a whole one.
        let without_huge_pages = !jail.root().join(KERNEL_FILE).exists();
        let (output, filter) = (Some(&console.0), Some(&seccomp::without_mknod()?));
        let spawn = Spawn { output, without_huge_pages, filter, ..Spawn::default() };
        let status = spawn.start(&jailer, Some(&jail.cgroup()))?.wait()?;
        ensure!(status.success(), "the jailer failed ({status}):\n{}", console.tail());

        let pid = fs::read_to_string(jail.root().join("firecracker.pid"))?.trim().parse()?;
        let pidfd = Pid::from_raw(pid).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        let pidfd =
            pidfd.ok_or_else(|| anyhow!("Firecracker ended at once:\n{}", console.tail()))?;
        Ok(Self {
            pidfd: Some(pidfd),
            console: Some(console),
            pager,
            network: Some(network.into()),
        })
    }

    /// Finds the Firecracker that an earlier daemon started. It looks in the cgroup, because
    /// Firecracker could have changed the pid file.
    pub(crate) fn find(jail: &Jail) -> Self {
        // Only Firecracker has a PID namespace of its own.
        let depth = |pid: &str| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
            Some(status.lines().find(|it| it.starts_with("NSpid:"))?.split_whitespace().count())
        };
        let is_jailed = |pid: &i32| depth(&pid.to_string()) != depth("self");
        let open = |wanted: bool| {
            let pid = jail.cgroup().processes().into_iter().find(|pid| is_jailed(pid) == wanted)?;
            let pidfd = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
            let console = Console::of(pid, jail.config().console_size.0);
            // If the pid is still in our cgroup, what was just opened cannot belong to a process
            // that reused it.
            jail.cgroup().processes().contains(&pid).then(|| {
                let network = wanted.then(|| Network::of_thread(pid)).transpose();
                let failed = |error: &anyhow::Error| {
                    tracing::error!(vm = jail.id(), "the guest has lost its network: {error:#}")
                };
                let network = network.inspect_err(failed).ok().flatten().map(Arc::new);
                Self { pidfd: Some(pidfd), console, pager: None, network }
            })
        };
        let pager = jail
            .dir()
            .join(pager::WORKING_SET_FILE)
            .exists()
            .then(|| open(false).and_then(|it| it.pidfd));
        Self { pager, ..open(true).unwrap_or_default() }
    }

    pub fn has_ended(&self) -> bool {
        has_ended(self.pidfd.as_ref()) || self.has_lost_its_pager()
    }

    pub fn has_lost_its_pager(&self) -> bool {
        self.pager.as_ref().is_some_and(|pidfd| has_ended(pidfd.as_ref()))
    }

    /// Returns when the page server dies, after which the VM would hang at its next page fault. It
    /// never returns for a VM without one.
    pub async fn pager_lost(&self) {
        let Some(pager) = &self.pager else { return std::future::pending().await };
        if let Some(Ok(pidfd)) = pager.as_ref().map(|pidfd| pidfd.try_clone().and_then(sys::watch))
        {
            let _ = pidfd.readable().await;
        }
    }

    pub fn console_tail(&self) -> String {
        self.console.as_ref().map(Console::tail).unwrap_or_default()
    }

    pub fn has_panicked(&self) -> bool {
        self.console.as_ref().is_some_and(Console::shows_panic)
    }
}

fn has_ended(pidfd: Option<&OwnedFd>) -> bool {
    pidfd.is_none_or(|pidfd| {
        let mut descriptors = [PollFd::new(pidfd, PollFlags::IN)];
        poll(&mut descriptors, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    })
}

/// Starts the page server in the VM's cgroup, so that it shares the VM's limits and is killed with
/// it. Its stdin is the listening socket that Firecracker will connect to.
fn start_pager(jail: &Jail, console: &Console) -> Result<OwnedFd> {
    let root = File::open(jail.root())?;
    let listener =
        UnixListener::bind(format!("/proc/self/fd/{}/{}", root.as_raw_fd(), pager::SOCKET))?;
    std::os::unix::fs::chown(jail.root().join(pager::SOCKET), Some(jail.uid), None)?;
    let mut command = confine::command(pager::COMMAND, &jail.dir());
    command.arg(jail.uid.to_string());
    let spawn =
        Spawn { stdin: Some(listener.as_fd()), output: Some(&console.0), ..Spawn::default() };
    let child =
        spawn.start(&command, Some(&jail.cgroup())).context("cannot start the page server")?;
    let pidfd = pidfd_open(child.0, PidfdFlags::empty());
    child.detach()?;
    Ok(pidfd?)
}
