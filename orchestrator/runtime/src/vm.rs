//! One jailed Firecracker process, and the link to the agent inside it.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, bail};
use hotcell_protocol::host::{Call, Link};
use hotcell_protocol::{LinkError, Renewal, Reply, Slot, escape_start};
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::attachment::PreparedDrives;
use crate::connection::{VSOCK_SOCKET, stay_connected};
use crate::drive::copy_sparse;
use crate::firecracker::ApiClient;
use crate::firecracker::types::{
    Action, Balloon, BootSource, CacheType, Drive, InstanceState, MachineConfiguration,
    MemoryBackend, NetworkInterface, RateLimiter, SnapshotCreateParams, SnapshotLoadParams,
    SnapshotType, TokenBucket, VmState, Vsock,
};
use crate::host::version_numbers;
use crate::jail::{FIXED_MAC_FILE, GUEST_MAC, Jail, KERNEL_FILE, Network, Process, TAP_NAME};
use crate::shared_memory::SharedMemory;
use crate::snapshot::{MEMORY_FILE, STATE_FILE};
use crate::{Machine, Runtime, Snapshot, blocking, memory, random_bytes};

/// These are Firecracker's defaults, but with modules allowed and a quiet console. A panic reboots
/// at once, which ends the process. The last line turns off timers that would wake an idle guest.
const BOOT_ARGUMENTS: &str = "reboot=k panic=-1 i8042.noaux i8042.nomux i8042.dumbkbd \
    swiotlb=noforce pci=off console=ttyS0 quiet loglevel=3 \
    nowatchdog tsc=nowatchdog psi=0 sysctl.vm.compaction_proactiveness=0 sysctl.vm.stat_interval=30";
/// An emulated CPU does not speculate, and runs the defences against that very slowly. Nor is the
/// emulated host a security boundary.
const WHEN_EMULATED: &str = "mitigations=off init_on_alloc=0 randomize_kstack_offset=off \
    cryptomgr.notests no_timer_check initcall_blacklist=trace_eval_init";
/// Long enough for a boot under emulation, and for a restore at the lowest priority on a busy host.
pub(crate) const START_TIMEOUT: Duration = Duration::from_secs(300);

pub(crate) fn boot_arguments(runtime: &Runtime, machine: &Machine) -> String {
    // The kernel passes an argument that it does not know to the agent, as a variable.
    let build = machine.is_for_build.then(|| format!("{}=1", hotcell_protocol::build::VARIABLE));
    let parts = [Some(BOOT_ARGUMENTS), runtime.emulated.then_some(WHEN_EMULATED), build.as_deref()];
    Vec::from_iter(parts.into_iter().flatten()).join(" ")
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    Refill,
    Serving,
}

/// Whether KVM notes the pages that a VM writes. Without that, each checkpoint saves all its memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tracking {
    DirtyPages,
    Off,
}

/// End a VM with [`Vm::destroy`]. If it is only dropped, it keeps running until the daemon next
/// stops or starts.
pub struct Vm {
    runtime: Arc<Runtime>,
    pub(crate) jail: Jail,
    process: Arc<Process>,
    pub(crate) api: Mutex<ApiClient>,
    pub(crate) link: Link,
    connector: Mutex<Option<JoinHandle<()>>>,
    has_service: bool,
    /// It is known only for a VM that was restored from a template.
    pub(crate) tracking: Tracking,
    pub(crate) keeps_link_open: AtomicBool,
    pub(crate) drives: PreparedDrives,
    pub(crate) shared_memory: Option<Arc<SharedMemory>>,
}

pub(crate) fn drive_file(slot: Slot) -> String {
    format!("{}.img", slot.name())
}

impl Vm {
    pub async fn boot(runtime: &Arc<Runtime>, machine: &Machine) -> Result<Self> {
        Self::boot_on(runtime, machine, None).await
    }

