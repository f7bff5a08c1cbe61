//! The tags of a template.

use std::collections::BTreeSet;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use hotcell_api::{Code, DEFAULT_TAG, Error, check_template_name};
use hotcell_guests::BuildStamp;
use hotcell_tenant::Caller;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use super::describe::find_build;
use super::{builds_of, own_name};
use crate::extract::{JsonBody, Path, invalid};
use crate::{ApiError, App};

const MAX_TAGS_AT_ONCE: usize = 64;

/// Returns the tags in lower case, each once.
pub fn checked<'a>(
    name: &str,
    tags: impl IntoIterator<Item = &'a str>,
) -> Result<Vec<String>, Error> {
    let tags = BTreeSet::from_iter(tags.into_iter().map(|tag| tag.trim().to_lowercase()));
    if !(1..=MAX_TAGS_AT_ONCE).contains(&tags.len()) {
        return Err(Code::InvalidRequest.because(format!("give from 1 to {MAX_TAGS_AT_ONCE} tags")));
    } else if tags.iter().any(|tag| Uuid::try_parse(tag).is_ok()) {
        return Err(
            Code::InvalidRequest.because("a tag cannot be a UUID, which would name a build")
        );
    }
    tags.into_iter()
        .map(|tag| check_template_name(&format!("{name}:{tag}")).map(drop).map(|()| tag))
        .collect()
}

pub async fn list(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<Json<Vec<Value>>, ApiError> {
    let builds = builds_of(&app, &caller.tenant, &name)?;
    let tags = builds.iter().flat_map(|build| {
        let BuildStamp { id, created_at, tags, .. } = &build.stamp;
        tags.iter().map(move |tag| json!({ "tag": tag, "buildID": id, "createdAt": created_at }))
    });
    Ok(Json(tags.collect()))
}

#[derive(Serialize, Deserialize)]
pub struct Assignment {
    target: String,
    tags: Vec<String>,
}

pub async fn assign(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    JsonBody(Assignment { target, tags }): JsonBody<Assignment>,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let build = find_build(&app, &caller, &target)?;
    let tags = checked(&build.stamp.name, tags.iter().map(String::as_str))?;
    let assigned = json!({ "tags": tags, "buildID": build.stamp.id });
    app.engine
        .templates
        .tag_build(&caller, build.template, BuildStamp { tags, ..build.stamp })
        .await?;
    Ok((StatusCode::CREATED, Json(assigned)))
}

#[derive(Serialize, Deserialize)]
pub struct Removal {
    name: String,
    tags: Vec<String>,
}

pub async fn remove(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    JsonBody(Removal { name, tags }): JsonBody<Removal>,
) -> Result<StatusCode, ApiError> {
    builds_of(&app, &caller.tenant, &name)?;
    let name = own_name(&name);
    let tags = checked(&name, tags.iter().map(String::as_str))?;
    if tags.iter().any(|tag| tag == DEFAULT_TAG) {
        return Err(invalid("the tag default cannot be removed; delete the template instead"));
    }
    app.engine.templates.remove_tags(&caller, &name, &tags).await?;
    Ok(StatusCode::NO_CONTENT)
}
