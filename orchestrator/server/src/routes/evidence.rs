//! Ledgers, findings, receipts, reports and replays.

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use hotcell_api::{FindingList, LedgerPage, ReceiptKeys, ReplayRequest, Sandbox, Task};
use hotcell_engine::Search;
use hotcell_evidence::receipt::Envelope;
use hotcell_evidence::{Event, Filter, Kind};
use hotcell_tenant::Caller;
use serde::Deserialize;
use utoipa::IntoParams;

use super::sandboxes::SandboxId;
use super::tasks::TaskId;
use super::{Page, Reply};
use crate::extract::{JsonBody, Path, Query};
use crate::{ApiError, App, body, dashboard, download};

const LINES: &str = "application/x-ndjson";

/// The exact bytes of the task's ledger, so far.
#[utoipa::path(
    get, path = "/v1/tasks/{task}/ledger", params(TaskId),
    responses((status = OK, body = Event, content_type = "application/x-ndjson")),
)]
pub async fn get_task_ledger(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<TaskId>,
) -> Result<Response, ApiError> {
    ledger(&app, &caller, &id.task).await
}

/// The exact bytes of the sandbox's ledger, so far.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/ledger", params(SandboxId),
    responses((status = OK, body = Event, content_type = "application/x-ndjson")),
)]
pub async fn get_sandbox_ledger(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
) -> Result<Response, ApiError> {
    ledger(&app, &caller, &id.sandbox).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct BuildId {
    build: String,
}

/// The exact bytes of the ledger of a template's build, so far.
#[utoipa::path(
    get, path = "/v1/builds/{build}/ledger", params(BuildId),
    responses((status = OK, body = Event, content_type = "application/x-ndjson")),
)]
pub async fn get_build_ledger(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<BuildId>,
) -> Result<Response, ApiError> {
    ledger(&app, &caller, &id.build).await
}

async fn ledger(app: &App, caller: &Caller, id: &str) -> Result<Response, ApiError> {
    let ledger = app.engine.evidence.ledger(&caller.tenant, id).await?;
    Ok(download::file(caller.tenant.clone(), LINES, ledger)?)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Wanted {
    /// Only the ledger of this task, sandbox or build.
    of: Option<String>,
    kind: Option<Kind>,
    /// Only events whose path or URL contains this text.
    path: Option<String>,
    /// Only events for this host name, one of its subdomains, or this IP address.
    host: Option<String>,
    /// Only events of this program, given by its full path or its file name.
    program: Option<String>,
}

/// Search all ledgers for events. A page may be empty, and still not be the last.
#[utoipa::path(get, path = "/v1/ledger", params(Page, Wanted), responses((status = OK, body = LedgerPage)))]
pub async fn search_ledgers(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Query(Page { limit, cursor }): Query<Page>,
    Query(Wanted { of, kind, path, host, program }): Query<Wanted>,
) -> Result<Response, ApiError> {
    let search = Search { of, filter: Filter { kind, path, host, program }, cursor, limit };
    body::of_page(app.engine.evidence.search_ledgers(&caller.tenant, search).await?).await
}

/// The signed receipt of a finished task: an in-toto statement in a DSSE envelope.
#[utoipa::path(get, path = "/v1/tasks/{task}/receipt", params(TaskId), responses((status = OK, body = Envelope)))]
pub async fn get_receipt(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<TaskId>,
) -> Reply<Envelope> {
    Ok(Json(app.engine.evidence.receipt(&caller.tenant, &id.task).await?))
}

/// The report of a finished task: the page that `hotcell report` writes.
#[utoipa::path(
    get, path = "/v1/tasks/{task}/report", params(TaskId),
    responses((status = OK, content_type = "text/html")),
)]
pub async fn get_report(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<TaskId>,
) -> Result<Response, ApiError> {
    dashboard::report::of_task(app, caller.tenant, id.task).await
}

/// What stands out in a finished task. If it has a verdict, these are the findings that decided it.
#[utoipa::path(get, path = "/v1/tasks/{task}/findings", params(TaskId), responses((status = OK, body = FindingList)))]
pub async fn get_task_findings(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<TaskId>,
) -> Reply<FindingList> {
    Ok(Json(app.engine.evidence.task_findings(&caller.tenant, &id.task).await?))
}

/// What stands out in a sandbox so far, and in its newest diff.
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/findings", params(SandboxId), responses((status = OK, body = FindingList)))]
pub async fn get_sandbox_findings(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
) -> Reply<FindingList> {
    Ok(Json(app.engine.evidence.sandbox_findings(&caller.tenant, &id.sandbox).await?))
}

/// The signed receipt of a sandbox that has ended.
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}/receipt", params(SandboxId), responses((status = OK, body = Envelope)))]
pub async fn get_sandbox_receipt(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
) -> Reply<Envelope> {
    Ok(Json(app.engine.evidence.sandbox_receipt(&caller.tenant, &id.sandbox).await?))
}

/// The report of a sandbox so far, with its newest diff.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/report", params(SandboxId),
    responses((status = OK, content_type = "text/html")),
)]
pub async fn get_sandbox_report(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
) -> Result<Response, ApiError> {
    dashboard::report::of_sandbox(app, caller.tenant, id.sandbox).await
}

/// Store what a running sandbox has in /artifacts now. A pause and the sandbox's end do that too.
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/artifacts", params(SandboxId), responses((status = OK, body = Sandbox)))]
pub async fn collect_artifacts(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
) -> Reply<Sandbox> {
    Ok(Json(app.engine.sandboxes.collect_artifacts(&caller.tenant, &id.sandbox).await?))
}

/// The public keys that receipts are signed with.
#[utoipa::path(get, path = "/v1/receipt-keys", responses((status = OK, body = ReceiptKeys)))]
pub async fn list_receipt_keys(State(app): State<App>) -> Json<ReceiptKeys> {
    Json(app.engine.evidence.receipt_keys())
}

/// Replay a task: submit a new one with the same inputs.
#[utoipa::path(
    post, path = "/v1/tasks/{task}/replay", params(TaskId), request_body = ReplayRequest,
    responses((status = ACCEPTED, body = Task)),
)]
pub async fn replay_task(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<TaskId>,
    JsonBody(request): JsonBody<ReplayRequest>,
) -> Result<(StatusCode, Json<Task>), ApiError> {
    Ok((StatusCode::ACCEPTED, Json(app.engine.evidence.replay(&caller, &id.task, request).await?)))
}
