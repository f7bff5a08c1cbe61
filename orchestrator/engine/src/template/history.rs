//! The builds that run, and the last ones that have ended.

use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use hotcell_api::{BuildPage, BuildStatus, Result, TemplateStatus, timestamp};
use hotcell_records::{Durability, Paging};
use hotcell_sync::lock;
use hotcell_tenant::Tenant;

use super::Templates;

const KEPT_BUILDS: u32 = 200;

pub(super) type Progress = Mutex<BuildStatus>;

impl Templates {
    pub(super) fn note_build_start(
        &self,
        tenant: &Tenant,
        id: &str,
        source: &str,
    ) -> Arc<Progress> {
        let progress = Arc::new(Mutex::new(BuildStatus {
            build: id.into(),
            source: source.into(),
            created_at: timestamp(SystemTime::now()),
            finished_at: None,
            step: None,
            steps: 0,
            cached_steps: 0,
            template: None,
            error: None,
        }));
        self.builds.insert(tenant, id.into(), progress.clone());
        progress
    }

    pub(super) async fn note_build_end(
        &self,
        tenant: &Tenant,
        progress: &Progress,
        outcome: &Result<TemplateStatus>,
    ) {
        let build = BuildStatus {
            finished_at: Some(timestamp(SystemTime::now())),
            template: outcome.as_ref().ok().map(|it| it.digest),
            error: outcome.as_ref().err().cloned(),
            ..lock(progress).clone()
        };
        let (owner, id) = (tenant.id.clone(), build.build.clone());
        let saved = self
            .records
            .write(Durability::DaemonCrash, move |it| it.insert_build(&owner, &build, KEPT_BUILDS));
        if let Err(error) = saved.await {
            tracing::warn!(build = id, %error, "cannot record a build");
        }
        self.builds.remove(tenant, &id);
    }

    /// The first page also has the builds that run.
    pub async fn build_page(
        &self,
        tenant: &Tenant,
        paging: Paging,
        is_first: bool,
    ) -> Result<BuildPage> {
        let mut builds = Vec::from_iter(
            self.builds.of(tenant).iter().filter(|_| is_first).map(|it| lock(it).clone()),
        );
        builds.sort_by(|one, other| other.created_at.cmp(&one.created_at));
        let (ended, next_cursor): (Vec<BuildStatus>, _) =
            self.records.page(Some(&tenant.id), "", paging, |_| true).await?;
        builds.retain(|running| ended.iter().all(|it| it.build != running.build));
        Ok(BuildPage { builds: [builds, ended].concat(), next_cursor })
    }
}
