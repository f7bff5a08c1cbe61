//! Volumes as a whole. A volume's name is also its id.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use hotcell_api::VolumeRequest;
use hotcell_records::Paging;
use hotcell_tenant::Caller;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Others, isolation};
use crate::extract::{JsonBody, Path};
use crate::{ApiError, App};

/// What a volume's token opens.
pub fn subject(name: &str) -> String {
    format!("volume {name}")
}

fn with_token(app: &App, caller: &Caller, name: &str) -> Json<Value> {
    let token = app.engine.sandboxes.access_token_of(caller.actor(), &subject(name));
    Json(json!({ "volumeID": name, "name": name, "token": token }))
}

#[derive(Serialize, Deserialize)]
pub struct Wanted {
    name: String,
    #[serde(flatten)]
    others: Others,
}

pub async fn create(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    JsonBody(Wanted { name, others }): JsonBody<Wanted>,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    others.refuse("")?;
    let request = VolumeRequest { name, trust: isolation(&app, &caller).0, tree: None };
    let volume = app.engine.volumes.create(&caller, request).await?;
    Ok((StatusCode::CREATED, with_token(&app, &caller, &volume.name)))
}

pub async fn describe(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<Json<Value>, ApiError> {
    let volume = app.engine.volumes.volume(&caller.tenant, &name).await?;
    Ok(with_token(&app, &caller, &volume.name))
}

pub async fn list(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
) -> Result<Json<Vec<Value>>, ApiError> {
    let (mut all, mut cursor) = (Vec::new(), None::<String>);
    loop {
        let paging = Paging::new(cursor.as_deref(), Some(Paging::MAX_LIMIT))?;
        let page = app.engine.volumes.list(&caller.tenant, paging).await?;
        all.extend(page.volumes.iter().map(|it| json!({ "volumeID": it.name, "name": it.name })));
        cursor = page.next_cursor;
        if cursor.is_none() {
            return Ok(Json(all));
        }
    }
}

pub async fn remove(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<StatusCode, ApiError> {
    app.engine.volumes.remove(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}
