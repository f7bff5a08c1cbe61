//! `hotcell service`.

mod logs;

use anyhow::Result;
use hotcell_api::{
    RollbackRequest, SERVICE_LABEL, Sandbox, SandboxSpec, Scaling, Service, ServiceMode,
    ServiceRequest, ServiceRevision, StartIn,
};
use reqwest::Method;
use serde_json::json;

use super::{whole_mebibytes, whole_milliseconds};
use crate::arguments::{Deploy, ScalingFlags, ServiceCommand};
use crate::client::Client;
use crate::terminal::{count, note, print_json, print_line, print_list, short_time, step, word};

const SHOWN_INSTANCES: u32 = 50;

pub fn run(command: ServiceCommand, json: bool) -> Result<u8> {
    let client = &Client::connect()?;
    match command {
        ServiceCommand::Deploy(options) => {
            let request = options.request()?;
            let deploy =
                client.request(Method::PUT, &["services", &options.name], &[]).json(&request);
            let service = step("starting an instance", |_| client.exchange(deploy))?;
            print_deployed(client, &service, (request.replace_keys, !request.env.is_empty()), json)
        }
        ServiceCommand::Rollback { name, revision, replace_keys } => {
            let request = RollbackRequest { revision, replace_keys };
            let service = step("starting an instance", |_| {
                client.post(&["services", &name, "rollback"], &request)
            })?;
            print_deployed(client, &service, (replace_keys, false), json)
        }
        ServiceCommand::List => {
            list(client, &client.list(&["services"], &[], "services", u32::MAX)?, json)
        }
        ServiceCommand::Show { name } => show(client, &name, json),
        ServiceCommand::Logs { name, instance, follow } => {
            logs::print(client, &name, instance.as_deref(), follow, json)
        }
        ServiceCommand::Rm { name } => client.delete(&["services", &name]).map(|()| 0),
    }
}

impl Deploy {
    fn request(&self) -> Result<ServiceRequest> {
        Ok(ServiceRequest {
            sandbox: SandboxSpec {
                template: Some(self.template.as_ref().unwrap_or(&self.name).clone()),
                vcpus: self.machine.cpus,
                memory_mib: self.machine.memory.map(whole_mebibytes),
                volumes: self.volume.clone(),
                ..self.containment.spec()?
            },
            command: Some(self.command.clone()).filter(|it| !it.is_empty()),
            port: self.port,
            http2: self.http2,
            start_in: self.start_in,
            ready_timeout_ms: self.ready_timeout.map(whole_milliseconds),
            env: self.env.iter().cloned().collect(),
            labels: self.label.iter().cloned().collect(),
            scaling: self.scaling.scaling(),
            allow_secrets: self.snapshot_flags.allow_secrets,
            public: (self.public || self.private).then_some(self.public),
            new_token: self.new_token,
            replace_keys: self.scaling.replace_keys,
        })
    }
}

impl ScalingFlags {
    fn scaling(&self) -> Scaling {
        let (usual, min_instances) = (Scaling::default(), self.min.unwrap_or(0));
        let time = |flag: Option<_>, usual| flag.map_or(usual, whole_milliseconds);
        Scaling {
            mode: match self.key_header.as_ref().or(self.key_cookie.as_ref()) {
                Some(_) => ServiceMode::Key,
                None if self.per_request => ServiceMode::Request,
                None => ServiceMode::Shared,
            },
            key_header: self.key_header.clone(),
            key_cookie: self.key_cookie.clone(),
            min_instances,
            max_instances: self.max.unwrap_or(usual.max_instances.max(min_instances)),
            concurrency: self.concurrency.unwrap_or(usual.concurrency),
            idle_ms: time(self.idle, usual.idle_ms),
            max_keys: self.max_keys.unwrap_or(usual.max_keys),
            forget_after_ms: self.forget_after.map(whole_milliseconds),
            max_waiting: self.max_waiting.unwrap_or(usual.max_waiting),
            queue_timeout_ms: time(self.queue_timeout, usual.queue_timeout_ms),
            response_timeout_ms: time(self.response_timeout, usual.response_timeout_ms),
            pool: self.pool.unwrap_or(usual.pool),
        }
    }
}

fn url_of(client: &Client, service: &Service) -> String {
    client.visitor_url(&service.host, service.token.as_deref())
}

