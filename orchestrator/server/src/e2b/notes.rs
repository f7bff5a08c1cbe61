//! What a client said of a sandbox in E2B's terms, to be acted on or told back later.

use hotcell_engine::E2bOptions;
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
    pub fn of(e2b_options: &E2bOptions) -> Option<Self> {
        Self::deserialize(&e2b_options.notes).ok()
    }

    pub fn put_in(&self, e2b_options: &mut E2bOptions) {
        e2b_options.notes = serde_json::json!(self);
    }
}
