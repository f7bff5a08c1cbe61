//! Turns a request for a service into plans, and starts instances from them.

use std::sync::Arc;

use hotcell_api::{
    Code, Error, Instance, KEY_VARIABLE, Ready, Result, SERVICE_LABEL, SandboxRequest, Scaling,
    ServiceMode, ServiceRequest, ServiceRevision, StartIn, TemplateSettings, check_labels,
    check_port,
};
use hotcell_guests::{GuestServices, HostResources, Plan, Planner, PoolHold, Pools, SettingsExt};
use hotcell_home::config::Config;
use hotcell_records::{Records, ServiceRecord};
use hotcell_tenant::{Lifecycle, Tenant};

use crate::replication::Replication;
use crate::sandbox::{InstanceHandle, Sandboxes};

const MAX_REQUEST_BYTES: usize = 192 << 10;
/// This many ended instances of a service are kept, for their output.
pub const KEPT_INSTANCES: u32 = 20;
const DAY_MS: u64 = 24 * 3_600_000;
const USUAL_READY_TIMEOUT_MS: u64 = 60_000;

/// What services need to start and to end their instances.
pub struct Launcher {
    pub config: Arc<Config>,
    planner: Arc<Planner>,
    pub pools: Arc<Pools>,
    pub records: Records,
    pub lifecycle: Lifecycle,
    pub sandboxes: Arc<Sandboxes>,
    pub replication: Arc<dyn Replication>,
}

/// A revision, with the request that it was made from.
pub struct Revision {
    pub about: ServiceRevision,
    pub request: ServiceRequest,
}

