use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::routing::Profile;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum HostState {
    Ready,
    /// The host takes no new work.
    Draining,
    /// The host has sent no heartbeat for its `fleet.host_timeout`.
    Lost,
    /// The host's daemon was stopped.
    Left,
    /// The host has lost its right to take part, for good.
    Expelled,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Host {
    pub name: String,
    pub state: HostState,
    /// Whether this is the host that answered the request.
    pub is_this_host: bool,
    /// The address at which other hosts reach this one.
    pub address: String,
    pub version: String,
    pub profiles: Vec<Profile>,
    pub emulated: bool,
    /// The time of the host's last heartbeat.
    pub heard_at: String,
    /// The number of unfinished tasks on the host.
    pub tasks: usize,
    pub sandboxes: usize,
    pub max_sandboxes: u64,
    /// The number of changed records that the host has yet to publish to NATS or S3.
    pub unpublished: u32,
    pub receipt_key: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct HostList {
    /// The hosts, sorted by name. The list is empty if the daemon is in no fleet.
    pub hosts: Vec<Host>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DrainRequest {
    /// End the drain, so that the host takes work again.
    pub undo: bool,
}
