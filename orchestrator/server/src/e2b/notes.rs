//! What a client said of a sandbox in E2B's terms, to be acted on or told back later.

use hotcell_engine::Manner;
use serde::{Deserialize, Serialize};

use super::control::Egress;

#[derive(Clone, Serialize, Deserialize)]
pub struct Notes {
    /// As it was named.
    pub template: String,
    /// Without the values of its headers.
    pub egress: Egress,
    pub has_public_ports: bool,
    pub masked_host: Option<String>,
    /// Its idempotency key, and the hash of its request.
    pub creation: Option<(String, String)>,
}

impl Notes {
    /// `None` for a sandbox that our own API has made.
    pub fn of(manner: &Manner) -> Option<Self> {
        Self::deserialize(&manner.notes).ok()
    }

    pub fn put_in(&self, manner: &mut Manner) {
        manner.notes = serde_json::json!(self);
    }
}