fn print_with_url(client: &Client, service: &Service) -> Result<u8> {
    let mut value = json!(service);
    value["url"] = url_of(client, service).into();
    print_json(&value).map(|()| 0)
}

fn print_deployed(
    client: &Client,
    service: &Service,
    (replaces_keys, has_variables): (bool, bool),
    json: bool,
) -> Result<u8> {
    if let [present, earlier @ ..] = &service.revisions[..] {
        note(format_args!(
            "{} serves revision {}, {}",
            service.name,
            present.revision,
            describe(present)
        ));
        let has_keys = |it: &ServiceRevision| it.scaling.mode == ServiceMode::Key;
        if has_keys(present) && earlier.first().is_some_and(has_keys) && !replaces_keys {
            note(
                "keys that have an instance keep it, on its revision; --replace-keys gives up their state",
            );
        }
        if has_variables && present.start_in != StartIn::Claim {
            note(
                "the service starts before its claim, so its variables reach only on_claim; see --start-in claim",
            );
        }
    }
    client.socket_hint().into_iter().for_each(note);
    if json {
        print_with_url(client, service)
    } else {
        print_line(url_of(client, service)).map(|()| 0)
    }
}

fn describe(ServiceRevision { scaling, .. }: &ServiceRevision) -> String {
    match (scaling.mode, &scaling.key_header, &scaling.key_cookie) {
        (_, Some(name), _) => format!("by the header {name}"),
        (_, _, Some(name)) => format!("by the cookie {name}"),
        (ServiceMode::Request, ..) => format!("by request, up to {}", scaling.max_instances),
        _ => format!(
            "shared, {} to {}",
            scaling.min_instances,
            count(scaling.max_instances as usize, "instance")
        ),
    }
}

fn list(client: &Client, services: &[Service], json: bool) -> Result<u8> {
    let titles = ["SERVICE", "REVISION", "MODE", "RUNNING", "PAUSED", "ACCESS", "URL"];
    print_list(services, json, titles, |service| {
        let present = service.revisions.first();
        [
            service.name.clone(),
            present.map(|it| it.revision.to_string()).unwrap_or_default(),
            present.map(describe).unwrap_or_default(),
            service.running_instances.to_string(),
            service.paused_instances.to_string(),
            if service.public { "public" } else { "private" }.into(),
            url_of(client, service),
        ]
    })
}

fn show(client: &Client, name: &str, json: bool) -> Result<u8> {
    let service: Service = client.get(&["services", name], &[])?;
    if json {
        return print_with_url(client, &service);
    }
    service
        .error
        .iter()
        .for_each(|error| note(format_args!("the last instance did not start: {error}")));
    list(client, std::slice::from_ref(&service), false)?;
    print_line("")?;
    let titles = ["REVISION", "DEPLOYED (UTC)", "TEMPLATE", "PORT", "STARTS IN", "COMMAND"];
    print_list(&service.revisions, false, titles, |it| {
        [
            it.copy_of.map_or(it.revision.to_string(), |earlier| {
                format!("{} (as {earlier})", it.revision)
            }),
            short_time(&it.created_at),
            it.template.clone(),
            it.port.to_string(),
            word(it.start_in),
            it.command.join(" "),
        ]
    })?;
    print_line("")?;
    let label = format!("{SERVICE_LABEL}={name}");
    let query = [("label", label.as_str()), ("ended", "false")];
    let mut instances: Vec<Sandbox> =
        client.list(&["sandboxes"], &query, "sandboxes", SHOWN_INSTANCES)?;
    instances.retain(|it| it.instance.is_some());
    print_list(
        &instances,
        false,
        ["INSTANCE", "STATE", "REVISION", "KEY HASH", "RESTARTS", "LAST FAILURE"],
        |it| {
            let (instance, health) = (it.instance.as_ref(), it.health.clone().unwrap_or_default());
            [
                it.sandbox.clone(),
                super::sandbox::state_of(it),
                instance.map(|it| it.revision.to_string()).unwrap_or_default(),
                instance
                    .and_then(|it| it.key_hash.as_ref())
                    .map_or("-".into(), |hash| format!("{hash:.12}")),
                health.restarts.to_string(),
                health.last_failure.map_or("-".into(), |failure| format!("{failure:.120}")),
            ]
        },
    )
}
