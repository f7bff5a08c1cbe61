//! A jail for a helper that talks to the internet. Like a guest, the helper has a uid and a cgroup
//! of its own, and a network that leads only to the egress proxy.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::chown;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::Arc;

use anyhow::Result;
use hotcell_protocol::network::{GATEWAY, RESOLVER};
use nix::sched::{CloneFlags, setns};
use serde::{Deserialize, Serialize};

use crate::jail::{GuestKind, Jail, Limits};
use crate::{Network, Runtime, confine};

const LIMITS: Limits = Limits { cpu_percent: 200, threads: 32, memory_bytes: 512 << 20 };

/// Dropping it kills the helper, and blocks until the jail is gone.
pub struct Enclosure {
    jail: Jail,
    pub network: Arc<Network>,
    inside: File,
}

/// What a helper needs to confine itself.
#[derive(Serialize, Deserialize)]
pub struct Entrance {
    namespace: PathBuf,
    uid: u32,
}

impl Enclosure {
    /// This call blocks.
    pub fn new(runtime: &Runtime) -> Result<Self> {
        let made = runtime.jails.create_jail(GuestKind::Container, LIMITS, |jail| {
            let (network, inside, mut netlink) = Network::with_veth()?;
            tokio::runtime::Handle::current().block_on(netlink.set_default_gateway(GATEWAY))?;
            let [etc, tmp] = ["void/etc", "void/tmp"].map(|name| jail.dir().join(name));
            [&etc, &tmp].into_iter().try_for_each(fs::create_dir_all)?;
            fs::write(etc.join("resolv.conf"), format!("nameserver {RESOLVER}\n"))?;
            for path in [jail.dir().join("void"), etc.join("resolv.conf"), etc, tmp] {
                chown(path, Some(jail.uid()), None)?;
            }
            Ok((network, inside))
        });
        made.map(|(jail, (network, inside))| Self { jail, network: network.into(), inside })
    }

    /// The uid for the proxy. It is not the helper's, which could otherwise signal the proxy.
    pub fn proxy_uid(&self) -> u32 {
        self.jail.uid() + 1
    }

    pub fn entrance(&self) -> Entrance {
        let namespace = format!("/proc/{}/fd/{}", std::process::id(), self.inside.as_raw_fd());
        Entrance { namespace: namespace.into(), uid: self.jail.uid() }
    }

    /// Starts the hidden command `name`, with pipes. It must start no thread before it has read
    /// from its stdin.
    pub fn spawn(&self, name: &str) -> Result<Child> {
        let mut command = confine::command(name, &self.jail.dir());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // Before 2.34, glibc loads this at the first lookup, when the helper has no files any more.
        command.env("LD_PRELOAD", "libnss_dns.so.2");
        let child = command.envs(confine::certificate_variables()).spawn()?;
        for mut file in self.jail.cgroup().join_files()? {
            file.write_all(child.id().to_string().as_bytes())?;
        }
        Ok(child)
    }
}

impl Drop for Enclosure {
    fn drop(&mut self) {
        if let Err(error) = self.jail.remove() {
            tracing::warn!("cannot remove a helper's jail: {error:#}");
        }
    }
}

impl Entrance {
    /// Leaves this process only the proxy's network, and an empty `/tmp`.
    pub fn enter(&self) -> Result<()> {
        setns(File::open(&self.namespace)?, CloneFlags::CLONE_NEWNET)?;
        confine::drop_privileges_but_threads(self.uid, confine::Helper::Puller, LIMITS.threads)
    }
}
