//! The events of a ledger, one per line.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Denial, PathClass};

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
#[serde(rename_all = "snake_case")]
#[schema(as = LedgerKind)]
pub enum Kind {
    #[default]
    Mount,
    Exec,
    Exit,
    Read,
    Write,
    Network,
    Denied,
    Secret,
    Artifact,
}

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
#[serde(rename_all = "snake_case")]
#[schema(as = LedgerSource)]
pub enum Source {
    #[default]
    Host,
    /// Root in the guest can forge or suppress it.
    Guest,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Allowed,
    Denied,
    /// It was allowed, and did not work.
    Failed,
}

/// `docs/evidence.md` says which fields each action has.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = LedgerEvent)]
pub struct Event {
    /// The version of this format.
    pub v: u32,
    /// Counts from 1.
    pub seq: u64,
    pub at: String,
    pub kind: Kind,
    pub source: Source,
    pub action: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    /// The nearest ancestor that has started a program.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uid: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub argv: Option<Vec<String>>,
    /// An exit status, with 128 + N for signal N, or an HTTP status.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The exact bytes, if they are not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path_base64: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub class: Option<PathClass>,
    /// Of a secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// Of an HTTP request.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
    /// The one that allowed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    /// Bytes from the guest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sent: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub received: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub denial: Option<Denial>,
    /// How many events like this one were left out since the last such count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dropped: Option<u64>,
    /// Its number among the reports of its guest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub report: Option<u64>,
    /// The digest of the line before or, in the first, of the id of the task or sandbox.
    pub prev: String,
}

impl Event {
    /// The `detail` of a connection that was allowed until its rules changed.
    pub const REVOKED: &str = "it was open when the rules changed";
    /// The `detail` of a request that was redirected starts with this, and ends with a number.
    pub const REDIRECT: &str = "redirected; bytes in the target: ";

    pub fn new(kind: Kind, source: Source, action: &str) -> Self {
        let at = humantime::format_rfc3339_millis(SystemTime::now().max(SystemTime::UNIX_EPOCH))
            .to_string();
        Self { at, kind, source, action: action.into(), ..Self::default() }
    }

    pub fn denied(source: Source, action: &str, denial: Denial) -> Self {
        Self {
            verdict: Some(Verdict::Denied),
            denial: Some(denial),
            ..Self::new(Kind::Denied, source, action)
        }
    }
}

/// Selects events. An event must match every field that is set.
#[derive(Debug, Clone, Default)]
pub struct Filter {
    pub kind: Option<Kind>,
    /// A substring of the path or the URL.
    pub path: Option<String>,
    /// The host, one of its parent domains, or the IP address.
    pub host: Option<String>,
    /// The program's full path, or the file name of either its path or its `argv[0]`.
    pub program: Option<String>,
}

impl Filter {
    pub fn matches(&self, event: &Event) -> bool {
        let ends_in = |whole: Option<&String>, end: &str, separator: char| {
            let rest = whole.and_then(|whole| whole.strip_suffix(end));
            rest.is_some_and(|rest| rest.is_empty() || rest.ends_with(separator))
        };
        let called = event.argv.as_ref().and_then(|argv| argv.first());
        self.kind.is_none_or(|kind| kind == event.kind)
            && self.path.as_ref().is_none_or(|part| {
                event.path.iter().chain(&event.url).any(|path| path.contains(part))
            })
            && self.host.as_ref().is_none_or(|host| {
                ends_in(event.host.as_ref(), &host.to_ascii_lowercase(), '.')
                    || event.address.as_ref() == Some(host)
            })
            && self.program.as_ref().is_none_or(|name| {
                ends_in(event.program.as_ref(), name, '/') || ends_in(called, name, '/')
            })
    }
}
