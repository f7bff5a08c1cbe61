//! Brings the index up to date for each request, and relays requests that another host must answer.
//! A request is relayed only if its key is valid. The token of a port is checked by the sandbox's host.

use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, Method};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hotcell_api::{Code, Error};
use hotcell_cluster::{Cluster, Peer, TaskLocation};
use hotcell_tenant::Caller;
use tokio::time::timeout;

use crate::auth::{self, Transport};
use crate::{ApiError, App, InFleet, e2b};

/// Identifies the caller of a request that carries no key. It is accepted only from a peer.
pub(super) const ACTOR: HeaderName = HeaderName::from_static("hotcell-actor");
const HOPS: HeaderName = HeaderName::from_static("hotcell-hops");
/// A sandbox may have moved once while its request was on the way.
pub const MAX_HOPS: u8 = 2;
/// How long to wait for the index, for requests that must still work while NATS is down.
pub const SHORT_TIMEOUT: Duration = Duration::from_millis(500);
const OF_THIS_HOST: [&str; 5] =
    ["/v1/health", "/v1/ready", "/v1/status", "/v1/shutdown", "/metrics"];
/// The routes that must answer without NATS, so that the outage can be seen.
const MONITORING: [&str; 3] = ["/v1/health", "/v1/ready", "/metrics"];

/// The [`Caller::voucher`] of a caller whom another host has authenticated.
#[derive(Clone)]
pub struct Vouched(pub String);

enum Subject {
    Sandbox(String),
    /// A port of the sandbox with this id.
    Port(String),
    NewSandbox,
    /// The builds that a tenant, given by its id, makes through E2B's API. They are in the memory
    /// of one host.
    Builds(String),
    /// A service, by its name. Its home host knows its load, and can use the instance that a deploy
    /// tries.
    Service(String),
    /// A task's id, and whether the request needs its command to be running.
    Task(String, bool),
    Other,
}

pub async fn relay(State(app): State<App>, mut request: Request, next: Next) -> Response {
    let Some(InFleet { cluster, peers }) = &app.fleet else { return next.run(request).await };
    let is_from_peer = request.extensions().get() == Some(&Transport::Peer);
    let [actor, hops] = [ACTOR, HOPS].map(|name| {
        let value = request.headers_mut().remove(name).filter(|_| is_from_peer);
        value.and_then(|value| value.to_str().ok().map(str::to_owned))
    });
    actor.map(|actor| request.extensions_mut().insert(Vouched(actor)));
    let hops = hops.and_then(|hops| hops.parse().ok()).unwrap_or(0_u8);
    let is_ours = request.uri().path().starts_with("/v1/");
    let in_e2bs_words = e2b::translator(&request);
    let refuse = |error: Error| match ApiError::from(error) {
        problem if is_ours => problem.into_response(),
        problem => in_e2bs_words(&problem),
    };
    let (mut parts, body) = request.into_parts();

    let subject = subject_of(&app, &parts);
    let is_urgent = match &subject {
        Subject::Sandbox(id) | Subject::Port(id) => {
            app.engine.sandboxes.owner_of_sandbox(id).is_some()
        }
        _ => OF_THIS_HOST.contains(&parts.uri.path()),
    };
    let limit = if is_urgent { SHORT_TIMEOUT } else { Duration::MAX };
    let staleness = timeout(limit, cluster.catch_up()).await.ok().and_then(Result::err);
    // Only without NATS is an old index better than no answer, and only for requests that rest on no
    // key: another host may have revoked any key meanwhile.
    let may_be_stale = || {
        let is_owner = sender(&app, &parts).is_some_and(|caller| caller.key.is_none());
        let port = e2b::ports::address(&app, &parts.headers).map(|(_, port)| port);
        let is_visitor = port.is_some_and(|port| !e2b::ports::is_envd(port));
        cluster.is_cut_off() && (is_owner || is_visitor || MONITORING.contains(&parts.uri.path()))
    };
    if let Some(behind) = staleness.clone().filter(|_| !may_be_stale()) {
        return refuse(behind);
    }
    let peer = match destination(&app, cluster, subject, &mut parts, hops).await {
        Ok(peer) => peer,
        Err(error) => return refuse(error),
    };
    let request = match peer {
        Some(peer) => {
            let (fallback, hops) =
                (asks_for_a_record(&parts).then(|| parts.clone()), u16::from(hops) + 1);
            let owner = sender(&app, &parts).filter(|caller| caller.key.is_none());
            parts.headers.insert(HOPS, hops.into());
            parts.headers.extend(
                owner.and_then(|it| Some((ACTOR, HeaderValue::from_str(&it.voucher()).ok()?))),
            );
            match (peers.send(&peer, Request::from_parts(parts, body)).await, fallback) {
                (Ok(response), _) => return response,
                (Err(_), Some(parts)) => Request::from_parts(parts, Body::empty()),
                (Err(error), None) => return refuse(error),
            }
        }
        None => Request::from_parts(parts, body),
    };
    let response = next.run(request).await;
    // With a stale index, "not found" may be wrong, so the outage is reported instead.
    let is_unknown = |problem: &ApiError| {
        matches!(problem.code, Code::NotFound | Code::UnknownTemplate | Code::Unauthenticated)
    };
    match staleness.filter(|_| response.extensions().get().is_some_and(is_unknown)) {
        Some(outage) => refuse(outage),
        None => response,
    }
}

