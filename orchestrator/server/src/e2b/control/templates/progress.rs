//! The state and the log of each recent build. Clients poll them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use axum::extract::State;
use axum::{Extension, Json};
use hotcell_api::{Code, Error, TemplateSettings, timestamp};
use hotcell_guests::BuildStamp;
use hotcell_protocol::escape;
use hotcell_sync::lock;
use hotcell_tenant::{Caller, Tenant};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::describe::find_build;
use crate::extract::{Path, Query};
use crate::{ApiError, App};

const MAX_RUNNING: usize = 32;
/// How many other builds of a tenant are remembered, and for how long.
const MAX_IDLE: usize = 64;
const IDLE_LIFE: Duration = Duration::from_hours(1);
const MAX_OUTPUT_BYTES: usize = 256 << 10;
const MAX_LINE_BYTES: usize = 4096;
/// What an entry of the log costs beyond its text.
const ENTRY_BYTES: usize = 128;
const MAX_PAGE: usize = 100;

/// By the tenant's id, oldest first.
#[derive(Default)]
pub struct Builds(Mutex<HashMap<String, Vec<Arc<Build>>>>);

pub(super) struct Build {
    pub stamp: BuildStamp,
    /// The size that was asked for.
    pub settings: TemplateSettings,
    progress: Mutex<Progress>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Waiting,
    Building,
    Ready,
    Error,
}

struct Progress {
    status: Status,
    changed_at: Instant,
    step: String,
    log: Vec<Entry>,
    partial_line: Vec<u8>,
    output_bytes: usize,
    failure: Option<String>,
}

#[derive(Serialize)]
struct Entry {
    timestamp: String,
    level: &'static str,
    step: String,
    message: String,
}

impl Builds {
    pub(super) fn add(
        &self,
        tenant: &Tenant,
        stamp: BuildStamp,
        settings: TemplateSettings,
    ) -> Result<(), Error> {
        let mut all = lock(&self.0);
        all.retain(|_, own| {
            own.retain(|build| {
                build.is_running() || lock(&build.progress).changed_at.elapsed() < IDLE_LIFE
            });
            !own.is_empty()
        });
        let own = all.entry(tenant.id.clone()).or_default();
        require_room(own)?;
        let mut surplus =
            own.iter().filter(|build| !build.is_running()).count().saturating_sub(MAX_IDLE);
        own.retain(|build| {
            build.is_running() || surplus.checked_sub(1).map(|left| surplus = left).is_none()
        });
        let progress = Progress {
            status: Status::Waiting,
            changed_at: Instant::now(),
            step: "base".into(),
            log: Vec::new(),
            partial_line: Vec::new(),
            output_bytes: 0,
            failure: None,
        };
        own.push(Build { stamp, settings, progress: progress.into() }.into());
        Ok(())
    }

    pub(super) fn start(&self, tenant: &Tenant, name: &str, id: &str) -> Result<Arc<Build>, Error> {
        let (build, all) = (self.find(tenant, name, id)?, lock(&self.0));
        all.get(&tenant.id).map_or(Ok(()), |own| require_room(own))?;
        let mut progress = lock(&build.progress);
        if progress.status != Status::Waiting {
            return Err(Code::InvalidRequest.because("the build has started already"));
        }
        progress.status = Status::Building;
        Ok(build.clone())
    }

    /// The error avoids the words "not found", on which Harbor would wait for the build to appear.
    fn find(&self, tenant: &Tenant, name: &str, id: &str) -> Result<Arc<Build>, Error> {
        let is_it = |build: &&Arc<Build>| build.stamp.id == id && build.stamp.name == name;
        let found = lock(&self.0).get(&tenant.id).and_then(|own| own.iter().find(is_it).cloned());
        found.ok_or_else(|| {
            Code::NotFound.because(
                "the daemon knows no such build; if it has restarted, start the build again",
            )
        })
    }
}

fn require_room(builds: &[Arc<Build>]) -> Result<(), Error> {
    if builds.iter().filter(|build| build.is_running()).count() < MAX_RUNNING {
        return Ok(());
    }
    Err(Code::QuotaExceeded.because(format!(
        "the tenant has the maximum number of concurrent template builds ({MAX_RUNNING}); wait for one"
    )))
}

impl Build {
    fn is_running(&self) -> bool {
        lock(&self.progress).status == Status::Building
    }

