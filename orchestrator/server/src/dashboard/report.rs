//! A task's report, from what the daemon holds.

use std::fs::File;
use std::io::Cursor;
use std::sync::Arc;

use axum::http::header::CONTENT_SECURITY_POLICY;
use axum::response::{IntoResponse, Response};
use hotcell_engine::model::{OutputStream, Task};
use hotcell_engine::{Error, Tenant, Turns};
use hotcell_report::{MAX_PATCH_BYTES, Sources, style_source};
use hotcell_store::{Digest, patch};
use tokio::sync::Semaphore;

use super::HTML;
use crate::{App, Problem, body};

/// Each holds the rows of a report, and one section of its page.
static WORKERS: Semaphore = Semaphore::const_new(2);
/// By the name of the tenant, which gets one worker at a time.
static TURNS: Turns = Turns::new();

pub async fn report(app: App, tenant: Arc<Tenant>, id: String) -> Result<Response, Problem> {
    let held = (TURNS.take(&tenant.name).await, WORKERS.acquire().await);
    // The work goes on if its client leaves, and so must its hold.
    let work = tokio::spawn(async move {
        let _held = held;
        make(&app, tenant, &id).await
    });
    let page = work.await.map_err(|error| Error::from(anyhow::Error::from(error)))??;
    let policy = format!(
        "sandbox; default-src 'none'; style-src {}; frame-ancestors 'none'",
        style_source()
    );
    Ok(([(CONTENT_SECURITY_POLICY, policy)], page).into_response())
}

async fn make(app: &App, tenant: Arc<Tenant>, id: &str) -> Result<Response, Problem> {
    let receipt = app.engine.receipt(&tenant, id).await?;
    app.engine.gather_output(&tenant, id).await?;
    let execution = app.engine.task_with_changes(&tenant, id).await?;
    let ledger = app.engine.ledger(&tenant, id).await?;
    let keys = app.engine.receipt_keys().keys.iter().filter_map(|key| key.parse().ok()).collect();
    body::spooled(app, HTML, move |spool| {
        let task = execution.record();
        let patch = task.result.map(|result| start_of_patch(&tenant, &task, result));
        let sources = Sources {
            receipt,
            keys,
            ledger: ledger.map_or_else(|| File::open("/dev/null"), Ok)?,
            patch: patch.transpose()?.map(Cursor::new),
            output: [execution.log(OutputStream::Stdout)?, execution.log(OutputStream::Stderr)?],
            task,
        };
        Ok(hotcell_report::write(sources, spool).map(drop)?)
    })
    .await
}

/// One byte more than a report shows, by which it knows that there is more.
fn start_of_patch(tenant: &Tenant, task: &Task, result: Digest) -> Result<Vec<u8>, Error> {
    let changes = hotcell_store::diff(&tenant.store, task.base, result)?;
    let mut bytes = vec![0; MAX_PATCH_BYTES + 1];
    let mut room = bytes.as_mut_slice();
    let written = patch::write(&tenant.store, &changes, &mut room);
    // A full slice fails the writer, which is how it is stopped.
    if !room.is_empty() {
        written?;
    }
    let length = MAX_PATCH_BYTES + 1 - room.len();
    bytes.truncate(length);
    Ok(bytes)
}
