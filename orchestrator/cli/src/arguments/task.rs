//! The arguments that run a task and take its result. Sandboxes share some of them.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{ArgGroup, Args};

use super::{Containment, Machine, duration, label, size, variable, volume_mount};

#[derive(Args)]
pub struct DiffForm {
    /// Show the patch, which is the default: escaped on a terminal, and exact elsewhere
    #[arg(long, conflicts_with_all = ["stat", "json"])]
    pub patch: bool,
    /// Only count the lines of each file
    #[arg(long)]
    pub stat: bool,
}

#[derive(Args)]
#[command(group = ArgGroup::new("commits").args(["branch", "bundle"]).multiple(true))]
pub struct Apply {
    pub task: String,
    /// On a conflict nothing in it changes, and the exit status is 1
    #[arg(required_unless_present = "bundle")]
    pub directory: Option<PathBuf>,
    /// Apply all that does not conflict, and mark the lines that do
    #[arg(long, conflicts_with = "commits")]
    pub markers: bool,
    /// Make this branch of the guest's commits and what it left uncommitted; no file changes
    #[arg(long, value_name = "NAME")]
    pub branch: Option<String>,
    /// Write that branch to FILE, as a git bundle
    #[arg(long, value_name = "FILE")]
    pub bundle: Option<PathBuf>,
    /// The message of the commit for what was left uncommitted
    #[arg(short, long, requires = "commits")]
    pub message: Option<String>,
    /// Put all changes in that one commit, in place of the guest's commits
    #[arg(long, requires = "commits")]
    pub squash: bool,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub workspace: Workspace,
    #[command(flatten)]
    pub process: Process,
    /// A shell command to run first; only it has the network, and the command runs if it succeeds
    #[arg(long, value_name = "SCRIPT", conflicts_with_all = ["interactive", "tty"], help_heading = "Command")]
    pub install: Option<String>,
    /// Write the changes to FILE, as a patch for `git apply`
    #[arg(long, value_name = "FILE", help_heading = "Result")]
    pub patch: Option<PathBuf>,
    /// Make the changes in the repository, if the command succeeds
    #[arg(long, conflicts_with_all = ["git", "tar", "from", "read_only"], help_heading = "Result")]
    pub apply: bool,
    /// Download what the command put in /artifacts to DIR
    #[arg(long, value_name = "DIR", help_heading = "Result")]
    pub artifacts: Option<PathBuf>,
    /// Have a fresh microVM compute the diff again from the finished drive
    #[arg(long, help_heading = "Result")]
    pub verify_diff: bool,
    /// In a fleet, how often it may start again if its host is lost [default: 3, or 0 with network access]
    #[arg(long, value_name = "COUNT", conflicts_with_all = ["interactive", "tty"], help_heading = "Result")]
    pub retries: Option<u8>,
    /// A label for its record, its usage and its events
    #[arg(long, value_name = "NAME=VALUE", value_parser = label, help_heading = "Result")]
    pub label: Vec<(String, String)>,
    /// Show which profile it would get, and why, and run nothing
    #[arg(long, conflicts_with_all = ["patch", "apply", "artifacts"], help_heading = "Result")]
    pub dry_run: bool,
}

#[derive(Args, Clone)]
#[command(group = ArgGroup::new("input").args(["repo", "git", "tar"]))]
pub struct Tree {
    /// A git working tree, read as git sees it, or any other directory [default: .]
    #[arg(long, value_name = "DIR")]
    pub repo: Option<PathBuf>,
    /// A commit of --repo or --git, in place of the working tree
    #[arg(long, conflicts_with = "tar")]
    pub rev: Option<String>,
    /// A remote repository
    #[arg(long, value_name = "URL")]
    pub git: Option<String>,
    /// A zip archive, or a tar archive that may be compressed
    #[arg(long, value_name = "FILE")]
    pub tar: Option<PathBuf>,
    /// Give the guest a clean .git, with history
    #[arg(long, conflicts_with = "tar")]
    pub with_git: bool,
    /// The commits in that history [default: at least 500]
    #[arg(long, value_name = "COUNT|full", requires = "with_git")]
    pub depth: Option<hotcell_source::Depth>,
    /// The author of commits that the guest makes
    #[arg(long, value_name = "'NAME <EMAIL>'", requires = "with_git")]
    pub git_author: Option<hotcell_source::Author>,
}

#[derive(Args)]
#[command(next_help_heading = "Workspace")]
pub struct Workspace {
    #[command(flatten)]
    pub tree: Tree,
    /// The result of a task or a sandbox, or a stored tree
    #[arg(long, value_name = "ID|DIGEST", conflicts_with_all = ["repo", "rev", "git", "tar", "with_git"])]
    pub from: Option<String>,
    /// Also export new paths that git would ignore
    #[arg(long)]
    pub include_ignored: bool,
    /// Let the command read the workspace but not change it
    #[arg(long)]
    pub read_only: bool,
    /// Room for the workspace's changes [default: 10GiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub disk: Option<ByteSize>,
    /// The machine to run on [default: base]
    #[arg(long, value_name = "NAME|DIGEST")]
    pub template: Option<String>,
    /// Put the workspace here; without an input, it starts as what the template has there
    #[arg(long, value_name = "PATH")]
    pub workspace: Option<String>,
    /// Keep this directory of the guest for later tasks, if this one is trusted and succeeds
    #[arg(long, value_name = "PATH")]
    pub cache: Vec<String>,
    /// Mount a named volume; only a sandbox can write one
    #[arg(long, value_name = "NAME:PATH[:ro]", value_parser = volume_mount)]
    pub volume: Vec<hotcell_api::VolumeMount>,
    #[command(flatten)]
    pub machine: Machine,
    #[command(flatten)]
    pub containment: Containment,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Command")]
pub struct Process {
    /// Kill the command after this long, such as 30s or 5m [default: 30m for a task]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// Set a variable; NAME alone passes on its value here
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    pub env: Vec<(String, String)>,
    /// Run as this user, such as root [default: the template's, or user]
    #[arg(long, value_name = "NAME|UID[:GID]")]
    pub user: Option<String>,
    /// Start in this directory, relative to the workspace
    #[arg(long, value_name = "DIR")]
    pub workdir: Option<String>,
    /// Forward stdin
    #[arg(short, long)]
    pub interactive: bool,
    /// Run on a terminal, which also forwards stdin
    #[arg(short, long, conflicts_with = "json")]
    pub tty: bool,
    /// The program and its arguments; no shell is involved
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}
