use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum HostKey {
    /// The key with which the answering host signs receipts. Its earlier receipts still verify.
    Receipts,
    /// The key that encrypts secrets and variables and, in a fleet, the key that all hosts share.
    Secrets,
    /// The key of the tokens of services and of E2B's API. All such tokens stop working.
    Tokens,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RotateRequest {
    pub key: HostKey,
}
