//! What a guest may reach and is given, and the evidence of what it did.

use std::collections::BTreeMap;

pub use hotcell_egress::{Broker, HeaderRules, IpNet, Rule};
pub use hotcell_evidence::{Denial, DenialKind};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// How far the code is trusted. It decides which caches a task reads and writes.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Trust {
    #[default]
    External,
    Semi,
    Internal,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkSpec {
    /// Each is `HOST[:PORT]`, with a name, `*.DOMAIN`, an address, a range or `*`. Without a port,
    /// 80 and 443.
    #[schema(value_type = Vec<String>)]
    pub allow: Vec<Rule>,
    /// Each also allows its host.
    pub brokers: Vec<Broker>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NetworkUpdate {
    /// They take the place of all that it had. Open connections that they do not allow are closed.
    #[schema(value_type = Vec<String>)]
    pub allow: Vec<Rule>,
}

/// One of the two.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SecretValue {
    pub value: Option<String>,
    pub value_base64: Option<String>,
}

impl std::fmt::Debug for SecretValue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("<secret>")
    }
}

/// What a task or a sandbox runs under.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Policy {
    pub trust: Trust,
    pub project: String,
    /// Its rules include those for the hosts of its brokers.
    pub network: NetworkSpec,
    /// Their names.
    pub secrets: Vec<String>,
    /// Their absolute paths.
    pub caches: Vec<String>,
}

impl Policy {
    pub fn is_brokered(&self, secret: &str) -> bool {
        self.network.brokers.iter().any(|broker| broker.secret == secret)
    }

    /// Whether the guest has the value of any.
    pub fn gives_secrets(&self) -> bool {
        self.secrets.iter().any(|name| !self.is_brokered(name))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct CacheUse {
    pub path: String,
    /// Of the project, the template, the path, and the manifests and lock files.
    pub key: String,
    /// The level of the cache that it started from, if there was one.
    pub read: Option<Trust>,
    /// Of that cache's drive.
    pub digest: Option<String>,
    pub published: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ReplayRequest {
    /// All that the task had, since none is kept.
    pub secrets: BTreeMap<String, SecretValue>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct LedgerEntry {
    /// The id of the task or the sandbox.
    pub of: String,
    #[serde(flatten)]
    pub event: hotcell_evidence::Event,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct LedgerPage {
    /// The newest task or sandbox first, and its events in their order.
    pub events: Vec<LedgerEntry>,
    pub next_cursor: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ReceiptKeys {
    /// Each is `ed25519:BASE64`.
    pub keys: Vec<String>,
}
