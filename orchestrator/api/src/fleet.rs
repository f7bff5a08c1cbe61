use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::routing::Profile;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum HostState {
    Ready,
    /// It takes no new work.
    Draining,
    /// It has been silent for its `fleet.host_timeout`.
    Lost,
    /// Its daemon was stopped.
    Left,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Host {
    pub name: String,
    pub state: HostState,
    /// It is the one that answers.
    pub is_this_host: bool,
    /// Where other hosts reach it.
    pub address: String,
    pub version: String,
    pub profiles: Vec<Profile>,
    pub emulated: bool,
    /// Its last heartbeat.
    pub heard_at: String,
    /// The unfinished ones that it holds.
    pub tasks: usize,
    pub sandboxes: usize,
    pub max_sandboxes: u64,
    /// Records that wait on its disk for NATS or S3.
    pub unpublished: u32,
    pub receipt_key: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct HostList {
    /// By name. A daemon that is in no fleet has none.
    pub hosts: Vec<Host>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DrainRequest {
    /// Let it take work again.
    pub undo: bool,
}
