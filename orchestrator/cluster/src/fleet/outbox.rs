//! Publishes this host's changes. A record's objects and files go to S3 before the record goes to
//! NATS. While either service is down, the change waits in the database.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use hotcell_api::{Code, Command, Diff, Result};
use hotcell_engine::{SandboxJob, Snapshot};
use hotcell_guests::{Log, TemplateRecord};
use hotcell_records::{DISOWNED, Durability, Table, VolumeRecord, charged_bytes};
use hotcell_store::Digest;
use hotcell_tenant::{Object, Tenant};
use serde::Deserialize;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::Fleet;
use super::queue::task_dependencies;
use super::row::{Row, WorkInfo};
use super::sandboxes::sandbox_dependencies;
use super::sweep::UploadGuard;

const BATCHES_AT_ONCE: usize = 32;
/// The delay after a commit, which lets a burst of changes be published together.
const GATHER_PAUSE: Duration = Duration::from_millis(20);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// The objects and files that a record refers to.
#[derive(Clone, Default)]
pub struct Dependencies {
    pub trees: Vec<Digest>,
    /// A result tree and its base, which is one of `trees`.
    pub result: Option<(Digest, Digest)>,
    pub blobs: Vec<Digest>,
    /// Logs and ledgers, which are uploaded again at each publication. Some may not exist.
    pub logs: Vec<PathBuf>,
    /// Immutable directories and files, which are uploaded once.
    pub fixed: Vec<PathBuf>,
    pub post: Option<WorkInfo>,
    /// Whether the record is final, so that its small parts can be uploaded as one bundle.
    pub is_final: bool,
}

impl Fleet {
    /// Publishes a batch's pending changes, and returns once the fleet has them.
    pub async fn publish_batch(self: &Arc<Self>, batch: &str) -> Result<()> {
        let (_turn, name) = (self.locks.lock(&format!("batch {batch}")).await, batch.to_owned());
        for (kind, id) in self.read(move |tables| tables.changes_in(&name)).await? {
            while !self.publish(kind, &id).await? {}
        }
        Ok(())
    }

    pub(super) async fn publish_changes(self: Arc<Self>) {
        let (mut running, mut names) = (JoinSet::new(), HashSet::new());
        loop {
            let waiting =
                self.read(|tables| tables.changed_batches(2 * BATCHES_AT_ONCE as u32)).await;
            for batch in waiting.unwrap_or_default() {
                if names.len() < BATCHES_AT_ONCE && names.insert(batch.clone()) {
                    let fleet = self.clone();
                    running.spawn(async move {
                        if let Err(error) = fleet.publish_batch(&batch).await {
                            tracing::debug!(batch, %error, "a change waits");
                            sleep(RETRY_PAUSE).await;
                        }
                        batch
                    });
                }
            }
            tokio::select! {
                () = self.records.committed() => sleep(GATHER_PAUSE).await,
                Some(Ok(batch)) = running.join_next() => drop(names.take(&batch)),
            }
        }
    }

    /// Publishes one record. Returns false if it lost a race and must be tried again.
    async fn publish(self: &Arc<Self>, kind: Table, id: &str) -> Result<bool> {
        let (mut row, replica) = self.row(kind, id).await?;
        let Some(change) = replica.change else { return Ok(true) };
        if kind == Table::Sandbox {
            self.publish_volumes_of(id).await?;
        }
        let mut _uploading = None;
        if let Some(row) = &mut row {
            if !self.may_publish(kind, id, row).await? {
                return self.revert(kind, id).await.map(|()| true);
            } else if matches!(kind, Table::Usage | Table::Event) {
                row.about.bytes = charged_bytes(&row.content.record);
            } else if !matches!(
                kind,
                Table::Tenant
                    | Table::Key
                    | Table::Audit
                    | Table::Webhook
                    | Table::Service
                    | Table::Build
            ) {
                let tenant = self.engine()?.guests.registry.with_id(&row.content.tenant);
                let Some(tenant) = tenant else {
                    return self.revert(kind, id).await.map(|()| true);
                };
                let needs = self.needs(&tenant, kind, row)?;
                _uploading = Some(self.upload_dependencies(&tenant, row, needs).await?);
            }
        }
        let is_done = self.swap(kind, id, row, replica.revision).await?;
        if is_done {
            let id = id.to_owned();
            self.records
                .write(Durability::DaemonCrash, move |it| it.mark_published(kind, &id, &change))
                .await?;
        }
        Ok(is_done)
    }

    /// What a host has written of a sandbox that it had lost must not count.
    async fn may_publish(&self, kind: Table, id: &str, row: &Row) -> Result<bool> {
        match kind {
            Table::Command | Table::Diff => self.holds(Table::Sandbox, &row.content.parent).await,
            Table::Usage | Table::Event => {
                // After an outage, this host may not have heard of the loss yet.
                if id.starts_with('s') {
                    self.rows.catch_up().await?;
                }
                let id = id.to_owned();
                let change = self.read(move |tables| tables.replica(kind, &id)).await?.change;
                Ok(change.is_some_and(|(batch, _)| batch != DISOWNED))
            }
            _ => Ok(true),
        }
    }