    /// Boots with a copy of the `saved` scratch drive, or with a blank one.
    pub(crate) async fn boot_on(
        runtime: &Arc<Runtime>,
        machine: &Machine,
        saved: Option<File>,
    ) -> Result<Self> {
        let (shared, scratch_bytes) = (runtime.clone(), machine.scratch_bytes);
        let vm = Self::launch(runtime, machine, Priority::Serving, move |jail, scratch| {
            jail.link_into_chroot(&shared.microvm()?.kernel, KERNEL_FILE)?;
            jail.link_into_chroot(&shared.microvm()?.initramfs, "initramfs")?;
            match saved {
                Some(saved) => copy_sparse(&saved, scratch),
                None => shared.blanks.format(scratch, scratch_bytes).map(drop),
            }
        })
        .await?;
        let started = vm.configure_and_start(machine).await;
        vm.await_agent(started).await.context("cannot boot a VM")
    }

    pub async fn restore(
        runtime: &Arc<Runtime>,
        snapshot: &Snapshot,
        priority: Priority,
        tracking: Tracking,
    ) -> Result<Self> {
        let dir = snapshot.dir.clone();
        let mut vm = Self::launch(runtime, &snapshot.machine, priority, move |jail, scratch| {
            jail.link_into_chroot(&dir.join(STATE_FILE), STATE_FILE)?;
            jail.link_into_both(&dir.join(MEMORY_FILE), MEMORY_FILE)?;
            if tracking == Tracking::DirtyPages {
                memory::MemoryChain::default().save(&jail.dir())?;
            }
            copy_sparse(&File::open(dir.join(drive_file(Slot::Scratch)))?, scratch)
        })
        .await?;
        (vm.has_service, vm.tracking) = (snapshot.machine.service.start.is_some(), tracking);
        let started = vm.load(MemoryBackend::File(MEMORY_FILE), tracking).await;
        vm.await_agent(started).await.context("cannot restore a VM")
    }

    /// Takes over a VM that an earlier daemon started. If the VM has died, its link closes with the
    /// reason, but its drives can still be used.
    pub(crate) fn adopt(runtime: &Arc<Runtime>, jail: Jail) -> Self {
        let process = Process::find(&jail);
        let mut vm = Self::of(runtime, jail, process);
        vm.link = Link::adopting();
        *vm.connector.get_mut() = Some(vm.start_connector());
        vm
    }

    pub(crate) fn of(runtime: &Arc<Runtime>, jail: Jail, process: Process) -> Self {
        let (connector, keeps_link_open) = Default::default();
        let process = Arc::new(process);
        let api = ApiClient::new(jail.clone(), process.clone()).into();
        Self {
            runtime: runtime.clone(),
            jail,
            process,
            api,
            link: Link::default(),
            connector,
            has_service: false,
            tracking: Tracking::Off,
            keeps_link_open,
            drives: PreparedDrives::default(),
            shared_memory: None,
        }
    }

    pub(crate) fn has_service(&self) -> bool {
        self.has_service
    }

    pub fn id(&self) -> &str {
        self.jail.id()
    }

    pub fn link(&self) -> &Link {
        &self.link
    }

    /// Returns `None` if the VM had already died when this daemon adopted it.
    pub fn network(&self) -> Option<Arc<Network>> {
        self.process.network.clone()
    }

    pub fn is_alive(&self) -> bool {
        !self.link.is_closed() && !self.process.has_ended()
    }

    /// Kills the VM and removes its jail. A failure is only logged, because the daemon removes
    /// leftover jails when it next stops or starts.
    pub async fn destroy(self) {
        self.disconnect().await;
        if !self.keeps_link_open.load(Ordering::SeqCst) {
            self.link.close(LinkError::Closed("the VM was stopped".into()));
        }
        let jail = self.jail.clone();
        if let Err(error) = blocking(move || jail.remove()).await {
            tracing::error!(vm = self.id(), "cannot remove the VM: {error:#}");
        }
    }

    pub(crate) fn runtime(&self) -> &Arc<Runtime> {
        &self.runtime
    }

    /// Pauses the VM for good, and writes its state and memory to the jail's directory.
    pub(crate) async fn pause_and_snapshot(&mut self) -> Result<Jail> {
        self.pause().await?;
        self.write_snapshot(MEMORY_FILE, SnapshotType::Full).await?;
        Ok(self.jail.clone())
    }

