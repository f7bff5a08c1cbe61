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

/// Store it durably, and free its VM.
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

/// Let it go on where it was paused.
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

/// Make running copies: all that are asked for, or none.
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

/// Take a checkpoint, in place of any of that name.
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

/// Make memory, processes and drives what they were at a checkpoint.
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
