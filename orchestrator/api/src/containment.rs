//! A guest's network rules, secrets and caches, and the evidence of what it did.

use std::collections::BTreeMap;

pub use hotcell_egress::{Broker, HeaderRules, IpNet, Rule, RuleSets};
pub use hotcell_evidence::{Denial, DenialKind};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::volume::MountedVolume;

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
    /// The destinations that the guest may reach, each as `HOST[:PORT]`. `HOST` is a name,
    /// `*.DOMAIN`, an address, a range or `*`. A rule without a port allows ports 80 and 443.
    /// `@NAME` stands for a set of rules that the operator has named. With `download+` before it, a
    /// rule allows only HTTP requests that read, and the ledger has each URL.
    #[schema(value_type = Vec<String>)]
    pub allow: Vec<Rule>,
    /// Brokers add a secret to requests outside the guest. Each broker's host is allowed too.
    pub brokers: Vec<Broker>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NetworkUpdate {
    /// The new rules, which replace all earlier ones. Open connections that they do not allow are
    /// closed.
    #[schema(value_type = Vec<String>)]
    pub allow: Vec<Rule>,
}

/// A secret's value. Give either `value` or `value_base64`.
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

/// The policy that a task or a sandbox runs under.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Policy {
    pub trust: Trust,
    pub project: String,
    /// The network access. `allow` includes the brokers' hosts, until an update replaces it.
    pub network: NetworkSpec,
    /// The names of the secrets.
    pub secrets: Vec<String>,
    /// The absolute paths of the cached directories.
    pub caches: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<MountedVolume>,
    /// Whether decoys were planted.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub decoys: bool,
}

impl Policy {
    /// The volumes that the guest writes, each with its index among the caches and volumes.
    pub fn written_volumes(&self) -> impl Iterator<Item = (u8, &MountedVolume)> {
        (self.caches.len() as u8..).zip(&self.volumes).filter(|(_, volume)| !volume.read_only)
    }

    pub fn is_brokered(&self, secret: &str) -> bool {
        self.network.brokers.iter().any(|broker| broker.secret == secret)
    }

    /// Whether the guest gets the real value of any secret. It never gets that of a brokered one.
    pub fn gives_secrets(&self) -> bool {
        self.secrets.iter().any(|name| !self.is_brokered(name))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct CacheUse {
    pub path: String,
    /// A hash of the project, the template, the path, and the manifests and lock files.
    pub key: String,
    /// The trust level of the cache that the task started from, if it found one.
    pub read: Option<Trust>,
    /// The digest of the cache drive that the task started from.
    pub digest: Option<String>,
    /// Set if no cache had `key`: the key of the project's newest cache, which the task got instead.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fallback: Option<String>,
    pub published: bool,
}

impl CacheUse {
    /// The key of the cache that the guest started from.
    pub fn key_read(&self) -> &str {
        self.fallback.as_ref().unwrap_or(&self.key)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct CacheList {
    pub caches: Vec<CacheUse>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ReplayRequest {
    /// The values of all the original task's secrets, because Hotcell does not keep them.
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
    /// The events of the newest task or sandbox come first, in the order in which they happened.
    pub events: Vec<LedgerEntry>,
    pub next_cursor: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ReceiptKeys {
    /// The public keys, each as `ed25519:BASE64`.
    pub keys: Vec<String>,
}
