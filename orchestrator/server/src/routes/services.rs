use axum::extract::State;
use axum::http::{Method, StatusCode};
use axum::response::Response;
use axum::{Extension, Json};
use hotcell_api::{
    Code, Error, RollbackRequest, Service, ServiceLogs, ServicePage, ServiceRequest, ServiceRun,
};
use hotcell_engine::{LogCursor, RunningService};
use hotcell_tenant::Caller;
use serde::Deserialize;
use utoipa::IntoParams;

use super::{Page, Reply};
use crate::auth::Transport;
use crate::extract::{JsonBody, Path, Query};
use crate::{ApiError, App, body, fleet};

/// This is more than the output of one instance takes.
const MAX_LOG_BYTES: usize = 1 << 20;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Name {
    service: String,
}

/// Deploy a new revision of a service, or its first. The answer comes once that revision serves. If it
/// does not start, nothing changes.
#[utoipa::path(put, path = "/v1/services/{service}", params(Name), request_body = ServiceRequest, responses((status = OK, body = Service)))]
pub async fn deploy_service(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<Name>,
    JsonBody(request): JsonBody<ServiceRequest>,
) -> Reply<Service> {
    Ok(Json(app.engine.services.deploy(&caller, &name.service, request).await?))
}

/// Deploy an earlier revision again.
#[utoipa::path(post, path = "/v1/services/{service}/rollback", params(Name), request_body = RollbackRequest, responses((status = OK, body = Service)))]
pub async fn roll_back_service(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<Name>,
    JsonBody(request): JsonBody<RollbackRequest>,
) -> Reply<Service> {
    Ok(Json(app.engine.services.roll_back(&caller, &name.service, request).await?))
}

/// Services, newest first.
#[utoipa::path(get, path = "/v1/services", params(Page), responses((status = OK, body = ServicePage)))]
pub async fn list_services(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Query(page): Query<Page>,
) -> Result<Response, ApiError> {
    body::of_page(app.engine.services.list(&caller.tenant, page.paging()?).await?).await
}

/// One service. Its instances are the sandboxes with the label `hotcell.service=NAME`.
#[utoipa::path(get, path = "/v1/services/{service}", params(Name), responses((status = OK, body = Service)))]
pub async fn get_service(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<Name>,
) -> Reply<Service> {
    Ok(Json(app.engine.services.service(&caller.tenant, &name.service).await?))
}

/// Remove a service with its instances, their state and their output.
#[utoipa::path(delete, path = "/v1/services/{service}", params(Name), responses((status = NO_CONTENT)))]
pub async fn remove_service(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<Name>,
) -> Result<StatusCode, ApiError> {
    app.engine.services.remove(&caller, &name.service).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct WantedLogs {
    /// Only the output of this sandbox.
    instance: Option<String>,
    /// The `cursor` of an earlier answer.
    cursor: Option<String>,
}

/// The last 64 KiB of each stream of the last three runs, in up to 20 instances.
#[utoipa::path(get, path = "/v1/services/{service}/logs", params(Name, WantedLogs), responses((status = OK, body = ServiceLogs)))]
pub async fn get_service_logs(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Extension(transport): Extension<Transport>,
    Path(Name { service: name }): Path<Name>,
    Query(WantedLogs { instance, cursor }): Query<WantedLogs>,
) -> Result<Response, ApiError> {
    let (services, cursor) = (&app.engine.services, cursor.unwrap_or_default());
    let (service, mut runs) = (services.find(&caller.tenant, &name)?, Vec::new());
    let (is_named, may_ask_peers) = (instance.is_some(), transport != Transport::Peer);
    let instances = match instance {
        Some(instance) => vec![instance],
        None => services.recent_instances(&service).await?,
    };
    for instance in instances {
        match runs_of(&app, &caller, (&service, &name), (&instance, &cursor), may_ask_peers).await {
            // It has just been deleted, or its host is away.
            Err(error) if !is_named && matches!(error.code, Code::NotFound | Code::Unavailable) => {
            }
            found => runs.extend(found?),
        }
    }
    body::of_page(ServiceLogs { cursor: LogCursor::after(&runs), runs }).await
}

/// Only the host of a running instance has its output.
async fn runs_of(
    app: &App,
    caller: &Caller,
    (service, name): (&RunningService, &str),
    (instance, cursor): (&str, &str),
    may_ask_peers: bool,
) -> Result<Vec<ServiceRun>, Error> {
    let (read, sandbox) =
        (LogCursor::parse(cursor)?, app.engine.sandboxes.sandbox(&caller.tenant, instance).await?);
    if let Some(fleet) = app.fleet.as_ref().filter(|_| may_ask_peers)
        && let Some(peer) = fleet.cluster.locate_sandbox(&sandbox.sandbox).await?
    {
        let cursor =
            percent_encoding::utf8_percent_encode(cursor, percent_encoding::NON_ALPHANUMERIC);
        let route = format!("services/{name}/logs?instance={}&cursor={cursor}", sandbox.sandbox);
        let answer = fleet::ask(app, caller, &peer, Method::GET, &route).await?;
        let cut = |error| {
            Code::Unavailable.because(format!("the host {} has not answered: {error}", peer.name))
        };
        let bytes = axum::body::to_bytes(answer.into_body(), MAX_LOG_BYTES).await.map_err(cut)?;
        return Ok(serde_json::from_slice::<ServiceLogs>(&bytes)?.runs);
    }
    app.engine.services.runs_of(service, instance, &read).await
}
