//! `hotcell template`.

mod build;
mod file;
mod import;
mod resources;
mod signing;

use std::io::{self, BufRead, BufReader, Write};

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use hotcell_api::{
    BuildEvent, NameRequest, TemplateRequest, TemplateSettings, TemplateStatus, from_base64,
};
use hotcell_protocol::escape;
use reqwest::Method;
use reqwest::blocking::Response;

use self::build::Order;
use self::signing::Signer;
use crate::arguments::{NewTemplate, TemplateCommand};
use crate::client::Client;
use crate::commands::whole_mebibytes;
use crate::terminal::{note, print_json, print_line, print_list};

impl NewTemplate {
    fn settings(&self) -> TemplateSettings {
        TemplateSettings {
            vcpus: self.machine.cpus,
            memory_mib: self.machine.memory.map(whole_mebibytes),
            user: self.user.clone(),
            directory: self.workdir.clone(),
            workspace: self.workspace.clone(),
            ..Default::default()
        }
    }
}

pub fn run(command: TemplateCommand, json: bool) -> Result<u8> {
    let template = match command {
        TemplateCommand::List => {
            return list(
                &Client::connect()?.list(&["templates"], &[], "templates", u32::MAX)?,
                json,
            );
        }
        TemplateCommand::Rm { template } => {
            return Client::connect()?.delete(&["templates", &template]).map(|()| 0);
        }
        TemplateCommand::Sign { template, key } => {
            let (signer, client) = (Signer::load(&key)?, Client::connect()?);
            let signed = signer.sign(
                &client,
                client.get::<TemplateStatus>(&["templates", &template], &[])?.digest,
            )?;
            return if json { print_json(&signed) } else { print_line(signer.public_key()) }
                .map(|()| 0);
        }
        TemplateCommand::Tag { name, template, pool } => {
            tag(&Client::connect()?, &name, template, pool)?
        }
        TemplateCommand::Import(options) => {
            hotcell_api::check_template_name(&options.name)?;
            let (signer, client) = (Signer::of(&options.template.sign)?, Client::connect()?);
            let events = submit(&client, &import::request(&client, &options)?)?;
            publish(&client, events, signer, &options.name, options.template.pool)?
        }
        TemplateCommand::Build(options) => {
            let (order, signer) = (Order::read(&options)?, Signer::of(&options.template.sign)?);
            let client = Client::connect()?;
            let events = submit(&client, &order.request(&client, &options)?)?;
            publish(&client, events, signer, &order.name, order.pool)?
        }
        TemplateCommand::Save { sandbox, name, pool, sign } => {
            hotcell_api::check_template_name(&name)?;
            let (signer, client) = (Signer::of(&sign)?, Client::connect()?);
            let request = client.request(Method::POST, &["sandboxes", &sandbox, "template"], &[]);
            publish(&client, client.send(request)?, signer, &name, pool)?
        }
    };
    if json { print_json(&template).map(|()| 0) } else { list(&[template], false) }
}

pub(super) fn build(client: &Client, request: &TemplateRequest) -> Result<TemplateStatus> {
    follow(submit(client, request)?)
}

fn submit(client: &Client, request: &TemplateRequest) -> Result<Response> {
    client.send(client.request(Method::POST, &["templates"], &[]).json(request))
}

fn publish(
    client: &Client,
    events: Response,
    signer: Option<Signer>,
    name: &str,
    pool: Option<u16>,
) -> Result<TemplateStatus> {
    let digest = follow(events)?.digest;
    signer.map(|signer| signer.sign(client, digest)).transpose()?;
    tag(client, name, digest.to_string(), pool).with_context(|| {
        format!("it is built, and `hotcell template tag {name} {digest}` names it")
    })
}

pub(super) fn tag(
    client: &Client,
    name: &str,
    template: String,
    pool: Option<u16>,
) -> Result<TemplateStatus> {
    client.exchange(
        client
            .request(Method::PUT, &["templates", name], &[])
            .json(&NameRequest { template, pool }),
    )
}

fn follow(events: Response) -> Result<TemplateStatus> {
    let mut id = None;
    for line in BufReader::new(events).lines().map_while(Result::ok) {
        match serde_json::from_str(&line).context("the daemon sent a malformed event")? {
            BuildEvent::Started { build } => {
                note(format_args!("build {build}"));
                id = Some(build);
            }
            BuildEvent::Stage { title, cached } => {
                note(format_args!("{title}{}", if cached { ": cached" } else { "" }))
            }
            BuildEvent::Output { data_base64 } => {
                io::stderr()
                    .write_all(as_lines(&from_base64("output", &data_base64)?).as_bytes())?;
            }
            BuildEvent::Finished { result } => return Ok(*result),
            BuildEvent::Failed { error } => {
                if let Some(id) = id {
                    note(format_args!(
                        "`hotcell policy suggest {id}` lists the hosts that the build asked for"
                    ));
                }
                bail!(error)
            }
            BuildEvent::Keepalive => {}
        }
    }
    bail!(
        "the daemon went away during the build; run it again, and the steps that ended are cached"
    )
}

fn list(templates: &[TemplateStatus], json: bool) -> Result<u8> {
    let titles = ["TEMPLATE", "VCPUS", "MEMORY", "READY", "POOL", "STORED", "SIGNED", "DIGEST"];
    print_list(templates, json, titles, |template| {
        [
            if template.has_name() { template.name.clone() } else { "-".into() },
            template.vcpus.to_string(),
            format!("{} MiB", template.memory_mib),
            if template.error.is_some() {
                "broken".into()
            } else {
                template.pool.ready.to_string()
            },
            format!("{} to {}", template.min_pool, template.max_pool),
            if template.built_in {
                "built in".into()
            } else {
                ByteSize(template.stored_bytes).to_string()
            },
            if template.signed_by.is_empty() { "no" } else { "yes" }.into(),
            template.digest.to_string(),
        ]
    })
}

/// Escapes a step's output, but for its tabs and the ends of its lines. apt ends lines with CRLF, and
/// a progress bar with CR.
fn as_lines(output: &[u8]) -> String {
    let lines = output
        .split(|&byte| byte == b'\n')
        .flat_map(|line| line.strip_suffix(b"\r").unwrap_or(line).split(|&byte| byte == b'\r'));
    let cells = |line: &[u8]| Vec::from_iter(line.split(|&byte| byte == b'\t').map(escape));
    Vec::from_iter(lines.map(|line| cells(line).join("\t"))).join("\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_steps_output_keeps_its_layout_and_controls_nothing() {
        let shown = super::as_lines(b"a\tb\r\n1%\r2%\n\x1b[2J");
        assert_eq!(shown, "a\tb\n1%\n2%\n\\x1b[2J");
    }
}
