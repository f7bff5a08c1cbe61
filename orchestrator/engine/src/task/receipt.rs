//! What a receipt says. `docs/evidence.md` lists it for users; fields may be added, and none may change.

use hotcell_api::{Result, Task, TaskRequest};
use hotcell_evidence::receipt::{Envelope, OF_TASK};
use hotcell_evidence::{HostKeys, digest};
use hotcell_guests::LedgerRecorder;
use serde_json::json;

use super::job::TaskJob;
use crate::receipts::{StoredReceipt, Subjects};

impl TaskJob {
    /// Builds and signs the receipt. Returns `None` if the task's ledger could not be written.
    pub(super) fn evidence(
        &self,
        host_keys: &HostKeys,
        recorder: &LedgerRecorder,
        (task, subjects): (&Task, Subjects),
    ) -> Result<Option<StoredReceipt>> {
        let (Self { plan, command, verify_diff, .. }, run) = (self, &task.run);
        let Some(ledger) = &task.ledger else { return Ok(None) };
        let (tenant, subjects) = (&recorder.tenant, subjects.with_ledger(ledger, recorder));
        let predicate = json!({
            "task": task.task,
            "tenant": tenant.name,
            "created_at": run.created_at,
            "finished_at": run.finished_at,
            "hotcell": env!("CARGO_PKG_VERSION"),
            "template": { "name": task.template, "digest": task.template_digest },
            "revision": task.revision,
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
            "install": task.install,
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
            "vet": task.vet,
        });
        let request = TaskRequest {
            command: command.clone(),
            sandbox: plan.spec(),
            verify_diff: *verify_diff,
            retries: None,
            labels: self.labels.clone(),
            install: self.install.clone(),
            decoys: task.policy.decoys,
            vet: self.vet.clone(),
        };
        Ok(Some(StoredReceipt {
            owner: task.task.clone(),
            receipt: Envelope::sign(host_keys, subjects, OF_TASK, predicate),
            sealed_request: tenant.seal(&request)?,
        }))
    }
}
