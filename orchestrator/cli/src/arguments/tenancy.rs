//! The command lines of `hotcell key` and `hotcell tenant`.

use bytesize::ByteSize;
use clap::{Args, Subcommand};
use hotcell_api::{Profile, RiskSignal, Rule, Scope, Trust};

use super::containment::trust;
use super::size;

#[derive(Subcommand)]
pub enum KeyCommand {
    /// Make a key and print it, this once
    #[command(after_help = examples!["hotcell key create --tenant acme --description CI"])]
    Create {
        /// Its tenant, which is made if it does not exist
        #[arg(long, value_name = "NAME")]
        tenant: String,
        /// What it may do: read, run or admin
        #[arg(long, default_value = "run", value_parser = scope)]
        scope: Scope,
        /// The highest that its tasks may claim: internal, semi or external
        #[arg(long, default_value = "external", value_parser = trust)]
        trust: Trust,
        /// What it is for
        #[arg(long, value_name = "TEXT")]
        description: Option<String>,
    },
    /// List keys by their ids
    #[command(after_help = examples!["hotcell key list --tenant acme"])]
    List {
        /// Only those of this tenant
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
    },
    /// Revoke a key by its id, and end its open requests
    #[command(after_help = examples!["hotcell key revoke ID"])]
    Revoke { id: String },
}

#[derive(Subcommand)]
pub enum TenantCommand {
    /// List tenants, with what they use and what they may
    #[command(after_help = examples!["hotcell tenant list"])]
    List,
    /// Make a tenant, or change its quota, its ceiling or its floor; what is not named stays
    #[command(after_help = examples![
        "hotcell tenant set acme --sandboxes 100 --memory 128GiB",
        "hotcell tenant set acme --disallow '*:*' --allow packages.example",
    ])]
    Set {
        name: String,
        /// First go back to [quotas] of the configuration, the ceiling *:*, its first floor and no waivers
        #[arg(long)]
        defaults: bool,
        /// Add a rule to its ceiling, which is the most that its guests may be allowed
        #[arg(long, value_name = "HOST[:PORT]")]
        allow: Vec<Rule>,
        /// Take a rule out of its ceiling, which starts as *:*, any public address
        #[arg(long, value_name = "HOST[:PORT]")]
        disallow: Vec<Rule>,
        /// The weakest profile that its guests may have [at first: microvm]
        #[arg(long, value_name = "PROFILE", value_parser = super::profile)]
        floor: Option<Profile>,
        /// Of secrets, native_code and root, the ones that do not raise the profile; alone, none
        #[arg(long, value_name = "SIGNAL,...", num_args = 0..=1, value_delimiter = ',', value_parser = super::risk_signal)]
        waive: Option<Vec<RiskSignal>>,
        #[command(flatten)]
        quota: Quota,
    },
    /// Delete a tenant with all its keys, sandboxes, tasks and objects
    #[command(after_help = examples!["hotcell tenant delete acme"])]
    Delete { name: String },
}

#[derive(Args)]
#[command(next_help_heading = "Quota")]
pub struct Quota {
    /// Sandboxes and tasks that run at once
    #[arg(long, value_name = "N")]
    pub sandboxes: Option<u64>,
    /// Their vCPUs together
    #[arg(long, value_name = "N")]
    pub vcpus: Option<u64>,
    /// Their memory together
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub memory: Option<ByteSize>,
    /// Objects, output and records
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub stored: Option<ByteSize>,
    /// Requests of all its keys together
    #[arg(long, value_name = "N")]
    pub requests_per_second: Option<u64>,
    /// Places in the queue
    #[arg(long, value_name = "N")]
    pub queued: Option<u64>,
}

fn scope(text: &str) -> Result<Scope, String> {
    serde_json::from_value(text.into()).map_err(|_| "write read, run or admin".into())
}
