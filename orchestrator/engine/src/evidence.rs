//! What callers can do with ledgers, findings and receipts.

use std::fs::File;
use std::io::ErrorKind;
use std::sync::Arc;

use hotcell_api::{
    Code, Diff, FindingList, LedgerEntry, LedgerPage, ReceiptKeys, ReplayRequest, Result, RunState,
    Sandbox, Task, TaskRequest, is_build_id,
};
use hotcell_evidence::receipt::Envelope;
use hotcell_evidence::{Event, Filter, HostKeys, ledger};
use hotcell_findings::Work;
use hotcell_guests::HostResources;
use hotcell_records::{Paging, Records};
use hotcell_tenant::{Caller, Tenant, WorkClass};

use crate::receipts::StoredReceipt;
use crate::replication::Replication;
use crate::sandbox::Sandboxes;
use crate::task::{Tasks, analyse};

/// A page of a search ends early after scanning this many bytes. Each ledger counts for at least 4
/// KiB.
const SCAN_BYTES: usize = 16 << 20;

pub struct Search {
    /// The task or sandbox to search. `None` searches all of the tenant's.
    pub of: Option<String>,
    pub filter: Filter,
    pub cursor: Option<String>,
    pub limit: Option<u32>,
}

/// Reads ledgers and receipts, and replays tasks.
pub struct Evidence {
    records: Records,
    host_keys: Arc<HostKeys>,
    tasks: Arc<Tasks>,
    sandboxes: Arc<Sandboxes>,
    replication: Arc<dyn Replication>,
}

impl Evidence {
    pub(crate) fn new(
        host: &HostResources,
        tasks: &Arc<Tasks>,
        sandboxes: &Arc<Sandboxes>,
        replication: &Arc<dyn Replication>,
    ) -> Arc<Self> {
        Arc::new(Self {
            records: host.records.clone(),
            host_keys: host.host_keys.clone(),
            tasks: tasks.clone(),
            sandboxes: sandboxes.clone(),
            replication: replication.clone(),
        })
    }

    /// Opens the ledger of a task, a sandbox or a build. Returns `None` if nothing has been written yet.
    pub async fn ledger(&self, tenant: &Arc<Tenant>, id: &str) -> Result<Option<File>> {
        let id = self.work_id(tenant, id).await?;
        fetch_ledger(tenant, &id).await?;
        match File::open(tenant.paths.ledger_of(&id)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            file => Ok(Some(file?)),
        }
    }

    pub async fn search_ledgers(&self, tenant: &Arc<Tenant>, search: Search) -> Result<LedgerPage> {
        let parse = |cursor: &str| {
            cursor
                .split_once('.')
                .and_then(|(position, seen)| position.parse().ok().zip(seen.parse().ok()))
        };
        let start = search
            .cursor
            .as_deref()
            .map_or(Some((i64::MAX, 0)), parse)
            .ok_or_else(Paging::bad_cursor)?;
        let (limit, records) = (Paging::limit(search.limit)? as usize, self.records.clone());
        let only = match &search.of {
            Some(id) => Some(self.work_id(tenant, id).await?),
            None => None,
        };
        let search = tenant.compute(WorkClass::Short, move |owner| {
            let ((mut below, mut skipped), mut events, mut scanned) = (start, Vec::new(), 0);
            loop {
                let next = match &only {
                    Some(id) => (below >= 0).then(|| (0, id.clone())),
                    None => records.peek(|tables| tables.work_at(&owner.id, below))?,
                };
                let Some((position, id)) = next else {
                    return Ok(LedgerPage { events, next_cursor: None });
                };
                // The cursor's own ledger may have been deleted since.
                let seen = if position == below { std::mem::take(&mut skipped) } else { 0 };
                hotcell_store::supervision::before_step(0)?;
                scanned += 4 << 10;
                tokio::runtime::Handle::current().block_on(fetch_ledger(owner, &id))?;
                for (seen, line) in
                    ledger::read(&owner.paths.ledger_of(&id))?.enumerate().skip(seen)
                {
                    if events.len() == limit || scanned > SCAN_BYTES {
                        return Ok(LedgerPage {
                            events,
                            next_cursor: Some(format!("{position}.{seen}")),
                        });
                    }
                    let line = line?;
                    scanned += line.len();
                    let event = serde_json::from_slice::<Event>(&line)
                        .ok()
                        .filter(|event| search.filter.matches(event));
                    events.extend(event.map(|event| LedgerEntry { of: id.clone(), event }));
                }
                (below, skipped) = (position - 1, 0);
            }
        });
        search.await
    }

    pub async fn receipt(&self, tenant: &Arc<Tenant>, task: &str) -> Result<Envelope> {
        Ok(self.evidence(tenant, task).await?.1.receipt)
    }

    pub async fn stored_receipt(&self, tenant: &Tenant, id: &str) -> Result<Option<Envelope>> {
        Ok(self.records.find::<StoredReceipt>(&tenant.id, id).await?.map(|it| it.receipt))
    }

