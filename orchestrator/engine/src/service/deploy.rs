//! Changes to a service. A revision is recorded only once an instance of it answers, so a failed deploy
//! changes nothing.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hotcell_api::{
    Code, Error, OutputStream, Result, RollbackRequest, Scaling, Service, ServiceMode,
    ServiceRequest, ServiceRevision, StartIn, check_name, timestamp,
};
use hotcell_records::{Durability, Paging, REMOVALS, ServiceRecord, Table, new_id};
use hotcell_runtime::host::last_lines;
use hotcell_runtime::random_hex;
use hotcell_sync::blocking;
use hotcell_tenant::{Caller, Tenant};
use tokio::time::{sleep, timeout};

use super::revision::{Revision, check_request};
use super::{HOST_SEPARATOR, Services, label_of};
use crate::sandbox::InstanceHandle;

const MAX_SERVICES: u32 = 200;
const KEPT_REVISIONS: usize = 10;
/// What DNS allows between two dots.
const MAX_LABEL_BYTES: usize = 63;
/// The key of the instance that a deploy tries.
const TRIAL_KEY: &str = "hotcell-trial";
const PORT_POLL: Duration = Duration::from_millis(100);

fn check_service_name(tenant: &Tenant, name: &str) -> Result<()> {
    check_name("service", name)?;
    // `xn--` starts an international host name.
    if name.contains(HOST_SEPARATOR) || name.ends_with('-') || name == "xn" {
        return Err(Code::InvalidRequest.because(
            "a service's name has no \"--\", does not end with \"-\", and is not \"xn\"",
        ));
    }
    match label_of(tenant, name) {
        label if label.len() > MAX_LABEL_BYTES => Err(Code::LimitExceeded.because(format!(
            "the host name {label} passes DNS's limit of {MAX_LABEL_BYTES} characters; choose a shorter name"
        ))),
        _ => Ok(()),
    }
}

impl Services {
    /// Makes a new revision, and returns once it serves.
    pub async fn deploy(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        request: ServiceRequest,
    ) -> Result<Service> {
        caller.may_claim(request.sandbox.trust)?;
        check_service_name(&caller.tenant, name)?;
        check_request(&request)?;
        self.change(caller, name, |_, _| Ok((request, None))).await
    }

    /// Deploys an earlier revision again. Who may reach the service does not change.
    pub async fn roll_back(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        wanted: RollbackRequest,
    ) -> Result<Service> {
        self.find(&caller.tenant, name)?;
        self.change(caller, name, move |tenant, record| {
            let number = wanted.revision.or(record.revisions.get(1).map(|it| it.revision));
            let number = number
                .ok_or_else(|| Code::Conflict.because("the service has no earlier revision"))?;
            let Revision { about, request } = Revision::of(tenant, record, number)?;
            let request = ServiceRequest {
                public: None,
                new_token: false,
                replace_keys: wanted.replace_keys,
                ..request
            };
            Ok((request, Some(about)))
        })
        .await
    }

    /// `choose` returns the request, and the revision that it repeats.
    async fn change(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        choose: impl FnOnce(
            &Tenant,
            &ServiceRecord,
        ) -> Result<(ServiceRequest, Option<ServiceRevision>)>
        + Send
        + 'static,
    ) -> Result<Service> {
        let (services, actor, name) = (self.clone(), caller.clone(), name.to_owned());
        let changed = caller.tenant.run_detached(async move {
            let (tenant, _alone) = (&actor.tenant, services.lock(&actor.tenant, &name).await?);
            let record = services.record_to_change(&actor, &name).await?;
            let (request, earlier) = choose(tenant, &record)?;
            actor.may_claim(request.sandbox.trust)?;
            let revision = services.next_revision(tenant, &record, request, earlier).await?;
            services.try_and_save(&actor, record, revision).await?;
            let token = Some(services.find(tenant, &name)?.token());
            let service = services.service(tenant, &name).await?;
            Ok(Service { token: token.filter(|_| !service.public), ..service })
        });
        changed.await
    }

    async fn lock(&self, tenant: &Tenant, name: &str) -> Result<impl Sized + Send + use<>> {
        let label = label_of(tenant, name);
        let here = self.changing.lock(&label).await;
        Ok((here, self.launcher.replication.lock(&format!("service {label}")).await?))
    }

