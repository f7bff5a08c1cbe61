//! Pausing, resuming, forking and rolling back a sandbox.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use hotcell_api::{ForkRequest, Forks, ResumeRequest, Sandbox, SaveRequest};
use hotcell_tenant::Caller;
use serde::Deserialize;
use utoipa::IntoParams;

use super::Reply;
use super::sandboxes::SandboxId;
use crate::extract::{JsonBody, Path};
use crate::{ApiError, App};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Named {
    sandbox: String,
    checkpoint: String,
}

/// Pause a sandbox: store it durably, and free its VM.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/pause", params(SandboxId), request_body = SaveRequest,
    responses((status = OK, body = Sandbox)),
)]
pub async fn pause_sandbox(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
    JsonBody(request): JsonBody<SaveRequest>,
) -> Reply<Sandbox> {
    Ok(Json(app.engine.sandboxes.pause_sandbox(&caller.tenant, &id.sandbox, request).await?))
}

/// Resume a paused sandbox where it left off.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/resume", params(SandboxId), request_body = ResumeRequest,
    responses((status = OK, body = Sandbox)),
)]
pub async fn resume_sandbox(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
    JsonBody(request): JsonBody<ResumeRequest>,
) -> Reply<Sandbox> {
    Ok(Json(app.engine.sandboxes.resume_sandbox(&caller.tenant, &id.sandbox, request).await?))
}

/// Make running copies of a sandbox. Either all of them start, or none does.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/fork", params(SandboxId), request_body = ForkRequest,
    responses((status = CREATED, body = Forks)),
)]
pub async fn fork_sandbox(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
    JsonBody(request): JsonBody<ForkRequest>,
) -> Result<(StatusCode, Json<Forks>), ApiError> {
    let sandboxes = app.engine.sandboxes.fork_sandbox(&caller.tenant, &id.sandbox, request).await?;
    Ok((StatusCode::CREATED, Json(Forks { sandboxes })))
}

/// Take a checkpoint. It replaces any checkpoint of the same name.
#[utoipa::path(
    put, path = "/v1/sandboxes/{sandbox}/checkpoints/{checkpoint}", params(Named), request_body = SaveRequest,
    responses((status = OK, body = Sandbox)),
)]
pub async fn take_checkpoint(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(named): Path<Named>,
    JsonBody(request): JsonBody<SaveRequest>,
) -> Reply<Sandbox> {
    Ok(Json(
        app.engine
            .sandboxes
            .take_checkpoint(&caller.tenant, &named.sandbox, named.checkpoint, request)
            .await?,
    ))
}

/// Remove a checkpoint.
#[utoipa::path(delete, path = "/v1/sandboxes/{sandbox}/checkpoints/{checkpoint}", params(Named), responses((status = NO_CONTENT)))]
pub async fn remove_checkpoint(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(named): Path<Named>,
) -> Result<StatusCode, ApiError> {
    app.engine
        .sandboxes
        .remove_checkpoint(&caller.tenant, &named.sandbox, named.checkpoint)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Roll a sandbox's memory, processes and drives back to a checkpoint.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/checkpoints/{checkpoint}/rollback", params(Named),
    responses((status = OK, body = Sandbox)),
)]
pub async fn roll_back(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(named): Path<Named>,
) -> Reply<Sandbox> {
    Ok(Json(
        app.engine.sandboxes.roll_back(&caller.tenant, &named.sandbox, named.checkpoint).await?,
    ))
}