    pub(crate) async fn pause(&self) -> Result<()> {
        // A snapshot resets vsock. Disconnect first, so that the host receives nothing that the
        // snapshot would not know it had sent.
        self.disconnect().await;
        sleep(Duration::from_millis(10)).await;
        self.api.lock().await.send(VmState::Paused).await
    }

    /// Resumes the VM if it is paused, and reconnects to its agent. Returns whether it was paused.
    pub async fn resume(&self) -> Result<bool> {
        // In some versions of Firecracker, resuming a VM that already runs breaks its vsock.
        let resumed = async {
            let mut api = self.api.lock().await;
            match api.instance_info().await?.state == InstanceState::Paused {
                true => api.send(VmState::Resumed).await.map(|()| true),
                false => Ok(false),
            }
        };
        let resumed = resumed.await;
        self.connector.lock().await.get_or_insert_with(|| self.start_connector());
        resumed
    }

    /// Checks the version of this VM's Firecracker process, which may be older than the installed
    /// one.
    pub(crate) async fn is_at_least(&self, version: [u32; 3]) -> Result<bool> {
        let found = self.api.lock().await.instance_info().await?.vmm_version;
        Ok(version_numbers(&found) >= version.to_vec())
    }

    /// Writes the VM's state and memory to two new files in the jail's directory.
    pub(crate) async fn write_snapshot(&self, memory_file: &str, kind: SnapshotType) -> Result<()> {
        for name in [STATE_FILE, memory_file] {
            self.jail.create_file(name)?;
            self.jail.link_into_chroot(&self.jail.dir().join(name), name)?;
        }
        let files = SnapshotCreateParams {
            snapshot_type: kind,
            snapshot_path: STATE_FILE,
            mem_file_path: memory_file,
        };
        // Whoever keeps the files syncs them, and a fork does not keep them.
        let unsynced =
            self.is_at_least([1, 17, 0]).await?.then_some(("sync_snapshot_files", false));
        self.api.lock().await.send_with_hint(files, unsynced).await
    }

    pub(crate) async fn load(&self, memory: MemoryBackend, tracking: Tracking) -> Result<()> {
        let load = SnapshotLoadParams {
            snapshot_path: STATE_FILE,
            mem_backend: memory,
            enable_diff_snapshots: tracking == Tracking::DirtyPages,
            resume_vm: true,
        };
        let loaded = async { self.api.lock().await.send(load).await };
        tokio::select! {
            loaded = loaded => loaded,
            () = self.process.pager_lost() => bail!("the page server has died"),
        }
    }

    /// Replaces the connection to the agent. The link resends what was in flight, so nothing is
    /// lost.
    pub async fn reconnect(&self) {
        tracing::debug!(vm = self.id(), "the guest is mute; connecting again");
        self.disconnect().await;
        self.connector.lock().await.get_or_insert_with(|| self.start_connector());
    }

    pub(crate) async fn disconnect(&self) {
        if let Some(connector) = self.connector.lock().await.take() {
            connector.abort();
            let _ = connector.await;
        }
    }

    fn start_connector(&self) -> JoinHandle<()> {
        tokio::spawn(stay_connected(self.jail.clone(), self.process.clone(), self.link.clone()))
    }

    /// Starts Firecracker in a new jail. `populate` adds the files that differ between a boot and a
    /// restore, and fills the scratch drive.
    async fn launch(
        runtime: &Arc<Runtime>,
        machine: &Machine,
        priority: Priority,
        populate: impl FnOnce(&Jail, &File) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (shared, machine) = (runtime.clone(), machine.clone());
        let (jail, process) = blocking(move || {
            shared.jails.launch(
                &shared.microvm()?.binaries,
                (machine.vcpus, machine.memory_mib),
                priority,
                |jail| {
                    let scratch = drive_file(Slot::Scratch);
                    populate(jail, &jail.create_file(&scratch)?)?;
                    jail.create_file("empty")?;
                    jail.create_file(FIXED_MAC_FILE)?;
                    Slot::ALL.into_iter().try_for_each(|slot| {
                        let source = match (slot, &machine.steps_image) {
                            (Slot::Root, _) => machine.root_image.path.clone(),
                            (Slot::Steps, Some(image)) => image.path.clone(),
                            (Slot::Scratch, _) => jail.dir().join(&scratch),
                            _ => {
                                return jail.link_into_chroot(
                                    &jail.dir().join("empty"),
                                    &drive_file(slot),
                                );
                            }
                        };
                        jail.link_into_both(&source, &drive_file(slot))
                    })
                },
            )
        })
        .await?;
        Ok(Self::of(runtime, jail, process))
    }

