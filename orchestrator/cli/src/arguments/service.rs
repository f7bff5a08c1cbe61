//! The command lines of `hotcell service`.

use std::time::Duration;

use clap::{Args, Subcommand};
use hotcell_api::{StartIn, VolumeMount};

use super::containment::Containment;
use super::sandbox::{SnapshotFlags, label};
use super::volume::volume_mount;
use super::{Machine, duration, variable};

#[derive(Subcommand)]
pub enum ServiceCommand {
    /// Put a template behind a stable address, or replace what is behind it
    #[command(after_help = examples![
        "hotcell service deploy web --template web --port 8000",
        "hotcell service deploy notebook --template jupyter --key-cookie session --idle 5m",
        "hotcell service deploy files --template base --port 8000 --per-request -- python3 -m http.server",
    ])]
    Deploy(Box<Deploy>),
    /// List services
    #[command(after_help = examples!["hotcell service list"])]
    List,
    /// Show a service's address, revisions and instances
    #[command(after_help = examples!["hotcell service show web"])]
    Show { name: String },
    /// Print the end of the output of a service's instances
    #[command(after_help = examples!["hotcell service logs web --follow"])]
    Logs {
        name: String,
        /// Only this instance
        #[arg(long, value_name = "SANDBOX")]
        instance: Option<String>,
        /// Go on printing new output
        #[arg(short, long)]
        follow: bool,
    },
    /// Deploy an earlier revision again
    #[command(after_help = examples!["hotcell service rollback web", "hotcell service rollback web 3"])]
    Rollback {
        name: String,
        /// [default: the one before the present one]
        revision: Option<u32>,
        /// Remove the instances of all keys, with their state
        #[arg(long)]
        replace_keys: bool,
    },
    /// Remove a service with its instances, their state and their output
    #[command(after_help = examples!["hotcell service rm web"])]
    Rm { name: String },
}

#[derive(Args)]
pub struct Deploy {
    pub name: String,
    /// The template's name or digest [default: NAME]
    #[arg(long, value_name = "NAME")]
    pub template: Option<String>,
    /// The port that requests go to [default: the template's ready.port, or the image's EXPOSE]
    #[arg(long)]
    pub port: Option<u16>,
    /// Speak HTTP/2 to that port, as gRPC needs
    #[arg(long)]
    pub http2: bool,
    /// Let anybody in, without the token. It stays so until --private
    #[arg(long)]
    pub public: bool,
    /// Require the token again
    #[arg(long, conflicts_with = "public")]
    pub private: bool,
    /// Replace the token
    #[arg(long)]
    pub new_token: bool,
    /// Where the service starts: once in the snapshot, in each warm clone, or at each claim
    #[arg(long, value_name = "snapshot|clone|claim", value_parser = start_in)]
    pub start_in: Option<StartIn>,
    /// How long it may take to get ready [default: 1m]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub ready_timeout: Option<Duration>,
    /// Set a variable; NAME alone passes on its value here
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    pub env: Vec<(String, String)>,
    /// A label for its instances and their usage
    #[arg(long, value_name = "NAME=VALUE", value_parser = label)]
    pub label: Vec<(String, String)>,
    /// Mount a named volume
    #[arg(long, value_name = "NAME:PATH:ro", value_parser = volume_mount)]
    pub volume: Vec<VolumeMount>,
    #[command(flatten)]
    pub snapshot_flags: SnapshotFlags,
    #[command(flatten)]
    pub machine: Machine,
    /// The program to run [default: the template's start, or the image's CMD]
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<String>,
    #[command(flatten)]
    pub scaling: ScalingFlags,
    #[command(flatten)]
    pub containment: Containment,
}

#[derive(Args)]
#[command(next_help_heading = "Instances")]
pub struct ScalingFlags {
    /// One instance for each value of this header, paused when it is idle
    #[arg(long, value_name = "NAME", group = "mode")]
    pub key_header: Option<String>,
    /// One instance for each value of this cookie, paused when it is idle
    #[arg(long, value_name = "NAME", group = "mode")]
    pub key_cookie: Option<String>,
    /// A fresh instance for each request
    #[arg(long, group = "mode")]
    pub per_request: bool,
    /// The fewest instances [default: 0]
    #[arg(long, value_name = "N", conflicts_with_all = ["key_header", "key_cookie"])]
    pub min: Option<u32>,
    /// The most instances [default: 8]
    #[arg(long, value_name = "N", conflicts_with_all = ["key_header", "key_cookie"])]
    pub max: Option<u32>,
    /// How many requests an instance gets at once [default: 64]
    #[arg(long, value_name = "N", conflicts_with = "per_request")]
    pub concurrency: Option<u32>,
    /// Remove an instance, or pause a key's, after this long without need [default: 1m]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub idle: Option<Duration>,
    /// How many keys may have an instance [default: 1000]
    #[arg(long, value_name = "N")]
    pub max_keys: Option<u32>,
    /// Remove a key's instance, with its state, once it has been paused for this long [default: never]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub forget_after: Option<Duration>,
    /// Remove the instances of all keys, with their state. Otherwise they stay on their revision
    #[arg(long)]
    pub replace_keys: bool,
    /// How many requests may wait for an instance [default: 256]
    #[arg(long, value_name = "N")]
    pub max_waiting: Option<u32>,
    /// How long a request may wait for one [default: 2m]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub queue_timeout: Option<Duration>,
    /// How long an instance may take to begin its response [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub response_timeout: Option<Duration>,
    /// How many warm guests to keep for new instances [default: 1]
    #[arg(long, value_name = "N")]
    pub pool: Option<u32>,
}

fn start_in(text: &str) -> Result<StartIn, String> {
    serde_json::from_value(text.into()).map_err(|_| "write snapshot, clone or claim".into())
}
