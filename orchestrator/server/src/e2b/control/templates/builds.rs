//! A client first asks for a build, then uploads its files, and then starts it. The build runs on
//! without that client.

use std::time::{Duration, SystemTime};

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use hotcell_api::{
    BuildEvent, Code, DEFAULT_TAG, Error, NetworkSpec, StageBase, TemplateRequest,
    TemplateSettings, check_template_name, from_base64, timestamp,
};
use hotcell_guests::{BuildStamp, SettingsExt};
use hotcell_protocol::escape_start;
use hotcell_tenant::Caller;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::mpsc::Receiver;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::progress::Build;
use super::recipe::{Origin, Recipe, Translator, step_of};
use super::{own_name, reword, tags};
use crate::e2b::control::{Others, isolation};
use crate::extract::{JsonBody, Path, invalid};
use crate::{ApiError, App};

const MAX_STEP_TIME: Duration = Duration::from_hours(1);
/// How long a build waits while the tenant's sandboxes take its whole quota.
const QUOTA_PATIENCE: Duration = Duration::from_hours(1);
const QUOTA_POLL: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Wanted {
    name: Option<String>,
    /// The older word for `name`.
    alias: Option<String>,
    tags: Option<Vec<String>>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    min_free_disk_mb: Option<u64>,
    #[serde(flatten)]
    others: Others,
}

pub async fn request(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    JsonBody(wanted): JsonBody<Wanted>,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    wanted.others.refuse("")?;
    let full =
        own_name(&wanted.name.or(wanted.alias).ok_or_else(|| invalid("give the template a name"))?);
    check_template_name(&full)?;
    let (name, tag) = full.split_once(':').map_or((&*full, None), |(name, tag)| (name, Some(tag)));
    let given = Vec::from_iter(wanted.tags.iter().flatten().map(String::as_str).chain(tag));
    let tags = tags::checked(name, if given.is_empty() { vec![DEFAULT_TAG] } else { given })?;
    let (templates, tenant) = (&app.engine.templates, &caller.tenant);
    templates.holder_of(tenant, &own_name(name))?;

    let settings = TemplateSettings {
        vcpus: wanted.cpu_count,
        memory_mib: wanted.memory_mib,
        ..Default::default()
    };
    settings.check(&app.engine.host.config.tasks)?;
    let catalog = &app.engine.guests.catalog;
    let usual = catalog.find_template(tenant, hotcell_api::DEFAULT_TEMPLATE)?;
    let disk_mib = catalog.size_of(&usual, None, None).root_disk_bytes >> 20;
    if wanted.min_free_disk_mb > Some(disk_mib) {
        return Err(invalid(&format!(
            "this host gives each sandbox {disk_mib} MiB (templates.base.root_disk)"
        )));
    }
    let id = Uuid::new_v4().to_string();
    let answer = json!({
        "templateID": name, "buildID": id, "names": [name], "aliases": [name], "tags": tags, "public": false,
    });
    let stamp =
        BuildStamp { id, name: name.into(), created_at: timestamp(SystemTime::now()), tags };
    app.e2b.builds.add(tenant, stamp, settings)?;
    Ok((StatusCode::ACCEPTED, Json(answer)))
}

pub async fn start(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path((name, id)): Path<(String, String)>,
    JsonBody(recipe): JsonBody<Recipe>,
) -> Result<StatusCode, ApiError> {
    let origin = recipe.origin()?;
    caller.tenant.require_open()?;
    let build = app.e2b.builds.start(&caller.tenant, &name, &id)?;
    caller.tenant.clone().spawn(async move {
        let outcome = tokio::select! {
            outcome = run(&app, &caller, &build, origin, &recipe) => outcome,
            () = app.engine.host.lifecycle.stopping.cancelled() => Err(Error::stopping()),
            () = caller.tenant.deleted.cancelled() => Err(Code::Interrupted.because("the tenant was deleted")),
            () = caller.revoked.cancelled() => Err(Code::Interrupted.because("the build's key was revoked")),
        };
        build.finish(outcome);
    });
    Ok(StatusCode::ACCEPTED)
}

async fn run(
    app: &App,
    caller: &Caller,
    build: &Build,
    origin: Origin,
    recipe: &Recipe,
) -> Result<(), Error> {
    let (templates, planner, tenant) =
        (&app.engine.templates, &app.engine.guests.planner, &caller.tenant);
    let (Origin::Image(source, _) | Origin::Template(source)) = &origin;
    let source = escape_start(source.as_bytes(), 100);
    build.announce(None, format!("FROM {source}"));
    let translator = match origin {
        Origin::Image(reference, login) => {
            let (config, layers) = templates.pull_image(tenant, reference, login).await?;
            Translator::of_image(StageBase::Image(layers), &config.env, config.working_dir)
        }
        Origin::Template(name) => {
            planner.make_template_on_first_use(tenant, &name).await?;
            let parent = templates
                .template(tenant, &name)
                .map_err(|error| reword(app, tenant, &name, error))?;
            Translator::of_template(StageBase::Template(parent.digest.to_string()), parent.settings)
        }
    };
    let (mut stage, settings) =
        translator.translate(recipe, |hash| app.e2b.uploads.blob_of(tenant, hash))?;
    let limit = MAX_STEP_TIME.min(app.engine.host.config.tasks.max_timeout);
    stage.steps.iter_mut().for_each(|step| step.timeout_ms = Some(limit.as_millis() as u64));
    let (trust, profile) = isolation(app, caller);
    let request = TemplateRequest {
        stages: vec![stage],
        settings: build.settings.clone().over(&settings),
        source: source.chars().take(400).collect(),
        no_cache: recipe.force,
        network: NetworkSpec { allow: planner.ceiling(tenant), ..NetworkSpec::default() },
        trust,
        profile,
        ..TemplateRequest::default()
    };
    let mut events = submit(app, caller, request).await?;
    loop {
        match events.recv().await.ok_or_else(Error::stopping)? {
            BuildEvent::Started { build: id } => {
                build.announce(None, format!("its ledger is {id}"))
            }
            BuildEvent::Stage { title, cached } => {
                build.announce(
                    step_of(&title),
                    format!("{}{title}", if cached { "CACHED " } else { "" }),
                );
            }
            BuildEvent::Output { data_base64 } => {
                build.add_output(&from_base64("output", &data_base64)?)
            }
            BuildEvent::Finished { result } => {
                return templates.tag_build(caller, result.digest, build.stamp.clone()).await;
            }
            BuildEvent::Failed { error } => return Err(error),
            BuildEvent::Keepalive => {}
        }
    }
}

async fn submit(
    app: &App,
    caller: &Caller,
    request: TemplateRequest,
) -> Result<Receiver<BuildEvent>, Error> {
    let deadline = Instant::now() + QUOTA_PATIENCE;
    loop {
        match app.engine.templates.build_template(caller, request.clone()).await {
            Err(error) if error.code == Code::QuotaExceeded && Instant::now() < deadline => {
                // A full store does not empty by itself.
                caller.tenant.require_room()?;
                sleep(QUOTA_POLL).await;
            }
            started => return started,
        }
    }
}
