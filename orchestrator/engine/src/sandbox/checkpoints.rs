//! A sandbox's checkpoints on disk, and those that have names.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use hotcell_api::{
    CheckpointEntry, Code, Error, Result, Sandbox, SaveRequest, SnapshotKind, check_name, timestamp,
};
use hotcell_guests::{Guest, LedgerRecorder, Plan};
use hotcell_records::Table;
use hotcell_runtime::{Checkpoint, Clones, Drives, Memory, random_hex, remove_path};
use hotcell_sync::{blocking, lock};
use hotcell_tenant::Tenant;
use serde::{Deserialize, Serialize};

use super::Sandboxes;
use super::driver::{KeepAs, Transition};
use super::live::{LiveSandbox, SandboxJob};
use super::machine::{Purpose, State};
use super::sync::Upstream;

const MAX_CHECKPOINTS: usize = 32;

#[derive(Clone, Serialize, Deserialize)]
pub struct CheckpointRef {
    directory: String,
    pub(super) bytes: u64,
    /// What diffs counted from when it was saved. By default, what the sandbox started with.
    #[serde(default)]
    pub(super) upstream: Option<Upstream>,
}

impl CheckpointRef {
    pub(super) fn upstream_of(&self, plan: &Plan) -> Upstream {
        self.upstream.unwrap_or_else(|| Upstream::of_plan(plan))
    }

    /// Gives a guest's drives their second name. The caller records that, or sweeps.
    pub(super) async fn drives_of(recorder: &LedgerRecorder, guest: &Guest) -> Result<Self> {
        let saved = Self { directory: random_hex::<8>()?, bytes: 0, upstream: None };
        let dir = recorder.tenant.paths.checkpoints_of(&recorder.id).join(&saved.directory);
        guest.keep_drives_in(Checkpoint { dir }).await.map(|()| saved)
    }
}

impl SandboxJob {
    /// The trees that its guest and its checkpoints need.
    pub fn trees(&self) -> Vec<hotcell_store::Digest> {
        let saved =
            self.checkpoints.values().chain(&self.paused).filter_map(|saved| saved.upstream);
        self.plan.trees().into_iter().chain(saved.flat_map(Upstream::trees)).collect()
    }

    /// The bytes of each directory that no longer changes.
    pub fn saved(&self) -> BTreeMap<String, u64> {
        self.checkpoints
            .values()
            .chain(&self.paused)
            .map(|saved| (saved.directory.clone(), saved.bytes))
            .collect()
    }
}

impl Sandboxes {
    /// It takes the place of one of that name. The sandbox runs on, or stays paused.
    pub async fn take_checkpoint(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
        name: String,
        request: SaveRequest,
    ) -> Result<Sandbox> {
        let live = self.live_sandbox(tenant, id).await?;
        check_name("checkpoint", &name)?;
        live.require_no_written_volume("take a checkpoint")?;
        live.require_may_save_memory(request.allow_secrets)?;
        tenant
            .run_detached(async move {
                let _alone = live.workspace.write().await;
                if lock(&live.job).checkpoints.keys().filter(|other| **other != name).count()
                    >= MAX_CHECKPOINTS
                {
                    return Err(Code::LimitExceeded.because(format!(
                        "a sandbox can have at most {MAX_CHECKPOINTS} checkpoints; remove one"
                    )));
                }
                let transition = Transition {
                    memory: Some(memory_of_kind(request.snapshot)),
                    keep_as: Some(KeepAs::Checkpoint(name)),
                    ..Default::default()
                };
                let taken = live.change(live.begin_copy(Purpose::Keep)?, transition).await?;
                live.service.replication.publish_batch(&live.id).await.map(|()| taken)
            })
            .await
    }

    pub async fn remove_checkpoint(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
        name: String,
    ) -> Result<()> {
        let live = self.live_sandbox(tenant, id).await?;
        tenant
            .run_detached(async move {
                let _alone = live.workspace.write().await;
                live.named(&name)?;
                let edited = live.edit(|record, job| {
                    record.checkpoints.retain(|other| other.name != name);
                    job.checkpoints.remove(&name);
                    Ok(())
                });
                edited.await?;
                live.sweep_checkpoints().await;
                Ok(())
            })
            .await
    }

