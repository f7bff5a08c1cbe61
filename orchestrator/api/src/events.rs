//! A tenant's events, and the webhooks that they are sent to.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::containment::Denial;
use crate::run::Outcome;
use crate::sandbox::EndReason;
use crate::usage::WorkUsage;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub enum EventKind {
    #[serde(rename = "task.started")]
    TaskStarted,
    #[serde(rename = "task.finished")]
    TaskFinished,
    #[serde(rename = "sandbox.started")]
    SandboxStarted,
    #[serde(rename = "sandbox.paused")]
    SandboxPaused,
    #[serde(rename = "sandbox.resumed")]
    SandboxResumed,
    #[serde(rename = "sandbox.ended")]
    SandboxEnded,
    #[serde(rename = "denied")]
    Denied,
}

/// Something that happened to a task or a sandbox. Kinds may be added: skip those that you do not
/// know.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TenantEvent {
    /// It is the same in each delivery of the event.
    pub id: String,
    pub event: EventKind,
    pub at: String,
    pub tenant: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<String>,
    pub labels: BTreeMap<String, String>,
    /// Pass it to get the events after this one.
    pub cursor: String,
    /// Of a finished task.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<u8>,
    /// Of an ended sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end_reason: Option<EndReason>,
    /// Of a finished task or an ended sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<WorkUsage>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub denial: Option<Denial>,
}

impl TenantEvent {
    /// Returns the id of its task or sandbox.
    pub fn work(&self) -> &str {
        self.task.as_deref().or(self.sandbox.as_deref()).unwrap_or_default()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct EventPage {
    /// Oldest first. If there is none, there is no newer event yet.
    pub events: Vec<TenantEvent>,
    pub next_cursor: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct WebhookRequest {
    /// An HTTP or HTTPS URL, whose address the tenant's ceiling allows.
    pub url: String,
    /// The kinds of events to send. By default all.
    #[serde(default)]
    pub events: Vec<EventKind>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Webhook {
    pub webhook: String,
    pub url: String,
    /// The kinds of events that it gets. If there is none, it gets all.
    pub events: Vec<EventKind>,
    pub created_at: String,
    /// Why its events wait, while they do.
    pub error: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct NewWebhook {
    #[serde(flatten)]
    pub webhook: Webhook,
    /// The key of its signatures, as Standard Webhooks writes it. It is shown only once.
    pub secret: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct WebhookPage {
    /// Newest first.
    pub webhooks: Vec<Webhook>,
    pub next_cursor: Option<String>,
}
