//! The command lines of `hotcell usage`, `events` and `webhook`.

use clap::{Args, Subcommand};
use hotcell_api::EventKind;

#[derive(Args)]
pub struct Usage {
    /// The start, in UTC: 2030-01, 2030-01-31 or 2030-01-31T23:00Z
    #[arg(long, value_name = "TIME")]
    pub from: Option<String>,
    /// The end, which is not included
    #[arg(long, value_name = "TIME")]
    pub to: Option<String>,
    /// Give each such period rows of its own
    #[arg(long, value_parser = ["hour", "day", "month"])]
    pub period: Option<String>,
    /// Give each value of this label rows of its own
    #[arg(long, value_name = "NAME")]
    pub by_label: Vec<String>,
    /// Give each task and sandbox rows of its own
    #[arg(long)]
    pub by_work: bool,
    /// Only work with this label
    #[arg(long, value_name = "NAME[=VALUE]")]
    pub label: Vec<String>,
    /// Only this tenant [default: all that the key may see]
    #[arg(long, value_name = "NAME")]
    pub tenant: Option<String>,
    /// Print CSV, with every column
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,
}

#[derive(Args)]
pub struct Events {
    /// Start after the event with this cursor, or at "now" [default: at the oldest]
    #[arg(long)]
    pub cursor: Option<String>,
    /// Go on with new events, also across restarts of the daemon
    #[arg(short, long)]
    pub follow: bool,
}

#[derive(Subcommand)]
pub enum WebhookCommand {
    /// Have events posted to a URL, and print the secret that signs them
    #[command(after_help = examples!["hotcell webhook create https://app.example/hook --event task.finished"])]
    Create {
        url: String,
        /// Send only this kind of event
        #[arg(long, value_name = "KIND", value_parser = event_kind)]
        event: Vec<EventKind>,
    },
    /// List webhooks, and why their events wait
    #[command(after_help = examples!["hotcell webhook list"])]
    List,
    /// Stop sending events to a webhook
    #[command(after_help = examples!["hotcell webhook rm WEBHOOK"])]
    Rm { webhook: String },
}

fn event_kind(text: &str) -> Result<EventKind, serde_json::Error> {
    serde_json::from_value(text.into())
}
