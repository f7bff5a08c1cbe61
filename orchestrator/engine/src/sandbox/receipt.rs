//! What a sandbox's receipt says. `docs/evidence.md` lists it for users; fields may be added, and none
//! may change.

use hotcell_api::{Diff, Result, Sandbox};
use hotcell_evidence::receipt::{Envelope, OF_SANDBOX};
use hotcell_sync::blocking;
use serde_json::json;

use super::live::{LiveSandbox, SandboxJob};
use crate::receipts::{StoredReceipt, Subjects};

impl LiveSandbox {
    /// Builds and signs the receipt. Returns `None` if the ledger could not be written, or the sandbox
    /// is being removed.
    pub(super) async fn receipt(
        &self,
        (record, job): (&Sandbox, &SandboxJob),
        last: Option<&Diff>,
    ) -> Result<Option<StoredReceipt>> {
        let Some(ledger) = record.ledger.as_ref().filter(|_| !self.is_given_up()) else {
            return Ok(None);
        };
        let (result, artifacts) = (last.map(|diff| diff.result), record.artifacts.clone());
        let blobs = Vec::from_iter(artifacts.iter().map(|artifact| artifact.digest));
        let (_blobs, tenant) = (self.tenant.fetch_to_read(&[], &blobs).await?, self.tenant.clone());
        let subjects = blocking(move || Subjects::of(&tenant.store, result, &artifacts)).await?;
        let predicate = json!({
            "sandbox": record.sandbox,
            "tenant": self.tenant.name,
            "created_at": record.created_at,
            "finished_at": record.ended_at,
            "hotcell": env!("CARGO_PKG_VERSION"),
            "template": { "name": record.template, "digest": record.template_digest },
            "revision": record.revision,
            "base": record.base,
            "git_dir": record.git_dir,
            "forked_from": record.forked_from,
            "policy": record.policy,
            "read_only": self.plan.read_only,
            "include_ignored": self.plan.export.include_ignored,
            "profile": record.profile,
            "routing": record.routing,
            "absent_events": record.profile.absent_events(),
            "emulated": record.emulated,
            "host": record.host,
            "root": job.has_had_root || self.recorder.has_seen_root(),
            "guest_events": job.placement.is_observed,
            "salvaged": last.is_some_and(|diff| diff.salvaged),
            "outcome": record.end_reason,
            "result": result,
            "git_result": last.and_then(|diff| diff.git_result),
            "withheld": last.map(|diff| &diff.notes.withheld),
            "artifacts": record.artifacts,
            "ledger": ledger,
        });
        let subjects = subjects.with_ledger(ledger, &self.recorder);
        Ok(Some(StoredReceipt {
            owner: self.id.clone(),
            receipt: Envelope::sign(&self.service.host_keys, subjects, OF_SANDBOX, predicate),
            sealed_request: String::new(),
        }))
    }
}