    /// Once another host sees a sandbox's end, it may write that sandbox's volumes.
    async fn publish_volumes_of(self: &Arc<Self>, sandbox: &str) -> Result<()> {
        let batch = sandbox.to_owned();
        let changes = self.read(move |tables| tables.changes_in(&batch)).await?;
        for (kind, id) in changes.into_iter().filter(|(kind, _)| *kind == Table::Volume) {
            while !Box::pin(self.publish(kind, &id)).await? {}
        }
        Ok(())
    }

    pub async fn holds(&self, kind: Table, id: &str) -> Result<bool> {
        let id = id.to_owned();
        Ok(self.read(move |tables| tables.replica(kind, &id)).await?.holder.as_ref()
            == Some(&self.host))
    }

    fn needs(&self, tenant: &Tenant, kind: Table, row: &Row) -> Result<Dependencies> {
        Ok(match kind {
            Table::Task => task_dependencies(tenant, &row.record()?),
            Table::Sandbox => sandbox_dependencies(
                &self.engine()?.sandboxes,
                tenant,
                row,
                &self.heartbeat.machine,
            )?,
            Table::Snapshot => snapshot_dependencies(&row.record()?, tenant, row.job()?),
            Table::Template => template_dependencies(tenant, &row.record()?),
            Table::Diff => {
                let diff: Diff = row.record()?;
                Dependencies {
                    trees: diff.trees_besides_result().collect(),
                    result: Some((diff.result, diff.base)),
                    ..Dependencies::default()
                }
            }
            Table::Volume => {
                let VolumeRecord { volume, .. } = row.record()?;
                Dependencies { trees: vec![volume.tree], ..Dependencies::default() }
            }
            Table::Command if row.content.finished => {
                let Command { sandbox, command, .. } = row.record()?;
                let logs = Log::all_paths(&tenant.paths.logs_of(&sandbox).join(command));
                Dependencies { logs, is_final: true, ..Dependencies::default() }
            }
            Table::Command
            | Table::Tenant
            | Table::Key
            | Table::Audit
            | Table::Usage
            | Table::Event
            | Table::Webhook
            | Table::Service
            | Table::Build => Dependencies::default(),
        })
    }

    /// Uploads a row's dependencies to S3, and lists them in the row. No sweep can delete them
    /// until the guard is dropped.
    pub async fn upload_dependencies(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        row: &mut Row,
        mut needs: Dependencies,
    ) -> Result<UploadGuard> {
        #[derive(Deserialize)]
        struct Sized {
            #[serde(default)]
            stored_bytes: u64,
        }
        let earlier = std::mem::take(&mut row.about.files);
        // Large files are uploaded before the guard is taken, so that they keep no sweep waiting.
        self.store_files(tenant, &needs.fixed, &earlier, true).await?;
        let begin_upload = self.begin_upload(&tenant.id).await?;
        let parcel = if needs.is_final { self.upload_bundle(tenant, &needs).await? } else { None };
        let (parcel, bundled) = parcel.unzip();
        if parcel.is_some() {
            needs = Dependencies { trees: needs.trees, ..Dependencies::default() };
        }
        let (fixed, logs, ()) = tokio::try_join!(
            self.store_files(tenant, &needs.fixed, &earlier, true),
            self.store_files(tenant, &needs.logs, &earlier, false),
            self.share_needs(tenant, &needs),
        )?;
        let Row { content, about, .. } = row;
        about.bytes = logs.values().map(|file| file.bytes).sum::<u64>()
            + parcel.as_ref().map_or(0, |parcel| parcel.bytes)
            + (content.record.len() + content.evidence.as_ref().map_or(0, String::len)) as u64
            + serde_json::from_str::<Sized>(&content.record)?.stored_bytes;
        about.files = fixed.into_iter().chain(logs).chain(bundled.into_iter().flatten()).collect();
        about.parcel = parcel;
        about.trees =
            needs.trees.into_iter().chain(needs.result.map(|(result, _)| result)).collect();
        (about.blobs, about.post) = (needs.blobs, needs.post);
        Ok(begin_upload)
    }

    /// Uploads trees and blobs. An object that this host has lost is logged and skipped, so that
    /// the record is still published.
    async fn share_needs(&self, tenant: &Arc<Tenant>, needs: &Dependencies) -> Result<()> {
        let share = async |roots: Vec<_>, base| match self.share(tenant, roots, base).await {
            Err(error) if matches!(error.code, Code::ObjectsMissing | Code::ObjectDamaged) => {
                tracing::error!(%error, "a record goes to the fleet without all that it names");
                Ok(())
            }
            shared => shared,
        };
        try_join_all(needs.trees.iter().map(|tree| share(vec![Object::tree(*tree)], None))).await?;
        let result =
            needs.result.map(|(result, base)| share(vec![Object::tree(result)], Some(base)));
        let artifacts = share(needs.blobs.iter().copied().map(Object::blob).collect(), None);
        try_join_all(result.into_iter().chain([artifacts])).await.map(drop)
    }
}

fn template_dependencies(tenant: &Tenant, record: &TemplateRecord) -> Dependencies {
    Dependencies {
        fixed: vec![tenant.paths.templates().join(record.digest.hex())],
        ..Dependencies::default()
    }
}

fn snapshot_dependencies(
    snapshot: &Snapshot,
    tenant: &Tenant,
    job: Option<SandboxJob>,
) -> Dependencies {
    let trees = job.map_or(vec![snapshot.base], |job| job.plan.trees());
    Dependencies { trees, fixed: vec![snapshot.checkpoint(tenant).dir], ..Dependencies::default() }
}
