use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::containment::{Rule, Trust};
use crate::routing::{Profile, RiskSignal};

/// What a key may do in its tenant. Each scope includes those before it.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    Read,
    #[default]
    Run,
    /// Manage the tenant's keys and data. In the tenant `default`, also the host and all tenants.
    Admin,
}

impl Scope {
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Run => "run",
            Self::Admin => "admin",
        }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct KeyRequest {
    /// The key's tenant, by default the caller's. A tenant that does not exist is created.
    pub tenant: Option<String>,
    pub scope: Scope,
    /// The highest trust that the key's tasks and sandboxes may claim.
    pub trust: Trust,
    /// What the key is for.
    #[schema(max_length = 200)]
    pub description: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Key {
    /// Names the key in logs and lists. It is no secret.
    pub id: String,
    pub tenant: String,
    pub scope: Scope,
    #[serde(default)]
    pub trust: Trust,
    pub description: String,
    pub created_at: String,
    pub revoked_at: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct NewKey {
    /// The secret. Only its hash is kept, so it is never shown again.
    pub key: String,
    #[serde(flatten)]
    pub about: Key,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct KeyPage {
    /// Newest first.
    pub keys: Vec<Key>,
    pub next_cursor: Option<String>,
}

/// The most that a tenant may have at one time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Quota {
    /// The number of running sandboxes and tasks, counted together.
    pub sandboxes: u64,
    pub vcpus: u64,
    pub memory_bytes: u64,
    pub stored_bytes: u64,
    pub requests_per_second: u64,
    /// The number of places in the queue.
    pub queued: u64,
}

/// The limits in which a tenant's quota differs from `[quotas]` in the configuration.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct QuotaOverrides {
    pub sandboxes: Option<u64>,
    pub vcpus: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub stored_bytes: Option<u64>,
    pub requests_per_second: Option<u64>,
    pub queued: Option<u64>,
}

impl QuotaOverrides {
    pub fn over(self, defaults: Quota) -> Quota {
        Quota {
            sandboxes: self.sandboxes.unwrap_or(defaults.sandboxes),
            vcpus: self.vcpus.unwrap_or(defaults.vcpus),
            memory_bytes: self.memory_bytes.unwrap_or(defaults.memory_bytes),
            stored_bytes: self.stored_bytes.unwrap_or(defaults.stored_bytes),
            requests_per_second: self.requests_per_second.unwrap_or(defaults.requests_per_second),
            queued: self.queued.unwrap_or(defaults.queued),
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    pub sandboxes: u64,
    pub vcpus: u64,
    pub memory_bytes: u64,
    pub stored_bytes: u64,
    pub queued: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TenantRequest {
    /// The tenant's quota overrides, which replace all earlier ones.
    pub overrides: QuotaOverrides,
    /// The network rules that limit what the tenant's guests may be allowed to reach. If this is
    /// left out, the ceiling does not change.
    #[schema(value_type = Option<Vec<String>>)]
    pub ceiling: Option<Vec<Rule>>,
    /// The weakest profile that the tenant's guests may have. If this is left out, the floor does
    /// not change.
    pub floor: Option<Profile>,
    /// The risk signals that do not raise the profile of the tenant's guests. If this is left out,
    /// they do not change.
    #[schema(value_type = Option<Vec<RiskSignal>>)]
    pub waived: Option<BTreeSet<RiskSignal>>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TenantReport {
    pub name: String,
    pub created_at: String,
    pub quota: Quota,
    pub overrides: QuotaOverrides,
    pub usage: Usage,
    #[schema(value_type = Vec<String>)]
    pub ceiling: Vec<Rule>,
    pub floor: Profile,
    pub waived: BTreeSet<RiskSignal>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TenantPage {
    /// Newest first.
    pub tenants: Vec<TenantReport>,
    pub next_cursor: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AuditEntry {
    pub id: String,
    pub at: String,
    /// The id of a key, or `owner` for whoever may open the daemon's socket or signal it.
    pub actor: String,
    /// The action's name, such as `key.create`.
    pub action: String,
    /// The tenant that the action affected.
    pub tenant: String,
    /// The action's object or arguments.
    pub detail: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct AuditPage {
    /// Newest first.
    pub entries: Vec<AuditEntry>,
    pub next_cursor: Option<String>,
}
