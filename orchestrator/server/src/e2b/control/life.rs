//! Connecting, pausing, forking and ending.

use std::time::{Duration, SystemTime};

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use hotcell_api::{Code, Error, ForkRequest, ResumeRequest, SandboxUpdate, SaveRequest, timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::describe::handle;
use super::{Others, milliseconds};
use crate::e2b::gate::Target;
use crate::extract::JsonBody;
use crate::{ApiError, App};

/// A sandbox's default lifetime, in seconds.
pub const DEFAULT_TIMEOUT: u32 = 300;
/// How long a kill waits for the sandbox to end. The SDKs time out after a minute.
const KILL_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
pub struct Connection {
    timeout: Option<u32>,
    memory: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

pub async fn connect(
    State(app): State<App>,
    target: Target,
    headers: HeaderMap,
    JsonBody(wanted): JsonBody<Connection>,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    wanted.others.refuse("")?;
    let Target { caller, id, active, .. } = &target;
    let timeout = wanted.timeout.unwrap_or(DEFAULT_TIMEOUT);
    let end = timestamp(SystemTime::now() + Duration::from_secs(timeout.into()));
    if target.is_paused() || end > active.sandbox.expires_at {
        live_for(&app, &target, timeout).await?;
    }
    // A sandbox that seems to run is resumed too, since a pause may be under way.
    let request = ResumeRequest { cold: wanted.memory == Some(false) };
    app.engine.sandboxes.resume_sandbox(&caller.tenant, id, request).await?;
    let status = if target.is_paused() { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(handle(&app, caller, id, &headers).await?)))
}

#[derive(Serialize, Deserialize)]
pub struct Timeout {
    timeout: u32,
}

pub async fn set_timeout(
    State(app): State<App>,
    target: Target,
    JsonBody(Timeout { timeout }): JsonBody<Timeout>,
) -> Result<StatusCode, ApiError> {
    live_for(&app, &target, timeout).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn live_for(app: &App, target: &Target, seconds: u32) -> Result<(), Error> {
    let update = SandboxUpdate { lifetime_ms: Some(milliseconds(seconds)), ..Default::default() };
    app.engine.sandboxes.update_sandbox(&target.caller.tenant, &target.id, update).await.map(drop)
}

#[derive(Serialize, Deserialize)]
pub struct Pause {
    memory: Option<bool>,
    /// This is ignored, since a guest that does not answer is never paused.
    #[serde(rename = "requireHealthyGuest")]
    require_healthy_guest: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

pub async fn pause(
    State(app): State<App>,
    target: Target,
    JsonBody(wanted): JsonBody<Pause>,
) -> Result<StatusCode, ApiError> {
    wanted.others.refuse("")?;
    if target.is_paused() {
        return Err(Code::Conflict.because("the sandbox is already paused").into());
    }
    let (tenant, id) = (&target.caller.tenant, &target.id);
    // The SDKs read any conflict as "already paused", so other conflicts get another code.
    let refusal = |error: Error| match error.code {
        Code::Conflict if app.engine.sandboxes.active(tenant, id).is_some() => {
            Code::InvalidRequest.because(error.message)
        }
        _ => error,
    };
    let sandboxes = &app.engine.sandboxes;
    match wanted.memory {
        Some(false) => sandboxes.pause_without_memory(tenant, id).await,
        _ => sandboxes.pause_sandbox(tenant, id, SaveRequest::default()).await.map(drop),
    }
    .map_err(refusal)?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Serialize, Deserialize)]
pub struct Fork {
    count: Option<u32>,
    timeout: Option<u32>,
    #[serde(flatten)]
    others: Others,
}

pub async fn fork(
    State(app): State<App>,
    Target { caller, id, .. }: Target,
    headers: HeaderMap,
    JsonBody(wanted): JsonBody<Fork>,
) -> Result<(StatusCode, Json<Vec<Value>>), ApiError> {
    wanted.others.refuse("")?;
    let lifetime_ms = Some(milliseconds(wanted.timeout.unwrap_or(DEFAULT_TIMEOUT)));
    let request = ForkRequest { count: wanted.count, lifetime_ms, ..ForkRequest::default() };
    let mut results = Vec::new();
    for fork in app.engine.sandboxes.fork_sandbox(&caller.tenant, &id, request).await? {
        results.push(match handle(&app, &caller, &fork.sandbox, &headers).await {
            Ok(sandbox) => json!({ "sandbox": sandbox }),
            Err(error) => json!({ "error": { "code": 500, "message": error.message } }),
        });
    }
    Ok((StatusCode::CREATED, Json(results)))
}

/// Ends a sandbox, keeping its record, ledger and last diff. The SDKs see it as gone even while
/// that diff is taken.
pub async fn kill(State(app): State<App>, target: Target) -> Result<StatusCode, ApiError> {
    let ended = app.engine.sandboxes.end_sandbox(&target.caller.tenant, &target.id);
    tokio::time::timeout(KILL_TIMEOUT, ended).await.unwrap_or(Ok(()))?;
    Ok(StatusCode::NO_CONTENT)
}
