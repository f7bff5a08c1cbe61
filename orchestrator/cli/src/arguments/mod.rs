//! The command line.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{Args, Parser, Subcommand, ValueEnum};

pub use self::bench::*;
pub use self::containment::*;
pub use self::fleet::*;
pub use self::host::*;
pub use self::sandbox::*;
pub use self::service::*;
pub use self::task::*;
pub use self::template::*;
pub use self::tenancy::*;
pub use self::usage::*;
pub use self::vet::*;
pub use self::volume::*;

/// Builds the examples at the end of a command's help. A test parses each line, and the man page
/// shows them as a section.
macro_rules! examples {
    ($($line:literal),+ $(,)?) => { concat!("Examples:", $("\n  ", $line),+) };
}

mod bench;
mod containment;
mod fleet;
mod host;
mod sandbox;
mod service;
mod task;
mod template;
mod tenancy;
mod usage;
mod vet;
mod volume;

const AFTER_HELP: &str = concat!(
    examples![
        "hotcell up",
        "hotcell run --patch out.patch -- make format",
        "hotcell sandbox create --help",
    ],
    "

Environment:
  HOTCELL_HOME    The state directory; two homes are two independent instances
  HOTCELL_ASSETS  Where `setup` keeps Firecracker, kernels and templates
  HOTCELL_URL     A daemon elsewhere, such as https://cells.example:7070
  HOTCELL_KEY     The key to act with
  HOTCELL_CA      A PEM file of the certificates to trust there, in place of the system's"
);

/// Run untrusted commands on a repository in jailed Firecracker microVMs, and get the diff.
#[derive(Parser)]
#[command(name = "hotcell", version, after_help = AFTER_HELP)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Report as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a command on a repository in a fresh microVM
    #[command(override_usage = "hotcell run [OPTIONS] -- <COMMAND>...")]
    #[command(after_help = examples![
        "hotcell run -- make test",
        "hotcell run --patch out.patch -- sh -c 'make format && make test'",
        "hotcell run --git https://git.example/fork.git --allow packages.example -- npm ci",
    ])]
    Run(Box<Run>),
    /// Run a stranger's change beside its base, and report what only the change does
    #[command(override_usage = "hotcell vet [OPTIONS] -- <COMMAND>...")]
    #[command(after_help = concat!(examples![
        "hotcell vet --base main --rev pr-812 --install 'npm ci' --allow packages.example -- npm test",
        "hotcell vet --base main --rev pr-812 --markdown comment.md --sarif vet.sarif -- make test",
        "hotcell vet --package npm:left-pad@1.3.0 --allow @npm",
    ], "

