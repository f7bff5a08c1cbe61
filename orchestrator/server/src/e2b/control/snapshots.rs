//! Snapshots, which E2B counts among its templates.

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::{Extension, Json};
use hotcell_engine::Snapshot;
use hotcell_records::Paging;
use hotcell_tenant::Caller;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Others, next_token};
use crate::e2b::gate::Target;
use crate::extract::{JsonBody, Query};
use crate::{ApiError, App};

fn describe(snapshot: &Snapshot) -> Value {
    json!({ "snapshotID": snapshot.id, "names": snapshot.name.as_slice() })
}

#[derive(Serialize, Deserialize)]
pub struct Wanted {
    name: Option<String>,
    memory: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

pub async fn take(
    State(app): State<App>,
    Target { caller, id, .. }: Target,
    JsonBody(Wanted { name, memory, others }): JsonBody<Wanted>,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    others.refuse("")?;
    let snapshot = app.engine.sandboxes.take_snapshot(&caller, &id, name, memory.unwrap_or(true));
    Ok((StatusCode::CREATED, Json(describe(&snapshot.await?))))
}

#[derive(Deserialize)]
pub struct Listing {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
    limit: Option<u32>,
    #[serde(rename = "nextToken")]
    cursor: Option<String>,
}

pub async fn list(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Query(Listing { sandbox, name, limit, cursor }): Query<Listing>,
) -> Result<(HeaderMap, Json<Vec<Value>>), ApiError> {
    let wanted = move |snapshot: &Snapshot| {
        sandbox.as_ref().is_none_or(|sandbox| *sandbox == snapshot.sandbox)
            && name.as_ref().is_none_or(|name| snapshot.goes_by(name))
    };
    let paging = Paging::new(cursor.as_deref(), limit)?;
    let (snapshots, cursor) =
        app.engine.sandboxes.snapshots(&caller.tenant, paging, wanted).await?;
    Ok((next_token(cursor), Json(snapshots.iter().map(describe).collect())))
}
