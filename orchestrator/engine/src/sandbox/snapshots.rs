//! A snapshot is a checkpoint that outlives its sandbox. New sandboxes can start from it.

use std::sync::Arc;
use std::time::SystemTime;

use hotcell_api::{Code, Error, Result, Sandbox, Trust, timestamp};
use hotcell_guests::{Guest, LedgerRecorder, require_within_ceiling};
use hotcell_records::{Durability, Paging, Record, Table, new_id};
use hotcell_runtime::{Checkpoint, Clones, remove_path};
use hotcell_store::Digest;
use hotcell_sync::{blocking, lock};
use hotcell_tenant::{Caller, Tenant};
use serde::{Deserialize, Serialize};

use super::Sandboxes;
use super::checkpoints::CheckpointRef;
use super::create::CreateSandbox;
use super::driver::{KeepAs, Transition};
use super::live::{LiveSandbox, SandboxJob};
use super::machine::Purpose;

const MAX_SNAPSHOTS: usize = 1000;
const MAX_NAME_BYTES: usize = 128;

#[derive(Clone, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: String,
    pub name: Option<String>,
    /// The sandbox that the snapshot was taken of.
    pub sandbox: String,
    pub created_at: String,
    keeps_processes: bool,
    /// The sandbox's trust, which a caller needs to delete the snapshot or take its name.
    trust: Trust,
    stored_bytes: u64,
    pub base: Digest,
}

/// A snapshot's record is stored with the job of its sandbox.
impl Record for Snapshot {
    const TABLE: &str = "snapshots";

    fn key(&self) -> String {
        self.id.clone()
    }

    fn is_finished(&self) -> bool {
        false
    }
}

impl Snapshot {
    pub fn goes_by(&self, name: &str) -> bool {
        self.id == name || self.name.as_deref() == Some(name)
    }

    pub fn checkpoint(&self, tenant: &Tenant) -> Checkpoint {
        Checkpoint { dir: tenant.paths.snapshots().join(&self.id) }
    }
}

impl Sandboxes {
    /// Takes a snapshot, and leaves the sandbox running or paused as it was. An older snapshot with
    /// the same name loses that name.
    pub async fn take_snapshot(
        &self,
        caller: &Caller,
        id: &str,
        name: Option<String>,
        keeps_processes: bool,
    ) -> Result<Snapshot> {
        let tenant = &caller.tenant;
        let live = self.live_sandbox(tenant, id).await?;
        if let Some(name) = &name {
            self.check_snapshot_name(tenant, name)?;
            self.find_snapshot(tenant, name)
                .await?
                .map(|it| caller.may_claim(it.trust))
                .transpose()?;
        }
        live.require_may_save_memory(false)?;
        live.require_no_written_volume("have a snapshot")?;
        tenant.require_room()?;
        tenant
            .run_detached(async move {
                let alone = live.workspace.write().await;
                let taken = live.take_snapshot(name, keeps_processes).await;
                drop(alone);
                live.service
                    .replication
                    .publish_batch(&Table::Snapshot.batch_of(&live.tenant.id))
                    .await
                    .and(taken)
            })
            .await
    }

    /// Returns a page of snapshots, newest first, and the next cursor.
    pub async fn snapshots(
        &self,
        tenant: &Tenant,
        paging: Paging,
        wanted: impl Fn(&Snapshot) -> bool + Send + 'static,
    ) -> Result<(Vec<Snapshot>, Option<String>)> {
        self.records.page(Some(&tenant.id), "", paging, wanted).await
    }

    /// Finds a snapshot by its id or name.
    pub async fn find_snapshot(&self, tenant: &Tenant, name: &str) -> Result<Option<Snapshot>> {
        let (name, first) = (name.to_owned(), Paging::new(None, Some(1))?);
        Ok(self.snapshots(tenant, first, move |snapshot| snapshot.goes_by(&name)).await?.0.pop())
    }

    /// Removes a snapshot. Sandboxes that were started from it keep running.
    pub async fn remove_snapshot(&self, caller: &Caller, snapshot: Snapshot) -> Result<()> {
        caller.may_claim(snapshot.trust)?;
        let tenant = &caller.tenant;
        let (records, owner) = (self.records.clone(), tenant.clone());
        let snapshotting = self.snapshotting.get(&tenant.id);
        tenant
            .run_detached(async move {
                let (_alone, owner) = (snapshotting.write().await, owner.clone());
                blocking(move || {
                    if records
                        .read_now(|it| it.find::<Snapshot>(&owner.id, &snapshot.id))?
                        .is_some()
                    {
                        records
                            .write_now(Durability::PowerLoss, |tables| tables.delete(&snapshot))?;
                        owner.discount_bytes(snapshot.stored_bytes);
                        lock(&owner.released).push(snapshot.base);
                    }
                    Ok(remove_path(&snapshot.checkpoint(&owner).dir)?)
                })
                .await
            })
            .await?;
        self.replication.publish_batch(&Table::Snapshot.batch_of(&tenant.id)).await
    }