    /// Returns the service's record if the caller has its trust, or else a new one.
    async fn record_to_change(&self, caller: &Caller, name: &str) -> Result<ServiceRecord> {
        let tenant = &caller.tenant;
        if let Ok(record) = self.find(tenant, name).map(|it| it.record()) {
            record.revisions.iter().take(1).try_for_each(|it| caller.may_claim(it.policy.trust))?;
            return Ok((*record).clone());
        }
        let (all, is_there) =
            (Paging::new(None, Some(MAX_SERVICES))?, |it: &ServiceRecord| it.removed_at.is_none());
        if self.launcher.records.page(Some(&tenant.id), "", all, is_there).await?.0.len()
            >= MAX_SERVICES as usize
        {
            return Err(Code::LimitExceeded.because(format!(
                "a tenant can have at most {MAX_SERVICES} services; remove one"
            )));
        }
        Ok(ServiceRecord {
            id: new_id('v')?,
            tenant: tenant.id.clone(),
            name: name.into(),
            created_at: timestamp(SystemTime::now()),
            removed_at: None,
            public: false,
            token_salt: random_hex::<16>()?,
            keys_since: 0,
            revisions: Vec::new(),
            requests: Default::default(),
        })
    }

    async fn next_revision(
        &self,
        tenant: &Arc<Tenant>,
        record: &ServiceRecord,
        mut request: ServiceRequest,
        earlier: Option<ServiceRevision>,
    ) -> Result<Revision> {
        let present = record.revisions.first();
        // The state of a key must not pass to work of another trust or to other users, nor be out of reach.
        let key_source = |it: &Scaling| {
            (it.key_header.as_deref().map(str::to_ascii_lowercase), it.key_cookie.clone())
        };
        let drops_keys = |it: &&ServiceRevision| {
            it.scaling.mode == ServiceMode::Key
                && (key_source(&request.scaling) != key_source(&it.scaling)
                    || request.sandbox.trust != it.policy.trust)
        };
        if present.filter(drops_keys).is_some() && !request.replace_keys {
            return Err(Code::Conflict.because(
                "another mode, header, cookie or trust would lose the state of the service's keys; add --replace-keys to give that up",
            ));
        }
        let (plan, port) = self.launcher.plan(tenant, &request).await?;
        // A name can move to another template, and a revision must not.
        request.sandbox.template =
            Some(plan.own_template.map_or(plan.template.clone(), |it| it.to_string()));
        let about = ServiceRevision {
            revision: present.map_or(1, |it| it.revision + 1),
            created_at: timestamp(SystemTime::now()),
            copy_of: earlier.as_ref().map(|it| it.revision),
            template: earlier.map_or(plan.template, |it| it.template),
            template_digest: plan.template_digest,
            start_in: plan.settings.service_start().unwrap_or(StartIn::Clone),
            command: plan.settings.start.unwrap_or_default(),
            port,
            http2: request.http2,
            profile: plan.routing.profile,
            policy: plan.containment.policy,
            variables: request.env.keys().cloned().collect(),
            scaling: request.scaling.clone(),
        };
        Ok(Revision { about, request })
    }

    async fn try_and_save(
        &self,
        caller: &Caller,
        mut record: ServiceRecord,
        revision: Revision,
    ) -> Result<()> {
        let (tenant, launcher, Revision { about, request }) =
            (&caller.tenant, &self.launcher, &revision);
        let has_served = !record.revisions.is_empty();
        let refused = |error: Error| match error.code {
            Code::BuildFailed | Code::TemplateBroken => {
                Code::BuildFailed.because(match has_served {
                    true => format!(
                        "the new revision does not start, so the old one goes on serving: {error}"
                    ),
                    false => format!("the service does not start: {error}"),
                })
            }
            _ => error,
        };
        let trial = self.start_trial(tenant, &record, &revision).await.map_err(refused)?;
        let saved = async {
            let limit =
                request.ready_timeout_ms.map_or(Duration::from_mins(1), Duration::from_millis);
            self.await_port(&trial, limit).await.map_err(refused)?;
            // A key of lower trust may have the token, or may have made the service public.
            let gains_trust =
                record.revisions.first().is_some_and(|it| it.policy.trust < about.policy.trust);
            record.public = request.public.unwrap_or(record.public && !gains_trust);
            record.token_salt = if request.new_token || gains_trust {
                random_hex::<16>()?
            } else {
                record.token_salt.clone()
            };
            record.keys_since =
                if request.replace_keys { about.revision } else { record.keys_since };
            // The record was read before a rotation may have replaced the key.
            for sealed in record.requests.values_mut() {
                if let Ok(earlier) = tenant.unseal::<serde_json::Value>(sealed) {
                    *sealed = tenant.seal(&earlier)?;
                }
            }
            record.requests.insert(about.revision, tenant.seal(request)?);
            record.revisions.insert(0, about.clone());
            for old in record.revisions.split_off(record.revisions.len().min(KEPT_REVISIONS)) {
                record.requests.remove(&old.revision);
            }
            let detail = format!("{} revision {}", record.name, about.revision);
            self.write(caller, ("service.deploy", detail), record.clone(), !has_served).await
        };
        if let Err(error) = saved.await {
            trial.retire().await;
            let _ = launcher.sandboxes.forget_instances(tenant, vec![trial.id().into()]).await;
            return Err(error);
        }
        // It is taken in before the revision, so that the first requests find it.
        self.find(tenant, &record.name).inspect(|it| it.adopt(trial.clone())).ok();
        let reloaded = self.reload(&tenant.id, &record.id);
        let service = reloaded.and_then(|()| self.find(tenant, &record.name))?;
        if !has_served {
            service.adopt(trial);
        }
        service.tend();
        launcher.replication.publish_batch(&Table::Service.batch_of(&tenant.id)).await
    }

