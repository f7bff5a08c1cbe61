//! What `/proc` says about the processes of an instance.

use std::fs;
use std::path::PathBuf;

use rustix::process::Signal;

use crate::{Instance, eventually, signal};

const DAEMON_UID: &str = "1799999998";

#[derive(Debug, Clone, Copy)]
pub struct Process(pub i32);

impl Process {
    pub fn own() -> Self {
        Self(std::process::id() as i32)
    }

    /// Empty once the process is gone.
    fn read(&self, file: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{file}", self.0)).unwrap_or_default()
    }

    pub fn command(&self) -> String {
        self.read("cmdline").replace('\0', " ").trim_end().into()
    }

    /// A line of its `status`.
    pub fn field(&self, name: &str) -> String {
        let status = self.read("status");
        let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap_or_default().trim().into()
    }

    /// A count, or a size in KiB, of its `status`.
    #[track_caller]
    pub fn figure(&self, name: &str) -> u64 {
        self.field(name).trim_end_matches(" kB").parse().expect("the process lives")
    }

    /// False too if a socket keeps another network namespace alive: its table lacks that socket.
    fn has_only_seqpacket_sockets(&self) -> bool {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", self.0)).unwrap().flatten();
        let targets = Vec::from_iter(descriptors.flat_map(|it| fs::read_link(it.path())));
        let mut inodes = targets
            .iter()
            .filter_map(|it| it.to_str()?.strip_prefix("socket:[")?.strip_suffix(']'));
        let table = self.read("net/unix");
        let rows = Vec::from_iter(table.lines().map(|it| Vec::from_iter(it.split_whitespace())));
        inodes.all(|inode| {
            rows.iter().any(|row| matches!(row[..], [.., "0005", _, it] if it == inode))
        })
    }

    fn user_namespace(&self) -> Option<PathBuf> {
        fs::read_link(format!("/proc/{}/ns/user", self.0)).ok()
    }

    /// Whether it has one of root's ids, or lives where a capability counts on the host.
    fn is_privileged(&self) -> bool {
        let has_id_0 = |name| self.field(name).split_whitespace().any(|id| id == "0");
        ["Uid", "Gid", "Groups"].into_iter().any(has_id_0)
            || self.user_namespace() == Self::own().user_namespace()
    }

    #[track_caller]
    pub fn assert_confined(&self) {
        let fields = ["CapPrm", "NoNewPrivs", "Seccomp"].map(|name| self.field(name));
        assert_eq!(fields, ["0000000000000000", "1", "2"], "{}", self.command());
        assert!(!["0", DAEMON_UID].contains(&self.field("Uid").split('\t').next().unwrap()));
    }
}

fn all_processes() -> impl Iterator<Item = Process> {
    fs::read_dir("/proc")
        .unwrap()
        .flat_map(|it| it.ok()?.file_name().to_str()?.parse().ok().map(Process))
}

impl Instance {
    pub fn warden_pid(&self) -> i32 {
        let daemon = self.daemon_pid().to_string();
        all_processes()
            .find(|it| it.field("PPid") == daemon && it.command() == "hotcell warden")
            .unwrap()
            .0
    }

    /// `kill -9`, and waits until the daemon has left the home.
    pub fn kill_warden(&self) {
        signal(self.warden_pid(), Signal::KILL);
        fs::File::open(self.home.join("run/lock")).unwrap().lock_shared().unwrap();
    }

    /// The daemon, its helpers and its guests, which are all in one cgroup.
    pub fn processes(&self) -> Vec<Process> {
        let cgroups = Process(self.daemon_pid()).read("cgroup");
        let cgroup =
            cgroups.lines().find_map(|it| it.strip_prefix("0::")?.strip_suffix("daemon")).unwrap();
        all_processes().filter(|it| it.read("cgroup").contains(cgroup)).collect()
    }
}

/// Returns the processes of the instance, with the warden.
#[track_caller]
pub fn assert_only_the_warden_is_root(instance: &Instance) -> Vec<Process> {
    let (daemon, warden) = (Process(instance.daemon_pid()), Process(instance.warden_pid()));
    assert_eq!(daemon.field("Uid"), [DAEMON_UID; 4].join("\t"));
    assert_eq!(daemon.field("NoNewPrivs"), "1");
    let mut processes = instance.processes();
    processes.push(warden);
    let privileged =
        Vec::from_iter(processes.iter().filter(|it| it.is_privileged()).map(Process::command));
    assert_eq!(privileged, ["hotcell warden"]);

    // It also holds the sockets that it opens for a new guest's proxy, until it has sent them.
    eventually("the warden's only sockets are its connections to the daemon", || {
        warden.has_only_seqpacket_sockets().then_some(())
    });
    processes
}
