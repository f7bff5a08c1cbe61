use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use hotcell_api::{
    Code, Error, Event, OutputStream, Routing, SignalRequest, Task, TaskPage, TaskRequest,
    TerminalSize,
};
use hotcell_engine::{Latency, MAX_IDEMPOTENCY_KEY_BYTES, Submitted, TaskSearch};
use hotcell_tenant::{Caller, OpenRequest};
use serde::Deserialize;
use utoipa::IntoParams;

use super::runs::{self, Attach, InState, Input, Offsets, Wait};
use super::{Page, Repeated, Reply};
use crate::access::{may_set_pace, require_control};
use crate::body::{self, Incoming, OCTETS};
use crate::extract::{JsonBody, Path, Query};
use crate::fleet::{self, Following};
use crate::{ApiError, App, download};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct TaskId {
    pub task: String,
}

/// Run a command in a fresh VM. With `attach`, closing the connection cancels the task.
#[utoipa::path(
    post, path = "/v1/tasks", request_body = TaskRequest,
    params(Attach, (
        "Idempotency-Key" = Option<String>, Header, nullable = false, min_length = 1, max_length = 255,
        description = "Repeating a request with the same key returns the same task, for as \
            long as that task is stored.",
    )),
    responses(
        (status = ACCEPTED, body = Task),
        (status = OK, body = Event<Task>, content_type = "application/x-ndjson"),
    ),
)]
pub async fn submit_task(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Query(query): Query<Attach>,
    headers: HeaderMap,
    JsonBody(request): JsonBody<TaskRequest>,
) -> Result<Response, ApiError> {
    caller.may_claim(request.sandbox.trust)?;
    let key = idempotency_key(&headers)?;
    // The submission runs detached, so that a task whose client has left is still cancelled.
    let answer = tokio::spawn(OpenRequest::extend_over(async move {
        let Submitted { task, follower, is_replay } =
            app.engine.tasks.submit(&caller.tenant, request, key, query.attach).await?;
        let replayed = is_replay.then_some([("idempotent-replayed", "true")]);
        Ok(match follower {
            Some(follower) => (replayed, runs::events(follower, None)).into_response(),
            None if query.attach => {
                let following =
                    Following::new(app, caller, task.record().task, (Some(1), [0, 0]), true);
                (replayed, following.into_response()).into_response()
            }
            None => (StatusCode::ACCEPTED, replayed, Json(task.record())).into_response(),
        })
    }));
    answer.await.map_err(|error| Error::from(anyhow::Error::from(error)))?
}

/// The profile that a task would get, and why. Nothing runs.
#[utoipa::path(post, path = "/v1/routing", request_body = TaskRequest, responses((status = OK, body = Routing)))]
pub async fn route_task(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    JsonBody(request): JsonBody<TaskRequest>,
) -> Reply<Routing> {
    caller.may_claim(request.sandbox.trust)?;
    Ok(Json(app.engine.tasks.route_task(&caller.tenant, request).await?))
}

