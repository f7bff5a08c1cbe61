//! The flags for a guest's network, secrets and caches, and the commands for its evidence.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use hotcell_api::{Broker, Profile, ProfileChoice, RiskSignal, Rule, Trust};
use hotcell_evidence::Kind;

#[derive(Args)]
#[command(next_help_heading = "Containment")]
pub struct Containment {
    #[command(flatten)]
    pub rules: Rules,
    #[command(flatten)]
    pub secrets: Secrets,
    /// Give the guest only a placeholder for this secret, and put its value into requests to HOST
    #[arg(long, value_name = "NAME=[METHODS ]HOST[/PATH]")]
    pub broker: Vec<Broker>,
    /// How far the code is trusted: internal, semi or external
    #[arg(long, default_value = "external", value_parser = trust)]
    pub trust: Trust,
    /// The boundary: microvm, gvisor, container, or auto for the cheapest that the policy allows
    #[arg(long, default_value = "microvm", value_parser = profile_choice)]
    pub profile: ProfileChoice,
    /// Only work of one project shares caches [default: default]
    #[arg(long, value_name = "NAME")]
    pub project: Option<String>,
}

#[derive(Args, Clone, Default)]
pub struct Profiles {
    /// Of microvm, gvisor and container, the ones to run, in place of host.profiles
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = profile)]
    pub profiles: Option<Vec<Profile>>,
}

#[derive(Args)]
pub struct Rules {
    /// Let it reach a name, *.DOMAIN, an address, a range, * or @SET; without a port, on 80 and 443.
    /// With download+ before it, uploads are refused
    #[arg(long, value_name = "HOST[:PORT]")]
    pub allow: Vec<Rule>,
    /// A TOML file of more rules, and of brokers
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
}

#[derive(Args)]
pub struct Secrets {
    /// Put a secret at /run/secrets/NAME, from a file or a variable here
    // This is parsed later, because clap's error would print a secret that was given by mistake.
    #[arg(long, value_name = "NAME=@FILE|NAME=env:VAR")]
    pub secret: Vec<String>,
}

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// Print a policy file with the hosts that some work used or was refused
    #[command(after_help = examples!["hotcell policy suggest TASK > policy.toml"])]
    Suggest {
        /// Tasks, sandboxes or builds
        #[arg(required = true, value_name = "ID")]
        work: Vec<String>,
    },
    /// List the sets of rules that --allow @SET can name
    #[command(after_help = examples!["hotcell policy sets"])]
    Sets,
}

#[derive(Args)]
pub struct Ledger {
    /// A task, a sandbox or a build [default: all]
    #[arg(required_unless_present_any = ["kind", "path", "host", "program"])]
    pub task: Option<String>,
    /// Only mount, exec, exit, read, write, network, denied, secret or artifact
    #[arg(long, value_parser = kind)]
    pub kind: Option<Kind>,
    /// Only events whose path or URL has this in it
    #[arg(long, value_name = "TEXT")]
    pub path: Option<String>,
    /// Only events of this host, of one below this domain, or of this address
    #[arg(long)]
    pub host: Option<String>,
    /// Only events of this program, by its name or its path
    #[arg(long, value_name = "NAME")]
    pub program: Option<String>,
    /// How many events a search gives at most
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    pub limit: u32,
}

#[derive(Args)]
pub struct Receipt {
    #[arg(required_unless_present = "public_key")]
    pub task: Option<String>,
    /// Print the key that verifies this daemon's receipts instead
    #[arg(long, conflicts_with = "task")]
    pub public_key: bool,
    /// Write it to FILE
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

#[derive(Args)]
pub struct Verify {
    /// A receipt
    pub file: PathBuf,
    /// The signer's public key, or a file of it; with it no daemon is asked [default: the daemon's]
    #[arg(long, value_name = "FILE|ed25519:BASE64")]
    pub key: Option<String>,
    /// Also check that this is its whole ledger
    #[arg(long, value_name = "FILE")]
    pub ledger: Option<PathBuf>,
}

pub(super) fn trust(text: &str) -> Result<Trust, String> {
    serde_json::from_value(text.into()).map_err(|_| "write internal, semi or external".into())
}

pub(super) fn profile(text: &str) -> Result<Profile, String> {
    serde_json::from_value(text.into()).map_err(|_| "write microvm, gvisor or container".into())
}

fn profile_choice(text: &str) -> Result<ProfileChoice, String> {
    serde_json::from_value(text.into())
        .map_err(|_| "write microvm, gvisor, container or auto".into())
}

pub(super) fn risk_signal(text: &str) -> Result<RiskSignal, String> {
    serde_json::from_value(text.into()).map_err(|_| "write secrets, native_code or root".into())
}

fn kind(text: &str) -> Result<Kind, String> {
    serde_json::from_value(text.into()).map_err(|_| {
        "write mount, exec, exit, read, write, network, denied, secret or artifact".into()
    })
}
