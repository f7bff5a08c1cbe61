//! Follows and cancels a task of a fleet, on whichever host it runs and however often it moves.

use std::pin::Pin;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::Method;
use axum::response::Response;
use futures_util::{TryStreamExt, stream};
use hotcell_api::{Code, Error, Event, Task, from_base64};
use hotcell_cluster::{Peer, TaskLocation, TaskWatcher};
use hotcell_guests::Follower;
use hotcell_tenant::Caller;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, Lines};
use tokio::time::sleep;
use tokio_util::io::StreamReader;

use super::relay::ACTOR;
use crate::access::may_set_pace;
use crate::{App, body};

const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// Resolves when the host being followed no longer holds the task.
type TakenAway = Pin<Box<dyn Future<Output = ()> + Send>>;

pub struct Following {
    app: App,
    caller: Caller,
    id: String,
    /// This is `None` if the task had already finished.
    watcher: Option<TaskWatcher>,
    /// The attempt whose output `offsets` refer to, if the client knows it.
    attempt: Option<u32>,
    offsets: [u64; 2],
    cancels_on_drop: bool,
    source: Option<(Source, TakenAway)>,
    has_greeted: bool,
    has_finished: bool,
}

enum Source {
    Here(Box<Follower<Task>>),
    There(Lines<Pin<Box<dyn AsyncBufRead + Send>>>),
}

impl Following {
    /// The caller has checked that the task is its tenant's.
    pub fn new(
        app: App,
        caller: Caller,
        id: String,
        from: (Option<u32>, [u64; 2]),
        cancels_on_drop: bool,
    ) -> Self {
        let (watcher, (attempt, offsets)) =
            (app.fleet.as_ref().and_then(|it| it.cluster.watch_task(&caller.tenant, &id)), from);
        Self {
            app,
            caller,
            id,
            watcher,
            attempt,
            offsets,
            cancels_on_drop,
            source: None,
            has_greeted: false,
            has_finished: false,
        }
    }

    pub fn into_response(self) -> Response {
        body::of_events(stream::try_unfold(self, |mut following| async move {
            Ok(following.next().await?.map(|event| (event, following)))
        }))
    }

    async fn next(&mut self) -> Result<Option<Event<Task>>, Error> {
        if !std::mem::replace(&mut self.has_greeted, true) {
            return Ok(Some(Event::Accepted { id: self.id.clone() }));
        }
        while !self.has_finished {
            let Some((source, taken_away)) = &mut self.source else {
                match self.open().await? {
                    Some(restart) => return Ok(Some(restart)),
                    None => continue,
                }
            };
            let event = tokio::select! { event = source.next() => event?, () = taken_away => None };
            match &event {
                Some(Event::Accepted { .. } | Event::Keepalive) => continue,
                Some(Event::Stdout { offset, data_base64 }) => {
                    self.offsets[0] = end_of(*offset, data_base64)?
                }
                Some(Event::Stderr { offset, data_base64 }) => {
                    self.offsets[1] = end_of(*offset, data_base64)?
                }
                Some(Event::Restarted { attempt }) => {
                    (self.attempt, self.offsets) = (Some(*attempt), [0, 0])
                }
                Some(Event::Finished { .. }) => self.has_finished = true,
                None => {
                    self.source = None;
                    sleep(RETRY_PAUSE).await;
                    continue;
                }
            }
            return Ok(event);
        }
        Ok(None)
    }

