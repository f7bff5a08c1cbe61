//! Changes in a directory: as a stream, or kept for a client that polls.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use hotcell_api::{Code, Error, FileChange};
use hotcell_engine::Watcher;
use hotcell_protocol::files::FileEventKind;
use hotcell_tenant::Caller;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::filesystem::{Answer, describe, find};
use super::frames::{self, Frames};
use super::place::{Place, View};
use crate::e2b::errors::gone;
use crate::e2b::gate::{Target, is_out_of_reach};
use crate::extract::JsonBody;
use crate::{ApiError, App};

const MAX_WATCHERS_OF_A_SANDBOX: usize = 64;
const MAX_EVENTS_AT_ONCE: usize = 10_000;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Wanted {
    path: String,
    recursive: bool,
    include_entry: bool,
}

struct Watch {
    watcher: Watcher,
    root: Place,
    includes_entry: bool,
}

impl Watch {
    async fn start(view: &View, wanted: Wanted) -> Result<Self, Error> {
        let root = view.place(&wanted.path)?;
        let watcher = root.files.clone().watch(wanted.recursive).await?;
        Ok(Self { watcher, root, includes_entry: wanted.include_entry })
    }

    /// Translates a change. Returns `None` for the event that only announces the start of the
    /// watch.
    async fn describe(&self, change: FileChange) -> Result<Option<Value>, Error> {
        let (kind, is_there) = match change.event {
            FileEventKind::Watching => return Ok(None),
            FileEventKind::Created => ("CREATE", true),
            FileEventKind::Written => ("WRITE", true),
            FileEventKind::AttributesChanged => ("CHMOD", true),
            FileEventKind::MovedAway => ("RENAME", false),
            FileEventKind::Removed => ("REMOVE", false),
            FileEventKind::Overflow => {
                let advice = "events came faster than they were read, and some are lost; list the directory again";
                return Err(Code::Busy.because(advice));
            }
        };
        let mut event = json!({ "name": change.path.path, "type": format!("EVENT_TYPE_{kind}") });
        if self.includes_entry && is_there {
            let place = self.root.child(&change.path.path)?;
            if let Some(entry) = find(&place).await? {
                event["entry"] = describe(&place, entry).await?;
            }
        }
        Ok(Some(event))
    }
}

pub async fn stream(target: Target, view: View, frames: Frames) -> Result<Response, ApiError> {
    let watch = Watch::start(&view, frames.only().await?).await?;
    let messages = stream::try_unfold(watch, |mut watch| async move {
        let Some(change) = watch.watcher.next().await? else { return Ok(None) };
        let event = watch.describe(change).await?;
        Ok(Some((event.map_or(json!({ "start": {} }), |it| json!({ "filesystem": it })), watch)))
    });
    let Target { caller, id, sandboxes, .. } = target;
    let explain =
        move |error| if is_out_of_reach(&sandboxes, &caller, &id) { gone(&id) } else { error };
    Ok(frames::respond(messages.map(move |it| it.map_err(&explain)), json!({ "keepalive": {} })))
}

/// Polled watchers, by sandbox and watcher id. Their events wait in the guest, and cost no memory
/// here.
#[derive(Default)]
pub struct Watchers(Mutex<HashMap<(String, String), Polled>>);

struct Polled {
    caller: Caller,
    watch: Arc<tokio::sync::Mutex<Watch>>,
}

impl Watchers {
    fn all(&self) -> MutexGuard<'_, HashMap<(String, String), Polled>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub async fn create(
    State(app): State<App>,
    Target { caller, id: sandbox, .. }: Target,
    view: View,
    JsonBody(wanted): JsonBody<Wanted>,
) -> Answer {
    let watch = Arc::new(Watch::start(&view, wanted).await?.into());
    let id = hotcell_runtime::random_hex::<8>().map_err(Error::from)?;
    let mut all = app.e2b.watchers.all();
    all.retain(|(sandbox, _), polled| app.engine.sandboxes.is_here(&polled.caller.tenant, sandbox));
    if all.keys().filter(|(other, _)| *other == sandbox).count() >= MAX_WATCHERS_OF_A_SANDBOX {
        let advice = format!("the sandbox has {MAX_WATCHERS_OF_A_SANDBOX} watchers; stop one");
        return Err(Code::Busy.because(advice).into());
    }
    all.insert((sandbox, id.clone()), Polled { caller, watch });
    Ok(Json(json!({ "watcherId": id })))
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Named {
    watcher_id: String,
}

fn unknown() -> Error {
    Code::NotFound.because("there is no such watcher; none outlives a restart of the daemon")
}

pub async fn poll(
    State(app): State<App>,
    target: Target,
    JsonBody(named): JsonBody<Named>,
) -> Answer {
    let key = (target.id, named.watcher_id);
    let watch = app.e2b.watchers.all().get(&key).map(|it| it.watch.clone()).ok_or_else(unknown)?;
    app.engine.sandboxes.wake_sandbox(&target.caller.tenant, &key.0).await?;
    let (mut watch, mut events) = (watch.lock().await, Vec::new());
    // A round trip to the guest gives earlier events time to arrive.
    find(&watch.root).await?;
    while events.len() < MAX_EVENTS_AT_ONCE
        && let Ok(change) = timeout(Duration::ZERO, watch.watcher.next()).await
        && let Some(change) = change?
    {
        events.extend(watch.describe(change).await?);
    }
    Ok(Json(json!({ "events": events })))
}

pub async fn remove(
    State(app): State<App>,
    target: Target,
    JsonBody(named): JsonBody<Named>,
) -> Answer {
    app.e2b.watchers.all().remove(&(target.id, named.watcher_id)).ok_or_else(unknown)?;
    Ok(Json(json!({})))
}
