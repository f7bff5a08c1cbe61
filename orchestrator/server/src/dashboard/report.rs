//! A task's report, from what the daemon holds.

use std::fs::File;
use std::io::Cursor;
use std::sync::Arc;

use axum::http::header::CONTENT_SECURITY_POLICY;
use axum::response::{IntoResponse, Response};
use hotcell_api::{Error, OutputStream, Task};
use hotcell_report::{MAX_PATCH_BYTES, Sources, style_source};
use hotcell_store::{Digest, diff_in_batches, patch};
use hotcell_sync::KeyedMutex;
use hotcell_tenant::Tenant;

use super::HTML;
use crate::{ApiError, App, download};

/// A report holds its rows and one section of its page in memory, so a tenant renders one at a
/// time.
static LOCKS: KeyedMutex = KeyedMutex::new();

pub async fn report(app: App, tenant: Arc<Tenant>, id: String) -> Result<Response, ApiError> {
    // The lock is taken first, so that waiting requests hold no task or changes in memory.
    let turn = LOCKS.lock(&tenant.name).await;
    let receipt = app.engine.evidence.receipt(&tenant, &id).await?;
    app.engine.tasks.fetch_output(&tenant, &id).await?;
    let execution = app.engine.tasks.task_with_changes(&tenant, &id).await?;
    let ledger = app.engine.evidence.ledger(&tenant, &id).await?;
    let keys =
        app.engine.evidence.receipt_keys().keys.iter().filter_map(|key| key.parse().ok()).collect();
    let page = download::written(tenant, HTML, move |tenant, pipe| {
        let (_turn, task) = (turn, execution.record());
        let patch = task.result.map(|result| start_of_patch(tenant, &task, result));
        let sources = Sources {
            receipt,
            keys,
            ledger: ledger.map_or_else(|| File::open("/dev/null"), Ok)?,
            patch: patch.transpose()?.map(Cursor::new),
            output: [execution.log(OutputStream::Stdout)?, execution.log(OutputStream::Stderr)?],
            task,
        };
        Ok(hotcell_report::write(sources, pipe).map(drop)?)
    });
    let policy = format!(
        "sandbox; default-src 'none'; style-src {}; frame-ancestors 'none'",
        style_source()
    );
    Ok(([(CONTENT_SECURITY_POLICY, policy)], page.await?).into_response())
}

/// Returns the start of the patch: one byte more than a report shows, so it can tell that there is
/// more.
fn start_of_patch(tenant: &Tenant, task: &Task, result: Digest) -> Result<Vec<u8>, Error> {
    let mut bytes = vec![0; MAX_PATCH_BYTES + 1];
    let mut room = bytes.as_mut_slice();
    let written = diff_in_batches(&tenant.store, task.base, result, |changes| {
        patch::write(&tenant.store, changes, &mut room)
    });
    // A full buffer stops the writer with an error, which is expected.
    if !room.is_empty() {
        written?;
    }
    let length = MAX_PATCH_BYTES + 1 - room.len();
    bytes.truncate(length);
    Ok(bytes)
}
