//! The front door of services: it checks a visitor's token, finds the host and the instance for the
//! request, and passes HTTP/1, HTTP/2 and WebSocket on.

mod forwarded;
mod upstream;

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderName, StatusCode, Version, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hotcell_api::{Code, Error, Scaling, ServiceMode};
use hotcell_cluster::Peer;
use hotcell_engine::{HOST_SEPARATOR, RunningService};
use tokio::time::{sleep, timeout};

use self::upstream::Unanswered;
pub use self::upstream::Upstreams;
use crate::auth::Transport;
use crate::fleet::{MAX_HOPS, SHORT_TIMEOUT};
use crate::visitor::Visit;
use crate::{ApiError, App, InFleet, exposed};

/// Marks a visitor's request that another host has let in, and counts the hosts that it has passed.
const VISIT_HOPS: HeaderName = HeaderName::from_static("hotcell-visit-hops");
const MAX_KEY_BYTES: usize = 4096;
const FIRST_RETRY: Duration = Duration::from_millis(20);
const LONGEST_RETRY: Duration = Duration::from_secs(1);

/// Whether a host name, or its first label, has the form of a service's.
pub fn is_of_a_service(host: &str) -> bool {
    host.split('.')
        .next()
        .is_some_and(|label| label.contains(HOST_SEPARATOR) && !label.starts_with("xn--"))
}

/// Answers the requests for services, and passes all others on.
pub async fn divert(State(app): State<App>, mut request: Request, next: Next) -> Response {
    let is_from_peer = request.extensions().get() == Some(&Transport::Peer);
    let hops = request.headers_mut().remove(VISIT_HOPS).filter(|_| is_from_peer);
    let hops = hops.and_then(|hops| hops.to_str().ok()?.parse().ok());
    match exposed::subdomain(&app, request.headers()).filter(|label| is_of_a_service(label)) {
        Some(label) => {
            let started = Instant::now();
            let response = answer(&app, &label, request, hops).await.into_response();
            app.engine.daemon.count_request(
                "other",
                "service",
                response.status().as_u16(),
                started.elapsed(),
            );
            response
        }
        // The API believes a peer's headers, and these are a visitor's.
        None if hops.is_some() => {
            let error = Code::Unavailable.because("the fleet's hosts differ in server.sandbox_domain; their operator must set the same on all");
            ApiError::from(error).into_response()
        }
        // A browser may try its connection to a service for another name of the same certificate.
        None if request.version() == Version::HTTP_2 => {
            let error = Code::InvalidRequest.because("only services speak HTTP/2; use HTTP/1.1");
            ApiError::with_status(StatusCode::MISDIRECTED_REQUEST, error).into_response()
        }
        None => next.run(request).await,
    }
}

async fn answer(
    app: &App,
    label: &str,
    mut request: Request,
    hops: Option<u8>,
) -> Result<Response, ApiError> {
    if let Some(InFleet { cluster, .. }) = &app.fleet {
        // Without NATS, a service goes on as this host last knew it.
        let _ = timeout(SHORT_TIMEOUT, cluster.catch_up()).await;
    }
    let service = app.engine.services.at(label);
    if let Some(hops) = hops {
        // The first host has checked the token, and has set the headers.
        let service = service.ok_or_else(|| {
            Code::Unavailable.because("this host does not know the service; try again")
        })?;
        return serve(app, &service, request, hops).await;
    }
    let visit = Visit::take_from(&mut request)?;
    // A stranger must not learn which private services there are.
    let service = service.filter(|service| service.lets_in(visit.token())).ok_or_else(|| {
        Code::Unauthenticated
            .because("this needs the token of a service, which `hotcell service deploy` prints")
    })?;
    if let Some(redirect) = visit.redirect(&request) {
        return Ok(redirect);
    }
    forwarded::set_headers(&mut request, &app.engine.host.config.server.trusted_proxies);
    Ok(visit.remember(serve(app, &service, request, 0).await?))
}