Exit status:
  0    It passed
  1    There are findings
  2    There are none, but the install step or the command failed
  125  There is no verdict"))]
    Vet(Box<Vet>),
    /// Keep a microVM for many commands
    #[command(subcommand)]
    #[command(after_help = examples![
        "hotcell sandbox create --repo . --lifetime 2h",
        "hotcell sandbox exec SANDBOX -- make test",
        "hotcell sandbox diff SANDBOX",
        "hotcell sandbox rm SANDBOX",
    ])]
    Sandbox(SandboxCommand),
    /// Give a model sandboxes on a repository, as an MCP server on stdin and stdout
    #[command(after_help = examples![
        "hotcell mcp --repo /src/app",
        "hotcell mcp --template py --allow packages.example --lifetime 4h",
    ])]
    Mcp(Box<Mcp>),
    /// Store a repository as `run` would see it, and print its digest; unused, it is kept for an hour
    #[command(after_help = examples![
        "hotcell upload --repo .",
        "hotcell upload --json --rev main --with-git",
    ])]
    Upload(Tree),
    /// List tasks, newest first
    #[command(after_help = examples!["hotcell tasks --limit 5"])]
    Tasks {
        #[command(flatten)]
        shown: Limit,
        /// Only those with this label
        #[arg(long, value_name = "NAME[=VALUE]")]
        label: Vec<String>,
    },
    /// Print a task's stored stdout and stderr
    #[command(after_help = examples!["hotcell logs TASK"])]
    Logs { task: String },
    /// Show what a task or a sandbox changed
    #[command(after_help = examples!["hotcell diff TASK --stat", "hotcell diff TASK > out.patch"])]
    Diff {
        task: String,
        #[command(flatten)]
        form: DiffForm,
    },
    /// Merge a task's or a sandbox's changes into a directory, or make a branch of its commits
    #[command(after_help = examples![
        "hotcell apply TASK .",
        "hotcell apply SANDBOX@2 . --markers",
        "hotcell apply SANDBOX . --branch fix-login",
        "hotcell apply TASK --bundle commits.bundle",
    ])]
    Apply(Apply),
    /// Write the whole result of a task or a sandbox, or a tree by its digest, to a new or empty directory
    #[command(after_help = examples!["hotcell checkout TASK result"])]
    Checkout { task: String, directory: PathBuf },
    /// List what a task or a sandbox put in /artifacts, or download it to a directory
    #[command(after_help = examples!["hotcell artifacts TASK", "hotcell artifacts TASK downloads"])]
    Artifacts { task: String, directory: Option<PathBuf> },
    /// Print what a task or a sandbox did, or search all ledgers
    #[command(after_help = examples![
        "hotcell ledger TASK > ledger.jsonl",
        "hotcell ledger --kind network --host packages.example",
    ])]
    Ledger(Ledger),
    /// Find out what a guest must be allowed to reach
    #[command(subcommand, after_help = examples!["hotcell policy suggest TASK > policy.toml"])]
    Policy(PolicyCommand),
    /// Print the signed receipt of a task, or of a sandbox that has ended
    #[command(after_help = examples![
        "hotcell receipt TASK -o receipt.json",
        "hotcell receipt --public-key -o host.pem",
    ])]
    Receipt(Receipt),
    /// Check a receipt; exit 1 if it does not hold
    #[command(after_help = examples![
        "hotcell verify receipt.json --key host.pem --ledger ledger.jsonl",
    ])]
    Verify(Verify),
    /// Show what stands out in a task or a sandbox, or write one HTML page about it
    #[command(after_help = examples!["hotcell report TASK", "hotcell report TASK -o report.html"])]
    Report {
        task: String,
        /// Write the page to FILE
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Run a task's inputs again; exit 1 if the result differs
    #[command(after_help = examples![
        "hotcell replay TASK",
        "hotcell replay TASK --secret TOKEN=env:TOKEN",
    ])]
    Replay {
        task: String,
        #[command(flatten)]
        secrets: Secrets,
    },
    /// Kill a task's command; its diff still comes back
    #[command(after_help = examples!["hotcell cancel TASK"])]
    Cancel { task: String },
    /// Delete a task with its output and its result
    #[command(after_help = examples!["hotcell delete TASK"])]
    Delete { task: String },
    /// Serve a template at a stable address
    #[command(subcommand)]
    #[command(after_help = examples!["hotcell service deploy web --template web --port 8000", "hotcell service logs web"])]
    Service(ServiceCommand),
    /// Keep files across sandboxes
    #[command(subcommand)]
    #[command(after_help = examples!["hotcell volume create models", "hotcell volume list"])]
    Volume(VolumeCommand),
    /// Sum what tasks and sandboxes have used
    #[command(after_help = examples![
        "hotcell usage --from 2030-01 --to 2030-02 --by-label customer --csv",
        "hotcell usage --by-work --label ticket=812",
    ])]
    Usage(Usage),
    /// Print the starts, ends, pauses and denials of tasks and sandboxes, oldest first
    #[command(after_help = examples!["hotcell events --cursor now --follow --json"])]
    Events(Events),
    /// Have those events posted to a server
    #[command(subcommand)]
    #[command(after_help = examples!["hotcell webhook create https://app.example/hook", "hotcell webhook list"])]
    Webhook(WebhookCommand),
    /// Make, list and revoke API keys
    #[command(subcommand)]
    #[command(after_help = examples!["hotcell key create --tenant acme", "hotcell key list"])]
    Key(KeyCommand),
    /// Show tenants, set their quotas, or delete one
    #[command(subcommand)]
    #[command(after_help = examples![
        "hotcell tenant set acme --sandboxes 100",
        "hotcell tenant list",
    ])]
    Tenant(TenantCommand),
    /// List, drain or expel the hosts of a fleet, or rotate a key
    #[command(subcommand)]
    #[command(after_help = examples!["hotcell host list", "hotcell host drain HOST --wait"])]
    Host(HostCommand),
    /// Show what administrators have done, newest first
    #[command(after_help = examples!["hotcell audit --limit 50"])]
    Audit(Limit),
    /// Import, build, sign and list templates
    #[command(subcommand)]
    #[command(after_help = examples![
        "hotcell template import py python:3.13-slim",
        "hotcell template list",
    ])]
    Template(TemplateCommand),
    /// Fetch and build Firecracker, the guest kernel and the base template
    #[command(after_help = examples![
        "sudo hotcell setup",
        "sudo hotcell setup --profiles container,gvisor",
    ])]
    Setup(Setup),
    /// Check this machine, and name a fix for each finding
    #[command(after_help = examples!["hotcell doctor", "sudo hotcell doctor --full"])]
    Doctor(Doctor),
    /// Start the daemon in the background, and return once it is ready
    #[command(after_help = examples!["sudo hotcell up", "hotcell up --emulate", "sudo -E hotcell up --nats nats://nats.example:4222 --s3 s3://cells"])]
    Up {
        /// Run it in an emulated host: slow, for machines without hardware virtualisation
        #[arg(long)]
        emulate: bool,
        #[command(flatten)]
        profiles: Profiles,
        #[command(flatten)]
        fleet: Fleet,
    },
    /// Let running work end, then stop the daemon and remove its VMs
    #[command(after_help = examples!["hotcell down --timeout 1m", "hotcell down --keep-running"])]
    Down(Down),
    /// Show the daemon and its pool
    #[command(after_help = examples!["hotcell status --json"])]
    Status,
    /// Run the daemon in the foreground
    #[command(after_help = examples!["sudo hotcell serve --listen 127.0.0.1:7070"])]
    Serve {
        /// Also listen on this TCP address, in place of server.listen
        #[arg(long, value_name = "ADDRESS:PORT")]
        listen: Option<SocketAddr>,
        #[arg(long, hide = true)]
        for_outer_owner: bool,
        /// The port of the outer machine's loopback interface at which other hosts reach it
        #[arg(long, hide = true)]
        outer_peer_port: Option<u16>,
        #[command(flatten)]
        fleet: Fleet,
        #[command(flatten)]
        profiles: Profiles,
    },
    /// Run a command as root in a fresh emulated host, where plain `hotcell up` works
    #[command(after_help = examples![
        "hotcell emulate -- sh -c 'hotcell up && hotcell run -- uname -a'",
    ])]
    Emulate {
        /// Show this directory too, read-only, besides the current one
        #[arg(long, value_name = "DIR")]
        share: Vec<PathBuf>,
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Remove old tasks and sandboxes, and the objects that nothing needs
    #[command(after_help = examples!["hotcell gc --max-age 7d --max-size 20GiB"])]
    Gc {
        /// Remove tasks that finished longer ago [default: gc.max_age]
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        max_age: Option<Duration>,
        /// Keep only the newest tasks that fit [default: gc.max_size]
        #[arg(long, value_name = "SIZE", value_parser = size)]
        max_size: Option<ByteSize>,
    },
    /// Check every stored object; exit 1 if one is damaged
    #[command(after_help = examples!["hotcell fsck"])]
    Fsck,
    /// Measure tasks on this host
    #[command(after_help = examples!["hotcell bench --quick"])]
    Bench(Bench),
    /// Print the script that completes these commands in a shell
    #[command(after_help = examples![
        "hotcell completions bash > ~/.local/share/bash-completion/completions/hotcell",
        "hotcell completions zsh > ~/.zfunc/_hotcell",
        "hotcell completions fish > ~/.config/fish/completions/hotcell.fish",
    ])]
    Completions { shell: Shell },
    /// Write the man pages to a directory
    #[command(hide = true)]
    Manual { directory: PathBuf },
    #[command(name = hotcell_runtime::pager::COMMAND, hide = true)]
    ServePages { uid: u32 },
    #[command(name = hotcell_runtime::warden::COMMAND, hide = true)]
    Warden,
    #[command(name = hotcell_guests::UNPACK_COMMAND, hide = true)]
    UnpackLayers,
    #[command(name = hotcell_guests::PULL_COMMAND, hide = true)]
    PullImage,
    #[command(name = hotcell_egress::control::COMMAND, hide = true)]
    ServeEgress { uid: u32 },
    #[command(name = hotcell_guests::ARCHIVE_COMMAND, hide = true)]
    ReadArchive { max_bytes: u64 },
    #[command(name = hotcell_guests::INFLATE_COMMAND, hide = true)]
    InflateObjects,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Shell {
    Bash,
    Zsh,
    Fish,
}