fn subject_of(app: &App, parts: &Parts) -> Subject {
    if let Some((sandbox, _)) = e2b::ports::address(app, &parts.headers) {
        return Subject::Port(sandbox);
    }
    let parameter = |name: &str| {
        let mut pairs = parts.uri.query()?.split('&').filter_map(|pair| pair.split_once('='));
        pairs.find(|pair| pair.0 == name).map(|pair| pair.1)
    };
    let segments: Vec<_> = parts.uri.path().split('/').skip(1).collect();
    match segments[..] {
        ["v1" | "v2", "sandboxes"] | ["sandboxes"] if parts.method == Method::POST => {
            Subject::NewSandbox
        }
        ["v1" | "v2", "sandboxes", id, ..] | ["sandboxes", id, ..] => Subject::Sandbox(id.into()),
        ["v1", "services", name] | ["v1", "services", name, "rollback"] => {
            Subject::Service(name.into())
        }
        ["template-files", tenant] => Subject::Builds(tenant.into()),
        ["v3", "templates"]
        | ["v2", "templates", _, "builds", _]
        | ["templates", _, "builds" | "files", ..] => sender(app, parts)
            .map_or(Subject::Other, |caller| Subject::Builds(caller.tenant.id.clone())),
        ["v1", "tasks", id, "stdin" | "signal" | "resize"] => Subject::Task(id.into(), true),
        ["v1", "tasks", id, "logs" | "ledger", ..] => Subject::Task(id.into(), false),
        ["v1", "tasks", id] if parts.method == Method::GET && parameter("wait_ms").is_none() => {
            Subject::Task(id.into(), false)
        }
        ["v1", "ledger"] => match parameter("of") {
            Some(id) if id.starts_with('s') => Subject::Sandbox(id.into()),
            Some(id) => Subject::Task(id.into(), false),
            None => Subject::Other,
        },
        _ => Subject::Other,
    }
}

/// Whether the request only reads a record, which the local index can serve if the peer fails.
fn asks_for_a_record(parts: &Parts) -> bool {
    let segments: Vec<_> = parts.uri.path().split('/').skip(1).collect();
    parts.method == Method::GET && matches!(segments[..], ["v1", "tasks" | "sandboxes", _])
}

fn sender(app: &App, parts: &Parts) -> Option<Caller> {
    let by_e2b_key =
        parts.headers.get("x-api-key").and_then(|key| auth::holder_of_key(app, key.as_bytes()));
    by_e2b_key.or_else(|| auth::identify_by(app, &parts.headers, &parts.extensions))
}

async fn destination(
    app: &App,
    cluster: &Cluster,
    subject: Subject,
    parts: &mut Parts,
    hops: u8,
) -> Result<Option<Peer>, Error> {
    match subject {
        _ if hops >= MAX_HOPS => Ok(None),
        Subject::Port(id) => cluster.locate_sandbox(&id).await,
        Subject::Sandbox(id) => match sender(app, parts) {
            Some(caller) if cluster.has_sandbox(&caller.tenant, &id) => {
                cluster.locate_sandbox(&id).await
            }
            _ => Ok(None),
        },
        Subject::NewSandbox if hops == 0 && sender(app, parts).is_some() => cluster
            .host_for_new_sandbox(parts.headers.get("idempotency-key").map(HeaderValue::as_bytes)),
        Subject::Builds(tenant) if hops == 0 => Ok(cluster.host_for(tenant.as_bytes())),
        Subject::Service(name) if hops == 0 => {
            let service =
                sender(app, parts).and_then(|it| app.engine.services.find(&it.tenant, &name).ok());
            Ok(service.and_then(|service| cluster.host_for(service.id.as_bytes())))
        }
        Subject::Task(id, must_run) => {
            let Some(caller) = sender(app, parts) else { return Ok(None) };
            let Some(mut watcher) = cluster.watch_task(&caller.tenant, &id) else {
                return Ok(None);
            };
            let mut open = None;
            loop {
                match watcher.location() {
                    TaskLocation::At(peer) if !watcher.is_over() => return Ok(Some(peer)),
                    TaskLocation::Queued | TaskLocation::Unassigned if must_run => {
                        // A request that waits counts against its tenant.
                        if open.is_none() && caller.key.is_some() {
                            open = Some(caller.tenant.admit_request()?);
                        }
                        watcher.changed().await;
                    }
                    _ => return Ok(None),
                }
            }
        }
        _ => match e2b::signer(app, parts).await {
            Ok(Some((_, sandbox))) => cluster.locate_sandbox(&sandbox).await,
            _ => Ok(None),
        },
    }
}
