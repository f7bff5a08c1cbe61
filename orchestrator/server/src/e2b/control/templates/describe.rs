//! Templates and their finished builds, as E2B describes them.

use axum::extract::State;
use axum::http::HeaderMap;
use axum::{Extension, Json};
use hotcell_api::{DEFAULT_TAG, Error};
use hotcell_engine::TaggedBuild;
use hotcell_records::Paging;
use hotcell_tenant::Caller;
use serde::Deserialize;
use serde_json::{Value, json};

use super::builds_of;
use crate::e2b::ENVD_VERSION;
use crate::e2b::control::next_token;
use crate::extract::{Path, Query};
use crate::{ApiError, App};

type Page = Result<(HeaderMap, Json<Vec<Value>>), ApiError>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Listing {
    limit: Option<u32>,
    next_token: Option<String>,
}

impl Listing {
    /// `rest` has what follows the token, each with the token that follows it.
    fn page(&self, mut rest: impl Iterator<Item = (String, Value)>) -> Page {
        let (tokens, page): (Vec<_>, _) =
            rest.by_ref().take(Paging::limit(self.limit)? as usize).unzip();
        Ok((next_token(rest.next().and(tokens.last().cloned())), Json(page)))
    }
}

fn describe_build(TaggedBuild { stamp, size, .. }: &TaggedBuild) -> Value {
    json!({
        "buildID": stamp.id,
        "status": "ready",
        "tags": stamp.tags,
        "createdAt": stamp.created_at,
        "updatedAt": stamp.created_at,
        "finishedAt": stamp.created_at,
        "cpuCount": size.vcpus,
        "memoryMB": size.memory_mib,
        "diskSizeMB": size.root_disk_bytes >> 20,
        "envdVersion": ENVD_VERSION,
    })
}

/// Describes a template by its default build, or else its newest. Hotcell counts no starts.
fn describe(builds: &[TaggedBuild]) -> Option<Value> {
    let default = builds.iter().find(|build| build.stamp.tags.iter().any(|tag| tag == DEFAULT_TAG));
    let shown = default.or(builds.first())?;
    let mut described = describe_build(shown);
    let Value::Object(own) = json!({
        "templateID": shown.stamp.name,
        "names": [shown.stamp.name],
        "aliases": [shown.stamp.name],
        "public": shown.is_built_in,
        "isDefault": shown.is_built_in,
        "createdAt": builds.last()?.stamp.created_at,
        "updatedAt": builds.first()?.stamp.created_at,
        "createdBy": null,
        "lastSpawnedAt": null,
        "spawnCount": 0,
        "buildCount": builds.len(),
        "buildStatus": "ready",
    }) else {
        return None;
    };
    described.as_object_mut()?.extend(own);
    default.inspect(|build| described["defaultBuild"] = describe_build(build));
    Some(described)
}

fn all(
    app: &App,
    caller: &Caller,
    is_built_in: bool,
) -> impl Iterator<Item = (String, Vec<TaggedBuild>)> + use<> {
    let all = app.engine.templates.tagged_builds(&caller.tenant, None).into_iter();
    all.filter(move |(_, builds)| builds.iter().any(|build| build.is_built_in) == is_built_in)
}

pub async fn list(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Query(listing): Query<Listing>,
) -> Page {
    let rest =
        all(&app, &caller, false).filter(|(name, _)| Some(name) > listing.next_token.as_ref());
    listing.page(rest.filter_map(|(name, builds)| Some((name, describe(&builds)?))))
}

pub async fn list_built_in(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
) -> Json<Vec<Value>> {
    Json(all(&app, &caller, true).filter_map(|(_, builds)| describe(&builds)).collect())
}

pub async fn detail(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<Json<Value>, ApiError> {
    let builds = builds_of(&app, &caller.tenant, &name)?;
    let mut described = describe(&builds).unwrap_or_default();
    described["builds"] = builds.iter().map(describe_build).collect();
    Ok(Json(described))
}

pub async fn alias(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(alias): Path<String>,
) -> Result<Json<Value>, ApiError> {
    let build = match alias.contains(':') {
        true => find_build(&app, &caller, &alias)?,
        false => builds_of(&app, &caller.tenant, &alias)?.swap_remove(0),
    };
    Ok(Json(json!({ "templateID": build.stamp.name, "public": build.is_built_in })))
}

/// Finds the build of `NAME`, `NAME:TAG` or `NAME:BUILD`.
pub fn find_build(app: &App, caller: &Caller, text: &str) -> Result<TaggedBuild, Error> {
    let text = super::own_name(text);
    let (name, tag) = hotcell_api::split_tag(&text);
    let mut builds = builds_of(app, &caller.tenant, name)?.into_iter();
    let found = builds.find(|it| it.stamp.id == tag || it.stamp.tags.iter().any(|own| own == tag));
    found.ok_or_else(|| super::reword(app, &caller.tenant, &text, super::not_found(name)))
}

pub async fn list_builds(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Query(listing): Query<Listing>,
    Query(pairs): Query<Vec<(String, String)>>,
) -> Page {
    let passes = |filter: &str, own: &[String]| {
        let given = pairs.iter().filter(|(name, _)| name == filter);
        let wanted = Vec::from_iter(given.flat_map(|(_, values)| values.split(',')));
        wanted.is_empty() || own.iter().any(|it| wanted.contains(&it.as_str()))
    };
    let mut builds = builds_of(&app, &caller.tenant, &name)?;
    if let Some(last) = &listing.next_token {
        builds.drain(
            ..builds.iter().position(|it| it.stamp.id == *last).map_or(builds.len(), |at| at + 1),
        );
    }
    builds
        .retain(|build| passes("tags", &build.stamp.tags) && passes("statuses", &["ready".into()]));
    listing.page(builds.iter().map(|build| (build.stamp.id.clone(), describe_build(build))))
}
