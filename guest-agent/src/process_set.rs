//! Tracks all the processes of one command, including those that call `setsid` or fork twice.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{fs, io, process};

use hotcell_protocol::container::TAGS;
use hotcell_protocol::{Command, RequestId};
use nix::sys::signal::{SIGKILL, kill, killpg};
use nix::unistd::{Pid, getpgid};
use rustix::thread::CapabilitySet;

use crate::Platform;
use crate::build::IS_BUILD;
use crate::cgroup::Cgroup;
use crate::sys::{self, Confinement};
use crate::user::User;

/// What root keeps in a build's container. Package managers set owners, and switch users.
const TO_INSTALL: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID);

static TAGS_ISSUED: AtomicU32 = AtomicU32::new(0);

pub enum ProcessSet {
    Cgroup(Cgroup),
    /// A container has no cgroups, so each command of a sandbox is tagged with a supplementary
    /// group, which a process cannot drop without capabilities. A task's command has no tag, and
    /// owns every untagged process.
    Tagged(Option<u32>),
}

impl ProcessSet {
    /// Creates an empty set, and configures `child` to join it when it is spawned.
    pub fn create(
        platform: Platform,
        (id, command): (RequestId, &Command),
        child: &mut process::Command,
        user: &User,
    ) -> io::Result<Self> {
        let (family, confinement) = if platform == Platform::MicroVm {
            crate::modules::allow_for(user.uid);
            let cgroup = Cgroup::create(id, command.max_processes)?;
            let procs = cgroup.procs()?;
            (Self::Cgroup(cgroup), Confinement::Cgroup(procs))
        } else {
            let tag = command.leave_descendants.then(free_tag);
            // Under runc the host's cgroup limits the processes, and can report a refused fork.
            let max_processes = (platform == Platform::Runsc).then_some(command.max_processes);
            let kept = if *IS_BUILD && user.uid == 0 { TO_INSTALL } else { CapabilitySet::empty() };
            (Self::Tagged(tag), Confinement::FewCapabilities { kept, tag, max_processes })
        };
        sys::confine(child, confinement, user, command.terminal.is_some());
        Ok(family)
    }

    pub fn processes(&self) -> Vec<u32> {
        match self {
            Self::Cgroup(cgroup) => cgroup.processes(),
            Self::Tagged(tag) => tagged(*tag),
        }
    }

    /// Kills every process, and waits until they are gone.
    pub async fn kill_all(&self) -> io::Result<()> {
        if let Self::Cgroup(cgroup) = self {
            return cgroup.kill_all().await;
        }
        loop {
            // `kill(-1)` and `killpg` are atomic. A fork bomb could outrun a list of pids.
            if TAGS_ISSUED.load(Ordering::Relaxed) == 0 {
                let _ = kill(Pid::from_raw(-1), SIGKILL);
            }
            let processes = self.processes();
            if processes.is_empty() {
                return Ok(());
            }
            for pid in processes.into_iter().map(|pid| Pid::from_raw(pid.cast_signed())) {
                let _ = getpgid(Some(pid)).and_then(|group| killpg(group, SIGKILL));
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// Returns at once unless they are in a cgroup.
    pub async fn wait_until_empty(&self) {
        if let Self::Cgroup(cgroup) = self {
            let _ = cgroup.wait_until_empty().await;
        }
    }
}

fn free_tag() -> u32 {
    loop {
        let (issued, count) = (TAGS_ISSUED.fetch_add(1, Ordering::Relaxed), TAGS.end - TAGS.start);
        let tag = TAGS.start + issued % count;
        if issued < count || tagged(Some(tag)).is_empty() {
            return tag;
        }
    }
}

fn tagged(wanted: Option<u32>) -> Vec<u32> {
    let has_tag = |pid: &u32| {
        let Ok(status) = fs::read(format!("/proc/{pid}/status")) else { return false };
        // The search runs backwards because the first line has a name that the process chose.
        let status = String::from_utf8_lossy(&status);
        let groups = status.lines().rev().find_map(|line| line.strip_prefix("Groups:"));
        let mut groups = groups.unwrap_or_default().split_whitespace().flat_map(str::parse);
        groups.find(|group| TAGS.contains(group)) == wanted
    };
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|&pid| pid != 1).filter(has_tag).collect()
}
