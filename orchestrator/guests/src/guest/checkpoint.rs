//! A guest to a checkpoint, and back.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hotcell_api::{Code, Result, Start};
use hotcell_protocol::Request;
use hotcell_protocol::host::Link;
use hotcell_runtime::{Cell, Checkpoint, Drives, Memory, Vm, renewal};
use tokio::time::timeout;

use super::{Guest, Guests, Placement, run_claim_command};
use crate::agent::{ask, expect_done, with_timeout};
use crate::plan::Plan;
use crate::pool::Lease;
use crate::recorder::LedgerRecorder;

/// The reset of vsock that a snapshot brings can overtake the next connection, and leave it mute.
/// Another connection loses nothing, so the wait starts short, and doubles. A new VM is slower,
/// because it has no page yet.
const MUTE_TIMEOUT: Duration = Duration::from_millis(150);
const MUTE_TIMEOUT_OF_NEW_VM: Duration = Duration::from_secs(1);

impl Guest {
    /// Its drives are flushed first, so they are whole even without the memory. Call
    /// [`Guest::unfreeze`] or [`Guest::keep_link_open`] next, also if it fails.
    pub async fn checkpoint(
        &self,
        target: &Checkpoint,
        memory: Memory,
        drives: Drives,
    ) -> Result<u64> {
        expect_done(self.check_for_drive_failure(ask(self.link(), Request::Freeze).await?))?;
        let size = self.placement.size;
        Ok(self.vm.vm()?.checkpoint(target, (size.vcpus, size.memory_mib), memory, drives).await?)
    }

    /// Its commands stay frozen until [`Guest::unfreeze`].
    pub async fn thaw(
        guests: &Arc<Guests>,
        recorder: &Arc<LedgerRecorder>,
        plan: &Plan,
        checkpoint: &Checkpoint,
        earlier: &Placement,
        link: Link,
    ) -> Result<Self> {
        recorder.require_sound()?;
        let vm =
            Vm::restore_checkpoint(&guests.runtime, checkpoint, link).await.map_err(|error| {
                let unfit = || {
                    Code::SnapshotUnfit.because(format!(
                        "the sandbox's memory cannot be restored on this host: {error:#}"
                    ))
                };
                guests.disk.require_room(0).err().unwrap_or_else(unfit)
            })?;
        let (host_boot, claimed_at) = (guests.host_boot.clone(), SystemTime::now());
        let placement = Placement {
            vm: vm.id().into(),
            start: Start::Restore,
            claimed_at,
            host_boot,
            ..earlier.clone()
        };
        let vm = Lease::of(Cell::Vm(vm.into()), Start::Restore, &guests.lifecycle.background);
        let network = recorder.serve_network(&vm)?;
        Ok(Self::of(guests, vm, recorder, Some(network), plan, placement))
    }

    /// A new guest that runs on from a checkpoint, with entropy and an identity of its own. Where
    /// this host cannot restore the memory, it starts cold.
    pub async fn clone_of(
        guests: &Arc<Guests>,
        recorder: &Arc<LedgerRecorder>,
        plan: &Plan,
        checkpoint: &Checkpoint,
        earlier: &Placement,
    ) -> Result<Self> {
        if let Some(why) = checkpoint.resume_obstacle(&guests.runtime) {
            return Self::start_cold(guests, recorder, plan, (checkpoint, earlier), &why).await;
        }
        let guest =
            Self::thaw(guests, recorder, plan, checkpoint, earlier, Link::default()).await?;
        guest.unfreeze(true).await?;
        if let Cell::Vm(vm) = &*guest.vm {
            tokio::spawn(vm.share_working_set(checkpoint));
        }
        Ok(guest)
    }

    /// Lets the VM and its commands run, with the right time and new entropy. A guest that cannot
    /// is given up.
    pub async fn unfreeze(&self, is_clone: bool) -> Result<()> {
        let thawed = async {
            let Cell::Vm(vm) = &*self.vm else {
                self.await_connection().await?;
                return expect_done(ask(self.link(), Request::Thaw(renewal(false)?)).await?);
            };
            let was_paused = vm.resume().await?;
            self.await_connection().await?;
            if is_clone {
                self.recorder.observe(self.link(), &self.plan, &self.placement.caches);
            }
            let thaw = self.link().call(Request::Thaw(renewal(is_clone)?));
            let answered = async {
                let mut patience = if was_paused { MUTE_TIMEOUT } else { MUTE_TIMEOUT_OF_NEW_VM };
                loop {
                    match timeout(patience, thaw.reply()).await {
                        Ok(reply) => return reply,
                        Err(_) => vm.reconnect().await,
                    }
                    patience *= 2;
                }
            };
            expect_done(with_timeout(answered).await?)
        };
        if let Err(error) = thawed.await {
            // If the VM has died, the link is about to close with a better reason.
            let _ = timeout(Duration::from_secs(1), self.link().closed()).await;
            self.link().close(hotcell_protocol::LinkError::Closed(error.message.clone()));
            return Err(error);
        }
        if is_clone {
            run_claim_command(&self.guests, &self.plan, self.link()).await
        } else {
            Ok(())
        }
    }

    /// The link outlives this guest, for the one that [`Guest::thaw`] will make.
    pub fn keep_link_open(&self) {
        self.vm.vm().into_iter().for_each(Vm::keep_link_open);
    }
}
