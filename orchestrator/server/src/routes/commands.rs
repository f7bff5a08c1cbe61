//! The commands of a sandbox.

use std::sync::Arc;

use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use hotcell_api::{
    Command, CommandPage, CommandSpec, Event, OutputStream, SignalRequest, TerminalSize,
};
use hotcell_guests::Execution;
use hotcell_tenant::Caller;
use serde::Deserialize;
use utoipa::IntoParams;

use super::Page;
use super::runs::{self, Attach, InState, Input, Offsets, Wait};
use super::sandboxes::SandboxId;
use crate::access::may_set_pace;
use crate::auth::caller_of;
use crate::body::{self, Incoming, OCTETS};
use crate::extract::{JsonBody, Path, Query};
use crate::{ApiError, App, download};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct CommandId {
    sandbox: String,
    command: String,
}

/// The caller's command that the path names.
pub struct Named(Arc<Execution<Command>>);

impl FromRequestParts<App> for Named {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, ApiError> {
        let Path(CommandId { sandbox, command }) = Path::from_request_parts(parts, app).await?;
        let tenant = caller_of(parts)?.tenant;
        let command = app.engine.sandboxes.command(&tenant, &sandbox, &command).await?;
        // Input, signals and resizes need a running guest.
        if parts.method == Method::POST {
            app.engine.sandboxes.wake_sandbox(&tenant, &sandbox).await?;
        }
        Ok(Self(command))
    }
}

/// Start a command. It keeps running whether or not a client is attached.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/commands", params(SandboxId, Attach), request_body = CommandSpec,
    responses(
        (status = CREATED, body = Command),
        (status = OK, body = Event<Command>, content_type = "application/x-ndjson"),
    ),
)]
pub async fn start_command(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
    Query(query): Query<Attach>,
    JsonBody(spec): JsonBody<CommandSpec>,
) -> Result<Response, ApiError> {
    Ok(
        match app
            .engine
            .sandboxes
            .start_command(&caller.tenant, &id.sandbox, spec, query.attach)
            .await?
        {
            (_, Some(follower)) => runs::events(follower, None),
            (command, None) => (StatusCode::CREATED, Json(command)).into_response(),
        },
    )
}

/// The sandbox's commands, newest first.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/commands", params(SandboxId, Page, InState),
    responses((status = OK, body = CommandPage)),
)]
pub async fn list_commands(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
    Query(page): Query<Page>,
    Query(filter): Query<InState>,
) -> Result<Response, ApiError> {
    body::of_page(
        app.engine
            .sandboxes
            .commands(&caller.tenant, &id.sandbox, filter.state, page.paging()?)
            .await?,
    )
    .await
}

/// One command.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/commands/{command}", params(CommandId, Wait),
    responses((status = OK, body = Command)),
)]
pub async fn get_command(Named(command): Named, Query(wait): Query<Wait>) -> Json<Command> {
    Json(command.wait(wait.limit()).await)
}

/// Stream the command's output from the given offsets, and then its result.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/commands/{command}/events", params(CommandId, Offsets),
    responses((status = OK, body = Event<Command>, content_type = "application/x-ndjson")),
)]
pub async fn follow_command(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Named(command): Named,
    Query(offsets): Query<Offsets>,
) -> Result<Response, ApiError> {
    let record = command.record();
    let result = runs::count_result(&caller.tenant, &record, &[])?;
    let sets_pace = may_set_pace(&app, &caller, &record.sandbox).await?;
    Ok(runs::events(command.follow(offsets.both(), sets_pace), result))
}

/// Send up to 1 MiB to the command's stdin. The request waits while the command is not reading.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/commands/{command}/stdin", params(CommandId, Input),
    request_body(content_type = "application/octet-stream"), responses((status = NO_CONTENT)),
)]
pub async fn send_command_input(
    Named(command): Named,
    Query(input): Query<Input>,
    body: Incoming,
) -> Result<StatusCode, ApiError> {
    input.send(&command, body).await
}

/// Send the command a signal.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/commands/{command}/signal", params(CommandId),
    request_body = SignalRequest, responses((status = NO_CONTENT)),
)]
pub async fn signal_command(
    Named(command): Named,
    JsonBody(request): JsonBody<SignalRequest>,
) -> Result<StatusCode, ApiError> {
    command.signal(&request.signal).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Change the size of the command's terminal.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/commands/{command}/resize", params(CommandId),
    request_body = TerminalSize, responses((status = NO_CONTENT)),
)]
pub async fn resize_command(
    Named(command): Named,
    JsonBody(size): JsonBody<TerminalSize>,
) -> Result<StatusCode, ApiError> {
    command.resize(size).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// What is stored so far of the command's stdout or stderr.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/commands/{command}/logs/{stream}",
    params(CommandId, ("stream" = inline(OutputStream), Path)),
    responses((status = OK, content_type = "application/octet-stream")),
)]
pub async fn get_command_log(
    Extension(caller): Extension<Caller>,
    Named(command): Named,
    Path((_, _, stream)): Path<(String, String, OutputStream)>,
) -> Result<Response, ApiError> {
    Ok(download::file(caller.tenant, OCTETS, command.log(stream)?)?)
}
