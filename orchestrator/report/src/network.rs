//! The network traffic for each destination, and the packages that were downloaded.

use std::collections::BTreeSet;

use bytesize::ByteSize;
use hotcell_api::{Package, VetResult, word};
use hotcell_evidence::{Event, Kind, Verdict};
use maud::{Markup, html};

use crate::page::{more, more_uncounted};
use crate::rows::{MAX_ROWS, Rows};
use crate::sanitise;

#[derive(Default)]
pub struct Network(pub Rows<Destination, Traffic>);

/// The field order makes denied destinations sort first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Destination {
    pub is_allowed: bool,
    pub host: String,
    pub verdict: String,
    pub port: Option<u16>,
}

#[derive(Default)]
pub struct Traffic {
    pub attempts: u64,
    pub sent: u64,
    pub received: u64,
    pub reason: String,
}

impl Network {
    pub fn record(&mut self, event: &Event) {
        let host = event.host.as_ref().or(event.address.as_ref());
        let Some(host) = host.filter(|_| event.kind != Kind::Secret) else { return };
        let destination = Destination {
            is_allowed: event.denial.is_none(),
            host: host.clone(),
            verdict: word(event.verdict.unwrap_or(Verdict::Allowed)),
            port: event.port,
        };
        self.0.update(destination, |row| {
            row.attempts += u64::from(event.verdict.is_some());
            row.sent = row.sent.saturating_add(event.sent.unwrap_or(0));
            row.received = row.received.saturating_add(event.received.unwrap_or(0));
            let reason = event
                .denial
                .as_ref()
                .map(|denial| &denial.rule)
                .or(event.rule.as_ref())
                .or(event.detail.as_ref());
            reason.inspect(|reason| row.reason.clone_from(reason));
        });
    }

    pub fn table(&self) -> Markup {
        html! {
            @if self.0.kept.is_empty() { p.dim { "No lookup and no connection." } } @else {
                table {
                    thead { tr { th { "Host" } th { "Port" } th { "Verdict" } th.number { "Times" } th.number { "Sent" } th.number { "Received" } th { "Rule" } } }
                    @for (Destination { is_allowed, host, verdict, port }, row) in &self.0.kept {
                        tr.bad[!is_allowed] {
                            td.text { (sanitise(host)) }
                            td { (port.map_or("lookup".into(), |port| port.to_string())) }
                            td { (verdict) }
                            td.number data-name="times" { (row.attempts) }
                            @for (name, bytes) in [("sent", row.sent), ("received", row.received)] {
                                td.number data-name=(name) { @if bytes > 0 { (ByteSize(bytes).to_string()) } }
                            }
                            td.text { (sanitise(&row.reason)) }
                        }
                    }
                }
                (more_uncounted(self.0.is_truncated))
            }
        }
    }
}

/// Those that the base did not download come first.
pub fn packages(all: &BTreeSet<Package>, vet: Option<&VetResult>) -> Markup {
    let new = vet.filter(|vet| vet.base.is_some()).map_or(&[][..], |vet| &vet.new_packages);
    let rows = new.iter().chain(all.iter().filter(|package| !new.contains(package)));
    html! {
        table {
            thead { tr { th { "Name" } th { "Version" } th { "Kind" } th { "From" } } }
            @for (index, package) in rows.enumerate().take(MAX_ROWS) {
                tr {
                    td.text { (hotcell_protocol::escape(package.name.as_bytes())) @if index < new.len() { " " b { "new" } } }
                    td.text { (sanitise(&package.version)) }
                    td { (package.ecosystem) }
                    td.text.dim { (sanitise(&package.url)) }
                }
            }
        }
        (more(all.len(), MAX_ROWS))
    }
}
