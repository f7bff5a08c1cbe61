use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use futures_util::{StreamExt, TryStreamExt, stream};
use hotcell_api::{
    Error, EventPage, NewWebhook, TenantEvent, Webhook, WebhookPage, WebhookRequest,
};
use hotcell_engine::EventReader;
use hotcell_tenant::Caller;
use serde::Deserialize;
use utoipa::IntoParams;

use super::{Page, Reply};
use crate::extract::{JsonBody, Path, Query};
use crate::{ApiError, App, body};

/// A follower holds this many events while its client does not read.
const EVENTS_AT_ONCE: u32 = 10;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Place {
    /// The `cursor` of the last event that you have, or `now`. Without it, the oldest event is first.
    cursor: Option<String>,
    /// The most events in a page, by default 100.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<u32>,
    /// Answer with a stream that does not end, with one event in each line.
    #[serde(default)]
    follow: bool,
}

/// The starts, ends, pauses and denials of the tenant's tasks and sandboxes, oldest first.
#[utoipa::path(
    get, path = "/v1/events", params(Place),
    responses((status = OK, content((EventPage = "application/json"), (TenantEvent = "application/x-ndjson")))),
)]
pub async fn list_events(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Query(Place { cursor, limit, follow }): Query<Place>,
) -> Result<Response, ApiError> {
    let mut reader = EventReader::new(&caller.tenant, cursor);
    if !follow {
        return body::of_page(reader.read(limit).await?).await;
    }
    let first = reader.read(Some(EVENTS_AT_ONCE)).await?;
    let later = stream::try_unfold(reader, |mut reader| async move {
        Ok::<_, Error>(Some((reader.await_next(EVENTS_AT_ONCE).await?, reader)))
    });
    let pages = stream::iter([Ok(first)]).chain(later);
    let events = pages.map_ok(|page| stream::iter(page.events).map(Ok)).try_flatten();
    let halted = app.engine.host.lifecycle.halted.clone();
    Ok(body::of_events(events.take_until(halted.cancelled_owned())))
}

/// Have the tenant's events posted to a URL, from now on.
#[utoipa::path(post, path = "/v1/webhooks", request_body = WebhookRequest, responses((status = CREATED, body = NewWebhook)))]
pub async fn create_webhook(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    JsonBody(request): JsonBody<WebhookRequest>,
) -> Result<(StatusCode, Json<NewWebhook>), ApiError> {
    Ok((StatusCode::CREATED, Json(app.engine.webhooks.create(&caller, request).await?)))
}

/// Webhooks, newest first.
#[utoipa::path(get, path = "/v1/webhooks", params(Page), responses((status = OK, body = WebhookPage)))]
pub async fn list_webhooks(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Query(page): Query<Page>,
) -> Reply<WebhookPage> {
    Ok(Json(app.engine.webhooks.list(&caller.tenant, page.paging()?).await?))
}

/// One webhook.
#[utoipa::path(get, path = "/v1/webhooks/{webhook}", params(("webhook" = String, Path)), responses((status = OK, body = Webhook)))]
pub async fn get_webhook(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Reply<Webhook> {
    Ok(Json(app.engine.webhooks.webhook(&caller.tenant, &id).await?))
}

/// Stop sending events to a webhook.
#[utoipa::path(delete, path = "/v1/webhooks/{webhook}", params(("webhook" = String, Path)), responses((status = NO_CONTENT)))]
pub async fn remove_webhook(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<StatusCode, ApiError> {
    app.engine.webhooks.remove(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
