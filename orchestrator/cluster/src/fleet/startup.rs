//! Starts a host's engine, in its fleet if it has one.

use std::sync::Arc;

use hotcell_api::Result;
use hotcell_engine::{Engine, UnfinishedWork};
use hotcell_guests::HostResources;
use hotcell_records::Table;
use hotcell_runtime::remove_path;
use hotcell_tenant::TenantPaths;

use super::backends::backends_of;
use super::{Cluster, Fleet};

impl Cluster {
    /// Starts the engine, and also returns the cluster if the host is in a fleet. A failure harms
    /// no guest.
    pub async fn start(host: HostResources) -> anyhow::Result<(Arc<Engine>, Option<Self>)> {
        let Some(joined) = Fleet::join(&host).await? else {
            return Ok((Engine::start_local(host)?, None));
        };
        let fleet = joined.fleet.clone();
        fleet.known_files.learn_built_in(host.runtime.templates());
        let cluster = Self { engine: Engine::new(host, backends_of(&fleet))?, fleet };
        cluster.remove_unknown_tenants()?;
        for tenant in cluster.engine.guests.registry.all() {
            cluster.engine.tenants.refresh_tenant(&tenant.id)?;
        }
        cluster.engine.start(cluster.own_work(joined.is_rebuilt)?)?;
        cluster.serve();
        Ok((cluster.engine.clone(), Some(cluster)))
    }

    /// Removes the directories of tenants that were deleted while this host was away.
    fn remove_unknown_tenants(&self) -> anyhow::Result<()> {
        let known = self.engine.guests.registry.all();
        let entries = std::fs::read_dir(TenantPaths::of(&self.fleet.home, "").0)?.flatten();
        let mut unknown =
            entries.map(|it| it.path()).filter(|path| known.iter().all(|it| it.paths.0 != *path));
        unknown.try_for_each(|path| remove_path(&path))
    }

    /// The unfinished work that this host still holds.
    fn own_work(&self, is_index_rebuilt: bool) -> Result<UnfinishedWork> {
        let (fleet, boot) = (&self.fleet, &self.engine.host.host_boot);
        let is_own = |holder: &Option<String>| holder.as_ref() == Some(&fleet.host);
        let holds = |id: &str| fleet.work_index.get(id).is_some_and(|it| is_own(&it.holder));
        let is_unpublished = |id: &str| {
            let replica = fleet.records.read_now(|tables| tables.replica(Table::Sandbox, id));
            replica.is_ok_and(|it| it.change.is_some() && is_own(&it.holder))
        };
        // An unreadable record of another host must not keep this host from starting.
        let mut work = UnfinishedWork::read(&fleet.records, |id| !holds(id))?;
        work.sandboxes.retain(|it| holds(&it.record.sandbox) || is_unpublished(&it.record.sandbox));
        work.cancelled.extend(
            fleet.work_index.filter_map(|id, it| it.task()?.is_cancelled.then(|| id.into())),
        );
        // The other tasks are failed over like those of a lost host.
        work.tasks
            .retain(|it| holds(&it.record.task) && !it.job.is_lost_in(boot) && !is_index_rebuilt);
        Ok(work)
    }

    /// Starts the loops that publish changes, report usage, pull tasks and clean up after lost
    /// hosts.
    fn serve(&self) {
        let Self { engine, fleet } = self;
        fleet.engine.get_or_init(|| Arc::downgrade(engine));

        let (lifecycle, cluster) = (&engine.host.lifecycle, self.clone());
        lifecycle.spawn_until_halted(fleet.clone().publish_changes());
        lifecycle.spawn_until_halted(fleet.clone().report_usage());
        lifecycle.spawn_until_halted(self.clone().pull_tasks());
        lifecycle.spawn_until_halted(async move {
            loop {
                tokio::time::sleep(cluster.fleet.interval()).await;
                let (tasks, sandboxes) =
                    tokio::join!(cluster.tend_tasks(), cluster.tend_sandboxes());
                if let Err(error) = tasks.and(sandboxes).and(cluster.fleet.record_losses().await) {
                    tracing::warn!(%error, "cannot clear up after a lost host; trying on");
                }
            }
        });
    }
}