/// Tries until an instance has the request.
async fn serve(
    app: &App,
    service: &Arc<RunningService>,
    mut request: Request,
    hops: u8,
) -> Result<Response, ApiError> {
    let (started, mut pause, mut is_stopping) = (Instant::now(), FIRST_RETRY, false);
    loop {
        let scaling = service.scaling();
        let key = key_of(&scaling, request.headers())?;
        let left =
            Duration::from_millis(scaling.queue_timeout_ms).saturating_sub(started.elapsed());
        if let Some(fleet) = app.fleet.as_ref().filter(|_| hops < MAX_HOPS)
            && let Some(peer) = destination(
                fleet,
                service,
                (scaling.mode, key.as_deref()),
                hops == 0 || is_stopping,
            )
            .await?
        {
            request.headers_mut().insert(VISIT_HOPS, (u16::from(hops) + 1).into());
            return Ok(fleet.peers.send(&peer, request).await?);
        }
        let error = match service.admit(key.as_deref(), left).await {
            Err(error) => error,
            Ok(admitted) => {
                let limit = Duration::from_millis(scaling.response_timeout_ms);
                match timeout(
                    limit,
                    app.upstreams.send(
                        admitted,
                        request,
                        app.engine.host.config.server.request_timeout,
                    ),
                )
                .await
                .map_err(|_| too_slow(limit))?
                {
                    Ok(response) => return Ok(response),
                    Err(Unanswered { error, unsent: None }) => return Err(for_visitors(error)),
                    Err(Unanswered { error, unsent: Some(unsent) }) => {
                        request = *unsent;
                        error
                    }
                }
            }
        };
        // These say that the instance has just ended or moved, has lost its guest, or restarts its service.
        let may_pass = matches!(
            error.code,
            Code::PortClosed | Code::GuestFailed | Code::Conflict | Code::SandboxPaused
        );
        // Another host may stand in for this one.
        let has_stopped =
            error.code == Code::Interrupted && !std::mem::replace(&mut is_stopping, true);
        if !(may_pass || has_stopped) || pause >= left {
            return Err(for_visitors(error));
        }
        sleep(pause).await;
        pause = (pause * 2).min(LONGEST_RETRY);
    }
}

/// Returns the host that must answer, unless it is this one.
async fn destination(
    InFleet { cluster, .. }: &InFleet,
    service: &RunningService,
    (mode, key): (ServiceMode, Option<&str>),
    may_choose: bool,
) -> Result<Option<Peer>, Error> {
    let hash = key.map(|key| service.hash_of(key));
    let sandbox = match &hash {
        Some(hash) => service.sandbox_of(hash).await?,
        None => None,
    };
    match (sandbox, hash, mode) {
        (Some(sandbox), ..) => cluster.locate_sandbox(&sandbox).await,
        _ if !may_choose => Ok(None),
        (_, Some(hash), _) => cluster.host_for_new_sandbox(Some(hash.as_bytes())),
        (.., ServiceMode::Request) => cluster.host_for_new_sandbox(None),
        _ => Ok(cluster.host_for(service.id.as_bytes())),
    }
}

fn key_of(scaling: &Scaling, headers: &HeaderMap) -> Result<Option<String>, Error> {
    let (kind, name, values): (_, _, Vec<&[u8]>) = match (&scaling.key_header, &scaling.key_cookie)
    {
        (Some(name), _) => (
            "header",
            name,
            headers.get_all(name.as_str()).iter().map(|it| it.as_bytes()).collect(),
        ),
        (_, Some(name)) => {
            let cookies = headers
                .get_all(header::COOKIE)
                .iter()
                .flat_map(|it| it.as_bytes().split(|&byte| byte == b';'));
            let values = cookies
                .filter_map(|it| it.trim_ascii().strip_prefix(name.as_bytes())?.strip_prefix(b"="));
            ("cookie", name, values.collect())
        }
        (None, None) => return Ok(None),
    };
    // With two values, the service could take the request for another key's than Hotcell does.
    match values[..] {
        [value]
            if (1..=MAX_KEY_BYTES).contains(&value.len())
                && let Ok(value) = str::from_utf8(value) =>
        {
            Ok(Some(value.into()))
        }
        _ => Err(Code::InvalidRequest.because(format!(
            "this service needs the {kind} {name} once, with 1 to {MAX_KEY_BYTES} bytes of text"
        ))),
    }
}

fn too_slow(limit: Duration) -> ApiError {
    let limit = humantime::format_duration(limit);
    let error = Code::RequestTimeout
        .because(format!("the service did not answer within its response_timeout of {limit}"));
    ApiError::with_status(StatusCode::GATEWAY_TIMEOUT, error)
}

/// A visitor learns which limit was hit, and nothing of the service's output or of its host.
fn for_visitors(error: Error) -> ApiError {
    let advice = "its owner can see why with `hotcell service show` and `hotcell service logs`";
    match error.code {
        Code::QuotaExceeded
        | Code::Busy
        | Code::Unavailable
        | Code::Interrupted
        | Code::NotFound => error,
        Code::PortClosed | Code::GuestFailed => {
            error.code.because(format!("the service gave no answer; {advice}"))
        }
        _ => Code::Unavailable.because(format!("the service has no instance to answer; {advice}")),
    }
    .into()
}
