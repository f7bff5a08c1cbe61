//! The report of a task or a sandbox, from what the daemon holds.

use std::sync::Arc;

use axum::http::header::CONTENT_SECURITY_POLICY;
use axum::response::{IntoResponse, Response};
use hotcell_api::{Error, OutputStream, Runs};
use hotcell_evidence::receipt::Envelope;
use hotcell_guests::Execution;
use hotcell_records::Paging;
use hotcell_report::{CommandOutput, END_BYTES, Facts, START_BYTES, Sources, style_source};
use hotcell_sync::KeyedMutex;
use hotcell_tenant::Tenant;

use super::HTML;
use crate::{ApiError, App, download};

/// A report holds its rows and one section of its page in memory, so a tenant renders one at a
/// time. The lock is taken first, so that waiting requests hold nothing in memory.
static LOCKS: KeyedMutex = KeyedMutex::new();
/// The report shows the output of this many of a sandbox's last commands.
const SHOWN_COMMANDS: u32 = 20;

pub async fn of_task(app: App, tenant: Arc<Tenant>, id: String) -> Result<Response, ApiError> {
    let turn = LOCKS.lock(&tenant.name).await;
    let receipt = app.engine.evidence.receipt(&tenant, &id).await?;
    app.engine.tasks.fetch_output(&tenant, &id).await?;
    let execution = app.engine.tasks.task_with_changes(&tenant, &id).await?;
    let facts = Facts::of_task(execution.record());
    respond(app, tenant, (id, facts, Some(receipt)), vec![execution], turn).await
}

pub async fn of_sandbox(app: App, tenant: Arc<Tenant>, id: String) -> Result<Response, ApiError> {
    let (turn, sandboxes) = (LOCKS.lock(&tenant.name).await, &app.engine.sandboxes);
    let (sandbox, diff) = app.engine.evidence.with_last_diff(&tenant, &id).await?;
    let receipt = app.engine.evidence.stored_receipt(&tenant, &id).await?;
    let newest = sandboxes.commands(&tenant, &id, None, Paging::new(None, Some(SHOWN_COMMANDS))?);
    let mut executions = Vec::new();
    for command in newest.await?.commands.iter().rev() {
        executions.push(sandboxes.command(&tenant, &id, &command.command).await?);
    }
    let facts = Facts::of_sandbox(sandbox, diff.as_ref());
    respond(app, tenant, (id, facts, receipt), executions, turn).await
}

async fn respond<R: Runs>(
    app: App,
    tenant: Arc<Tenant>,
    (id, facts, receipt): (String, Facts, Option<Envelope>),
    executions: Vec<Arc<Execution<R>>>,
    turn: impl Send + 'static,
) -> Result<Response, ApiError> {
    // In a fleet, this brings the ledger here.
    app.engine.evidence.ledger(&tenant, &id).await?;
    let trees = tenant.fetch_to_read(&facts.trees(), &[]).await?;
    let keys =
        app.engine.evidence.receipt_keys().keys.iter().filter_map(|key| key.parse().ok()).collect();
    let page = download::written(tenant, HTML, move |tenant, pipe| {
        let (_held, ledger) = ((turn, trees), &tenant.paths.ledger_of(&id));
        let output = executions.iter().map(|it| output_of(it)).collect::<Result<_, _>>()?;
        hotcell_report::write(
            Sources { facts, receipt, keys, ledger, store: &tenant.store, output },
            pipe,
        )
    });
    let policy = format!(
        "sandbox; default-src 'none'; style-src {}; frame-ancestors 'none'",
        style_source()
    );
    Ok(([(CONTENT_SECURITY_POLICY, policy)], page.await?).into_response())
}

fn output_of<R: Runs>(execution: &Execution<R>) -> Result<CommandOutput, Error> {
    let run = execution.record().run().clone();
    let [stdout, stderr] =
        OutputStream::BOTH.map(|it| execution.ends_of_log(it, START_BYTES, END_BYTES));
    Ok(CommandOutput { run, streams: [stdout?, stderr?] })
}