    /// Starts a sandbox with a snapshot's machine, workspace and processes. The network, lifetime
    /// and labels come from `order`, whose environment variables are added.
    pub async fn start_from_snapshot(
        self: &Arc<Self>,
        caller: &Caller,
        snapshot: Snapshot,
        mut order: CreateSandbox,
    ) -> Result<Sandbox> {
        let tenant = &caller.tenant;
        let kept = self.snapshotting.get(&tenant.id).read_owned().await;
        let (records, keys) = (self.records.clone(), (tenant.id.clone(), snapshot.id.clone()));
        let job = blocking(move || {
            records.read_now(|it| it.job::<Snapshot, SandboxJob>(&keys.0, &keys.1))
        });
        let SandboxJob { mut plan, env, placement, .. } =
            job.await?.ok_or_else(|| Code::NotFound.because("the snapshot has been deleted"))?;
        caller.may_claim(plan.containment.policy.trust)?;
        self.catalog.require_trust(&*plan.find_template(&self.catalog, tenant)?)?;
        let (wanted, size) = (&order.request.sandbox, placement.size);
        if wanted.vcpus.is_some_and(|vcpus| vcpus != size.vcpus)
            || wanted.memory_mib.is_some_and(|mib| mib != size.memory_mib)
            || wanted.base.is_some_and(|base| base != plan.base)
            || !wanted.volumes.is_empty()
        {
            return Err(Code::InvalidRequest.because(
                "a snapshot keeps its CPUs, memory, volumes and repository; leave those out",
            ));
        }
        require_within_ceiling(&self.config, tenant, &wanted.network.allow)?;
        plan.containment.policy.network.allow = wanted.network.allow.clone();
        plan.containment.replace_filters(
            &self.config,
            tenant,
            std::mem::take(&mut order.filters),
        )?;
        order.request.env = env.into_iter().chain(order.request.env).collect();
        self.disk.require_room(snapshot.stored_bytes)?;
        let checkpoint = snapshot.checkpoint(tenant);
        tenant.fetch_files(Table::Snapshot, &snapshot.id, &checkpoint.dir).await?;
        let (guests, keeps_processes) = (self.guests.clone(), snapshot.keeps_processes);
        let open = async move |recorder: Arc<LedgerRecorder>, plan| {
            let _kept = kept;
            if keeps_processes {
                return Guest::clone_of(
                    &guests,
                    &recorder,
                    &plan,
                    (&checkpoint, &placement),
                    Clones::One,
                )
                .await;
            }
            let why = "its snapshot was taken without them";
            Guest::start_cold(&guests, &recorder, &plan, (&checkpoint, &placement), why).await
        };
        let made = self.start_sandbox(tenant, (plan, size.load()), order, open).await?;
        made.claim().ok_or_else(Error::stopping)
    }

    /// Removes snapshot directories that a crashed daemon left without a record.
    pub(crate) fn sweep_snapshots(&self, tenant: &Tenant) -> Result<()> {
        for entry in std::fs::read_dir(tenant.paths.snapshots()).into_iter().flatten().flatten() {
            let id = entry.file_name().to_string_lossy().into_owned();
            if self.records.read_now(|tables| tables.find::<Snapshot>(&tenant.id, &id))?.is_none() {
                remove_path(&entry.path())?;
            }
        }
        Ok(())
    }

    fn check_snapshot_name(&self, tenant: &Tenant, name: &str) -> Result<()> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:/".contains(&byte);
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(is_allowed) {
            Err(Code::InvalidRequest.because(format!(
                "a snapshot's name has up to {MAX_NAME_BYTES} letters, digits and -_.:/"
            )))
        } else if name
            .strip_prefix('n')
            .is_some_and(|it| it.len() == 16 && u64::from_str_radix(it, 16).is_ok())
        {
            Err(Code::InvalidRequest.because("that name could be a snapshot's id; choose another"))
        } else if self.catalog.find_template(tenant, name).is_ok() {
            Err(Code::Conflict.because("a template has that name; choose another"))
        } else {
            Ok(())
        }
    }
}

impl LiveSandbox {
    async fn take_snapshot(&self, name: Option<String>, keeps_processes: bool) -> Result<Snapshot> {
        let snapshot = Snapshot {
            id: new_id('n')?,
            name,
            sandbox: self.id.clone(),
            created_at: timestamp(SystemTime::now()),
            keeps_processes,
            trust: self.plan.containment.policy.trust,
            // Known once the copy is made.
            stored_bytes: 0,
            base: self.plan.base,
        };
        let keep_as = Some(KeepAs::Snapshot(snapshot.clone()));
        let transition = Transition { keep_as, ..Default::default() };
        self.change(self.begin_copy(Purpose::Keep)?, transition).await.map(|_| snapshot)
    }

    pub(super) async fn record_snapshot(
        &self,
        snapshot: &Snapshot,
        saved: &CheckpointRef,
    ) -> Result<()> {
        let snapshot = Snapshot { stored_bytes: saved.bytes, ..snapshot.clone() };
        let SandboxJob { plan, env, placement, .. } = lock(&self.job).clone();
        let (job, source) = (SandboxJob::new(plan, env, placement), self.checkpoint(saved));
        let (records, tenant) = (self.service.records.clone(), self.tenant.clone());
        let _alone = self.service.snapshotting.get(&tenant.id).write_owned().await;
        blocking(move || {
            let all = records.all(Some(&tenant.id), "").collect::<Result<Vec<Snapshot>>>()?;
            if all.len() >= MAX_SNAPSHOTS {
                return Err(Code::LimitExceeded.because(format!(
                    "a tenant can have at most {MAX_SNAPSHOTS} snapshots; delete one"
                )));
            }
            let namesake = all.into_iter().find(|it| it.name.is_some() && it.name == snapshot.name);
            let target = snapshot.checkpoint(&tenant);
            let stored = source.link_as(&target).map_err(Into::into).and_then(|()| {
                records.write_now(Durability::PowerLoss, |tables| {
                    namesake.map(|it| tables.update(&Snapshot { name: None, ..it })).transpose()?;
                    tables.insert(&tenant.id, &snapshot, &job)
                })
            });
            let bytes = stored.inspect_err(|_| drop(remove_path(&target.dir)))?;
            tenant.count_bytes(bytes + snapshot.stored_bytes);
            Ok(())
        })
        .await
    }
}
