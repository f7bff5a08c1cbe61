//! The diffs of a sandbox. Each is a whole tree, so any two can be compared.

use std::sync::Arc;

use hotcell_api::{Code, Diff, DiffPage, Result};
use hotcell_guests::Exported;
use hotcell_records::{Durability, Paging, Records};
use hotcell_store::Digest;
use hotcell_sync::lock;
use hotcell_tenant::{Tenant, WorkClass};

use super::Sandboxes;
use super::live::LiveSandbox;

impl Sandboxes {
    /// Takes a new diff, and lists its changes since the diff `since`, or else the base.
    pub async fn take_diff(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        sandbox: &str,
        since: Option<u32>,
    ) -> Result<Diff> {
        let live = self.live_sandbox(tenant, sandbox).await?;
        let base = self.tree_of(tenant, sandbox, since).await?;
        tenant.require_room()?;
        describe(tenant, tenant.run_detached(live.take_diff()).await?, base).await
    }

    pub async fn diff(
        &self,
        tenant: &Arc<Tenant>,
        sandbox: &str,
        number: u32,
        since: Option<u32>,
    ) -> Result<Diff> {
        let diff = self.recorded_diff(tenant, sandbox, number).await?;
        describe(tenant, diff, self.tree_of(tenant, sandbox, since).await?).await
    }

    pub async fn diffs(&self, tenant: &Tenant, sandbox: &str, paging: Paging) -> Result<DiffPage> {
        self.sandbox(tenant, sandbox).await?;
        let (diffs, next_cursor) =
            self.records.page(Some(&tenant.id), sandbox, paging, |_| true).await?;
        Ok(DiffPage { diffs, next_cursor })
    }

    async fn tree_of(
        &self,
        tenant: &Tenant,
        sandbox: &str,
        diff: Option<u32>,
    ) -> Result<Option<Digest>> {
        let Some(number) = diff else { return Ok(None) };
        Ok(Some(self.recorded_diff(tenant, sandbox, number).await?.result))
    }

    pub async fn recorded_diff(&self, tenant: &Tenant, sandbox: &str, number: u32) -> Result<Diff> {
        let count = self.sandbox(tenant, sandbox).await?.last_diff.unwrap_or(0);
        let diff = self.records.find(&tenant.id, &Diff::key_of(sandbox, number)).await?;
        diff.ok_or_else(|| {
            Code::NotFound.because(format!(
                "the sandbox has no diff {number}; it has {count}, counted from 1"
            ))
        })
    }
}

async fn describe(tenant: &Arc<Tenant>, mut diff: Diff, base: Option<Digest>) -> Result<Diff> {
    diff.base = base.unwrap_or(diff.base);
    let _trees = tenant.fetch_to_read(&[diff.base, diff.result], &[]).await?;
    let described = tenant.compute(WorkClass::Long, move |tenant| {
        diff.changes = Some(diff.notes.describe(&tenant.store, diff.base, diff.result)?);
        Ok(diff)
    });
    described.await
}

impl LiveSandbox {
    pub(super) async fn take_diff(self: Arc<Self>) -> Result<Diff> {
        let _alone = self.workspace.write().await;
        let _writes = self.tenant.pin_new_objects();
        self.require_not_ending()?;
        let (exported, salvaged) = self.export().await?;
        self.record_diff(exported, salvaged).await
    }

    /// Also returns whether the export is salvaged. The caller holds `workspace`.
    async fn export(&self) -> Result<(Exported, bool)> {
        let paused = lock(&self.job).paused.clone();
        match paused {
            Some(saved) => self.export_paused(&saved).await,
            None => Ok((self.guest()?.export(self.upstream().base).await?, false)),
        }
    }

    async fn record_diff(&self, exported: Exported, salvaged: bool) -> Result<Diff> {
        let _editing = self.editing.lock().await;
        let mut record = self.record();
        let diff = record.next_diff((exported.tree, exported.git), exported.notes, salvaged);
        let (tenant, saved) = (self.tenant.id.clone(), (diff.clone(), record.clone()));
        let bytes = self.service.records.write(Durability::PowerLoss, move |tables| {
            let bytes = tables.insert_diff(&tenant, &saved.0)?;
            tables.update(&saved.1).map(|()| bytes)
        });
        self.tenant.count_bytes(bytes.await?);
        self.record.send_replace(record);
        let _ = self.publish().await;
        Ok(diff)
    }
}

/// The objects that a sandbox and its diffs name. It blocks.
pub fn roots_of_sandbox(records: &Records, tenant: &Tenant, id: &str) -> Result<Vec<Digest>> {
    let own = records.read_now(|tables| tables.roots_of(id))?;
    let diffs = records.all::<Diff>(Some(&tenant.id), id);
    diffs.into_iter().try_fold(own, |mut roots, diff| {
        let diff = diff?;
        roots.extend(diff.git_result.into_iter().chain([diff.result]));
        Ok(roots)
    })
}
