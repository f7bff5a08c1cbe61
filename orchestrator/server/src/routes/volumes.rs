use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use hotcell_api::{Volume, VolumePage, VolumeRequest};
use hotcell_tenant::Caller;

use super::{Page, Reply};
use crate::extract::{JsonBody, Path, Query};
use crate::{ApiError, App};

/// Make a named volume, which keeps files across sandboxes.
#[utoipa::path(post, path = "/v1/volumes", request_body = VolumeRequest, responses((status = CREATED, body = Volume)))]
pub async fn create_volume(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    JsonBody(request): JsonBody<VolumeRequest>,
) -> Result<(StatusCode, Json<Volume>), ApiError> {
    Ok((StatusCode::CREATED, Json(app.engine.volumes.create(&caller, request).await?)))
}

/// Volumes, newest first.
#[utoipa::path(get, path = "/v1/volumes", params(Page), responses((status = OK, body = VolumePage)))]
pub async fn list_volumes(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Query(page): Query<Page>,
) -> Reply<VolumePage> {
    Ok(Json(app.engine.volumes.list(&caller.tenant, page.paging()?).await?))
}

/// One volume.
#[utoipa::path(get, path = "/v1/volumes/{volume}", params(("volume" = String, Path)), responses((status = OK, body = Volume)))]
pub async fn get_volume(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Reply<Volume> {
    Ok(Json(app.engine.volumes.volume(&caller.tenant, &name).await?))
}

/// Delete a volume with its files. No sandbox may be writing it.
#[utoipa::path(delete, path = "/v1/volumes/{volume}", params(("volume" = String, Path)), responses((status = NO_CONTENT)))]
pub async fn remove_volume(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<StatusCode, ApiError> {
    app.engine.volumes.remove(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}