    /// Opens a source of events, or waits a while for one. Returns a `Restarted` event if the
    /// attempt has changed.
    async fn open(&mut self) -> Result<Option<Event<Task>>, Error> {
        let (engine, tenant) = (&self.app.engine, &self.caller.tenant);
        let location = self.watcher.as_mut().map_or(TaskLocation::Here, TaskWatcher::location);
        let attempt = match self.watcher.as_ref().filter(|watcher| !watcher.is_over()) {
            Some(watcher) => watcher.attempt(),
            None => engine.tasks.recorded_task(tenant, &self.id).await?.attempt,
        };
        if self.attempt.replace(attempt).is_some_and(|earlier| earlier != attempt) {
            self.offsets = [0, 0];
            return Ok(Some(Event::Restarted { attempt }));
        }
        let taken_away: TakenAway = match &self.watcher {
            Some(watcher) => Box::pin(watcher.taken_away()),
            None => Box::pin(std::future::pending()),
        };
        let source = match (location, &mut self.watcher) {
            (TaskLocation::At(peer), watcher) => {
                let [stdout, stderr] = self.offsets;
                let route = format!(
                    "{}/events?attempt={attempt}&stdout_offset={stdout}&stderr_offset={stderr}",
                    self.id
                );
                let Ok(response) =
                    ask(&self.app, &self.caller, &peer, Method::GET, &format!("tasks/{route}"))
                        .await
                else {
                    // Once the task has finished, its output is in S3 and this host can serve it.
                    watcher.take_if(|watcher| watcher.is_over());
                    sleep(RETRY_PAUSE).await;
                    return Ok(None);
                };
                let chunks = response.into_body().into_data_stream().map_err(std::io::Error::other);
                let reader: Pin<Box<dyn AsyncBufRead + Send>> = Box::pin(StreamReader::new(chunks));
                Source::There(reader.lines())
            }
            (TaskLocation::Queued | TaskLocation::Unassigned, Some(watcher)) => {
                watcher.changed().await;
                return Ok(None);
            }
            _ => {
                engine.tasks.fetch_output(tenant, &self.id).await?;
                let execution = engine.tasks.task_with_changes(tenant, &self.id).await?;
                let sets_pace = may_set_pace(&self.app, &self.caller, &self.id).await?;
                Source::Here(execution.follow(self.offsets, sets_pace).into())
            }
        };
        self.source = Some((source, taken_away));
        Ok(None)
    }
}

impl Source {
    /// Returns the next event, or `None` if the stream has ended or been cut.
    async fn next(&mut self) -> Result<Option<Event<Task>>, Error> {
        match self {
            Self::Here(follower) => follower.next().await,
            Self::There(lines) => Ok(lines
                .next_line()
                .await
                .ok()
                .flatten()
                .and_then(|it| serde_json::from_str(&it).ok())),
        }
    }
}

impl Drop for Following {
    fn drop(&mut self) {
        if self.cancels_on_drop && !self.has_finished {
            let (app, caller, id) = (self.app.clone(), self.caller.clone(), self.id.clone());
            tokio::spawn(async move {
                while cancel(&app, &caller, &id)
                    .await
                    .is_err_and(|error| error.code == Code::Unavailable)
                {
                    sleep(RETRY_PAUSE * 5).await;
                }
            });
        }
    }
}

fn end_of(offset: u64, data_base64: &str) -> Result<u64, Error> {
    Ok(offset + from_base64("output", data_base64)?.len() as u64)
}

/// Has the host that runs a task kill it, or takes it out of the queue.
pub async fn cancel(app: &App, caller: &Caller, id: &str) -> Result<(), Error> {
    let Some(cluster) = app.fleet.as_ref().map(|it| &it.cluster) else { return Ok(()) };
    let Some(mut watcher) = cluster.watch_task(&caller.tenant, id) else { return Ok(()) };
    loop {
        match watcher.location() {
            _ if watcher.is_over() => return Ok(()),
            TaskLocation::Here => {
                return app.engine.tasks.cancel(&caller.tenant, id).await.map(drop);
            }
            TaskLocation::At(peer) => {
                return ask(app, caller, &peer, Method::POST, &format!("tasks/{id}/cancel"))
                    .await
                    .map(drop);
            }
            TaskLocation::Queued if cluster.withdraw(&watcher).await? => return Ok(()),
            TaskLocation::Queued | TaskLocation::Unassigned => watcher.changed().await,
        }
    }
}

/// Sends a request to a peer on behalf of a caller whom this host has authenticated and
/// metered.
pub async fn ask(
    app: &App,
    caller: &Caller,
    peer: &Peer,
    method: Method,
    route: &str,
) -> Result<Response, Error> {
    let failed = |cause: &dyn std::fmt::Display| {
        Code::Unavailable
            .because(format!("the host {} cannot answer: {cause}; try again", peer.name))
    };
    let request = Request::builder().method(method).uri(format!("/v1/{route}"));
    let request =
        request.header(ACTOR, caller.voucher()).body(Body::empty()).map_err(|it| failed(&it))?;
    let response = app
        .fleet
        .as_ref()
        .ok_or_else(|| failed(&"there is no fleet"))?
        .peers
        .send(peer, request)
        .await?;
    if response.status().is_success() { Ok(response) } else { Err(failed(&response.status())) }
}
