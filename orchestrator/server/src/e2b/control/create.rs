//! A new sandbox, from a template or a snapshot.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::extract::State;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::{Extension, Json};
use hotcell_api::{Code, Error, NetworkSpec, SandboxRequest, SandboxSpec, VolumeMount};
use hotcell_engine::{CreateSandbox, E2bOptions, ExpiryPause, MAX_IDEMPOTENCY_KEY_BYTES};
use hotcell_tenant::Caller;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::describe::handle;
use super::life::DEFAULT_TIMEOUT;
use super::{Egress, Others, milliseconds, repository, templates};
use crate::e2b::errors::unsupported;
use crate::e2b::notes::Notes;
use crate::extract::JsonBody;
use crate::{ApiError, App};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Wanted {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    volume_mounts: Option<Vec<VolumeMount>>,
    /// This is ignored, since every sandbox requires its access token.
    secure: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Serialize, Deserialize)]
struct AutoResume {
    enabled: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Network {
    allow_public_traffic: Option<bool>,
    mask_request_host: Option<String>,
    expose_localhost_ports: Option<bool>,
    #[serde(flatten)]
    egress: Egress,
    #[serde(flatten)]
    others: Others,
}

pub async fn create(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    JsonBody(wanted): JsonBody<Wanted>,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let key = headers.get("idempotency-key").map(idempotency_key).transpose()?;
    let _alone = match &key {
        Some(key) => Some(app.e2b.creations.lock(&format!("{} {key}", caller.tenant.name)).await),
        None => None,
    };
    let creation =
        key.map(|key| (key, app.engine.sandboxes.blind_hash(&serde_json::json!(wanted))));
    let id = match creation.as_ref().and_then(|creation| made_before(&app, &caller, creation)) {
        Some(id) => id?,
        None => start(&app, &caller, wanted, creation).await?,
    };
    app.engine.authorizer.require_trust_of(&caller, &id).await?;
    Ok((StatusCode::CREATED, Json(handle(&app, &caller, &id, &headers).await?)))
}

fn idempotency_key(header: &HeaderValue) -> Result<String, Error> {
    let key =
        header.to_str().ok().filter(|key| (1..=MAX_IDEMPOTENCY_KEY_BYTES).contains(&key.len()));
    key.map(Into::into).ok_or_else(|| {
        Code::InvalidRequest.because(format!(
            "an idempotency key has 1 to {MAX_IDEMPOTENCY_KEY_BYTES} ASCII characters"
        ))
    })
}

fn made_before(
    app: &App,
    caller: &Caller,
    (key, hash): &(String, String),
) -> Option<Result<String, Error>> {
    let originals = app.engine.sandboxes.all_active(&caller.tenant).into_iter();
    originals.filter(|it| it.sandbox.forked_from.is_none()).find_map(|it| {
        let (_, earlier) =
            Notes::of(&it.e2b_options)?.creation.filter(|(earlier, _)| earlier == key)?;
        Some((earlier == *hash).then_some(it.sandbox.sandbox).ok_or_else(|| {
            Code::Conflict.because("another request had this idempotency key; use a new one")
        }))
    })
}

async fn start(
    app: &App,
    caller: &Caller,
    wanted: Wanted,
    creation: Option<(String, String)>,
) -> Result<String, Error> {
    let mut network = wanted.network.unwrap_or_default();
    wanted.others.refuse("")?;
    network.others.refuse("network.")?;
    if network.expose_localhost_ports == Some(false) {
        return Err(unsupported("network.exposeLocalhostPorts set to false"));
    }
    if network.mask_request_host.as_deref().is_some_and(|it| it.parse::<HeaderValue>().is_err()) {
        return Err(Code::InvalidRequest.because("network.maskRequestHost must be a host name"));
    }
    network.egress.allow_internet_access =
        network.egress.allow_internet_access.or(wanted.allow_internet_access);
    let (allow, filters) = network.egress.translate(app, &caller.tenant)?;
    let (mut labels, timeout) =
        (wanted.metadata.unwrap_or_default(), wanted.timeout.unwrap_or(DEFAULT_TIMEOUT));
    let spec = repository::spec_of(app, caller, &mut labels).await?;
    let mut e2b_options = E2bOptions {
        pause_on_expiry: wanted.auto_pause.unwrap_or(false).then(|| ExpiryPause {
            keeps_processes: wanted.auto_pause_memory.unwrap_or(true),
            next_lifetime: Duration::from_secs(timeout.max(DEFAULT_TIMEOUT).into())
                .min(app.engine.host.config.sandboxes.max_lifetime),
        }),
        is_sampled: true,
        ..E2bOptions::default()
    };
    e2b_options.add_token_holder(caller);
    let notes = Notes {
        template: wanted.template.clone(),
        egress: network.egress.without_values(),
        has_public_ports: network.allow_public_traffic.unwrap_or(true),
        masked_host: network.mask_request_host,
        creation,
    };
    notes.put_in(&mut e2b_options);
    let template = templates::own_name(&wanted.template);
    let request = SandboxRequest {
        sandbox: SandboxSpec {
            template: Some(template.clone()),
            volumes: wanted.volume_mounts.unwrap_or_default(),
            vcpus: wanted.cpu_count,
            memory_mib: wanted.memory_mib,
            network: NetworkSpec { allow, ..NetworkSpec::default() },
            ..spec
        },
        lifetime_ms: Some(milliseconds(timeout)),
        labels,
        env: wanted.env_vars.unwrap_or_default(),
        resume_on_use: wanted.auto_resume.map(|resume| resume.enabled),
        ..SandboxRequest::default()
    };
    let order = CreateSandbox { request, e2b_options, filters, instance: None };
    let snapshot = match app.engine.templates.template(&caller.tenant, &template) {
        Ok(_) => None,
        Err(_) => app.engine.sandboxes.find_snapshot(&caller.tenant, &wanted.template).await?,
    };
    let sandbox = match snapshot {
        Some(snapshot) => app.engine.sandboxes.start_from_snapshot(caller, snapshot, order).await,
        None => app.engine.sandboxes.create_sandbox(&caller.tenant, order).await,
    };
    Ok(sandbox.map_err(|error| templates::reword(app, &caller.tenant, &template, error))?.sandbox)
}