    pub async fn sandbox_receipt(&self, tenant: &Arc<Tenant>, id: &str) -> Result<Envelope> {
        let has_ended = self.sandboxes.sandbox(tenant, id).await?.ended_at.is_some();
        self.stored_receipt(tenant, id).await?.ok_or_else(|| {
            Code::Conflict.because(match has_ended {
                true => "the sandbox ended without a receipt".into(),
                false => format!(
                    "a sandbox gets its receipt when it ends; run `hotcell sandbox stop {id}`"
                ),
            })
        })
    }

    /// For a task with a verdict, these are the findings that decided it.
    pub async fn task_findings(&self, tenant: &Arc<Tenant>, id: &str) -> Result<FindingList> {
        let (task, _) = self.evidence(tenant, id).await?;
        match task.vet {
            Some(vet) => Ok(vet.new),
            None => self.findings(tenant, Work::of_task(&task)).await,
        }
    }

    pub async fn sandbox_findings(&self, tenant: &Arc<Tenant>, id: &str) -> Result<FindingList> {
        let (sandbox, diff) = self.with_last_diff(tenant, id).await?;
        self.findings(tenant, Work::of_sandbox(&sandbox, diff.as_ref())).await
    }

    pub async fn with_last_diff(
        &self,
        tenant: &Arc<Tenant>,
        id: &str,
    ) -> Result<(Sandbox, Option<Diff>)> {
        let sandbox = self.sandboxes.sandbox(tenant, id).await?;
        let Some(number) = sandbox.last_diff else { return Ok((sandbox, None)) };
        Ok((sandbox, Some(self.sandboxes.diff(tenant, id, number, None).await?)))
    }

    async fn findings(&self, tenant: &Arc<Tenant>, work: Work) -> Result<FindingList> {
        fetch_ledger(tenant, &work.id).await?;
        Ok(analyse(tenant, work).await?.list())
    }

    pub fn receipt_keys(&self) -> ReceiptKeys {
        let mut keys = self.host_keys.receipt_keys();
        let others = std::collections::BTreeSet::from_iter(self.replication.receipt_keys());
        let others = Vec::from_iter(others.into_iter().filter(|key| !keys.contains(key)));
        keys.extend(others);
        ReceiptKeys { keys }
    }

    /// Submits a new task with the inputs of a finished one.
    pub async fn replay(
        self: &Arc<Self>,
        caller: &Caller,
        task: &str,
        given: ReplayRequest,
    ) -> Result<Task> {
        let (task, evidence) = self.evidence(&caller.tenant, task).await?;
        caller.may_claim(task.policy.trust)?;
        if task.run.stdin {
            return Err(Code::Conflict.because(
                "the task read stdin, which is not kept; run it again with `hotcell run`",
            ));
        } else if !given.secrets.keys().eq(&task.policy.secrets) {
            let flags: String =
                task.policy.secrets.iter().map(|name| format!(" --secret {name}=@FILE")).collect();
            let needed = if flags.is_empty() {
                "the task had no secrets".into()
            } else {
                format!("secrets are not kept; give exactly{flags}")
            };
            return Err(Code::InvalidRequest.because(needed));
        }
        let mut request: TaskRequest = caller.tenant.unseal(&evidence.sealed_request)?;
        request.sandbox.secrets = given.secrets;
        Ok(self.tasks.submit(&caller.tenant, request, None, false).await?.task.record())
    }

    async fn evidence(&self, tenant: &Arc<Tenant>, id: &str) -> Result<(Task, StoredReceipt)> {
        let task = self.tasks.task(tenant, id).await?.record();
        match self.records.find(&tenant.id, id).await? {
            Some(evidence) => Ok((task, evidence)),
            None if task.run.state != RunState::Finished => {
                Err(Code::Conflict.because("the task has not finished; wait for it"))
            }
            None => Err(Code::Conflict
                .because("the task ended without a ledger, and so has no receipt; run it again")),
        }
    }

    /// Fails unless the tenant has such a task, sandbox or build.
    async fn work_id(&self, tenant: &Arc<Tenant>, id: &str) -> Result<String> {
        Ok(if is_build_id(id) {
            let unknown = || Code::NotFound.because("this host has no ledger of such a build");
            tenant.paths.ledger_of(id).exists().then(|| id.to_owned()).ok_or_else(unknown)?
        } else if id.starts_with('s') {
            self.sandboxes.sandbox(tenant, id).await?.sandbox
        } else {
            self.tasks.task(tenant, id).await?.record().task
        })
    }
}

/// A build's ledger stays on the host that ran it.
async fn fetch_ledger(tenant: &Tenant, id: &str) -> Result<()> {
    if is_build_id(id) { Ok(()) } else { tenant.objects().fetch_ledger(tenant, id).await }
}
