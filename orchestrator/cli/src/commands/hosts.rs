//! `hotcell host`.

use std::time::Duration;

use anyhow::{Result, ensure};
use hotcell_api::{DrainRequest, Host, HostKey, HostList, HostState, ReceiptKeys, RotateRequest};
use reqwest::Method;

use super::status::profile_list;
use crate::arguments::HostCommand;
use crate::client::Client;
use crate::terminal::{count, note, print_json, print_list, short_time, word};

const POLL: Duration = Duration::from_millis(500);

pub fn run(command: HostCommand, json: bool) -> Result<u8> {
    let client = Client::connect()?;
    let list = || -> Result<_> {
        let HostList { hosts } = client.get(&["hosts"], &[])?;
        ensure!(
            !hosts.is_empty(),
            "this daemon is in no fleet; `hotcell up --nats URL --s3 s3://BUCKET` joins one"
        );
        Ok(hosts)
    };
    let (name, undo, wait) = match command {
        HostCommand::List => return print_hosts(&list()?, json),
        HostCommand::Rotate { key } => return rotate(&client, key.into(), json),
        HostCommand::Expel { name } => {
            list()?;
            let host =
                client.exchange(client.request(Method::POST, &["hosts", &name, "expel"], &[]))?;
            note("the fleet has new keys; clients need new tokens for services and for E2B's API");
            return print_host(host, json);
        }
        HostCommand::Drain { name, undo, wait } => (name, undo, wait),
    };
    let own = list()?.into_iter().find(|host| host.is_this_host).map(|host| host.name);
    let name = name.or(own).unwrap_or_default();
    let mut host: Host = client.post(&["hosts", &name, "drain"], &DrainRequest { undo })?;
    let is_busy = |host: &Host| host.tasks + host.sandboxes > 0 || host.unpublished > 0;
    if !undo && is_busy(&host) {
        let (tasks, sandboxes) = (count(host.tasks, "task"), count(host.sandboxes, "sandbox"));
        note(format_args!("it takes no new work, and still holds {tasks} and {sandboxes}"));
    }
    while wait && is_busy(&host) {
        let state = word(host.state);
        ensure!(host.state == HostState::Draining, "the host is {state} now, and still holds work");
        std::thread::sleep(POLL);
        host = list()?.into_iter().find(|it| it.name == name).unwrap_or(host);
    }
    print_host(host, json)
}

fn rotate(client: &Client, key: HostKey, json: bool) -> Result<u8> {
    let keys: ReceiptKeys = client.post(&["rotations"], &RotateRequest { key })?;
    note(match key {
        HostKey::Receipts => {
            "a new key signs receipts; give `hotcell receipt --public-key` to all who verify them"
        }
        HostKey::Secrets => "a new key encrypts secrets; take a new backup",
        HostKey::Tokens => {
            "the old tokens are void; the next deploy of a service shows its new one"
        }
    });
    if json { print_json(&keys).map(|()| 0) } else { Ok(0) }
}

fn print_host(host: Host, json: bool) -> Result<u8> {
    if json { print_json(&host).map(|()| 0) } else { print_hosts(&[host], false) }
}

fn print_hosts(hosts: &[Host], json: bool) -> Result<u8> {
    let titles = [
        "HOST",
        "STATE",
        "TASKS",
        "SANDBOXES",
        "UNPUBLISHED",
        "PROFILES",
        "ADDRESS",
        "VERSION",
        "HEARD (UTC)",
    ];
    print_list(hosts, json, titles, |host| {
        [
            format!("{}{}", host.name, if host.is_this_host { " (this)" } else { "" }),
            word(host.state),
            host.tasks.to_string(),
            host.sandboxes.to_string(),
            host.unpublished.to_string(),
            profile_list(&host.profiles),
            host.address.clone(),
            host.version.clone(),
            short_time(&host.heard_at),
        ]
    })
}
