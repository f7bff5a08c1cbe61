//! A sandbox's TCP ports.

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use hotcell_api::{Code, ExposeRequest, Exposure};
use hotcell_tenant::Caller;
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use tokio::io::copy_bidirectional;
use utoipa::IntoParams;

use super::Reply;
use crate::extract::{JsonBody, Path};
use crate::{ApiError, App};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Port {
    sandbox: String,
    #[param(minimum = 1, maximum = 65535)]
    port: u16,
}

/// Expose a port: give it a host name for HTTP and WebSocket, and a new token unless it is public.
#[utoipa::path(
    put, path = "/v1/sandboxes/{sandbox}/ports/{port}", params(Port), request_body = ExposeRequest,
    responses((status = OK, body = Exposure)),
)]
pub async fn expose_port(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(Port { sandbox, port }): Path<Port>,
    JsonBody(request): JsonBody<ExposeRequest>,
) -> Reply<Exposure> {
    if !request.public {
        crate::e2b::ports::require_closable(&app, &caller.tenant, &sandbox)?;
    }
    Ok(Json(
        app.engine.sandboxes.expose_port(&caller.tenant, &sandbox, port, request.public).await?,
    ))
}

/// Stop exposing a port, and close the connections that came through its host name.
#[utoipa::path(delete, path = "/v1/sandboxes/{sandbox}/ports/{port}", params(Port), responses((status = NO_CONTENT)))]
pub async fn close_port(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(Port { sandbox, port }): Path<Port>,
) -> Result<StatusCode, ApiError> {
    crate::e2b::ports::require_closable(&app, &caller.tenant, &sandbox)?;
    app.engine.sandboxes.close_port(&caller.tenant, &sandbox, port).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Open a TCP tunnel to a port, exposed or not. The request must have `Upgrade: tcp`.
#[utoipa::path(post, path = "/v1/sandboxes/{sandbox}/ports/{port}/connect", params(Port), responses((status = SWITCHING_PROTOCOLS)))]
pub async fn connect_to_port(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(Port { sandbox, port }): Path<Port>,
    request: Request,
) -> Result<impl IntoResponse, ApiError> {
    if request.headers().get(header::UPGRADE).is_none_or(|protocol| protocol != "tcp") {
        return Err(Code::InvalidRequest
            .because("send `Connection: Upgrade` and `Upgrade: tcp`")
            .into());
    }
    let mut guest =
        app.engine.sandboxes.connect(&caller.tenant, &sandbox, port, caller.revoked).await?;
    tokio::spawn(async move {
        if let Ok(client) = hyper::upgrade::on(request).await {
            let _ = copy_bidirectional(&mut TokioIo::new(client), &mut guest).await;
        }
    });
    Ok((
        StatusCode::SWITCHING_PROTOCOLS,
        [(header::CONNECTION, "upgrade"), (header::UPGRADE, "tcp")],
    ))
}
