//! `hotcell sandbox`: the commands that act on a sandbox as a whole.

mod copy_in;
mod copy_out;
pub(super) mod exec;
pub(super) mod files;
mod ports;
mod sync;

use anyhow::Result;
use hotcell_api::{
    ForkRequest, Forks, NetworkUpdate, ResumeRequest, Sandbox, SandboxRequest, SandboxUpdate,
    SaveRequest,
};
use reqwest::Method;
use serde_json::json;

use self::files::GuestPath;
use super::input::Input;
use super::{results, whole_milliseconds};
use crate::FAILED;
use crate::arguments::{Create, Rules, SandboxCommand, SnapshotFlags};
use crate::client::Client;
use crate::terminal::{labels_text, note, print_json, print_line, print_list, short_time, word};

pub fn run(command: SandboxCommand, json: bool) -> Result<u8> {
    use SandboxCommand::*;
    let client = &Client::connect()?;
    let act = |id: &str, action| show(client.post(&["sandboxes", id, action], &json!({}))?, json);
    let update = |id: &str, update: SandboxUpdate| {
        show(
            client
                .exchange(client.request(Method::PATCH, &["sandboxes", id], &[]).json(&update))?,
            json,
        )
    };
    match command {
        Create(options) => create(client, &options, json),
        Exec { sandbox, background, process } => {
            exec::run(client, &sandbox, &process, background, json)
        }
        Shell { sandbox, user } => exec::shell(client, &sandbox, user.user),
        Ps { sandbox, all, shown } => exec::list(client, &sandbox, all, shown.limit, json),
        Attach(options) => exec::attach(client, &options, json),
        Logs { sandbox, command } => exec::logs(client, &sandbox, &command, json),
        Kill { sandbox, command, signal } => exec::kill(client, &sandbox, &command, &signal),
        Cp { from, to, user } => files::copy(client, &from, &to, &user, json),
        Ls { place, user } => files::list(&GuestPath::of(client, &place, &user), json),
        Mv { from, to, user } => files::rename(&GuestPath::of(client, &from, &user), &to, json),
        Watch { place, user } => files::watch(&GuestPath::of(client, &place, &user), json),
        Diff { sandbox, since, form } => results::diff(&sandbox, since, &form, json),
        Sync { sandbox, tree, markers } => sync::run(client, &sandbox, tree, markers, json),
        Publish { sandbox } => publish(client, &sandbox, json),
        Reset { sandbox } => act(&sandbox, "reset"),
        Pause { sandbox, snapshot_flags } => {
            show(client.post(&["sandboxes", &sandbox, "pause"], &save(&snapshot_flags))?, json)
        }
        Network { sandbox, rules, none } => network(client, &sandbox, &rules, none, json),
        Resume { sandbox, cold } => {
            show(client.post(&["sandboxes", &sandbox, "resume"], &ResumeRequest { cold })?, json)
        }
        Fork { sandbox, count, checkpoint, lifetime, label, snapshot_flags } => {
            let (lifetime_ms, labels) =
                (lifetime.map(whole_milliseconds), label.into_iter().collect());
            fork(
                client,
                &sandbox,
                &ForkRequest {
                    count: Some(count),
                    checkpoint,
                    lifetime_ms,
                    labels,
                    allow_secrets: snapshot_flags.allow_secrets,
                    ..Default::default()
                },
                json,
            )
        }
        Checkpoint { sandbox, name: Some(name), remove: true, .. } => {
            client.delete(&["sandboxes", &sandbox, "checkpoints", &name]).map(|()| 0)
        }
        Checkpoint { sandbox, name, snapshot_flags, .. } => {
            checkpoint(client, &sandbox, name.as_deref(), &snapshot_flags, json)
        }
        Rollback { sandbox, checkpoint } => show(
            client.post(
                &["sandboxes", &sandbox, "checkpoints", &checkpoint, "rollback"],
                &json!({}),
            )?,
            json,
        ),
        Expose(options) => ports::expose(client, &options, json),
        Stop { sandbox } => act(&sandbox, "stop"),
        Show { sandbox } => show(client.get(&["sandboxes", &sandbox], &[])?, json),
        Extend { sandbox, lifetime } => update(
            &sandbox,
            SandboxUpdate { lifetime_ms: Some(whole_milliseconds(lifetime)), ..Default::default() },
        ),
        Label { sandbox, labels, remove } => {
            let set = labels.into_iter().map(|(name, value)| (name, Some(value)));
            let labels = remove.into_iter().map(|name| (name, None)).chain(set).collect();
            update(&sandbox, SandboxUpdate { labels, lifetime_ms: None })
        }
        List { all, label, limit } => {
            let labels = label.iter().map(|label| ("label", label.as_str()));
            let query: Vec<_> = labels.chain((!all).then_some(("ended", "false"))).collect();
            print_sandboxes(&client.list(&["sandboxes"], &query, "sandboxes", limit)?, json)
        }
        Rm { sandboxes, force } => {
            let query = Vec::from_iter(force.then_some(("force", "true")));
            let remove =
                |id| client.send(client.request(Method::DELETE, &["sandboxes", id], &query));
            let failures = sandboxes.iter().filter_map(|id| remove(id.as_str()).err());
            Ok(if failures.map(|error| note(format_args!("{error:#}"))).count() > 0 {
                FAILED
            } else {
                0
            })
        }
    }
}

