//! The daemon as a whole.

use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use hotcell_api::{
    BareExecReport, BareExecRequest, FsckReport, GcReport, GcRequest, PooledGuests,
    ShutdownRequest, Status,
};
use hotcell_sync::blocking;
use hotcell_tenant::Caller;

use super::Reply;
use super::table::Document;
use crate::body::typed;
use crate::extract::JsonBody;
use crate::{ApiError, App};

/// The status of the daemon and its warm pools.
#[utoipa::path(get, path = "/v1/status", responses((status = OK, body = Status)))]
pub async fn get_status(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
) -> Json<Status> {
    Json(app.engine.daemon.status(&caller))
}

/// Whether the daemon answers.
#[utoipa::path(get, path = "/v1/health", responses((status = NO_CONTENT)))]
pub async fn get_health() -> Result<StatusCode, ApiError> {
    // This goes through the blocking pool, since no task can start or end if that is stuck.
    Ok(blocking(|| Ok(StatusCode::NO_CONTENT)).await?)
}

/// Whether the daemon takes new work. If not, the answer is 503 and says why.
#[utoipa::path(get, path = "/v1/ready", responses((status = NO_CONTENT)))]
pub async fn get_readiness(State(app): State<App>) -> Result<StatusCode, ApiError> {
    app.engine
        .daemon
        .readiness()
        .map_err(|reason| ApiError::with_status(StatusCode::SERVICE_UNAVAILABLE, reason))?;
    Ok(StatusCode::NO_CONTENT)
}

/// This OpenAPI document.
#[utoipa::path(get, path = "/v1/openapi.json", responses((status = OK, body = Object)))]
pub async fn get_openapi(Extension(document): Extension<Document>) -> impl IntoResponse {
    (typed("application/json"), document.0)
}

/// Metrics, in Prometheus's text format.
#[utoipa::path(get, path = "/metrics", responses((status = OK, body = String)))]
pub async fn get_metrics(State(app): State<App>) -> Result<impl IntoResponse, ApiError> {
    Ok((
        typed("text/plain; version=0.0.4; charset=utf-8"),
        blocking(move || Ok(app.engine.daemon.metrics()?)).await?,
    ))
}

/// Drain and stop the daemon, or stop it at once and leave its guests running for the next daemon.
#[utoipa::path(post, path = "/v1/shutdown", request_body = ShutdownRequest, responses((status = ACCEPTED)))]
pub async fn shut_down(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    JsonBody(request): JsonBody<ShutdownRequest>,
) -> StatusCode {
    if request.keep_running {
        // If the channel is full, somebody else has asked already.
        let _ = app.hand_over.try_send(caller);
    } else {
        app.engine.daemon.begin_drain(&caller, request.timeout_ms.map(Duration::from_millis)).await;
    }
    StatusCode::ACCEPTED
}

/// Remove old tasks and sandboxes, and the objects that nothing needs.
#[utoipa::path(post, path = "/v1/gc", request_body = GcRequest, responses((status = OK, body = GcReport)))]
pub async fn collect_garbage(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    JsonBody(request): JsonBody<GcRequest>,
) -> Reply<GcReport> {
    Ok(Json(app.engine.collector.gc(&caller, request).await?))
}

/// Check every stored object against its digest.
#[utoipa::path(post, path = "/v1/fsck", responses((status = OK, body = FsckReport)))]
pub async fn check_store(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
) -> Reply<FsckReport> {
    Ok(Json(app.engine.collector.fsck(&caller).await?))
}

/// Time a command in a guest that is already running.
#[utoipa::path(
    post, path = "/v1/bench/exec", request_body = BareExecRequest,
    responses((status = OK, body = BareExecReport)),
)]
pub async fn time_command(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    JsonBody(request): JsonBody<BareExecRequest>,
) -> Reply<BareExecReport> {
    caller.may_claim(request.task.sandbox.trust)?;
    Ok(Json(app.engine.bench.bare_exec(&caller.tenant, request).await?))
}

/// What each warm guest has cost the host.
#[utoipa::path(get, path = "/v1/bench/pools", responses((status = OK, body = PooledGuests)))]
pub async fn measure_pools(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
) -> Reply<PooledGuests> {
    Ok(Json(app.engine.bench.pooled_guests(&caller.tenant).await?))
}
