//! The rules for new hosts and uploads.

use std::collections::BTreeSet;

use hotcell_api::{DenialKind, Package, Rule};
use hotcell_evidence::{Event, Kind, Verdict};

use crate::collector::Collector;
use crate::paths::shown;
use crate::processes::{Index, Process, Processes};
use crate::rules::{INSTALL_SCRIPT, NEW_HOST, UPLOAD};
use crate::{Context, packages};

/// A connection that the proxy cannot read is an upload if it sends this much, and more than it gets.
const OPAQUE_UPLOAD_BYTES: u64 = 32 << 10;
/// No package has a name this long. A signed link does have such a query, but it follows a redirect.
const LONGEST_USUAL_PART: usize = 200;
const MAX_PACKAGES: usize = 20_000;
const MAX_REDIRECTS: usize = 1000;
const INSTALL_COMMANDS: [&str; 9] =
    ["add", "ci", "download", "i", "install", "rebuild", "sync", "update", "wheel"];

pub struct Network<'a> {
    pub wildcard_hosts: Collector<'a>,
    pub packages: BTreeSet<Package>,
    /// The hosts of download-only rules, whose requests the proxy has judged one by one.
    inspected: BTreeSet<String>,
    /// The lengths of the targets of redirects that no request has followed yet.
    redirects: Vec<usize>,
}

impl<'a> Network<'a> {
    pub fn new(processes: &'a Processes) -> Self {
        let (packages, inspected, redirects) = Default::default();
        Self { wildcard_hosts: Collector::new(processes), packages, inspected, redirects }
    }

    pub fn check(&mut self, context: &Context<'_>, event: &Event, found: &mut Collector<'_>) {
        let host = event.host.as_deref().or(event.address.as_deref());
        let url = event.url.as_deref().unwrap_or_default();
        let request =
            |outcome| format!("{} {url}{outcome}", event.method.as_deref().unwrap_or_default());
        match (event.kind, &*event.action, host) {
            (Kind::Denied, "upload", Some(host)) if !is_npm_audit(event, url) => {
                found.add_event(UPLOAD, host, Some(&request(" was refused")), event);
            }
            (Kind::Denied, "upload", _) => {}
            (Kind::Denied, ..) => {
                let denial = event.denial.as_ref().filter(|it| it.kind == DenialKind::Connection);
                if let Some(denial) =
                    denial.filter(|_| event.detail.as_deref() != Some(Event::REVOKED))
                {
                    found.add_event(
                        NEW_HOST,
                        host.unwrap_or(&denial.subject),
                        Some(&denial.rule),
                        event,
                    );
                }
            }
            (Kind::Network, "upload", Some(host)) if !is_npm_audit(event, url) => {
                found.add_event(UPLOAD, host, Some(&request("")), event);
            }
            (Kind::Network, "download", Some(host)) => {
                if self.carries_data(url) {
                    found.add_event(UPLOAD, host, Some(&request("")), event);
                }
                let target = event.detail.as_ref().and_then(|it| it.strip_prefix(Event::REDIRECT));
                let length = target.and_then(|it| it.parse::<usize>().ok());
                if self.redirects.len() < MAX_REDIRECTS {
                    self.redirects.extend(length.filter(|&it| it > LONGEST_USUAL_PART));
                }
                if matches!(event.status, Some(200..400)) && self.packages.len() < MAX_PACKAGES {
                    self.packages.extend(packages::named_by(url));
                }
            }
            (Kind::Network, "close", Some(host)) => {
                let (sent, received) = (event.sent.unwrap_or(0), event.received.unwrap_or(0));
                if sent >= OPAQUE_UPLOAD_BYTES && sent > received && !self.inspected.contains(host)
                {
                    found.add_event(UPLOAD, host, Some(&format!("it sent {sent} bytes")), event);
                }
            }
            (Kind::Network, "connect" | "lookup", Some(host))
                if event.verdict == Some(Verdict::Allowed) =>
            {
                let rule = event.rule.as_ref().and_then(|rule| rule.parse::<Rule>().ok());
                if rule.as_ref().is_some_and(|rule| rule.download_only) {
                    self.inspected.insert(host.into());
                }
                if rule.is_some_and(|rule| rule.has_wildcard()) {
                    self.wildcard_hosts.add_event(
                        NEW_HOST,
                        host,
                        Some("a wildcard allowed it"),
                        event,
                    );
                }
            }
            (Kind::Network, "dial", _) => {
                let script = context
                    .processes
                    .of(event)
                    .and_then(|it| install_script(&context.processes, it));
                if let Some(script) = script {
                    let path = script.script_path.as_deref().unwrap_or(script.tool());
                    found.add_event(INSTALL_SCRIPT, &shown(path, &context.workspace), None, event);
                }
            }
            _ => {}
        }
    }

    /// Whether a download has more in its URL than a name, or than a server's redirect has put there.
    fn carries_data(&mut self, url: &str) -> bool {
        let (path, query) = url.split_once('?').unwrap_or((url, ""));
        let is_long = path.len() > 2 * LONGEST_USUAL_PART
            || path.split('/').chain([query]).any(|part| part.len() > LONGEST_USUAL_PART);
        // A target may be relative, and a client may encode it anew.
        let fits = |length: &usize| url.len() <= length + LONGEST_USUAL_PART;
        is_long
            && self.redirects.iter().position(fits).map(|it| self.redirects.remove(it)).is_none()
    }
}

/// npm posts the names of its packages at every install, and goes on if that is refused.
fn is_npm_audit(event: &Event, url: &str) -> bool {
    let ends = ["/-/npm/v1/security/advisories/bulk", "/-/npm/v1/security/audits/quick"];
    event.method.as_deref() == Some("POST")
        && !url.contains('?')
        && ends.iter().any(|end| url.ends_with(end))
}

/// Returns the package's own program that this process is, or runs below, during an install.
fn install_script(processes: &Processes, index: Index) -> Option<&Process> {
    let is_installing = |it: &Process| {
        let mut operands = it.operands().peekable();
        it.is_installer
            && (operands.peek().is_none()
                || operands.take(3).any(|it| INSTALL_COMMANDS.contains(&it)))
    };
    let mut lineage = processes.lineage(index).skip_while(|it| it.is_installer || it.is_git());
    let script = lineage.next()?;
    lineage.any(is_installing).then_some(script)
}
