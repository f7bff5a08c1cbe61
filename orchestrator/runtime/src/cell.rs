//! One guest, which is either a microVM or a container.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use hotcell_protocol::host::{Call, Link};
use hotcell_protocol::{DriveIdentity, Request};

use crate::drive::Drive;
use crate::jail::{GuestKind, Jail};
use crate::{Attachment, Container, Network, Priority, Runtime, Tracking, Vm, WritableDrives};

const NEEDS_A_VM: &str = "only a microVM can do this";

/// End a guest with [`Cell::destroy`]. If it is only dropped, it keeps running until the daemon
/// next stops or starts.
pub enum Cell {
    Vm(Box<Vm>),
    Container(Box<Container>),
}

/// A handle on a guest's share of busy cores.
pub struct CpuShare(Jail);

impl CpuShare {
    pub fn set(&self, priority: Priority) -> Result<()> {
        self.0.set_priority(priority)
    }
}

impl Cell {
    /// Takes over a guest that an earlier daemon started, even if it has died since. Returns `None`
    /// if its jail is gone.
    pub fn adopt(runtime: &Arc<Runtime>, id: &str) -> Option<Self> {
        let jail = runtime.jails.find(id)?;
        match jail.kind {
            GuestKind::Firecracker => Some(Self::Vm(Vm::adopt(runtime, jail).into())),
            GuestKind::Container => {
                Container::adopt(runtime, jail).map(|it| Self::Container(it.into()))
            }
        }
    }

    /// Fails if the guest is a container.
    pub fn vm(&self) -> Result<&Vm> {
        match self {
            Self::Vm(vm) => Ok(vm),
            Self::Container(_) => bail!(NEEDS_A_VM),
        }
    }

    pub fn vm_mut(&mut self) -> Result<&mut Vm> {
        match self {
            Self::Vm(vm) => Ok(vm),
            Self::Container(_) => bail!(NEEDS_A_VM),
        }
    }

    pub fn container(&self) -> Option<&Container> {
        match self {
            Self::Vm(_) => None,
            Self::Container(container) => Some(container),
        }
    }

    pub fn as_container(&self) -> Result<&Container> {
        self.container().context("only a container can do this")
    }

    pub fn id(&self) -> &str {
        self.jail().id()
    }

    pub fn link(&self) -> &Link {
        match self {
            Self::Vm(vm) => vm.link(),
            Self::Container(container) => container.link(),
        }
    }

    /// Returns `None` if the guest had already died when this daemon adopted it.
    pub fn network(&self) -> Option<Arc<Network>> {
        match self {
            Self::Vm(vm) => vm.network(),
            Self::Container(container) => Some(container.network()),
        }
    }

    /// The uid under which this guest's egress proxy runs. No other guest shares it.
    pub fn uid(&self) -> u32 {
        match self {
            Self::Vm(_) => self.jail().uid(),
            Self::Container(_) => self.jail().uid() + hotcell_protocol::container::LINK_OWNER,
        }
    }

    pub fn is_alive(&self) -> bool {
        match self {
            Self::Vm(vm) => vm.is_alive(),
            Self::Container(container) => container.is_alive(),
        }
    }

    pub fn processes(&self) -> Vec<i32> {
        self.jail().cgroup().processes()
    }

    /// The host's CPU time for this guest so far, with that of its start.
    pub fn cpu_time(&self) -> std::time::Duration {
        self.jail().cpu_time()
    }

    pub fn cpu_share(&self) -> CpuShare {
        CpuShare(self.jail().clone())
    }

    /// Prepares a blank workspace drive of this size for the claim, unless one is ready.
    pub async fn prepare_workspace(&mut self, bytes: u64) -> Result<DriveIdentity> {
        match self {
            Self::Vm(vm) => vm.prepare_workspace(bytes).await,
            Self::Container(container) => container.prepare_workspace(bytes).await,
        }
    }

    pub fn drives(&self) -> WritableDrives {
        WritableDrives {
            jail: self.jail().clone(),
            container: self.container().map(Container::drives_on_host),
        }
    }

    /// From now on, what the guest syncs reaches the host's disk.
    pub async fn make_durable(&self) -> Result<()> {
        match self {
            Self::Vm(vm) => vm.request_done(Request::MakeDurable).await,
            Self::Container(container) => container.make_durable().await,
        }
    }

    /// The repository that was mounted ahead, if any. The guest cannot be claimed for another.
    pub fn premounted(&self) -> Option<&Drive> {
        if let Self::Vm(vm) = self { vm.premounted() } else { None }
    }

    pub fn tracking(&self) -> Tracking {
        if let Self::Vm(vm) = self { vm.tracking } else { Tracking::Off }
    }

    /// Attaches the drives and sends the claim to the agent. More requests may be sent before the
    /// reply.
    pub async fn claim(&mut self, attachment: &Attachment) -> Result<Call> {
        match self {
            Self::Vm(vm) => vm.claim(attachment).await,
            Self::Container(container) => container.claim(attachment).await,
        }
    }

    pub async fn destroy(self) {
        match self {
            Self::Vm(vm) => vm.destroy().await,
            Self::Container(container) => container.destroy().await,
        }
    }

    fn jail(&self) -> &Jail {
        match self {
            Self::Vm(vm) => &vm.jail,
            Self::Container(container) => container.jail(),
        }
    }
}