    async fn configure_and_start(&self, machine: &Machine) -> Result<()> {
        let free_page_reporting = self.is_at_least([1, 14, 0]).await?;
        let can_discard = self.is_at_least([1, 17, 0]).await?;
        let mut api = self.api.lock().await;
        let size =
            MachineConfiguration { vcpu_count: machine.vcpus, mem_size_mib: machine.memory_mib };
        api.send(size).await?;
        let kernel = BootSource {
            kernel_image_path: KERNEL_FILE,
            initrd_path: "initramfs",
            boot_args: boot_arguments(self.runtime(), machine),
        };
        api.send(kernel).await?;
        for slot in Slot::ALL {
            let drive = Drive {
                drive_id: slot.name(),
                path_on_host: drive_file(slot),
                is_root_device: false,
                is_read_only: !slot.is_writable(),
                cache_type: if slot.is_writable() {
                    CacheType::Writeback
                } else {
                    CacheType::Unsafe
                },
                rate_limiter: RateLimiter {
                    bandwidth: TokenBucket::per_second(machine.drive_rate.bytes),
                    ops: TokenBucket::per_second(machine.drive_rate.operations),
                },
            };
            // The blocks that the guest frees then become holes.
            let discard = (can_discard && slot.is_writable()).then_some(("discard", true));
            api.send_with_hint(drive, discard).await?;
        }
        let guest_mac = GUEST_MAC.map(|octet| format!("{octet:02x}")).join(":");
        api.send(NetworkInterface { iface_id: "eth0", host_dev_name: TAP_NAME, guest_mac }).await?;
        if free_page_reporting {
            api.send(Balloon { amount_mib: 0, deflate_on_oom: false, free_page_reporting }).await?;
        }
        api.send(Vsock { guest_cid: 3, uds_path: VSOCK_SOCKET }).await?;
        api.send(Action::InstanceStart).await
    }

    /// Waits for the agent's first answer. On any failure the VM is destroyed.
    pub(crate) async fn await_agent(mut self, started: Result<()>) -> Result<Self> {
        let with_console = |error: anyhow::Error, process: &Process| {
            anyhow!("{error:#}; its console:\n{}", process.console_tail())
        };
        let error = match started {
            Err(error) => with_console(error, &self.process),
            Ok(()) => {
                *self.connector.get_mut() = Some(self.start_connector());
                match timeout(START_TIMEOUT, self.link.connected()).await {
                    Ok(Ok(())) => return Ok(self),
                    Ok(Err(error)) => error.into(),
                    Err(_) => with_console(anyhow!("the agent does not answer"), &self.process),
                }
            }
        };
        self.destroy().await;
        Err(error)
    }
}

/// Fresh entropy and the current time for a guest. A clone also gets a new boot id.
pub fn renewal(is_clone: bool) -> Result<Renewal> {
    let boot_id = is_clone.then(|| uuid::Uuid::new_v4().to_string());
    Ok(Renewal {
        entropy: random_bytes()?,
        boot_id,
        unix_time: SystemTime::now().duration_since(UNIX_EPOCH)?,
    })
}

/// Waits for the reply to a request, and fails unless it is `Done`.
pub async fn expect_done(call: &Call) -> Result<()> {
    match call.reply().await? {
        Reply::Done => Ok(()),
        Reply::Refused(reason) | Reply::Failed(reason) => {
            bail!("{}", escape_for_message(&reason))
        }
        Reply::DriveFailed => {
            bail!("the host failed a write to the guest's drives; is its disk full?")
        }
        _ => Err(LinkError::Violation("a reply fits no request".into()).into()),
    }
}

/// Shortens and escapes text from a guest, so that it is safe in a message.
pub fn escape_for_message(text: &str) -> String {
    escape_start(text.as_bytes(), 1000)
}