impl Revision {
    pub fn of(tenant: &Tenant, record: &ServiceRecord, number: u32) -> Result<Self> {
        let about = record.revisions.iter().find(|it| it.revision == number);
        let (about, sealed) = about.zip(record.requests.get(&number)).ok_or_else(|| {
            Error::absent(
                "revision",
                &number.to_string(),
                &format!("hotcell service show {}", record.name),
            )
        })?;
        Ok(Self { about: about.clone(), request: tenant.unseal(sealed)? })
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Code::InvalidRequest.because(message)
}

pub fn check_request(request: &ServiceRequest) -> Result<()> {
    let spec = &request.sandbox;
    if spec.base.is_some() || spec.git_dir.is_some() || !spec.caches.is_empty() {
        return Err(invalid(
            "a service has no repository and no caches; build its files into its template",
        ));
    } else if spec.volumes.iter().any(|volume| !volume.read_only) {
        return Err(invalid(
            "a volume has one writer, and a service many instances; mount it as NAME:PATH:ro",
        ));
    } else if serde_json::to_vec(request)?.len() > MAX_REQUEST_BYTES {
        return Err(
            Code::LimitExceeded.because("a service's settings, variables and secrets pass 192 KiB")
        );
    }
    check_labels(&request.labels)?;
    check_scaling(&request.scaling)
}

fn check_scaling(scaling: &Scaling) -> Result<()> {
    let names = Vec::from_iter(scaling.key_header.iter().chain(&scaling.key_cookie));
    let is_token = |name: &&String| {
        let is_allowed =
            |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
        (1..=128).contains(&name.len()) && name.bytes().all(is_allowed)
    };
    if names.len() != usize::from(scaling.mode == ServiceMode::Key) || !names.iter().all(is_token) {
        return Err(invalid(
            "the mode key, and no other, takes the name of one header or of one cookie",
        ));
    } else if scaling.mode != ServiceMode::Key && scaling.forget_after_ms.is_some() {
        return Err(invalid("only the mode key has state to forget"));
    } else if scaling.mode == ServiceMode::Key && scaling.min_instances > 0 {
        return Err(invalid("the mode key has an instance for each key; use pool for warm guests"));
    }
    let most = u64::from(scaling.max_instances);
    let limits = [
        ("max_instances", most, 1..=1000),
        ("min_instances", scaling.min_instances.into(), 0..=most),
        ("concurrency", scaling.concurrency.into(), 1..=512),
        ("idle_ms", scaling.idle_ms, 1000..=30 * DAY_MS),
        ("max_keys", scaling.max_keys.into(), 1..=100_000),
        ("forget_after_ms", scaling.forget_after_ms.unwrap_or(1000), 1000..=3650 * DAY_MS),
        ("max_waiting", scaling.max_waiting.into(), 1..=2048),
        ("queue_timeout_ms", scaling.queue_timeout_ms, 1..=3_600_000),
        ("response_timeout_ms", scaling.response_timeout_ms, 1..=DAY_MS),
        ("pool", scaling.pool.into(), 0..=256),
    ];
    match limits.into_iter().find(|(_, value, range)| !range.contains(value)) {
        Some((name, _, range)) => Err(Code::LimitExceeded.because(format!(
            "{name} must be from {} to {}",
            range.start(),
            range.end()
        ))),
        None => Ok(()),
    }
}

/// Puts the service that `request` asks for into the template's settings, and returns its port.
fn choose_service(request: &ServiceRequest, settings: &mut TemplateSettings) -> Result<u16> {
    let (image, spec) = (settings.image_service.clone().unwrap_or_default(), &request.sandbox);
    let of_template = settings.ready.as_ref().and_then(|ready| ready.port);
    let port =
        match (request.port.or(of_template), &Vec::from_iter(image.ports.iter().copied())[..]) {
            (Some(port), _) | (None, &[port]) => port,
            (None, []) => return Err(invalid("the template names no port; give --port")),
            (None, ports) => {
                return Err(invalid(format!(
                    "the image exposes the ports {ports:?}; choose one with --port"
                )));
            }
        };
    check_port(port)?;
    if request.command.is_some() || settings.start.is_none() {
        let entrypoint = if settings.start.is_none() { image.entrypoint } else { Vec::new() };
        let start = [entrypoint, request.command.clone().unwrap_or(image.cmd)].concat();
        if start.is_empty() {
            return Err(invalid(
                "the template has no start, ENTRYPOINT or CMD; give a command after --",
            ));
        }
        let needs_claim = !request.env.is_empty()
            || !spec.secrets.is_empty()
            || !spec.volumes.is_empty()
            || spec.network != Default::default();
        // The image's check is of the program that listens on the image's port.
        let health = image.health.filter(|_| image.ports.is_empty() || image.ports.contains(&port));
        let command = health.as_ref().and_then(|health| health.command.clone());
        let timeout_ms =
            Some(USUAL_READY_TIMEOUT_MS.saturating_add(image.start_period_ms).min(30 * 60_000));
        settings.start_in = Some(if needs_claim { StartIn::Claim } else { StartIn::Clone });
        settings.ready = Some(Ready { port: Some(port), command, timeout_ms });
        (settings.start, settings.health) = (Some(start), health);
    }
    settings.start_in = request.start_in.or(settings.start_in);
    if let Some(ready) = &mut settings.ready {
        ready.timeout_ms = request.ready_timeout_ms.or(ready.timeout_ms);
    }
    Ok(port)
}

impl Launcher {
    pub fn new(
        host: &HostResources,
        below: &GuestServices,
        sandboxes: &Arc<Sandboxes>,
        replication: &Arc<dyn Replication>,
    ) -> Arc<Self> {
        Arc::new(Self {
            config: host.config.clone(),
            planner: below.planner.clone(),
            pools: below.pools.clone(),
            records: host.records.clone(),
            lifecycle: host.lifecycle.clone(),
            sandboxes: sandboxes.clone(),
            replication: replication.clone(),
        })
    }

    /// Plans a guest, and also returns its port. Each instance is planned anew, so that it is within
    /// the tenant's present limits and has its volumes' present files.
    pub async fn plan(
        &self,
        tenant: &Arc<Tenant>,
        request: &ServiceRequest,
    ) -> Result<(Plan, u16)> {
        let mut plan = self.planner.plan(tenant, &request.sandbox, None).await?;
        let port = choose_service(request, &mut plan.settings)?;
        plan.settings.check(&self.config.tasks)?;
        Ok((plan, port))
    }

    pub async fn hold_pool(
        &self,
        tenant: &Arc<Tenant>,
        request: &ServiceRequest,
    ) -> Result<PoolHold> {
        let (plan, _) = self.plan(tenant, request).await?;
        self.pools.hold(tenant, &plan, request.scaling.pool as usize).await
    }