    /// Notes a title. `step` is what the SDKs know it by, if it starts another of their steps.
    pub fn announce(&self, step: Option<String>, title: String) {
        let mut progress = lock(&self.progress);
        progress.end_line();
        step.into_iter().for_each(|step| progress.step = step);
        progress.note("info", title);
    }

    pub fn add_output(&self, bytes: &[u8]) {
        let mut progress = lock(&self.progress);
        for part in
            bytes.split_inclusive(|byte| *byte == b'\n').flat_map(|it| it.chunks(MAX_LINE_BYTES))
        {
            progress.partial_line.extend(part);
            if part.ends_with(b"\n") || progress.partial_line.len() >= MAX_LINE_BYTES {
                progress.end_line();
            }
        }
    }

    pub fn finish(&self, outcome: Result<(), Error>) {
        let mut progress = lock(&self.progress);
        progress.end_line();
        progress.failure = outcome.err().map(|error| error.message);
        progress.failure.clone().into_iter().for_each(|message| progress.note("error", message));
        progress.status = if progress.failure.is_some() { Status::Error } else { Status::Ready };
        progress.changed_at = Instant::now();
    }
}

impl Progress {
    fn note(&mut self, level: &'static str, message: String) {
        self.log.push(Entry {
            timestamp: timestamp(SystemTime::now()),
            level,
            step: self.step.clone(),
            message,
        });
    }

    fn end_line(&mut self) {
        let line = std::mem::take(&mut self.partial_line);
        if !line.is_empty() && self.output_bytes < MAX_OUTPUT_BYTES {
            let line = escape(line.trim_ascii_end());
            self.output_bytes += line.len() + ENTRY_BYTES;
            self.note("info", line);
            if self.output_bytes >= MAX_OUTPUT_BYTES {
                self.note(
                    "warn",
                    "further output is left out; a failed step still shows its last lines".into(),
                );
            }
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Window {
    logs_offset: usize,
    limit: Option<usize>,
    level: Option<String>,
    /// A time, in milliseconds since 1970.
    cursor: Option<u64>,
    direction: Option<String>,
}

impl Window {
    fn of<'a>(&self, log: &'a [Entry]) -> Vec<&'a Entry> {
        let rank =
            |level: &str| ["debug", "info", "warn", "error"].iter().position(|it| *it == level);
        let cursor = self
            .cursor
            .map(|it| timestamp(SystemTime::UNIX_EPOCH + Duration::from_millis(it.min(1 << 47))));
        let mut entries = Vec::from_iter(
            log.iter().filter(|it| rank(it.level) >= self.level.as_deref().and_then(rank)),
        );
        if self.direction.as_deref() == Some("backward") {
            entries.retain(|entry| cursor.as_ref().is_none_or(|cursor| entry.timestamp <= *cursor));
            entries.reverse();
        } else {
            entries.retain(|entry| Some(&entry.timestamp) >= cursor.as_ref());
        }
        entries
            .into_iter()
            .skip(self.logs_offset)
            .take(self.limit.unwrap_or(MAX_PAGE).min(MAX_PAGE))
            .collect()
    }
}

pub async fn status(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path((name, id)): Path<(String, String)>,
    Query(window): Query<Window>,
) -> Result<Json<Value>, ApiError> {
    let mut status = json!({ "templateID": name, "buildID": id, "status": Status::Ready, "logs": [], "logEntries": [] });
    let build = match app.e2b.builds.find(&caller.tenant, &name, &id) {
        Ok(build) => build,
        // Of an older build, only its template is left.
        Err(_) if find_build(&app, &caller, &format!("{name}:{id}")).is_ok() => {
            return Ok(Json(status));
        }
        Err(error) => return Err(error.into()),
    };
    let progress = lock(&build.progress);
    let entries = window.of(&progress.log);
    status["logs"] = entries.iter().map(|entry| entry.message.as_str()).collect();
    (status["logEntries"], status["status"]) = (json!(entries), json!(progress.status));
    if let Some(message) = &progress.failure {
        status["reason"] = json!({ "message": message, "step": progress.step });
    }
    Ok(Json(status))
}

pub async fn logs(
    app: State<App>,
    caller: Extension<Caller>,
    names: Path<(String, String)>,
    window: Query<Window>,
) -> Result<Json<Value>, ApiError> {
    let Json(mut status) = status(app, caller, names, window).await?;
    Ok(Json(json!({ "logs": status["logEntries"].take() })))
}
