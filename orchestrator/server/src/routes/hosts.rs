//! The hosts of a fleet, and their keys.

use axum::extract::State;
use axum::{Extension, Json};
use hotcell_api::{DrainRequest, Error, Host, HostList, ReceiptKeys, RotateRequest};
use hotcell_tenant::Caller;

use super::Reply;
use crate::App;
use crate::extract::{JsonBody, Path};

/// Every host that is or was in the fleet.
#[utoipa::path(get, path = "/v1/hosts", responses((status = OK, body = HostList)))]
pub async fn list_hosts(State(app): State<App>) -> Reply<HostList> {
    let Some(fleet) = &app.fleet else { return Ok(Json(HostList { hosts: Vec::new() })) };
    Ok(Json(fleet.cluster.hosts().await?))
}

/// Drain a host: it takes no new work and gives up its paused sandboxes. Running work continues.
#[utoipa::path(
    post, path = "/v1/hosts/{host}/drain", params(("host" = String, Path)), request_body = DrainRequest,
    responses((status = OK, body = Host)),
)]
pub async fn drain_host(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(host): Path<String>,
    JsonBody(request): JsonBody<DrainRequest>,
) -> Reply<Host> {
    let fleet =
        app.fleet.as_ref().ok_or_else(|| Error::absent("host", &host, "hotcell host list"))?;
    Ok(Json(fleet.cluster.drain_host(&caller, &host, !request.undo).await?))
}

/// Expel a host for good, and replace the keys that it knew. Revoke its access to S3 and NATS first.
#[utoipa::path(
    post, path = "/v1/hosts/{host}/expel", params(("host" = String, Path)),
    responses((status = OK, body = Host)),
)]
pub async fn expel_host(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(host): Path<String>,
) -> Reply<Host> {
    let fleet =
        app.fleet.as_ref().ok_or_else(|| Error::absent("host", &host, "hotcell host list"))?;
    Ok(Json(fleet.cluster.expel_host(&caller, &host).await?))
}

/// Replace one of the host's keys. The answer lists the keys of receipts as they are afterwards.
#[utoipa::path(
    post, path = "/v1/rotations", request_body = RotateRequest,
    responses((status = OK, body = ReceiptKeys)),
)]
pub async fn rotate_key(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    JsonBody(request): JsonBody<RotateRequest>,
) -> Reply<ReceiptKeys> {
    app.engine.rotations.rotate(&caller, request.key).await?;
    Ok(Json(app.engine.evidence.receipt_keys()))
}
