//! What the two OCI runtimes are told. Nothing in it comes from a request but the places of caches.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use hotcell_protocol::container::{AGENT_FILE, IDS, LINK_DIR, UNDER_RUNC, UNDER_RUNSC};
use nix::sched::{CloneFlags, setns};
use rustix::mount::{MountFlags, mount};
use rustix::process::{Resource, getrlimit};
use serde_json::{Value, json};

use super::mounts::Shown;
use super::stage::{DIR, ROOT, Stage, helpers};
use crate::host::find_tool;
use crate::jail::{Console, Network, sys};

/// The agent's, in the container's own user namespace. It starts commands without any.
const CAPABILITIES: [&str; 8] = [
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_KILL",
    "CAP_SETGID",
    "CAP_SETPCAP",
    "CAP_SETUID",
    "CAP_SYS_PTRACE",
];
const MASKED_IN_PROC: [&str; 9] = [
    "acpi",
    "asound",
    "interrupts",
    "kcore",
    "keys",
    "latency_stats",
    "sched_debug",
    "scsi",
    "timer_list",
];
const READ_ONLY_IN_PROC: [&str; 5] = ["bus", "fs", "irq", "sys", "sysrq-trigger"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OciRuntime {
    Runc,
    Runsc,
}

impl OciRuntime {
    pub fn program(self) -> &'static str {
        match self {
            Self::Runc => "runc",
            Self::Runsc => "runsc",
        }
    }

    /// Within the stage. Returns the pid of the agent, or of the gVisor that runs it.
    pub(super) fn start(
        self,
        stage: &Stage,
        shown: &[Shown],
        (outside, inside): (&Network, &File),
        console: &Console,
    ) -> Result<i32> {
        fs::write("config.json", self.configuration(stage, shown, inside).to_string())?;
        // Where nobody can reach runsc's control socket, which has no path.
        setns(&outside.namespace, CloneFlags::CLONE_NEWNET)?;
        let mut command = Command::new(find_tool(self.program())?);
        command.arg(format!("--root={DIR}/state"));
        if self == Self::Runsc {
            hide_network_settings(stage)?;
            command.args([
                "--network=sandbox",
                "--host-uds=open",
                "--overlay2=none",
                "--ignore-cgroups",
            ]);
        }
        command.args(["run", "--detach", "--pid-file=pid", "--bundle", DIR, stage.jail.id()]);
        command
            .env_clear()
            .stdin(Stdio::null())
            .stdout(console.0.try_clone()?)
            .stderr(console.0.try_clone()?);
        sys::start_in_cgroup(&mut command, helpers(&stage.jail).entrances()?);
        let status = command.status().with_context(|| format!("cannot run {}", self.program()))?;
        ensure!(status.success(), "{} failed ({status}):\n{}", self.program(), console.tail());
        Ok(fs::read_to_string("pid")?.trim().parse()?)
    }

    fn configuration(self, stage: &Stage, shown: &[Shown], network: &File) -> Value {
        let own = |kind: &str, path: &str, options: &str| json!({ "type": kind, "source": kind, "destination": path, "options": options.split(',').collect::<Vec<_>>() });
        let mut mounts = vec![
            own("proc", "/proc", "nosuid,nodev,noexec"),
            own("tmpfs", "/dev", "nosuid,mode=755,size=65536k"),
            own("devpts", "/dev/pts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
            own("tmpfs", "/dev/shm", "nosuid,nodev,mode=1777"),
        ];
        // They are below the root already. But gVisor takes that for its own, and holds writes back.
        mounts.extend(shown.iter().filter(|_| self == Self::Runsc).map(|Shown { name, path, is_read_only }| {
            let options = ["rbind", if *is_read_only { "ro" } else { "rw" }];
            json!({ "type": "bind", "source": Path::new(DIR).join(name), "destination": path, "options": options })
        }));
        let mut namespaces =
            ["user", "mount", "pid", "ipc", "uts"].map(|kind| json!({ "type": kind })).to_vec();
        namespaces.push(json!({ "type": "network", "path": format!("/proc/{}/fd/{}", std::process::id(), network.as_raw_fd()) }));
        let ids = json!([{ "containerID": 0, "hostID": stage.jail.uid(), "size": IDS }]);
        let open_files = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX).min(65_536);
        let in_proc = |name| format!("/proc/{name}");
        json!({
            "ociVersion": "1.0.2",
            "hostname": "hotcell",
            "root": { "path": Path::new(DIR).join(ROOT) },
            "mounts": mounts,
            "process": {
                "args": [format!("{LINK_DIR}/{AGENT_FILE}"), if self == Self::Runc { UNDER_RUNC } else { UNDER_RUNSC }],
                "cwd": "/",
                "env": ["HOME=/"],
                "user": { "uid": 0, "gid": 0 },
                "capabilities": { "bounding": CAPABILITIES, "effective": CAPABILITIES, "permitted": CAPABILITIES },
                "noNewPrivileges": true,
                // A host's handler of core dumps would run as root, on what a guest wrote. Only
                // a limit of 1 keeps the kernel from starting it.
                "rlimits": [
                    { "type": "RLIMIT_NOFILE", "soft": open_files, "hard": open_files },
                    { "type": "RLIMIT_CORE", "soft": 1, "hard": 1 },
                ],
            },
            "linux": {
                "namespaces": namespaces,
                "uidMappings": ids,
                "gidMappings": ids,
                "cgroupsPath": format!("/{}", stage.jail.cgroup().child("guest").name),
                "resources": { "devices": [{ "allow": false, "access": "rwm" }] },
                "rootfsPropagation": if self == Self::Runc { "rslave" } else { "rprivate" },
                "maskedPaths": MASKED_IN_PROC.map(in_proc),
                "readonlyPaths": READ_ONLY_IN_PROC.map(in_proc),
            },
        })
    }
}

/// Before 2024-08, runsc takes any network namespace that shows `net.core.rmem_default` for the host's
/// own, and newer kernels show it in all. It mounts its own /proc only while a whole one is in sight.
fn hide_network_settings(stage: &Stage) -> Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    if Path::new("/proc/sys/net/core/rmem_default").exists() {
        mount("proc", stage.directory("proc", 0)?, "proc", flags, None)?;
        mount("none", "/proc/sys/net", "tmpfs", flags | MountFlags::RDONLY, None)?;
    }
    Ok(())
}
