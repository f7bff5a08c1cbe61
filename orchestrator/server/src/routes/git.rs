//! Repositories on their way in, and commits on their way out.

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use hotcell_api::{BundleRequest, GitImport, Imported, LEFT_OUT_HEADER, SyncRequest, Synced};
use hotcell_engine::{BundleSource, fetch_repository, make_bundle};
use hotcell_protocol::escape_start;
use hotcell_tenant::Caller;

use super::Reply;
use super::sandboxes::SandboxId;
use super::tasks::TaskId;
use crate::body::Incoming;
use crate::extract::{JsonBody, Path};
use crate::{ApiError, App, download};

const LISTED_PATHS: usize = 5;

/// Store an archive as a tree: zip, or tar, which may be compressed by gzip, zstd, xz or bzip2.
#[utoipa::path(
    post, path = "/v1/imports/archive", request_body(content_type = "application/octet-stream"),
    responses((status = OK, body = Imported)),
)]
pub async fn import_archive(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    body: Incoming,
) -> Reply<Imported> {
    Ok(Json(app.engine.uploads.store_archive(&caller.tenant, body.reader()).await?))
}

/// Fetch a commit of a git repository, inside a guest, and store it as a tree.
#[utoipa::path(post, path = "/v1/imports/git", request_body = GitImport, responses((status = OK, body = Imported)))]
pub async fn import_repository(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    JsonBody(request): JsonBody<GitImport>,
) -> Reply<Imported> {
    caller.may_claim(request.trust)?;
    Ok(Json(fetch_repository(&app.engine.guests.planner, &caller.tenant, request).await?))
}

/// Merge a newer tree and its commits into a sandbox. Later diffs count from that tree.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/sync", params(SandboxId), request_body = SyncRequest,
    responses((status = OK, body = Synced)),
)]
pub async fn sync_sandbox(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
    JsonBody(request): JsonBody<SyncRequest>,
) -> Reply<Synced> {
    Ok(Json(app.engine.sandboxes.sync_sandbox(&caller.tenant, &id.sandbox, request).await?))
}

/// A git bundle of a task's commits, with one more for what it left uncommitted.
#[utoipa::path(
    post, path = "/v1/tasks/{task}/bundle", params(TaskId), request_body = BundleRequest,
    responses((status = OK, content_type = "application/octet-stream")),
)]
pub async fn bundle_task(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<TaskId>,
    JsonBody(request): JsonBody<BundleRequest>,
) -> Result<Response, ApiError> {
    let task = app.engine.tasks.recorded_task(&caller.tenant, &id.task).await?;
    send_bundle(&app, caller, BundleSource::of_task(task), request).await
}

/// A git bundle of the commits that a sandbox had at one diff, with one more for what was uncommitted.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/diffs/{diff}/bundle", params(SandboxId, ("diff" = u32, Path)),
    request_body = BundleRequest, responses((status = OK, content_type = "application/octet-stream")),
)]
pub async fn bundle_diff(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path((id, number)): Path<(String, u32)>,
    JsonBody(request): JsonBody<BundleRequest>,
) -> Result<Response, ApiError> {
    let sandbox = app.engine.sandboxes.sandbox(&caller.tenant, &id).await?;
    let diff = app.engine.sandboxes.recorded_diff(&caller.tenant, &id, number).await?;
    send_bundle(&app, caller, BundleSource::of_diff(sandbox, diff), request).await
}

async fn send_bundle(
    app: &App,
    Caller { tenant, .. }: Caller,
    source: BundleSource,
    request: BundleRequest,
) -> Result<Response, ApiError> {
    let bundle = make_bundle(&app.engine.guests.planner, &tenant, source, request).await?;
    let first = bundle
        .left_out
        .iter()
        .take(LISTED_PATHS)
        .map(|path| format!("\"{}\"", escape_start(path.as_bytes(), 100).escape_default()));
    let first = Vec::from_iter(first).join(", ");
    let left_out = (!first.is_empty()).then_some([(LEFT_OUT_HEADER, first)]);
    Ok((left_out, download::blob(tenant, bundle.blob).await?).into_response())
}