#[derive(Args)]
pub struct Limit {
    /// How many
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    pub limit: u32,
}

fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text).map_err(|_| "write a duration such as 30s, 5m or 1h30m".into())
}

fn size(text: &str) -> Result<ByteSize, String> {
    text.parse().map_err(|_| "write a size such as 512MiB or 10GB".into())
}

fn variable(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) => Ok((name.into(), value.into())),
        None => match std::env::var(text) {
            Ok(value) => Ok((text.into(), value)),
            Err(_) => Err("no such variable is set here; write NAME=VALUE".into()),
        },
    }
}

#[cfg(test)]
mod tests {
    use clap::error::ErrorKind;
    use clap::{CommandFactory, Parser};

    use super::Arguments;

    #[test]
    fn the_definitions_agree_with_each_other() {
        Arguments::command().debug_assert();
    }

    #[test]
    fn every_command_has_examples_of_itself_that_parse() {
        let mut pending = vec![("hotcell".to_owned(), Arguments::command())];
        while let Some((name, mut command)) = pending.pop() {
            let help = command.render_long_help().to_string();
            let section = help.lines().skip_while(|line| *line != "Examples:").skip(1);
            let examples: Vec<_> = section.take_while(|line| !line.is_empty()).collect();
            assert!(!examples.is_empty(), "`{name} --help` has no example");
            for example in examples {
                let words = shlex::split(example).unwrap().into_iter();
                let words: Vec<_> = words
                    .skip_while(|word| word == "sudo" || word == "-E")
                    .take_while(|word| word != ">")
                    .collect();
                assert!((words.join(" ") + " ").starts_with(&format!("{name} ")), "{example}");
                if let Err(error) = Arguments::try_parse_from(words) {
                    assert_eq!(error.kind(), ErrorKind::DisplayHelp, "{example}\n{error}");
                }
            }
            let below = command.get_subcommands();
            let visible = below.filter(|it| !it.is_hide_set() && it.get_name() != "help");
            pending.extend(visible.map(|it| (format!("{name} {}", it.get_name()), it.clone())));
        }
    }
}
