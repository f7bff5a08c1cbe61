//! `hotcell status`.

use std::time::Duration;

use anyhow::Result;
use hotcell_api::{Profile, Status};
use serde::Serialize;

use crate::client::Client;
use crate::terminal::{count, note, print_json, print_line};

pub fn run(json: bool) -> Result<u8> {
    let client = Client::connect()?;
    show(&client, &client.status(Duration::from_secs(30))?, json)
}

pub fn show(client: &Client, status: &Status, json: bool) -> Result<u8> {
    #[derive(Serialize)]
    struct Report<'a> {
        url: &'a str,
        #[serde(flatten)]
        status: &'a Status,
    }
    if json {
        return print_json(&Report { url: &client.url, status }).map(|()| 0);
    }
    let Status { version, firecracker, tenant, scope, .. } = status;
    let with = if firecracker.is_empty() {
        String::new()
    } else {
        format!(" with Firecracker {firecracker}")
    };
    print_line(format_args!("Hotcell {version}{with} at {}", client.url))?;
    print_line(format_args!("warm profiles: {}", profile_list(&status.profiles)))?;
    print_line(format_args!("you act in the tenant {tenant}, with the scope {}", scope.name()))?;
    if let Some(host) = &status.host {
        print_line(format_args!("it is the host {host} of a fleet"))?;
    }
    if status.emulated {
        print_line("emulated: slow, and no security boundary")?;
    }
    if status.draining {
        print_line("stopping: new work is refused")?;
    }
    for template in status.templates.iter().filter(|template| template.has_name()) {
        let (name, pool, vcpus) = (&template.name, template.pool, count(template.vcpus, "vCPU"));
        let (ready, target, memory) = (pool.ready, pool.target, template.memory_mib);
        print_line(format_args!(
            "template {name} ({vcpus}, {memory} MiB): {ready} of {target} guests ready"
        ))?;
        template.error.iter().for_each(note);
    }
    print_line(format_args!(
        "{}, {}",
        count(status.active_tasks, "active task"),
        count(status.active_sandboxes, "sandbox")
    ))?;
    Ok(0)
}

/// Formats profiles as `--profiles` takes them.
pub fn profile_list(profiles: &[Profile]) -> String {
    profiles.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}
