//! Cold starts: a new guest gets all the files of an earlier one, but none of its processes.

use std::sync::Arc;
use std::time::SystemTime;

use hotcell_api::{Profile, Result, Start};
use hotcell_protocol::Access;
use hotcell_runtime::{Attachment, Cell, Checkpoint, ColdStart, OciRuntime};
use hotcell_store::Digest;

use super::{Guest, Guests, Placement, Workspace, attach, provisions, service};
use crate::export::Exported;
use crate::plan::Plan;
use crate::pool::Lease;
use crate::recorder::LedgerRecorder;

impl Guest {
    /// Boots a guest on a checkpoint's files, and leaves the checkpoint unchanged. `why` tells the
    /// owner why the processes were lost.
    pub async fn start_cold(
        guests: &Arc<Guests>,
        recorder: &Arc<LedgerRecorder>,
        plan: &Plan,
        (checkpoint, earlier): (&Checkpoint, &Placement),
        why: &str,
    ) -> Result<Self> {
        recorder.tenant.require_within_floor(plan.routing.profile)?;
        let mut vm = lease(guests, recorder, plan, checkpoint, earlier).await?;
        let (attachment, drives) = checkpoint.attachment(plan.access())?;
        let provisions = provisions(recorder, plan, &drives, plan.access());
        let network = recorder.serve_network(&vm)?;
        attach(
            &mut vm,
            &Attachment { provisions, path: plan.workspace().into(), ..attachment },
            |link| recorder.observe(link, plan, &earlier.caches),
        )
        .await?;
        vm.make_durable().await?;

        let mut notices =
            vec![format!("the sandbox started cold, with its files but not its processes: {why}")];
        // A failed service is only a notice, so that the owner can still reach the files.
        let served = service::set_up(recorder, plan, vm.link(), true);
        notices.extend(served.await.err().map(|error| recorder.masker.mask_text(&error.message)));
        let placement = Placement {
            vm: vm.id().into(),
            start: Start::Boot,
            claimed_at: SystemTime::now(),
            cpu_at_claim: vm.cpu_time(),
            host_boot: guests.host_boot.clone(),
            is_observed: guests.config.ledger.guest_events,
            ..earlier.clone()
        };
        Ok(Self { notices, ..Self::of(guests, vm, recorder, Some(network), plan, placement) })
    }

    /// Exports the changes from a copy of a checkpoint's workspace, without running any of the
    /// sandbox's code.
    pub async fn export_saved(
        guests: &Arc<Guests>,
        recorder: &Arc<LedgerRecorder>,
        plan: &Plan,
        checkpoint: &Checkpoint,
        earlier: &Placement,
        base: Digest,
    ) -> Result<Exported> {
        if plan.routing.profile == Profile::Microvm {
            let workspace = Workspace::Inspected(checkpoint, earlier);
            return Self::open_sandbox(guests, recorder, plan, workspace).await?.export(base).await;
        }
        let cell = lease(guests, recorder, plan, checkpoint, earlier).await?;
        let guest = Self::of(guests, cell, recorder, None, plan, earlier.clone());
        let container = guest.vm.as_container()?;
        let (attachment, drives) = checkpoint.attachment(Access::Inspect)?;
        let provisions = provisions(recorder, plan, &drives, Access::Inspect);
        container.mount_to_read(Attachment { provisions, ..attachment }).await?;
        guest.export_from(guest.link(), base, None).await
    }
}

async fn lease(
    guests: &Arc<Guests>,
    recorder: &LedgerRecorder,
    plan: &Plan,
    checkpoint: &Checkpoint,
    earlier: &Placement,
) -> Result<Lease> {
    recorder.require_sound()?;
    guests.profiles.require(plan.routing.profile)?;
    let start = ColdStart {
        oci: OciRuntime::of(plan.routing.profile),
        vcpus: earlier.size.vcpus,
        memory_mib: earlier.size.memory_mib,
        max_processes: guests.config.tasks.max_processes,
        drive_rate: guests.config.drives.rate(),
        workspace: earlier.workspace,
    };
    let cell = Cell::start_cold(&guests.runtime, checkpoint, start).await;
    let cell = cell.map_err(|error| guests.disk.blame(error))?;
    Ok(Lease::of(cell, Start::Boot, &guests.lifecycle.background))
}
