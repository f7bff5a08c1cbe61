//! Templates. A template's digest is accepted in place of its name.

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use futures_util::stream;
use hotcell_api::{
    BuildEvent, BuildPage, NameRequest, Signature, TemplatePage, TemplateRequest, TemplateStatus,
};
use hotcell_tenant::Caller;
use serde::Deserialize;
use tokio::sync::mpsc::Receiver;
use utoipa::IntoParams;

use super::sandboxes::SandboxId;
use super::{Page, Reply};
use crate::extract::{JsonBody, Path, Query};
use crate::{ApiError, App, body};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Name {
    template: String,
}

/// The tenant's templates, and the built-in ones.
#[utoipa::path(get, path = "/v1/templates", params(Page), responses((status = OK, body = TemplatePage)))]
pub async fn list_templates(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Query(page): Query<Page>,
) -> Reply<TemplatePage> {
    Ok(Json(app.engine.templates.template_page(
        &caller.tenant,
        page.cursor.as_deref(),
        page.limit,
    )?))
}

/// The builds that run, and the last 200 that have ended.
#[utoipa::path(get, path = "/v1/builds", params(Page), responses((status = OK, body = BuildPage)))]
pub async fn list_builds(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Query(page): Query<Page>,
) -> Reply<BuildPage> {
    Ok(Json(
        app.engine
            .templates
            .build_page(&caller.tenant, page.paging()?, page.cursor.is_none())
            .await?,
    ))
}

/// One template.
#[utoipa::path(get, path = "/v1/templates/{template}", params(Name), responses((status = OK, body = TemplateStatus)))]
pub async fn get_template(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<Name>,
) -> Reply<TemplateStatus> {
    Ok(Json(app.engine.templates.template(&caller.tenant, &name.template)?))
}

/// Build a template, which has no name yet. Closing the connection cancels the build.
#[utoipa::path(
    post, path = "/v1/templates", request_body = TemplateRequest,
    responses((status = OK, body = BuildEvent, content_type = "application/x-ndjson")),
)]
pub async fn build_template(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    JsonBody(request): JsonBody<TemplateRequest>,
) -> Result<Response, ApiError> {
    Ok(stream_of(app.engine.templates.build_template(&caller, request).await?))
}

/// Build a template of what a sandbox has changed outside its workspace. It has no name yet.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/template", params(SandboxId),
    responses((status = OK, body = BuildEvent, content_type = "application/x-ndjson")),
)]
pub async fn save_template(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<SandboxId>,
) -> Result<Response, ApiError> {
    let saved = app.engine.sandboxes.save_root(&caller.tenant, &id.sandbox).await?;
    Ok(stream_of(app.engine.templates.save_template(&caller, &id.sandbox, saved).await?))
}

fn stream_of(mut events: Receiver<BuildEvent>) -> Response {
    body::of_events(stream::poll_fn(move |context| events.poll_recv(context).map(|it| it.map(Ok))))
}

/// Point this name at a template. Guests of the name's previous template keep running, and its warm
/// pool is replaced.
#[utoipa::path(
    put, path = "/v1/templates/{template}", params(Name), request_body = NameRequest,
    responses((status = OK, body = TemplateStatus)),
)]
pub async fn name_template(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<Name>,
    JsonBody(request): JsonBody<NameRequest>,
) -> Reply<TemplateStatus> {
    Ok(Json(app.engine.templates.name_template(&caller, name.template, request).await?))
}

/// Remove a template's name. A template without names is deleted later, once no task or sandbox
/// needs it.
#[utoipa::path(delete, path = "/v1/templates/{template}", params(Name), responses((status = NO_CONTENT)))]
pub async fn remove_template(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<Name>,
) -> Result<StatusCode, ApiError> {
    app.engine.templates.remove_template(&caller, name.template).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Add a signature to a template.
#[utoipa::path(
    post, path = "/v1/templates/{template}/signatures", params(Name), request_body = Signature,
    responses((status = OK, body = TemplateStatus)),
)]
pub async fn sign_template(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<Name>,
    JsonBody(signature): JsonBody<Signature>,
) -> Reply<TemplateStatus> {
    Ok(Json(app.engine.templates.sign_template(&caller, &name.template, signature).await?))
}
