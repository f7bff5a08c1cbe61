//! A sandbox's artifacts. They lie on a drive that only its guest can read, so they are stored before
//! every pause, and at the end.

use std::collections::HashMap;
use std::sync::Arc;

use hotcell_api::{Artifact, Code, Result, Sandbox};
use hotcell_evidence::{Event, Kind, Source};
use hotcell_guests::artifacts::Collected;
use hotcell_protocol::limits::MAX_ARTIFACTS;
use hotcell_tenant::Tenant;

use super::Sandboxes;
use super::live::LiveSandbox;

impl Sandboxes {
    /// Stores what is in `/artifacts` now. For a sandbox that does not run, it does nothing.
    pub async fn collect_artifacts(&self, tenant: &Arc<Tenant>, id: &str) -> Result<Sandbox> {
        let record = self.sandbox(tenant, id).await?;
        if record.ended_at.is_some() {
            return Ok(record);
        }
        let live = self.live_sandbox(tenant, id).await?;
        tenant
            .run_detached(async move {
                let _alone = live.workspace.write().await;
                live.store_artifacts().await.map(|()| live.record())
            })
            .await
    }
}

impl LiveSandbox {
    /// A failure must not stop a pause or an end, so only the ledger tells of it. The caller holds
    /// `workspace`.
    pub(super) async fn store_artifacts_if_possible(&self) {
        let failure = self.store_artifacts().await.err();
        self.recorder.record(failure.map(|error| Event {
            detail: Some(self.recorder.masker.mask_text(&error.message)),
            dropped: Some(1),
            ..Event::new(Kind::Artifact, Source::Host, "lost")
        }));
    }

    async fn store_artifacts(&self) -> Result<()> {
        let guest = self.attached_guest().ok().filter(|it| !it.link().is_closed());
        let Some(guest) = guest.filter(|_| self.plan.agent_is_current && !self.is_paused()) else {
            return Ok(());
        };
        let _objects = self.tenant.pin_new_objects();
        let Collected { artifacts, withheld, stopped_by, .. } = guest.export_artifacts().await?;
        let known = self.record().artifacts;
        let new = new_versions(&known, artifacts);
        if known.len() + new.len() > MAX_ARTIFACTS {
            return Err(Code::LimitExceeded.because(format!(
                "a sandbox can have {MAX_ARTIFACTS} versions of artifacts; pack them in one archive"
            )));
        }
        self.recorder.note_result(&[], &new, &withheld);
        if !new.is_empty() {
            let added = self.edit(|record, _| {
                record.artifacts.extend(new);
                Ok(())
            });
            added.await?;
        }
        stopped_by.map_or(Ok(()), Err)
    }
}

fn new_versions(known: &[Artifact], found: Vec<Artifact>) -> Vec<Artifact> {
    let key = |it: &Artifact| (it.path.path.clone(), it.path.path_base64.clone());
    let latest: HashMap<_, _> = known.iter().map(|it| (key(it), it)).collect();
    let numbered = found.into_iter().filter_map(|artifact| match latest.get(&key(&artifact)) {
        Some(old) if old.digest == artifact.digest => None,
        old => Some(Artifact { version: old.map_or(1, |it| it.version + 1), ..artifact }),
    });
    numbered.collect()
}
