//! Sums a task's network traffic for each destination.

use hotcell_api::word;
use hotcell_evidence::{Event, Kind, Verdict};

use crate::rows::Rows;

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
    pub lookups: u64,
    pub connections: u64,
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
            row.lookups += u64::from(event.action == "lookup");
            row.connections += u64::from(event.action != "lookup" && event.action != "close");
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
}
