//! One container, under runc or under gVisor's runsc, and the link to the agent inside it.

mod drives;
mod images;
mod mounts;
mod oci;
mod owners;
mod spec;
mod staging;

use std::fs::{self, File, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use hotcell_protocol::container::SOCKET_FILE;
use hotcell_protocol::host::{Call, Link};
use hotcell_protocol::network::GATEWAY;
use hotcell_protocol::{Access, DriveIdentity, LinkError, Provisions, Request, Slot};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use self::drives::READY_FILE;
pub use self::drives::{ContainerDrives, RootBaseline};
pub use self::images::Images;
use self::mounts::{BindMount, LINK, WORKSPACE};
pub use self::oci::OciRuntime;
use self::staging::Staging;
pub(crate) use self::staging::clone_mount;
use crate::jail::{Console, GuestKind, Jail, LimitHits, Limits, Network, sys};
use crate::netlink::Netlink;
use crate::vm::START_TIMEOUT;
use crate::{
    Attachment, Checkpoint, ColdStart, Machine, Runtime, Service, blocking, expect_done, rehearsal,
    remove_path,
};

const FIRST_PROCESS_FILE: &str = "first.pid";
/// Extra threads in the limit for the agent, the namespace holder and runc.
const OWN_THREADS: u64 = 16;
/// gVisor limits its guest's processes itself, and needs several of the host's threads for each.
const THREADS_PER_GVISOR_PROCESS: u64 = 16;
/// The kernel's file timestamps advance in steps of up to this length.
const CLOCK_TICK: Duration = Duration::from_millis(10);

pub struct Container {
    runtime: Arc<Runtime>,
    staging: Arc<Staging>,
    network: Arc<Network>,
    link: Link,
    /// What `start` needs. It is `None` once the container has started.
    start_config: Option<StartConfig>,
    /// A socket in the container's own namespace. The claim uses it to add the default route.
    netlink: Option<Netlink>,
    workspace: Option<DriveIdentity>,
    connector: Option<JoinHandle<()>>,
    /// The counts that `new_refusals` last reported.
    reported_hits: Mutex<LimitHits>,
}

struct StartConfig {
    oci: OciRuntime,
    is_for_build: bool,
    service: Service,
    bind_mounts: Vec<BindMount>,
    network: File,
}

impl Container {
    /// Prepares a container for the pool. Under runc it starts now. Under gVisor it starts only
    /// when it is claimed, because gVisor accepts no new mounts once it runs.
    pub async fn prepare(
        runtime: &Arc<Runtime>,
        oci: OciRuntime,
        machine: &Machine,
        max_processes: u32,
    ) -> Result<Self> {
        let mut container = Self::mount(runtime, oci, machine, max_processes, None).await?;
        if oci == OciRuntime::Runc {
            if let Err(error) = container.start().await {
                container.destroy().await;
                return Err(error);
            }
            // Wait one tick, so that a command's first write has a later timestamp than the ready
            // file.
            sleep(CLOCK_TICK).await;
        }
        Ok(container)
    }

    /// Starts a container that has a route to its proxy, and no workspace.
    pub async fn start_for_build(
        runtime: &Arc<Runtime>,
        oci: OciRuntime,
        machine: &Machine,
        max_processes: u32,
    ) -> Result<Self> {
        let mut container = Self::mount(runtime, oci, machine, max_processes, None).await?;
        let started = async {
            let mut netlink = container.netlink.take().context("the container has no network")?;
            netlink.set_default_gateway(GATEWAY).await?;
            container.start().await
        };
        match started.await {
            Ok(()) => Ok(container),
            Err(error) => {
                container.destroy().await;
                Err(error)
            }
        }
    }

    /// Prepares a container on copies of an earlier one's drives. It starts when it is claimed.
    pub(crate) async fn start_cold(
        runtime: &Arc<Runtime>,
        oci: OciRuntime,
        machine: &Machine,
        start: ColdStart,
        saved: &Checkpoint,
    ) -> Result<Self> {
        let saved = Some(saved.clone());
        Self::mount(runtime, oci, machine, start.max_processes, saved).await
    }

    async fn mount(
        runtime: &Arc<Runtime>,
        oci: OciRuntime,
        machine: &Machine,
        max_processes: u32,
        saved: Option<Checkpoint>,
    ) -> Result<Self> {
        let config = runtime.jails.config();
        let (threads, overhead) = match oci {
            OciRuntime::Runc => (u64::from(max_processes) + OWN_THREADS, 0),
            OciRuntime::Runsc => (
                (u64::from(max_processes) + OWN_THREADS) * THREADS_PER_GVISOR_PROCESS,
                config.memory_overhead.0,
            ),
        };
        let limits = Limits {
            cpu_percent: u64::from(machine.vcpus) * 100,
            threads,
            memory_bytes: machine.memory_bytes() + overhead,
        };
        let (shared, machine) = (runtime.clone(), machine.clone());
        blocking(move || {
            if saved.is_none() {
                machine.verify_images()?;
            }
            let prepared = shared.jails.create_jail(GuestKind::Container, limits, |jail| {
                let (network, inside, netlink) =
                    Network::with_veth().context("cannot make a network namespace")?;
                let staging = Staging::create(jail, &shared.agent, &network)?;
                let bind_mounts = staging.run_inside(|| {
                    match &saved {
                        Some(saved) => staging.mount_copies(saved)?,
                        None => {
                            _ = staging.mount_blank(
                                &shared,
                                Slot::Scratch,
                                machine.scratch_bytes,
                            )?
                        }
                    }
                    staging.mount_root(&shared, &machine)
                })?;
                let start_config = StartConfig {
                    oci,
                    is_for_build: machine.is_for_build,
                    service: machine.service.clone(),
                    bind_mounts,
                    network: inside,
                };
                Ok(Self {
                    start_config: Some(start_config),
                    netlink: Some(netlink),
                    ..Self::of(&shared, staging, network, Link::default())
                })
            });
            Ok(prepared?.1)
        })
        .await
    }

    /// Takes over a container from an earlier daemon. If it has died, its link closes, but its
    /// workspace can still be read.
    pub(crate) fn adopt(runtime: &Arc<Runtime>, jail: Jail) -> Option<Self> {
        let adopt = || {
            // The daemon may have died in the middle of a diff.
            jail.cgroup().thaw();
            let staging = Staging::find(&jail)?;
            let network = Network::of_thread(staging.holder)?;
            let mut container = Self::of(runtime, staging, network, Link::adopting());
            let pid = fs::read_to_string(jail.dir().join(FIRST_PROCESS_FILE))
                .ok()
                .and_then(|pid| pid.parse().ok());
            match pid {
                Some(pid) => container.connect(container.staging.run_inside(listen)?, pid, None)?,
                // It never started, so it never had a command.
                None => container.link.close(LinkError::Disconnected),
            }
            anyhow::Ok(container)
        };
        let forget = |error: &anyhow::Error| {
            tracing::error!(container = jail.id(), "cannot adopt a container: {error:#}");
            let _ = jail.remove();
        };
        adopt().inspect_err(forget).ok()
    }

    fn of(runtime: &Arc<Runtime>, staging: Staging, network: Network, link: Link) -> Self {
        let (start_config, netlink, workspace, connector, reported_hits) = Default::default();
        Self {
            runtime: runtime.clone(),
            staging: staging.into(),
            network: network.into(),
            link,
            start_config,
            netlink,
            workspace,
            connector,
            reported_hits,
        }
    }

    pub(crate) fn jail(&self) -> &Jail {
        &self.staging.jail
    }

    pub(crate) fn link(&self) -> &Link {
        &self.link
    }

    pub(crate) fn network(&self) -> Arc<Network> {
        self.network.clone()
    }

    pub(crate) fn is_alive(&self) -> bool {
        !self.link.is_closed()
    }

    pub fn drives_on_host(&self) -> ContainerDrives {
        ContainerDrives(self.staging.clone())
    }

    /// How often the container has hit its memory and process limits since the last call.
    pub fn new_limit_hits(&self) -> LimitHits {
        let now = self.jail().cgroup().limit_hits();
        let mut reported = self.reported_hits.lock().unwrap_or_else(PoisonError::into_inner);
        let before = std::mem::replace(&mut *reported, now);
        LimitHits {
            out_of_memory_kills: now.out_of_memory_kills.saturating_sub(before.out_of_memory_kills),
            forks: now.forks.saturating_sub(before.forks),
        }
    }

    pub(crate) async fn prepare_workspace(&mut self, bytes: u64) -> Result<DriveIdentity> {
        if let Some(ready) = self.workspace.filter(|ready| ready.bytes == bytes) {
            return Ok(ready);
        }
        let blank = self.in_staging(move |staging, runtime| {
            staging.mount_blank(runtime, Slot::Workspace, bytes)
        });
        Ok(*self.workspace.insert(blank.await?))
    }

    pub(crate) async fn claim(&mut self, attachment: &Attachment) -> Result<Call> {
        let mut netlink = self.netlink.take().context("the container has served already")?;
        let (copy, provisions) =
            (attachment.clone(), attachment.provisions.clone().unwrap_or_default());
        let is_running = self.start_config.is_none();
        let mounted = self.in_staging(move |staging, runtime| {
            let bind_mounts = staging.mount_claim(runtime, &copy)?;
            if is_running {
                let pid = fs::read_to_string(staging.jail.dir().join(FIRST_PROCESS_FILE))?;
                staging.repeat_in_container(pid.parse()?, &bind_mounts)?;
            }
            Ok(bind_mounts)
        });
        let (bind_mounts, routed) = tokio::join!(mounted, netlink.set_default_gateway(GATEWAY));
        let bind_mounts = routed.and(bind_mounts)?;
        if let Some(start_config) = &mut self.start_config {
            start_config.bind_mounts.extend(bind_mounts);
            self.start().await?;
        }
        attachment.place(&self.link).await?;
        let has_brokers = provisions.authority.is_some();
        let entered =
            self.link.call(Request::Enter(Provisions { secrets: Vec::new(), ..provisions }));
        if has_brokers {
            // The agent writes to the system's certificates, which is no change of a command's.
            entered.reply().await?;
            self.in_staging(|_, _| Ok(fs::write(READY_FILE, "again")?)).await?;
            sleep(CLOCK_TICK).await;
        }
        Ok(entered)
    }

    /// Mounts the workspace only so that the host can read it. No command ever runs in this
    /// container.
    pub async fn mount_to_read(&self, attachment: Attachment) -> Result<()> {
        self.in_staging(move |staging, runtime| staging.mount_claim(runtime, &attachment).map(drop))
            .await
    }

    pub(crate) async fn make_durable(&self) -> Result<()> {
        self.in_staging(|_, _| mounts::make_durable()).await
    }

    /// A container gets a command only once it has started and has its workspace. The host can
    /// tell that also of a dead one.
    pub async fn may_have_run_a_command(&self) -> Result<bool> {
        self.in_staging(|_, _| Ok(fs::exists(READY_FILE)? && fs::exists(WORKSPACE)?)).await
    }

    /// Checks that the template can start and be claimed, and then destroys the container.
    pub async fn self_test(mut self) -> Result<()> {
        let checked = async {
            self.prepare_workspace(rehearsal::WORKSPACE_BYTES).await?;
            let repository = self.runtime.rehearsal.drive().await?;
            expect_done(&self.claim(&Attachment::of(repository, Access::ReadWrite)).await?).await
        };
        let checked =
            timeout(rehearsal::TIMEOUT, checked).await.context("the container does not answer");
        self.destroy().await;
        checked?
    }

    /// A failure is only logged, because the daemon removes leftover jails when it next stops or
    /// starts.
    pub(crate) async fn destroy(mut self) {
        self.connector.take().inspect(JoinHandle::abort);
        self.link.close(LinkError::Closed("the container was stopped".into()));
        let id = self.jail().id().to_owned();
        // Dropping the last reference to the mounts waits for the unmount, so it must not happen on
        // an async thread.
        if let Err(error) = blocking(move || self.jail().remove()).await {
            tracing::error!(container = id, "cannot remove the container: {error:#}");
        }
    }

    async fn start(&mut self) -> Result<()> {
        let StartConfig { oci, is_for_build, service, bind_mounts, network } =
            self.start_config.take().context("it has started already")?;
        let console = Arc::new(Console::new(self.jail().config().console_size.0)?);
        let (outside, output) = (self.network.clone(), console.clone());
        let started = self.in_staging(move |staging, runtime| {
            let (_open, listener) = (runtime.jails.hold_open()?, listen()?);
            let pid =
                oci.start(staging, &bind_mounts, is_for_build, (&outside, &network), &output)?;
            fs::write(staging.jail.dir().join(FIRST_PROCESS_FILE), pid.to_string())?;
            Ok((listener, pid))
        });
        // The OCI runtime reads the template's /etc/passwd, and hangs if that is a FIFO. `destroy`
        // then kills it.
        let hung = |_| {
            anyhow!("{} hangs; are the template's /etc/passwd and /etc/group files?", oci.program())
        };
        let (listener, pid) = timeout(START_TIMEOUT, started).await.map_err(hung)??;
        self.connect(listener, pid, Some(console.clone()))?;
        let silent = |_| anyhow!("the agent does not answer; its console:\n{}", console.tail());
        timeout(START_TIMEOUT, self.link.connected()).await.map_err(silent)??;
        service.start(&self.link).await?;
        self.in_staging(|_, _| Ok(fs::write(READY_FILE, "")?)).await
    }

    fn connect(
        &mut self,
        listener: UnixListener,
        pid: i32,
        console: Option<Arc<Console>>,
    ) -> Result<()> {
        let (listener, jail, link) =
            (tokio::net::UnixListener::from_std(listener)?, self.jail().clone(), self.link.clone());
        let process = Pid::from_raw(pid).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        // If the pid is still in our cgroup, the pidfd cannot belong to a process that reused it.
        let process = process.filter(|_| jail.cgroup().processes().contains(&pid));
        self.connector = Some(tokio::spawn(async move {
            tokio::select! {
                violation = serve(&listener, &link) => link.close(violation),
                () = wait_for_exit(process) => link.close(LinkError::Closed(cause_of_death(&jail, console.as_deref()))),
            }
        }));
        Ok(())
    }

    fn in_staging<
        T: Send + 'static,
        F: FnOnce(&Staging, &Runtime) -> Result<T> + Send + 'static,
    >(
        &self,
        work: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let (staging, runtime) = (self.staging.clone(), self.runtime.clone());
        blocking(move || staging.run_inside(|| work(&staging, &runtime)))
    }
}

/// Binds the agent's socket, and must run in the staging namespace. Anyone may write to the socket:
/// the mode of its directory is what keeps commands away.
fn listen() -> Result<UnixListener> {
    // Bind outside the shared directory, where the container cannot swap in a symlink before the
    // chmod.
    remove_path(Path::new(SOCKET_FILE))?;
    let listener = UnixListener::bind(SOCKET_FILE)?;
    fs::set_permissions(SOCKET_FILE, Permissions::from_mode(0o666))?;
    fs::rename(SOCKET_FILE, Path::new(LINK).join(SOCKET_FILE))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

async fn serve(listener: &tokio::net::UnixListener, link: &Link) -> LinkError {
    loop {
        if let Ok((mut socket, _)) = listener.accept().await {
            let (reader, writer) = socket.split();
            match link.serve(reader, writer).await {
                LinkError::Disconnected => {}
                violation => return violation,
            }
        }
        sleep(CLOCK_TICK).await;
    }
}

async fn wait_for_exit(process: Option<OwnedFd>) {
    if let Some(Ok(process)) = process.map(sys::watch) {
        let _ = process.readable().await;
    }
}

fn cause_of_death(jail: &Jail, console: Option<&Console>) -> String {
    let cause = match jail.was_out_of_memory() {
        true => "the host killed the container for passing its memory limit; raise --memory",
        false => "the container stopped",
    };
    match console.map(Console::tail).unwrap_or_default() {
        tail if tail.is_empty() => cause.to_owned(),
        tail => format!("{cause}; its console:\n{tail}"),
    }
}
