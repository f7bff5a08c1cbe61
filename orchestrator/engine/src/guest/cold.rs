//! A new guest with all the files of an earlier one, and none of its processes.

use std::sync::Arc;
use std::time::SystemTime;

use hotcell_api::{Error, Profile, Result, Start};
use hotcell_protocol::{Access, CacheMount, Equipment};
use hotcell_runtime::{Attachment, Cell, Checkpoint, ColdStart};

use super::import::Exported;
use super::plan::Plan;
use super::{Guest, Placement, Workspace, attach, run_claim_command};
use crate::containment::LedgerRecorder;
use crate::pool::Lease;
use crate::template::SettingsExt;

impl Guest {
    /// `why` is for its owner. The checkpoint stays as it is.
    pub async fn start_cold(
        recorder: &Arc<LedgerRecorder>,
        plan: &Plan,
        (checkpoint, earlier): (&Checkpoint, &Placement),
        why: &str,
    ) -> Result<Self> {
        let engine = &recorder.engine;
        recorder.tenant.require_within_floor(plan.routing.profile)?;
        let mut vm = lease(recorder, plan, checkpoint, earlier).await?;
        let (attachment, drives) = checkpoint.attachment(plan.access())?;
        let caches = earlier.caches.iter().zip(drives).map(|(cache, drive)| CacheMount {
            path: cache.path.clone(),
            drive: drive.map(|drive| drive.identity),
        });
        let equipment = Some(Equipment { caches: caches.collect(), ..recorder.equipment() });
        let network = recorder.serve_network(&vm)?;
        attach(&mut vm, &Attachment { equipment, ..attachment }, |link| {
            recorder.observe(link, plan, &earlier.caches)
        })
        .await?;
        vm.make_durable().await?;

        let mut notices =
            vec![format!("the sandbox started cold, with its files but not its processes: {why}")];
        // Its owner must get at the files, also when they keep the service from starting.
        let served = async {
            plan.settings.service(&engine.config.tasks)?.start(vm.link()).await?;
            run_claim_command(engine, plan, vm.link()).await
        };
        notices.extend(served.await.err().map(|error| recorder.masker.mask_text(&error.message)));
        let placement = Placement {
            vm: vm.id().into(),
            start: Start::Boot,
            claimed_at: SystemTime::now(),
            host_boot: engine.host_boot.clone(),
            is_observed: engine.config.ledger.guest_events,
            ..earlier.clone()
        };
        Ok(Self { notices, ..Self::of(vm, recorder, Some(network), plan, placement) })
    }

    /// Reads a copy of a checkpoint's workspace. Nothing of the sandbox's runs.
    pub async fn export_saved(
        recorder: &Arc<LedgerRecorder>,
        plan: &Plan,
        checkpoint: &Checkpoint,
        earlier: &Placement,
    ) -> Result<Exported> {
        if plan.routing.profile == Profile::Microvm {
            let workspace = Workspace::Inspected(checkpoint, earlier);
            return Self::open_sandbox(recorder, plan, workspace).await?.export().await;
        }
        let cell = lease(recorder, plan, checkpoint, earlier).await?;
        let guest = Self::of(cell, recorder, None, plan, earlier.clone());
        let container = guest.vm.as_container()?;
        container.mount_to_read(checkpoint.attachment(Access::Inspect)?.0).await?;
        guest.export_on_host(container).await
    }
}

async fn lease(
    recorder: &LedgerRecorder,
    plan: &Plan,
    checkpoint: &Checkpoint,
    earlier: &Placement,
) -> Result<Lease> {
    let engine = &recorder.engine;
    recorder.require_sound()?;
    engine.offer.require(plan.routing.profile)?;
    let start = ColdStart {
        oci: plan.routing.profile.oci_runtime(),
        vcpus: earlier.size.vcpus,
        memory_mib: earlier.size.memory_mib,
        max_processes: engine.config.tasks.max_processes,
        drive_rate: engine.config.drives.rate(),
        workspace: earlier.workspace,
    };
    // The jailer and a guest do not say when a full disk is why they failed.
    let blame = |error| engine.disk.require_room(0).err().unwrap_or_else(|| Error::from(error));
    let cell = Cell::start_cold(&engine.runtime, checkpoint, start).await.map_err(blame)?;
    Ok(Lease::of(cell, Start::Boot, &engine.background))
}
