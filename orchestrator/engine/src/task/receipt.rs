//! What a receipt says. `docs/evidence.md` lists it for users; fields may be added, and none may change.

use hotcell_api::{Result, Task, TaskRequest};
use hotcell_evidence::receipt::{Envelope, Subject};
use hotcell_evidence::{HostKeys, digest};
use hotcell_records::Record;
use hotcell_tenant::Tenant;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::job::TaskJob;

/// A finished task's receipt, stored beside its record.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredReceipt {
    pub task: String,
    pub receipt: Envelope,
    /// The encrypted request, for replays. It has the command's variables, but no secrets.
    pub sealed_request: String,
}

impl Record for StoredReceipt {
    const TABLE: &str = "evidence";

    fn key(&self) -> String {
        self.task.clone()
    }
}

impl TaskJob {
    /// Builds and signs the receipt. Returns `None` if the task's ledger could not be written.
    pub(super) fn evidence(
        &self,
        host_keys: &HostKeys,
        tenant: &Tenant,
        task: &Task,
    ) -> Result<Option<StoredReceipt>> {
        let (Self { plan, command, verify_diff, .. }, run) = (self, &task.run);
        let Some(ledger) = &task.ledger else { return Ok(None) };
        let result = task.result.map(|tree| Subject::new("result", &tree.to_string()));
        let artifacts = task.artifacts.iter().map(|file| {
            Subject::new(format!("artifacts/{}", file.path.path), &file.digest.to_string())
        });
        let subjects = result
            .into_iter()
            .chain([Subject::new("ledger", &ledger.head)])
            .chain(artifacts)
            .collect();
        let predicate = json!({
            "task": task.task,
            "tenant": tenant.name,
            "created_at": run.created_at,
            "finished_at": run.finished_at,
            "hotcell": env!("CARGO_PKG_VERSION"),
            "template": { "name": task.template, "digest": task.template_digest },
            "base": task.base,
            "git_dir": task.git_dir,
            "command": {
                "argv": command.argv,
                "argv_base64": command.argv_base64,
                "directory": command.directory,
                "user": command.user,
                "stdin": run.stdin,
                "timeout_ms": command.timeout_ms,
                "env_names": command.env.keys().collect::<Vec<_>>(),
                "env_digest": digest(&serde_json::to_vec(&command.env)?),
            },
            "policy": task.policy,
            "read_only": plan.read_only,
            "include_ignored": plan.export.include_ignored,
            "caches": task.caches,
            "profile": task.profile,
            "routing": task.routing,
            "absent_events": task.absent_events,
            "emulated": task.emulated,
            "host": task.host,
            "attempt": task.attempt,
            "root": task.root,
            "guest_events": self.placement.as_ref().is_some_and(|placement| placement.is_observed),
            "diff_verified": task.diff_verified,
            "salvaged": task.salvaged,
            "outcome": run.outcome,
            "exit_code": run.exit_code,
            "result": task.result,
            "git_result": task.git_result,
            "withheld": task.notes.withheld,
            "artifacts": task.artifacts,
            "ledger": ledger,
        });
        let request = TaskRequest {
            command: command.clone(),
            sandbox: plan.spec(),
            verify_diff: *verify_diff,
            retries: None,
            labels: self.labels.clone(),
        };
        Ok(Some(StoredReceipt {
            task: task.task.clone(),
            receipt: Envelope::sign(host_keys, subjects, predicate),
            sealed_request: tenant.seal(&request)?,
        }))
    }
}