    /// Memory, processes and drives are as they were then. If it fails, the sandbox is as it was.
    pub async fn roll_back(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
        name: String,
    ) -> Result<Sandbox> {
        if self.sandbox(tenant, id).await?.checkpoints.iter().any(|it| it.name == name) {
            self.directory.take_from_lost_host(tenant, id).await?;
        }
        let live = self.live_sandbox(tenant, id).await?;
        tenant
            .run_detached(async move {
                let _alone = live.workspace.write().await;
                live.require_not_ending()?;
                let (service, saved, placement) =
                    (&live.service, live.named(&name)?, lock(&live.job).placement.clone());
                service.disk.require_room(saved.bytes)?;
                let ticket = match live.is_paused() {
                    true => service.admit(&live.tenant, placement.size.load()).await?,
                    // In the place of the guest that it is about to end.
                    false => service.admission.occupy(&live.tenant, placement.size.load()),
                };
                let transition = Transition::replacing(
                    ticket,
                    "the sandbox was rolled back",
                    saved.upstream_of(&live.plan),
                );
                let rolled_back = live.change(State::RollingBack(saved), transition).await?;
                service.replication.publish_batch(&live.id).await.map(|()| rolled_back)
            })
            .await
    }
}

impl LiveSandbox {
    pub(super) fn checkpoint(&self, saved: &CheckpointRef) -> Checkpoint {
        Checkpoint { dir: self.tenant.paths.checkpoints_of(&self.id).join(&saved.directory) }
    }

    /// One that another host has made is fetched, with the trees that its guest's diffs need.
    pub(super) async fn fetch_checkpoint(&self, saved: &CheckpointRef) -> Result<Checkpoint> {
        let checkpoint = self.checkpoint(saved);
        self.tenant.fetch_files(Table::Sandbox, &self.id, &checkpoint.dir).await?;
        self.tenant.fetch_to_read(&self.plan.trees(), &[]).await.map(|_| checkpoint)
    }

    pub(super) fn named(&self, name: &str) -> Result<CheckpointRef> {
        let saved = lock(&self.job).checkpoints.get(name).cloned();
        saved.ok_or_else(|| {
            Error::absent("checkpoint", name, &format!("hotcell sandbox checkpoint {}", self.id))
        })
    }

    /// The guest is left standing still, also if it fails.
    pub(super) async fn save(
        &self,
        guest: &Guest,
        memory: Memory,
        drives: Drives,
    ) -> Result<CheckpointRef> {
        self.tenant.require_room()?;
        // What may be written at worst, before the drives.
        self.service.disk.require_room(guest.placement.size.load().memory_bytes)?;
        let mut saved = CheckpointRef {
            directory: random_hex::<8>()?,
            bytes: 0,
            upstream: Some(self.upstream()),
        };
        saved.bytes = guest.checkpoint(&self.checkpoint(&saved), memory, drives).await?;
        Ok(saved)
    }

    /// The first step of a copy of the sandbox as it is, running or paused.
    pub(super) fn begin_copy(&self, purpose: Purpose) -> Result<State<Self>> {
        self.require_not_ending()?;
        Ok(State::copy(lock(&self.job).paused.clone(), purpose))
    }

    pub(super) async fn record_checkpoint(&self, name: &str, saved: &CheckpointRef) -> Result<()> {
        let edited = self.edit(|record, job| {
            record.checkpoints.retain(|other| other.name != name);
            record.checkpoints.push(CheckpointEntry {
                name: name.into(),
                created_at: timestamp(SystemTime::now()),
                bytes: saved.bytes,
            });
            job.checkpoints.insert(name.into(), saved.clone());
            Ok(())
        });
        edited.await.map(drop)
    }

    pub(super) async fn make_durable(&self, saved: &CheckpointRef) -> Result<()> {
        let checkpoint = self.checkpoint(saved);
        blocking(move || Ok(checkpoint.sync()?)).await
    }

    pub(super) async fn clone_of(
        &self,
        saved: &CheckpointRef,
        recorder: &Arc<LedgerRecorder>,
        clones: Clones,
    ) -> Result<Guest> {
        let placement = lock(&self.job).placement.clone();
        let source = (&self.fetch_checkpoint(saved).await?, &placement);
        Guest::clone_of(&self.service.guests, recorder, &self.plan, source, clones).await
    }

    /// Removes those that the job does not name. The caller holds `workspace`.
    pub(super) async fn sweep_checkpoints(&self) {
        let (root, job) = (self.tenant.paths.checkpoints_of(&self.id), lock(&self.job).clone());
        let mut needed = job.saved();
        needed.extend(job.drives.map(|drives| (drives.directory, drives.bytes)));
        let swept = blocking(move || {
            let entries = std::fs::read_dir(root).into_iter().flatten().flatten();
            let mut unneeded = entries.filter(|entry| {
                entry.file_name().to_str().is_none_or(|name| !needed.contains_key(name))
            });
            Ok(unneeded.try_for_each(|entry| remove_path(&entry.path()))?)
        });
        if let Err(error) = swept.await {
            tracing::error!(sandbox = self.id, %error, "cannot remove a checkpoint");
        }
    }
}

pub fn memory_of_kind(kind: SnapshotKind) -> Memory {
    if kind == SnapshotKind::Full { Memory::Full } else { Memory::Diff }
}
