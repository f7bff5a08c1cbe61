//! The files of a running sandbox.

use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use futures_util::stream;
use hotcell_api::{Code, FileChange, FileEntry, FilePage, JsonPath, from_base64};
use hotcell_engine::Files;
use serde::Deserialize;
use utoipa::IntoParams;

use super::sandboxes::SandboxId;
use super::{Page, Reply};
use crate::auth::caller_of;
use crate::body::{self, CHUNK_BYTES, Incoming};
use crate::extract::{JsonBody, Path, Query};
use crate::{ApiError, App};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Place {
    /// The path in the guest: absolute, or relative to the workspace.
    path: Option<String>,
    /// The path's exact bytes, in place of `path`.
    path_base64: Option<String>,
    /// The user whose permissions apply. By default `user`.
    user: Option<String>,
}

/// The file that the request names, in a sandbox of the caller's.
pub struct Named(Files);

impl FromRequestParts<App> for Named {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, ApiError> {
        let Path(SandboxId { sandbox }) = Path::from_request_parts(parts, app).await?;
        let Query(Place { path, path_base64, user }) =
            Query::from_request_parts(parts, app).await?;
        let path = match path_base64 {
            Some(exact) => from_base64("path_base64", &exact)?,
            None => path.unwrap_or_default().into(),
        };
        Ok(Self(app.engine.sandboxes.files(&caller_of(parts)?, &sandbox, user, path).await?))
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Depth {
    /// Include everything below the directory.
    #[serde(default)]
    recursive: bool,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Mode {
    /// The permissions in octal, such as 755. By default those of the replaced file, or 644.
    #[param(pattern = "^[0-7]{3,4}$")]
    mode: Option<String>,
}

impl Mode {
    fn bits(&self) -> Result<Option<u32>, ApiError> {
        let Some(mode) = &self.mode else { return Ok(None) };
        let is_octal =
            (3..=4).contains(&mode.len()) && mode.bytes().all(|digit| digit.is_ascii_digit());
        let bits = u32::from_str_radix(mode, 8).ok().filter(|_| is_octal);
        Ok(Some(
            bits.ok_or_else(|| {
                Code::InvalidRequest.because("mode: write it in octal, such as 644")
            })?,
        ))
    }
}

/// Read a file.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/files", params(SandboxId, Place),
    responses((status = OK, content_type = "application/octet-stream")),
)]
pub async fn read_file(Named(file): Named) -> Result<Response, ApiError> {
    Ok(body::of_guest_file(file.read().await?))
}

/// Write a file, and make the directories that it needs. It appears whole or not at all.
#[utoipa::path(
    put, path = "/v1/sandboxes/{sandbox}/files", params(SandboxId, Place, Mode),
    request_body(content_type = "application/octet-stream"), responses((status = OK, body = FileEntry)),
)]
pub async fn write_file(
    Named(file): Named,
    Query(mode): Query<Mode>,
    mut body: Incoming,
) -> Reply<FileEntry> {
    let (writer, mut pending) = (file.write(mode.bits()?).await?, Vec::new());
    while let Some(chunk) = body.next().await? {
        if pending.len() >= CHUNK_BYTES {
            writer.write(&std::mem::take(&mut pending)).await?;
        }
        pending.extend_from_slice(&chunk);
    }
    Ok(Json(writer.finish(pending).await?))
}

/// Remove a file, a symlink or a directory.
#[utoipa::path(
    delete, path = "/v1/sandboxes/{sandbox}/files", params(SandboxId, Place, Depth),
    responses((status = NO_CONTENT)),
)]
pub async fn remove_file(
    Named(file): Named,
    Query(depth): Query<Depth>,
) -> Result<StatusCode, ApiError> {
    file.remove(depth.recursive).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Describe a path. A symlink is not followed.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/files/stat", params(SandboxId, Place),
    responses((status = OK, body = FileEntry)),
)]
pub async fn stat_file(Named(file): Named) -> Reply<FileEntry> {
    Ok(Json(file.stat().await?))
}

/// The entries of a directory.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/files/list", params(SandboxId, Place, Page),
    responses((status = OK, body = FilePage)),
)]
pub async fn list_files(Named(directory): Named, Query(page): Query<Page>) -> Reply<FilePage> {
    Ok(Json(directory.list(page.cursor.as_deref(), page.limit).await?))
}

/// Stream the changes in a directory, from now until the directory is gone.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/files/watch", params(SandboxId, Place, Depth),
    responses((status = OK, body = FileChange, content_type = "application/x-ndjson")),
)]
pub async fn watch_files(
    Named(directory): Named,
    Query(depth): Query<Depth>,
) -> Result<Response, ApiError> {
    Ok(body::of_events(stream::try_unfold(
        directory.watch(depth.recursive).await?,
        |mut watcher| async move { Ok(watcher.next().await?.map(|change| (change, watcher))) },
    )))
}

/// Make a directory and its parents.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/files/mkdir", params(SandboxId, Place),
    responses((status = OK, body = FileEntry)),
)]
pub async fn make_directory(Named(directory): Named) -> Reply<FileEntry> {
    Ok(Json(directory.make_directory().await?))
}

/// Make a symlink that leads to the path in the body.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/files/symlink", params(SandboxId, Place), request_body = JsonPath,
    responses((status = OK, body = FileEntry)),
)]
pub async fn make_symlink(
    Named(link): Named,
    JsonBody(target): JsonBody<JsonPath>,
) -> Reply<FileEntry> {
    Ok(Json(link.symlink(target.bytes()?).await?))
}

/// Move a file or a directory to the path in the body, on the same filesystem.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/files/move", params(SandboxId, Place), request_body = JsonPath,
    responses((status = OK, body = FileEntry)),
)]
pub async fn move_file(Named(file): Named, JsonBody(to): JsonBody<JsonPath>) -> Reply<FileEntry> {
    Ok(Json(file.rename(to.bytes()?).await?))
}
