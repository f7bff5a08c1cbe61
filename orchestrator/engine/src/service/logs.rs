//! The output of a service's instances.

use std::collections::BTreeMap;

use hotcell_api::{Error, OutputStream, Result, ServiceRun, to_base64};
use hotcell_records::Paging;
use hotcell_tenant::Tenant;

use super::{RunningService, Services};

const SHOWN_INSTANCES: u32 = 20;
const SHOWN_RUNS: u32 = 3;
const TAIL_BYTES: u64 = 64 << 10;

/// How far each run's two streams have been read.
#[derive(Default)]
pub struct LogCursor(BTreeMap<String, [u64; 2]>);

impl LogCursor {
    pub fn parse(text: &str) -> Result<Self> {
        let entry = |entry: &str| match Vec::from_iter(entry.split('.'))[..] {
            [command, stdout, stderr] => {
                Some((command.into(), [stdout.parse().ok()?, stderr.parse().ok()?]))
            }
            _ => None,
        };
        let entries = text.split_terminator('_').map(entry);
        entries.collect::<Option<_>>().map(Self).ok_or_else(Paging::bad_cursor)
    }

    pub fn after(runs: &[ServiceRun]) -> String {
        runs.iter()
            .map(|run| format!("{}.{}.{}_", run.command, run.stdout_bytes, run.stderr_bytes))
            .collect()
    }
}

impl Services {
    /// Returns the ids of the instances whose output is shown, oldest first.
    pub async fn recent_instances(&self, service: &RunningService) -> Result<Vec<String>> {
        let id = service.id.clone();
        let found = self.launcher.records.look_up(&service.tenant.id, move |it| {
            it.recent_instances(&id, SHOWN_INSTANCES).map(Some)
        });
        Ok(found.await?.unwrap_or_default().into_iter().rev().collect())
    }

    /// Returns the end of the output of an instance's last runs, oldest first.
    pub async fn runs_of(
        &self,
        service: &RunningService,
        sandbox: &str,
        cursor: &LogCursor,
    ) -> Result<Vec<ServiceRun>> {
        let (sandboxes, tenant): (_, &Tenant) = (&self.launcher.sandboxes, &service.tenant);
        let instance = sandboxes
            .sandbox(tenant, sandbox)
            .await?
            .instance
            .filter(|it| it.service_id == service.id);
        let lister = || format!("hotcell service show {}", service.record().name);
        let revision =
            instance.ok_or_else(|| Error::absent("instance", sandbox, &lister()))?.revision;
        let runs = sandboxes.service_runs(tenant, sandbox, SHOWN_RUNS).await?;
        let tail = runs.into_iter().rev().map(|run| {
            let command = run.record().command;
            let read = cursor.0.get(&command).copied().unwrap_or_default();
            let [stdout, stderr] =
                OutputStream::BOTH.map(|it| run.tail_of_log(it, read[it as usize], TAIL_BYTES));
            let ((stdout, stdout_bytes), (stderr, stderr_bytes)) = (stdout?, stderr?);
            let (stdout_base64, stderr_base64) = (to_base64(&stdout), to_base64(&stderr));
            Ok(ServiceRun {
                sandbox: sandbox.into(),
                command,
                revision,
                stdout_base64,
                stderr_base64,
                stdout_bytes,
                stderr_bytes,
            })
        });
        tail.collect()
    }
}
