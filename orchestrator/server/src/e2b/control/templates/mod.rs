//! E2B's templates. One of them is a name of ours with its tags, and that name is also its id.

mod builds;
mod describe;
mod progress;
mod recipe;
mod tags;
mod uploads;

use axum::Extension;
use axum::extract::State;
use axum::http::{Method, StatusCode};
use hotcell_api::{Code, DEFAULT_TEMPLATE, E2B_TEMPLATE, Error, Scope, split_tag};
use hotcell_engine::TaggedBuild;
use hotcell_protocol::escape_start;
use hotcell_tenant::{Caller, Tenant};

pub use self::progress::Builds;
pub use self::uploads::{Uploads, upload};
use crate::access::{Access, NeedsTrust};
use crate::e2b::table::Table;
use crate::extract::Path;
use crate::{ApiError, App};

/// A template can reach all of its tenant's work.
const CHANGES: Access = Access::new(Scope::Admin, NeedsTrust::Tenant);

pub fn add_routes(table: &mut Table) -> anyhow::Result<()> {
    let reads = Access::new(Scope::Read, NeedsTrust::Any);
    table.add(reads, Method::GET, "/templates", describe::list)?;
    table.add(reads, Method::GET, "/v2/templates", describe::list)?;
    table.add(reads, Method::GET, "/default-templates", describe::list_built_in)?;
    table.add(reads, Method::GET, "/templates/{template}", describe::detail)?;
    table.add(reads, Method::GET, "/v2/templates/{template}", describe::detail)?;
    table.add(reads, Method::GET, "/templates/aliases/{template}", describe::alias)?;
    table.add(reads, Method::GET, "/templates/{template}/builds", describe::list_builds)?;
    table.add(
        reads,
        Method::GET,
        "/templates/{template}/builds/{build}/status",
        progress::status,
    )?;
    table.add(reads, Method::GET, "/templates/{template}/builds/{build}/logs", progress::logs)?;
    table.add(reads, Method::GET, "/templates/{template}/tags", tags::list)?;
    table.add(CHANGES, Method::POST, "/templates/tags", tags::assign)?;
    table.add(CHANGES, Method::DELETE, "/templates/tags", tags::remove)?;
    table.add(CHANGES, Method::POST, "/v3/templates", builds::request)?;
    table.add(CHANGES, Method::GET, "/templates/{template}/files/{hash}", uploads::link)?;
    table.add(CHANGES, Method::POST, "/v2/templates/{template}/builds/{build}", builds::start)
}

/// E2B's names know no case, and its `base` is our `e2b`.
pub fn own_name(name: &str) -> String {
    let name = name.trim().to_lowercase();
    if name.strip_suffix(":default").unwrap_or(&name) == DEFAULT_TEMPLATE {
        E2B_TEMPLATE.into()
    } else {
        name
    }
}

/// Tells of an unknown template in the words that programs look for.
pub fn reword(app: &App, tenant: &Tenant, template: &str, error: Error) -> Error {
    let (name, tag) = split_tag(template);
    match error.code {
        Code::UnknownTemplate if builds_of(app, tenant, name).is_ok() => {
            let tag = escape_start(tag.as_bytes(), 200);
            error.code.because(format!("tag '{tag}' does not exist for template '{name}'"))
        }
        Code::UnknownTemplate => error.code.because(format!("{}: {error}", not_found(name))),
        _ => error,
    }
}

fn not_found(name: &str) -> Error {
    Code::UnknownTemplate
        .because(format!("template '{}' not found", escape_start(name.as_bytes(), 200)))
}

/// Returns a template's builds, newest first. At least one has a tag.
fn builds_of(app: &App, tenant: &Tenant, name: &str) -> Result<Vec<TaggedBuild>, Error> {
    let mut all = app.engine.templates.tagged_builds(tenant, Some(&own_name(name)));
    all.pop_first().map(|(_, builds)| builds).ok_or_else(|| not_found(name))
}

/// Deletes a snapshot, or a template with all its tags.
pub async fn remove(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<StatusCode, ApiError> {
    if let Some(snapshot) = app.engine.sandboxes.find_snapshot(&caller.tenant, &name).await? {
        app.engine.sandboxes.remove_snapshot(&caller, snapshot).await?;
        return Ok(StatusCode::NO_CONTENT);
    }
    let tags =
        builds_of(&app, &caller.tenant, &name)?.into_iter().flat_map(|build| build.stamp.tags);
    CHANGES.require_scope(&caller)?;
    app.engine.authorizer.require_trust_of_tenant(&caller, None).await?;
    app.engine.templates.remove_tags(&caller, &own_name(&name), &Vec::from_iter(tags)).await?;
    Ok(StatusCode::NO_CONTENT)
}