    /// Instances count against the quota until they have ended, so this waits for them as a request does.
    async fn start_trial(
        &self,
        tenant: &Arc<Tenant>,
        record: &ServiceRecord,
        revision: &Revision,
    ) -> Result<InstanceHandle> {
        let (scaling, began_at) = (&revision.about.scaling, Instant::now());
        let key = (scaling.mode == ServiceMode::Key).then_some(TRIAL_KEY);
        let limit = Duration::from_millis(scaling.queue_timeout_ms);
        loop {
            let tried_at = Instant::now();
            let started = self.launcher.start(tenant, (record, revision), (key, None)).await;
            if started.as_ref().is_err_and(|error| error.code == Code::QuotaExceeded)
                && let Ok(service) = self.find(tenant, &record.name)
                && let Some(left) = limit.checked_sub(began_at.elapsed())
                && timeout(left, service.makes_room(tried_at)).await == Ok(true)
            {
                continue;
            }
            return started;
        }
    }

    /// A template's own check need not be of the port that requests go to.
    async fn await_port(&self, trial: &InstanceHandle, limit: Duration) -> Result<()> {
        let started = Instant::now();
        let error = loop {
            match trial.connect().await {
                Ok(_) => return Ok(()),
                Err(error) if error.code == Code::PortClosed && started.elapsed() < limit => {
                    sleep(PORT_POLL).await
                }
                Err(error) => break error,
            }
        };
        let mut output = Vec::new();
        for run in self.launcher.sandboxes.service_runs(trial.tenant(), trial.id(), 1).await? {
            for stream in OutputStream::BOTH {
                output.extend(run.tail_of_log(stream, 0, 4096)?.0);
            }
        }
        Err(Code::BuildFailed.because(format!(
            "{error}; check --port. Its output ends:\n{}",
            last_lines(&output, 20)
        )))
    }

    async fn write(
        &self,
        caller: &Caller,
        (action, detail): (&'static str, String),
        record: ServiceRecord,
        is_new: bool,
    ) -> Result<()> {
        let actor = caller.clone();
        let written = self.launcher.records.write(Durability::PowerLoss, move |tables| {
            if is_new {
                tables.insert(&record.tenant, &record, &()).map(drop)
            } else {
                tables.update(&record)
            }?;
            actor.audit(tables, action, (&actor.tenant.id, &actor.tenant.name), &detail)
        });
        written.await
    }

    /// Removes a service with all its instances, their state and their output.
    pub async fn remove(self: &Arc<Self>, caller: &Caller, name: &str) -> Result<()> {
        self.find(&caller.tenant, name)?;
        let (services, actor, name) = (self.clone(), caller.clone(), name.to_owned());
        let removed = caller.tenant.run_detached(async move {
            let (tenant, _alone) = (&actor.tenant, services.lock(&actor.tenant, &name).await?);
            services.find(tenant, &name)?;
            let record = ServiceRecord {
                removed_at: Some(timestamp(SystemTime::now())),
                revisions: Vec::new(),
                requests: Default::default(),
                ..services.record_to_change(&actor, &name).await?
            };
            services.write(&actor, ("service.remove", name), record.clone(), false).await?;
            services.reload(&tenant.id, &record.id)?;
            services.sweep_service(tenant, &record).await?;
            // The write-ahead log still has its encrypted secrets.
            let (records, replication) =
                (services.launcher.records.clone(), &services.launcher.replication);
            blocking(move || records.read_now(|tables| tables.forget_deleted())).await?;
            replication.publish_batch(&Table::Service.batch_of(&tenant.id)).await?;
            replication.publish_batch(REMOVALS).await
        });
        removed.await
    }
}