fn idempotency_key(headers: &HeaderMap) -> Result<Option<String>, Error> {
    let Some(header) = headers.get("idempotency-key") else { return Ok(None) };
    match header.to_str() {
        Ok(key) if (1..=MAX_IDEMPOTENCY_KEY_BYTES).contains(&key.len()) => Ok(Some(key.to_owned())),
        _ => Err(Code::InvalidRequest.because(format!(
            "Idempotency-Key must have 1 to {MAX_IDEMPOTENCY_KEY_BYTES} ASCII characters"
        ))),
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Wanted {
    /// Words to search for, ignoring case. Each must occur in the task's id, command, template,
    /// project, profile, labels, outcome, error, denials or verdict.
    #[param(max_length = 200)]
    search: Option<String>,
    /// With true, only finished tasks. With false, only queued and running ones.
    finished: Option<bool>,
    /// Only finished tasks: with true those whose `exit_code` is 0, and with false the others.
    succeeded: Option<bool>,
    /// List only finished tasks, with the one that has ended last first.
    #[serde(default)]
    by_end: bool,
    /// With true, only tasks that have a verdict of `vet`. With false, only the others.
    vetted: Option<bool>,
}

/// Tasks, newest first. With `search`, `succeeded`, `vetted` or `label`, a page may be empty and not the last.
#[utoipa::path(get, path = "/v1/tasks", params(Page, InState, Wanted, ("label" = Option<Vec<String>>, Query, description = "`NAME=VALUE`, or `NAME` for any value. All must match.")), responses((status = OK, body = TaskPage)))]
pub async fn list_tasks(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Query(page): Query<Page>,
    Query(InState { state }): Query<InState>,
    Query(Wanted { search, finished, succeeded, by_end, vetted }): Query<Wanted>,
    Query(repeated): Query<Repeated>,
) -> Result<Response, ApiError> {
    let search = TaskSearch {
        state,
        finished,
        succeeded,
        by_end,
        vetted,
        text: search.unwrap_or_default(),
        labels: repeated.all("label")?,
    };
    body::of_page(app.engine.tasks.tasks(&caller.tenant, search, page.paging()?).await?).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Window {
    /// How far back to look: from a minute to 366 days, and by default an hour.
    #[param(minimum = 60000)]
    window_ms: Option<u64>,
}

/// Percentiles of the timings of recent tasks, for the whole window and for each interval in it.
#[utoipa::path(get, path = "/v1/latency", params(Window), responses((status = OK, body = Latency)))]
pub async fn get_latency(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Query(Window { window_ms }): Query<Window>,
) -> Reply<Latency> {
    Ok(Json(app.engine.tasks.latency(&caller.tenant, window_ms.unwrap_or(3_600_000)).await?))
}

/// One task, with its changes once it has a result.
#[utoipa::path(get, path = "/v1/tasks/{task}", params(TaskId, Wait), responses((status = OK, body = Task)))]
pub async fn get_task(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<TaskId>,
    Query(wait): Query<Wait>,
) -> Reply<Task> {
    Ok(Json(app.engine.tasks.await_task(&caller.tenant, &id.task, wait.limit()).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Ownership {
    /// Cancel the task if this connection closes. The key needs the scope `run`, and at least the
    /// task's trust.
    #[serde(default)]
    cancel_on_disconnect: bool,
    /// The attempt that the offsets refer to. If the task is on another attempt, the stream has a
    /// `restarted` event before any output.
    attempt: Option<u32>,
}

/// Stream the task's output from the given offsets, and then its result.
#[utoipa::path(
    get, path = "/v1/tasks/{task}/events", params(TaskId, Offsets, Ownership),
    responses((status = OK, body = Event<Task>, content_type = "application/x-ndjson")),
)]
pub async fn follow_task(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<TaskId>,
    Query(offsets): Query<Offsets>,
    Query(Ownership { cancel_on_disconnect, attempt }): Query<Ownership>,
) -> Result<Response, ApiError> {
    if cancel_on_disconnect {
        let refusal = |error: Error| error.code.because(format!("cancel_on_disconnect: {error}"));
        require_control(&app, &caller, &id.task).await.map_err(refusal)?;
    }
    if app.fleet.is_some() {
        let id = app.engine.tasks.recorded_task(&caller.tenant, &id.task).await?.task;
        app.engine.tasks.fetch_output(&caller.tenant, &id).await?;
        return Ok(Following::new(
            app,
            caller,
            id,
            (attempt, offsets.both()),
            cancel_on_disconnect,
        )
        .into_response());
    }
    let sets_pace = may_set_pace(&app, &caller, &id.task).await?;
    let task = app.engine.tasks.task_with_changes(&caller.tenant, &id.task).await?;
    let record = task.record();
    let changes = record.changes.as_deref().unwrap_or_default();
    let result = runs::count_result(&caller.tenant, &record, changes)?;
    let mut follower = task.follow(offsets.both(), sets_pace);
    follower.cancel_on_drop(cancel_on_disconnect);
    Ok(runs::events(follower, result))
}

/// Kill the command. The task still returns its diff.
#[utoipa::path(post, path = "/v1/tasks/{task}/cancel", params(TaskId), responses((status = OK, body = Task)))]
pub async fn cancel_task(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<TaskId>,
) -> Reply<Task> {
    fleet::cancel(&app, &caller, &id.task).await?;
    Ok(Json(app.engine.tasks.cancel(&caller.tenant, &id.task).await?.record()))
}

/// Cancel the task, and delete its record, its output and the objects that only it needs.
#[utoipa::path(delete, path = "/v1/tasks/{task}", params(TaskId), responses((status = NO_CONTENT)))]
pub async fn delete_task(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<TaskId>,
) -> Result<StatusCode, ApiError> {
    fleet::cancel(&app, &caller, &id.task).await?;
    app.engine.collector.delete_task(&caller, &id.task).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Send up to 1 MiB to the command's stdin. The request waits while the command is not reading.
#[utoipa::path(
    post, path = "/v1/tasks/{task}/stdin", params(TaskId, Input),
    request_body(content_type = "application/octet-stream"), responses((status = NO_CONTENT)),
)]
pub async fn send_task_input(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<TaskId>,
    Query(input): Query<Input>,
    body: Incoming,
) -> Result<StatusCode, ApiError> {
    input.send(&*app.engine.tasks.task(&caller.tenant, &id.task).await?, body).await
}

/// Send the command a signal.
#[utoipa::path(
    post, path = "/v1/tasks/{task}/signal", params(TaskId), request_body = SignalRequest,
    responses((status = NO_CONTENT)),
)]
pub async fn signal_task(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<TaskId>,
    JsonBody(request): JsonBody<SignalRequest>,
) -> Result<StatusCode, ApiError> {
    app.engine.tasks.task(&caller.tenant, &id.task).await?.signal(&request.signal).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Change the size of the command's terminal.
#[utoipa::path(
    post, path = "/v1/tasks/{task}/resize", params(TaskId), request_body = TerminalSize,
    responses((status = NO_CONTENT)),
)]
pub async fn resize_task(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<TaskId>,
    JsonBody(size): JsonBody<TerminalSize>,
) -> Result<StatusCode, ApiError> {
    app.engine.tasks.task(&caller.tenant, &id.task).await?.resize(size).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// What is stored so far of the command's stdout or stderr.
#[utoipa::path(
    get, path = "/v1/tasks/{task}/logs/{stream}", params(TaskId, ("stream" = inline(OutputStream), Path)),
    responses((status = OK, content_type = "application/octet-stream")),
)]
pub async fn get_task_log(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path((task, stream)): Path<(String, OutputStream)>,
) -> Result<Response, ApiError> {
    app.engine.tasks.fetch_output(&caller.tenant, &task).await?;
    let log = app.engine.tasks.task(&caller.tenant, &task).await?.log(stream)?;
    Ok(download::file(caller.tenant, OCTETS, log)?)
}
