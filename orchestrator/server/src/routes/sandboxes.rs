//! A sandbox as a whole, and its diffs.

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use hotcell_api::{
    CacheList, Diff, DiffPage, NetworkUpdate, Sandbox, SandboxPage, SandboxRequest, SandboxState,
    SandboxUpdate,
};
use hotcell_engine::{CreateSandbox, SandboxSearch};
use hotcell_tenant::Caller;
use serde::Deserialize;
use utoipa::IntoParams;

use super::{Page, Repeated, Reply};
use crate::extract::{JsonBody, Path, Query};
use crate::{ApiError, App, body};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct SandboxId {
    pub sandbox: String,
}

/// Start a sandbox. The answer comes once the sandbox is running.
#[utoipa::path(post, path = "/v1/sandboxes", request_body = SandboxRequest, responses((status = CREATED, body = Sandbox)))]
pub async fn create_sandbox(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    JsonBody(request): JsonBody<SandboxRequest>,
) -> Result<(StatusCode, Json<Sandbox>), ApiError> {
    caller.may_claim(request.sandbox.trust)?;
    let order = CreateSandbox { request, ..CreateSandbox::default() };
    Ok((
        StatusCode::CREATED,
        Json(app.engine.sandboxes.create_sandbox(&caller.tenant, order).await?),
    ))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct InState {
    state: Option<SandboxState>,
    /// With true, only sandboxes that have ended. With false, only running and paused ones.
    ended: Option<bool>,
    /// Words to search for, ignoring case. Each must occur in the sandbox's id, template, state or
    /// labels, or in one of its last 100 commands. A page may then be empty and not the last.
    #[param(max_length = 200)]
    search: Option<String>,
}

/// Sandboxes, newest first.
#[utoipa::path(
    get, path = "/v1/sandboxes",
    params(Page, InState, (
        "label" = Option<Vec<String>>, Query, description = "`NAME=VALUE`, or `NAME` for any value. All must match.",
    )),
    responses((status = OK, body = SandboxPage)),
)]
pub async fn list_sandboxes(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Query(page): Query<Page>,
    Query(filter): Query<InState>,
    Query(repeated): Query<Repeated>,
) -> Result<Response, ApiError> {
    let labels = repeated.all("label")?;
    let is_wanted = |state: &SandboxState| {
        filter.state.is_none_or(|wanted| wanted == *state)
            && filter.ended.is_none_or(|ended| ended == (*state == SandboxState::Ended))
    };
    let states = [SandboxState::Running, SandboxState::Paused, SandboxState::Ended]
        .into_iter()
        .filter(is_wanted)
        .collect();
    let search = SandboxSearch { states, labels, text: filter.search.unwrap_or_default() };
    body::of_page(app.engine.sandboxes.sandboxes(&caller.tenant, search, page.paging()?).await?)
        .await
}

/// One sandbox.
#[utoipa::path(get, path = "/v1/sandboxes/{sandbox}", params(SandboxId), responses((status = OK, body = Sandbox)))]
pub async fn get_sandbox(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
) -> Reply<Sandbox> {
    Ok(Json(app.engine.sandboxes.metered_sandbox(&caller.tenant, &id.sandbox).await?))
}

/// Change a sandbox's lifetime or labels.
#[utoipa::path(
    patch, path = "/v1/sandboxes/{sandbox}", params(SandboxId), request_body = SandboxUpdate,
    responses((status = OK, body = Sandbox)),
)]
pub async fn update_sandbox(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
    JsonBody(update): JsonBody<SandboxUpdate>,
) -> Reply<Sandbox> {
    Ok(Json(app.engine.sandboxes.update_sandbox(&caller.tenant, &id.sandbox, update).await?))
}

/// Replace a sandbox's network rules. The answer comes once the new rules are in force.
#[utoipa::path(
    put, path = "/v1/sandboxes/{sandbox}/network", params(SandboxId), request_body = NetworkUpdate,
    responses((status = OK, body = Sandbox)),
)]
pub async fn set_network(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
    JsonBody(update): JsonBody<NetworkUpdate>,
) -> Reply<Sandbox> {
    Ok(Json(
        app.engine.sandboxes.set_network(&caller.tenant, &id.sandbox, update.allow, None).await?,
    ))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Removal {
    /// Remove it even if the volumes that it writes cannot be saved.
    #[serde(default)]
    force: bool,
}

/// End a sandbox, and delete its record, output and diffs.
#[utoipa::path(delete, path = "/v1/sandboxes/{sandbox}", params(SandboxId, Removal), responses((status = NO_CONTENT)))]
pub async fn remove_sandbox(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
    Query(Removal { force }): Query<Removal>,
) -> Result<StatusCode, ApiError> {
    app.engine.sandboxes.remove_sandbox(&caller.tenant, &id.sandbox, force).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// End a sandbox, and keep a final diff.
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/stop", params(SandboxId), responses((status = OK, body = Sandbox)))]
pub async fn stop_sandbox(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
) -> Reply<Sandbox> {
    Ok(Json(app.engine.sandboxes.stop_sandbox(&caller.tenant, &id.sandbox).await?))
}

/// Reset a sandbox: kill every process, and restore the workspace to its base.
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/reset", params(SandboxId), responses((status = OK, body = Sandbox)))]
pub async fn reset_sandbox(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
) -> Reply<Sandbox> {
    Ok(Json(app.engine.sandboxes.reset_sandbox(&caller.tenant, &id.sandbox).await?))
}

/// Publish a sandbox's caches, under the keys of the dependency files that its workspace has now.
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/caches", params(SandboxId), responses((status = OK, body = CacheList)))]
pub async fn publish_caches(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
) -> Reply<CacheList> {
    Ok(Json(app.engine.sandboxes.publish_caches(&caller.tenant, &id.sandbox).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Since {
    /// List the changes since this earlier diff, in place of the base.
    since: Option<u32>,
}

/// Take a diff of a sandbox's workspace. Its processes are frozen meanwhile.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/diffs", params(SandboxId, Since),
    responses((status = CREATED, body = Diff)),
)]
pub async fn take_diff(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
    Query(query): Query<Since>,
) -> Result<(StatusCode, Json<Diff>), ApiError> {
    Ok((
        StatusCode::CREATED,
        Json(app.engine.sandboxes.take_diff(&caller.tenant, &id.sandbox, query.since).await?),
    ))
}

/// The diffs taken so far, newest first.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/diffs", params(SandboxId, Page),
    responses((status = OK, body = DiffPage)),
)]
pub async fn list_diffs(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
    Query(page): Query<Page>,
) -> Reply<DiffPage> {
    Ok(Json(app.engine.sandboxes.diffs(&caller.tenant, &id.sandbox, page.paging()?).await?))
}

/// One diff, with its changes.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/diffs/{diff}", params(SandboxId, ("diff" = u32, Path), Since),
    responses((status = OK, body = Diff)),
)]
pub async fn get_diff(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path((sandbox, number)): Path<(String, u32)>,
    Query(query): Query<Since>,
) -> Reply<Diff> {
    Ok(Json(app.engine.sandboxes.diff(&caller.tenant, &sandbox, number, query.since).await?))
}
