//! What a client said of a sandbox in E2B's terms, to be acted on or told back later.

use hotcell_engine::E2bOptions;
use serde::{Deserialize, Serialize};

use super::control::Egress;

#[derive(Clone, Serialize, Deserialize)]
pub struct Notes {
    /// The template's name as the client gave it.
    pub template: String,
    /// The network rules, with header values masked.
    pub egress: Egress,
    pub has_public_ports: bool,
    pub masked_host: Option<String>,
    /// The idempotency key and request hash of the sandbox's creation.
    pub creation: Option<(String, String)>,
}

impl Notes {
    /// Returns `None` for a sandbox that was created through our own API.
    pub fn of(e2b_options: &E2bOptions) -> Option<Self> {
        Self::deserialize(&e2b_options.notes).ok()
    }

    pub fn put_in(&self, e2b_options: &mut E2bOptions) {
        e2b_options.notes = serde_json::json!(self);
    }
}
