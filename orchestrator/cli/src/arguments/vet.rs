//! The flags of `hotcell vet`.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{ArgGroup, Args};
use hotcell_api::{Broker, Rule};

use super::{Machine, Secrets, duration, label, size, variable};

#[derive(Args)]
#[command(group = ArgGroup::new("input").args(["repo", "git", "tar", "package"]))]
pub struct Vet {
    /// The revision that you trust; what it does too is no finding
    #[arg(long, value_name = "REV", conflicts_with_all = ["tar", "package"])]
    pub base: Option<String>,
    /// The revision to judge [default: the working tree of --repo]
    #[arg(long, value_name = "REV", conflicts_with_all = ["tar", "package"])]
    pub rev: Option<String>,
    /// The repository that has them [default: .]
    #[arg(long, value_name = "DIR")]
    pub repo: Option<PathBuf>,
    /// A remote repository that has them
    #[arg(long, value_name = "URL")]
    pub git: Option<String>,
    /// Judge a zip or tar archive
    #[arg(long, value_name = "FILE")]
    pub tar: Option<PathBuf>,
    /// Judge a package: install it and, unless you name a command, import it
    #[arg(long, value_name = "npm:SPEC|pypi:SPEC", value_parser = package, conflicts_with = "install")]
    pub package: Option<PackageSpec>,
    /// The commits in the guest's .git [default: 1]
    #[arg(long, value_name = "COUNT|full", conflicts_with_all = ["tar", "package"])]
    pub depth: Option<hotcell_source::Depth>,
    /// Compare with the base even if its command fails, as when the change repairs it
    #[arg(long, requires = "base")]
    pub base_may_fail: bool,
    /// Rules and accepted findings; with --base, a file of that revision [default: .hotcell/vet.toml]
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    #[command(flatten)]
    pub files: VetFiles,
    #[command(flatten)]
    pub network: VetNetwork,
    #[command(flatten)]
    pub steps: VetSteps,
}

#[derive(Args)]
#[command(next_help_heading = "Result")]
pub struct VetFiles {
    /// Write a comment for the pull request to FILE
    #[arg(long, value_name = "FILE")]
    pub markdown: Option<PathBuf>,
    /// Write SARIF 2.1.0 to FILE
    #[arg(long, value_name = "FILE")]
    pub sarif: Option<PathBuf>,
    /// Write GitHub's workflow commands to FILE, one for each finding
    #[arg(long, value_name = "FILE")]
    pub annotations: Option<PathBuf>,
    /// Write the report to FILE
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Write the signed receipt to FILE
    #[arg(long, value_name = "FILE")]
    pub receipt: Option<PathBuf>,
    /// Write the ledger to FILE
    #[arg(long, value_name = "FILE")]
    pub ledger: Option<PathBuf>,
    /// A label for the task that runs the change
    #[arg(long, value_name = "NAME=VALUE", value_parser = label)]
    pub label: Vec<(String, String)>,
}

#[derive(Args)]
#[command(next_help_heading = "Network of the install step")]
pub struct VetNetwork {
    /// Let it download from a name, *.DOMAIN, an address, a range, * or @SET
    #[arg(long, value_name = "HOST[:PORT]")]
    pub allow: Vec<Rule>,
    /// Let it send anything to this host, unread
    #[arg(long, value_name = "HOST[:PORT]")]
    pub allow_upload: Vec<Rule>,
    #[command(flatten)]
    pub secrets: Secrets,
    /// Give the guest only a placeholder for this secret, and put its value into downloads from HOST
    #[arg(long, value_name = "NAME=[METHODS ]HOST[/PATH]")]
    pub broker: Vec<Broker>,
}

#[derive(Args)]
#[command(next_help_heading = "What runs")]
pub struct VetSteps {
    /// A shell command that installs the dependencies; only it has the network
    #[arg(long, value_name = "SCRIPT")]
    pub install: Option<String>,
    /// The machine to run on [default: base]
    #[arg(long, value_name = "NAME|DIGEST")]
    pub template: Option<String>,
    #[command(flatten)]
    pub machine: Machine,
    /// Room for the workspace's changes [default: 10GiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub disk: Option<ByteSize>,
    /// End each revision's run after this long [default: 30m]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// Set a variable; NAME alone passes on its value here
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    pub env: Vec<(String, String)>,
    /// Run as this user; root can hide what it does
    #[arg(long, value_name = "NAME|UID[:GID]", default_value = "user")]
    pub user: String,
    /// Start in this directory, relative to the workspace
    #[arg(long, value_name = "DIR")]
    pub workdir: Option<String>,
    /// The program that runs the tests, and its arguments; it has no network
    #[arg(required_unless_present = "package", trailing_var_arg = true)]
    pub command: Vec<String>,
}

#[derive(Clone)]
pub enum PackageSpec {
    Npm(String),
    Pypi(String),
}

fn package(text: &str) -> Result<PackageSpec, &'static str> {
    match text.split_once(':').filter(|(_, spec)| !spec.is_empty()) {
        Some(("npm", spec)) => Ok(PackageSpec::Npm(spec.into())),
        Some(("pypi", spec)) => Ok(PackageSpec::Pypi(spec.into())),
        _ => Err("write npm:NAME, npm:NAME@VERSION, pypi:NAME or pypi:NAME==VERSION"),
    }
}
