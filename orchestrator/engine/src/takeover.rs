//! Takes over the tasks and sandboxes of an earlier daemon.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use hotcell_api::{Command, Result, Sandbox, Task};
use hotcell_guests::HostResources;
use hotcell_records::{Records, Unfinished};
use hotcell_tenant::TenantRegistry;

use crate::sandbox::{CommandJob, LiveSandbox, SandboxJob, Sandboxes};
use crate::task::{TaskJob, TaskRunner, Tasks};

/// What the records say that an earlier daemon had not finished.
pub struct UnfinishedWork {
    pub sandboxes: Vec<Unfinished<Sandbox, SandboxJob>>,
    commands: Vec<Unfinished<Command, CommandJob>>,
    pub tasks: Vec<Unfinished<Task, TaskJob>>,
    /// The ids of those tasks that have been cancelled.
    pub cancelled: HashSet<String>,
}

impl UnfinishedWork {
    /// Reads the unfinished work. An unreadable record is an error, unless `may_skip` accepts its
    /// id. It blocks.
    pub fn read(records: &Records, may_skip: impl Fn(&str) -> bool) -> Result<Self> {
        records.read_now(|tables| {
            Ok(Self {
                sandboxes: tables.readable_unfinished(None, &may_skip)?,
                commands: tables.readable_unfinished(None, &may_skip)?,
                tasks: tables.readable_unfinished(None, &may_skip)?,
                cancelled: tables.cancelled_tasks()?,
            })
        })
    }

    /// Adopts the work. Every step that can fail comes first, since dropping a guest destroys it.
    pub(crate) fn take_over(
        mut self,
        host: &HostResources,
        registry: &TenantRegistry,
        tasks: &Arc<Tasks>,
        sandboxes: &Arc<Sandboxes>,
    ) -> anyhow::Result<()> {
        let tenant_of = |id: &str| registry.with_id(id).filter(|it| !it.deleted.is_cancelled());
        self.tasks.retain(|task| tenant_of(&task.tenant).is_some());
        self.sandboxes.retain(|sandbox| tenant_of(&sandbox.tenant).is_some());
        for tenant in registry.all() {
            sandboxes.sweep_snapshots(&tenant)?;
            sandboxes.sweep_drives(&tenant)?;
        }
        let running = self.sandboxes.iter().filter(|sandbox| sandbox.job.paused.is_none());
        let of_tasks = self.tasks.iter().flat_map(|task| &task.job.placement);
        let placements = of_tasks.chain(running.map(|sandbox| &sandbox.job.placement));
        let alive = placements.filter(|placement| placement.is_of_this_boot(&host.host_boot));
        host.runtime.jails.open(&alive.map(|placement| placement.vm.clone()).collect())?;

        tracing::info!(sandboxes = self.sandboxes.len(), tasks = self.tasks.len(), "taking over");
        let mut commands_of = HashMap::<_, Vec<_>>::new();
        for Unfinished { record, job, .. } in self.commands {
            commands_of.entry(record.sandbox.clone()).or_default().push((record, job));
        }
        for Unfinished { tenant, record, job } in self.sandboxes {
            let commands = commands_of.remove(&record.sandbox).unwrap_or_default();
            if let Some(tenant) = registry.with_id(&tenant) {
                LiveSandbox::adopt(sandboxes, &tenant, (record, job), commands, None);
            }
        }
        // Running tasks reclaim their capacity before queued ones ask for any.
        self.tasks.sort_by_key(|task| task.job.placement.is_none());
        for Unfinished { tenant, record, job } in self.tasks {
            if let Some(tenant) = registry.with_id(&tenant) {
                let is_cancelled = self.cancelled.contains(&record.task);
                TaskRunner::resume(tasks, &tenant, record, job, is_cancelled);
            }
        }
        Ok(())
    }
}