fn publish(client: &Client, id: &str, json: bool) -> Result<u8> {
    let list: hotcell_api::CacheList = client.post(&["sandboxes", id, "caches"], &json!({}))?;
    for cache in &list.caches {
        let outcome = if cache.published { "published" } else { "unchanged" };
        note(format_args!("the cache {} is {outcome}", cache.path));
    }
    if list.caches.is_empty() {
        note("the sandbox has no caches; `sandbox create --cache PATH` gives it one");
    }
    json.then(|| print_json(&list)).transpose().map(|_| 0)
}

impl Create {
    pub(super) fn request(&self, input: &Input) -> SandboxRequest {
        SandboxRequest {
            sandbox: input.spec.clone(),
            lifetime_ms: self.lifetime.map(whole_milliseconds),
            labels: self.label.iter().cloned().collect(),
            env: self.env.iter().cloned().collect(),
            pause_after_idle_ms: self.pause_after_idle.map(whole_milliseconds),
            resume_on_use: self.resume_on_use,
            allow_secrets: self.snapshot_flags.allow_secrets,
        }
    }
}

fn create(client: &Client, options: &Create, json: bool) -> Result<u8> {
    let input = Input::read(client, &options.workspace)?;
    let request = options.request(&input);
    let sandbox: Sandbox = input.with_upload(client, || client.post(&["sandboxes"], &request))?;
    if json { print_json(&sandbox) } else { print_line(&sandbox.sandbox) }.map(|()| 0)
}

fn fork(client: &Client, id: &str, request: &ForkRequest, json: bool) -> Result<u8> {
    let Forks { sandboxes } = client.post(&["sandboxes", id, "fork"], request)?;
    if json {
        print_json(&sandboxes)
    } else {
        sandboxes.iter().try_for_each(|fork| print_line(&fork.sandbox))
    }
    .map(|()| 0)
}

fn network(client: &Client, id: &str, rules: &Rules, closes: bool, json: bool) -> Result<u8> {
    let wanted = rules.read()?;
    let mut sandbox: Sandbox = client.get(&["sandboxes", id], &[])?;
    if closes || rules.policy.is_some() || !rules.allow.is_empty() {
        let mut update = NetworkUpdate { allow: wanted.allow };
        for broker in &wanted.brokers {
            anyhow::ensure!(
                sandbox.policy.network.brokers.contains(broker),
                "a sandbox keeps the brokers that it was made with; leave the others out"
            );
            update.allow.extend(broker.rule());
        }
        sandbox = client.exchange(
            client.request(Method::PUT, &["sandboxes", id, "network"], &[]).json(&update),
        )?;
    }
    match &sandbox.policy.network {
        network if json => print_json(network),
        network if network.allow.is_empty() => print_line("no network"),
        network => network.allow.iter().try_for_each(print_line),
    }
    .map(|()| 0)
}

fn save(snapshot_flags: &SnapshotFlags) -> SaveRequest {
    SaveRequest { allow_secrets: snapshot_flags.allow_secrets, ..Default::default() }
}

fn checkpoint(
    client: &Client,
    id: &str,
    name: Option<&str>,
    snapshot_flags: &SnapshotFlags,
    json: bool,
) -> Result<u8> {
    let sandbox: Sandbox = match name {
        Some(name) => client.exchange(
            client
                .request(Method::PUT, &["sandboxes", id, "checkpoints", name], &[])
                .json(&save(snapshot_flags)),
        )?,
        None => client.get(&["sandboxes", id], &[])?,
    };
    print_list(&sandbox.checkpoints, json, ["CHECKPOINT", "CREATED (UTC)", "SIZE"], |entry| {
        [
            entry.name.clone(),
            short_time(&entry.created_at),
            bytesize::ByteSize(entry.bytes).to_string(),
        ]
    })
}

fn show(sandbox: Sandbox, json: bool) -> Result<u8> {
    if json {
        return print_json(&sandbox).map(|()| 0);
    }
    sandbox.error.iter().for_each(note);
    sandbox.notices.iter().for_each(note);
    if let Some(hotcell_api::ServiceHealth { restarts, last_failure: Some(failure), .. }) =
        &sandbox.health
    {
        note(format_args!("its service has failed {restarts} times; the last time, {failure}"));
    }
    print_sandboxes(&[sandbox], false)
}

pub fn state_of(sandbox: &Sandbox) -> String {
    match sandbox.health.as_ref().map(|health| health.state) {
        Some(hotcell_api::HealthState::Restarting) => {
            format!("{}, service restarting", word(sandbox.state))
        }
        _ => sandbox.end_reason.map_or(word(sandbox.state), word),
    }
}

fn print_sandboxes(sandboxes: &[Sandbox], json: bool) -> Result<u8> {
    print_list(
        sandboxes,
        json,
        ["SANDBOX", "STATE", "CREATED (UTC)", "ENDS (UTC)", "DIFFS", "LABELS"],
        |sandbox| {
            [
                sandbox.sandbox.clone(),
                state_of(sandbox),
                short_time(&sandbox.created_at),
                if sandbox.paused_at.is_some()
                    || (sandbox.instance.is_some() && sandbox.ended_at.is_none())
                {
                    "-".into()
                } else {
                    short_time(sandbox.ended_at.as_ref().unwrap_or(&sandbox.expires_at))
                },
                sandbox.last_diff.unwrap_or(0).to_string(),
                labels_text(&sandbox.labels),
            ]
        },
    )
}
