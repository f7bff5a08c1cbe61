//! Saves a guest to a checkpoint, and restores it from one.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hotcell_api::{Code, Error, Result, Start};
use hotcell_protocol::Request;
use hotcell_protocol::host::Link;
use hotcell_runtime::{Cell, Checkpoint, Clones, Drives, Memory, Reservation, Vm, renewal, reseed};
use tokio::time::timeout;

use super::{Guest, Guests, Placement, service};
use crate::agent::{ask, expect_done, with_timeout};
use crate::plan::Plan;
use crate::pool::Lease;
use crate::recorder::LedgerRecorder;

/// The time to wait for a reply before reconnecting. A snapshot resets vsock, and a late reset can
/// leave the next connection silent. Reconnecting loses nothing, so the wait starts short and
/// doubles. A new VM gets longer, because none of its memory is paged in yet.
const MUTE_TIMEOUT: Duration = Duration::from_millis(150);
const MUTE_TIMEOUT_OF_NEW_VM: Duration = Duration::from_secs(1);

impl Guest {
    /// Saves the guest to `target`. The drives are flushed first, so they are consistent even
    /// without the memory. Call [`Guest::unfreeze`] or [`Guest::keep_link_open`] next, even after
    /// an error.
    pub async fn checkpoint(
        &self,
        target: &Checkpoint,
        memory: Memory,
        drives: Drives,
    ) -> Result<u64> {
        expect_done(self.check_for_drive_failure(ask(self.link(), Request::Freeze).await?))?;
        let size = self.placement.size;
        let saved = self.vm.vm()?.checkpoint(target, (size.vcpus, size.memory_mib), memory, drives);
        saved.await.map_err(|error| self.guests.disk.blame(error))
    }

    /// Restores a guest from a checkpoint. Its commands stay frozen until [`Guest::unfreeze`].
    pub async fn thaw(
        guests: &Arc<Guests>,
        recorder: &Arc<LedgerRecorder>,
        plan: &Plan,
        (checkpoint, earlier): (&Checkpoint, &Placement),
        link: Link,
        clones: Clones,
    ) -> Result<Self> {
        recorder.require_sound()?;
        let (tenant, disk) = (recorder.tenant.clone(), guests.disk.clone());
        let reserve = move |bytes| {
            let charge = Box::new(tenant.charged.add(bytes));
            // The last quarter of the quota is left for what the guests write.
            let is_within_quota = tenant.stored_bytes() <= tenant.quota().stored_bytes / 4 * 3;
            Reservation {
                charge,
                is_affordable: is_within_quota && disk.require_room(bytes).is_ok(),
            }
        };
        let vm = Vm::restore_checkpoint(&guests.runtime, checkpoint, link, clones, reserve)
            .await
            .map_err(|error| {
            guests.disk.blame(Code::SnapshotUnfit.because(format!(
                "the sandbox's memory cannot be restored on this host: {error:#}"
            )))
        })?;
        let vm = Lease::of(Cell::Vm(vm.into()), Start::Restore, &guests.lifecycle.background);
        let (host_boot, claimed_at) = (guests.host_boot.clone(), SystemTime::now());
        let placement = Placement {
            vm: vm.id().into(),
            start: Start::Restore,
            claimed_at,
            cpu_at_claim: vm.cpu_time(),
            host_boot,
            ..earlier.clone()
        };
        let network = recorder.serve_network(&vm)?;
        Ok(Self::of(guests, vm, recorder, Some(network), plan, placement))
    }

    /// Explains an error of [`Guest::thaw`] that every further try on this host would give too.
    /// Only Firecracker knows a snapshot's clock rate, so this cannot be found out beforehand.
    pub fn lasting_obstacle(error: &Error) -> Option<&'static str> {
        (error.code == Code::SnapshotUnfit && error.message.contains("TSC scaling"))
            .then_some("the host's CPU cannot run its clock at the rate that it had")
    }

    /// Starts a new guest from a checkpoint, with its own entropy and identity. If this host cannot
    /// restore the memory, the guest starts cold.
    pub async fn clone_of(
        guests: &Arc<Guests>,
        recorder: &Arc<LedgerRecorder>,
        plan: &Plan,
        source @ (checkpoint, _): (&Checkpoint, &Placement),
        clones: Clones,
    ) -> Result<Self> {
        if let Some(why) = checkpoint.resume_obstacle(&guests.runtime) {
            return Self::start_cold(guests, recorder, plan, source, &why).await;
        }
        let thawed = Self::thaw(guests, recorder, plan, source, Link::default(), clones).await;
        if let Some(why) = thawed.as_ref().err().and_then(Self::lasting_obstacle) {
            return Self::start_cold(guests, recorder, plan, source, why).await;
        }
        let guest = thawed?;
        guest.unfreeze(true).await?;
        if let Cell::Vm(vm) = &*guest.vm {
            tokio::spawn(vm.share_working_set(checkpoint));
        }
        Ok(guest)
    }

    /// Resumes the VM and its commands, with the current time and new entropy. If the guest does
    /// not resume, its link is closed.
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
                let mut limit = if was_paused { MUTE_TIMEOUT } else { MUTE_TIMEOUT_OF_NEW_VM };
                loop {
                    match timeout(limit, thaw.reply()).await {
                        Ok(reply) => return reply,
                        Err(_) => vm.reconnect().await,
                    }
                    limit *= 2;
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
        if !is_clone {
            return Ok(());
        }
        // A process that does not answer is left as it is, since a copy must keep its state.
        if self.plan.agent_is_current
            && self.plan.settings.start.is_some()
            && let Some(failure) = reseed(self.link()).await?
        {
            tracing::warn!(of = self.recorder.id, failure, "a copy shares random state");
        }
        service::set_up(&self.recorder, &self.plan, self.link(), false).await
    }

    /// Keeps the link open after this guest ends, so that [`Guest::thaw`] can reuse it.
    pub fn keep_link_open(&self) {
        self.vm.vm().into_iter().for_each(Vm::keep_link_open);
    }
}