    /// Starts an instance. `key` is the value of its key, and its hash. Do not cancel this future.
    pub async fn start(
        &self,
        tenant: &Arc<Tenant>,
        (service, Revision { about, request }): (&ServiceRecord, &Revision),
        (key, key_hash): (Option<&str>, Option<String>),
    ) -> Result<InstanceHandle> {
        let (plan, port) = self.plan(tenant, request).await?;
        let plan = if plan.own_template.is_some() {
            Plan { template: about.template.clone(), ..plan }
        } else {
            plan
        };
        let (mut labels, mut env, scaling) =
            (request.labels.clone(), request.env.clone(), &request.scaling);
        labels.insert(SERVICE_LABEL.into(), service.name.clone());
        env.extend(key.map(|key| (KEY_VARIABLE.into(), key.into())));
        let sandbox = SandboxRequest {
            labels,
            env,
            pause_after_idle_ms: key_hash.as_ref().map(|_| scaling.idle_ms),
            resume_on_use: Some(true),
            allow_secrets: request.allow_secrets,
            ..SandboxRequest::default()
        };
        let instance = Instance {
            service: service.name.clone(),
            service_id: service.id.clone(),
            revision: about.revision,
            forget_after_ms: scaling.forget_after_ms,
            key_hash,
            port,
            http2: request.http2,
        };
        self.sandboxes.start_instance(tenant, (plan, sandbox), instance).await
    }

    /// Ends an instance, and deletes the ended ones of its service but the last few.
    pub async fn retire(&self, instance: &InstanceHandle) {
        instance.retire().await;
        self.prune(instance.tenant(), &instance.about.service_id, KEPT_INSTANCES).await;
    }

    pub async fn prune(&self, tenant: &Arc<Tenant>, service: &str, kept: u32) {
        let service = service.to_owned();
        let pruned = async {
            let spent = self
                .records
                .look_up(&tenant.id, move |it| it.spent_instances(&service, kept).map(Some));
            self.sandboxes.forget_instances(tenant, spent.await?.unwrap_or_default()).await
        };
        if let Err(error) = pruned.await {
            tracing::warn!(tenant = tenant.name, %error, "cannot delete the ended instances of a service");
        }
    }
}

#[cfg(test)]
mod tests {
    use hotcell_api::{Health, ImageService};

    use super::*;

    #[test]
    fn the_image_supplies_what_neither_the_request_nor_the_template_says() {
        let words = |text: &str| Vec::from_iter(text.split(' ').map(String::from));
        let health = Some(Health { command: Some(words("check")), ..Health::default() });
        let image = ImageService {
            entrypoint: words("init --"),
            cmd: words("serve"),
            ports: [80].into(),
            health,
            start_period_ms: 5000,
        };
        let of_image = TemplateSettings { image_service: Some(image), ..Default::default() };
        let choose = |request: &ServiceRequest, settings: &TemplateSettings| {
            let mut settings = settings.clone();
            choose_service(request, &mut settings).map(|port| (port, settings))
        };

        let (port, plain) = choose(&ServiceRequest::default(), &of_image).unwrap();
        assert_eq!((port, plain.service_start()), (80, Some(StartIn::Clone)));
        assert_eq!(plain.start, Some(words("init -- serve")));
        assert_eq!(
            plain.ready,
            Some(Ready { port: Some(80), command: Some(words("check")), timeout_ms: Some(65_000) })
        );

        let env = [("A".into(), "b".into())].into();
        let request = ServiceRequest {
            command: Some(words("other")),
            port: Some(81),
            env,
            ..Default::default()
        };
        let (port, own) = choose(&request, &of_image).unwrap();
        assert_eq!(
            (port, own.service_start(), own.start, own.health),
            (81, Some(StartIn::Claim), Some(words("init -- other")), None)
        );

        let request = ServiceRequest { command: None, port: None, ..request };
        assert_eq!(choose(&request, &plain).unwrap(), (80, plain));
        assert!(
            choose(&request, &TemplateSettings::default()).unwrap_err().message.contains("--port")
        );
    }
}
