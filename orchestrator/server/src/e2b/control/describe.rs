//! Sandboxes as E2B describes them.

use std::time::UNIX_EPOCH;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::{Extension, Json};
use hotcell_api::{Code, Error, timestamp, word};
use hotcell_engine::{ActiveSandbox, Sample};
use hotcell_records::Paging;
use hotcell_tenant::Caller;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};

use super::next_token;
use crate::e2b::errors::gone;
use crate::e2b::gate::Target;
use crate::e2b::notes::Notes;
use crate::e2b::{ENVD_VERSION, ports};
use crate::extract::Query;
use crate::{ApiError, App};

fn template_of(active: &ActiveSandbox) -> String {
    Notes::of(&active.e2b_options).map_or_else(|| active.sandbox.template.clone(), |it| it.template)
}

fn describe(app: &App, active: &ActiveSandbox, headers: &HeaderMap) -> Value {
    let (ActiveSandbox { sandbox, e2b_options, .. }, template) = (active, template_of(active));
    let mut described = json!({
        "sandboxID": sandbox.sandbox,
        "templateID": template,
        "alias": template,
        "clientID": "hotcell",
        "envdVersion": ENVD_VERSION,
        "domain": ports::domain(app, headers),
        "state": sandbox.state,
        "startedAt": sandbox.created_at,
        "endAt": sandbox.paused_at.as_ref().unwrap_or(&sandbox.expires_at),
        "cpuCount": sandbox.vcpus,
        "memoryMB": sandbox.memory_mib,
        "diskSizeMB": active.root_disk_bytes >> 20,
        "metadata": sandbox.labels,
        "pausedRetentionSeconds": null,
        "expiresAt": null,
        "lifecycle": {
            "onTimeout": if e2b_options.pause_on_expiry.is_some() { "pause" } else { "kill" },
            "autoResume": sandbox.resume_on_use,
        },
    });
    if let Some(mut notes) = Notes::of(e2b_options) {
        described["allowInternetAccess"] = json!(notes.egress.allow_internet_access.take());
        described["network"] = json!(notes.egress);
        described["network"]["allowPublicTraffic"] = notes.has_public_ports.into();
        if let Some(host) = notes.masked_host {
            described["network"]["maskRequestHost"] = host.into();
        }
    }
    described
}

/// Describes a sandbox together with the tokens that a client needs to use it.
pub async fn handle(
    app: &App,
    caller: &Caller,
    id: &str,
    headers: &HeaderMap,
) -> Result<Value, Error> {
    let pass = app.engine.sandboxes.issue_token(caller, id).await?;
    let active = app.engine.sandboxes.active(&caller.tenant, id).ok_or_else(|| gone(id))?;
    let mut described = describe(app, &active, headers);
    described["envdAccessToken"] = pass.into();
    let has_private_ports = Notes::of(&active.e2b_options).is_some_and(|it| !it.has_public_ports);
    if has_private_ports || ports::has_interpreter(&active) {
        described["trafficAccessToken"] = app.engine.sandboxes.visitors_token(id).into();
    }
    Ok(described)
}

pub async fn detail(State(app): State<App>, target: Target, headers: HeaderMap) -> Json<Value> {
    Json(describe(&app, &target.active, &headers))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Listing {
    metadata: Option<String>,
    template: Option<String>,
    started_after: Option<String>,
    order: Option<Order>,
    limit: Option<u32>,
    next_token: Option<String>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Order {
    Asc,
    Desc,
}

type Page = Result<(HeaderMap, Json<Vec<Value>>), ApiError>;

pub async fn list_running(
    app: State<App>,
    caller: Extension<Caller>,
    headers: HeaderMap,
    Query(listing): Query<Listing>,
) -> Page {
    let listing = Listing { limit: listing.limit.or(Some(Paging::MAX_LIMIT)), ..listing };
    list(app, caller, headers, Query(listing), Query(vec![("state".into(), "running".into())]))
        .await
}

pub async fn list(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    Query(listing): Query<Listing>,
    Query(pairs): Query<Vec<(String, String)>>,
) -> Page {
    let invalid = |advice: &str| Code::InvalidRequest.because(advice);
    let states = pairs.iter().filter(|(name, _)| name == "state");
    let states: Vec<_> = states.flat_map(|(_, states)| states.split(',')).collect();
    if states.iter().any(|state| !["running", "paused"].contains(state)) {
        return Err(invalid("a state is running or paused").into());
    }
    let after = listing.started_after.as_deref().map(str::parse::<jiff::Timestamp>).transpose();
    let after = after.map_err(|_| invalid("startedAfter must be a time in RFC 3339"))?;
    let after = after.map(|after| format!("{after:.3}")).unwrap_or_default();
    let labels = labels(listing.metadata.as_deref().unwrap_or_default());
    let place = |it: &ActiveSandbox| format!("{}_{}", it.sandbox.created_at, it.sandbox.sandbox);
    let mut all = app.engine.sandboxes.all_active(&caller.tenant);
    let is_ascending = listing.order == Some(Order::Asc);
    all.retain(|it| {
        (states.is_empty() || states.contains(&word(it.sandbox.state).as_str()))
            && it.sandbox.created_at >= after
            && listing.template.as_ref().is_none_or(|wanted| *wanted == template_of(it))
            && labels.iter().all(|(name, value)| it.sandbox.labels.get(name) == Some(value))
            && listing
                .next_token
                .as_ref()
                .is_none_or(|last| if is_ascending { place(it) > *last } else { place(it) < *last })
    });
    all.sort_by_key(place);
    if !is_ascending {
        all.reverse();
    }
    let has_more = !all.split_off(all.len().min(Paging::limit(listing.limit)? as usize)).is_empty();
    let page = all.iter().map(|it| describe(&app, it, &headers)).collect();
    Ok((next_token(all.last().filter(|_| has_more).map(place)), Json(page)))
}

/// Parses a metadata filter. The SDKs percent-encode names and values twice.
fn labels(form: &str) -> Vec<(String, String)> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let twice = |text: &str| decode(&decode(&text.replace('+', " ")));
    let pairs = form.split_terminator('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    pairs.map(|(name, value)| (twice(name), twice(value))).collect()
}

/// A time range, in seconds since 1970.
#[derive(Deserialize)]
pub struct Span {
    start: Option<u64>,
    end: Option<u64>,
}

pub async fn metrics(
    State(app): State<App>,
    target: Target,
    Query(span): Query<Span>,
) -> Result<Json<Vec<Value>>, ApiError> {
    let span = span.start.unwrap_or(0)..=span.end.unwrap_or(u64::MAX);
    let describe = |Sample { at, cpu_percent, usage }| {
        let seconds = at.duration_since(UNIX_EPOCH).ok()?.as_secs();
        span.contains(&seconds).then(|| {
            json!({
                "timestamp": timestamp(at),
                "timestampUnix": seconds,
                "cpuCount": target.active.sandbox.vcpus,
                "cpuUsedPct": cpu_percent,
                "memUsed": usage.used_memory_bytes,
                "memTotal": usage.memory_bytes,
                "memCache": usage.cached_bytes,
                "diskUsed": usage.used_disk_bytes,
                "diskTotal": usage.disk_bytes,
            })
        })
    };
    let samples = app.engine.sandboxes.samples(&target.caller.tenant, &target.id).await?;
    Ok(Json(samples.into_iter().filter_map(describe).collect()))
}
