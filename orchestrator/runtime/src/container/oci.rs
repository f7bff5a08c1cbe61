//! Starts runc or runsc.

use hotcell_api::Profile;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use nix::sched::{CloneFlags, setns};
use rustix::mount::{MountFlags, mount, mount_bind_recursive};

use super::mounts::BindMount;
use super::spec;
use super::staging::{DIR, Staging, helper_cgroup};
use crate::host::find_tool;
use crate::jail::{Console, Network, Spawn};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OciRuntime {
    Runc,
    Runsc,
}

impl OciRuntime {
    /// `None` for a microVM.
    pub fn of(profile: Profile) -> Option<Self> {
        match profile {
            Profile::Container => Some(Self::Runc),
            Profile::Gvisor => Some(Self::Runsc),
            Profile::Microvm => None,
        }
    }

    pub fn program(self) -> &'static str {
        match self {
            Self::Runc => "runc",
            Self::Runsc => "runsc",
        }
    }

    /// Starts the container, and must run in the staging namespace. Returns the pid of the agent,
    /// or of the gVisor process that runs it.
    pub(super) fn start(
        self,
        staging: &Staging,
        bind_mounts: &[BindMount],
        is_for_build: bool,
        (outside, inside): (&Network, &File),
        console: &Console,
    ) -> Result<i32> {
        let network = format!("/proc/{}/fd/{}", std::process::id(), inside.as_raw_fd());
        let cgroup = staging.jail.cgroup().child("guest");
        let spec = spec::build(
            self,
            staging.jail.uid(),
            &cgroup.name,
            &network,
            bind_mounts,
            is_for_build,
        )?;
        fs::write("config.json", serde_json::to_vec(&spec)?)?;
        // runsc's control socket is abstract, so any process in its network namespace could
        // connect. Start it in a private one.
        setns(&outside.namespace, CloneFlags::CLONE_NEWNET)?;
        let mut command = Command::new(find_tool(self.program())?);
        command.arg(format!("--root={DIR}/state"));
        if self == Self::Runsc {
            hide_network_settings(staging)?;
            command.args([
                "--network=sandbox",
                "--host-uds=open",
                "--overlay2=none",
                "--ignore-cgroups",
            ]);
            // Otherwise gVisor keeps the times of files to itself, and a layer would lack them.
            command.args(is_for_build.then_some("--file-access=shared"));
        }
        command.args(["run", "--detach", "--pid-file=pid", "--bundle", DIR, staging.jail.id()]);
        let spawn = Spawn { output: Some(&console.0), ..Spawn::default() };
        let status = spawn.start(&command, Some(&helper_cgroup(&staging.jail)))?.wait()?;
        ensure!(status.success(), "{} failed ({status}):\n{}", self.program(), console.tail());
        Ok(fs::read_to_string("pid")?.trim().parse()?)
    }
}

/// Before 2024-08, runsc refuses a network namespace that shows `net.core.rmem_default`, because it
/// takes it for the host's. Newer kernels show that file everywhere, so it is covered here. The
/// extra mount of proc is needed because the kernel lets runsc mount /proc only while an uncovered
/// one exists.
fn hide_network_settings(staging: &Staging) -> Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    if Path::new("/proc/sys/net/core/rmem_default").exists() {
        mount_bind_recursive("/proc", staging.directory("proc", 0)?)?;
        mount("none", "/proc/sys/net", "tmpfs", flags | MountFlags::RDONLY, None)?;
    }
    Ok(())
}
