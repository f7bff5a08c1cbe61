//! The command lines of `hotcell sandbox` and `hotcell mcp`.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use clap::{Args, Subcommand};

use super::{DiffForm, Limit, Process, Rules, Tree, Workspace, duration, variable};

#[derive(Subcommand)]
pub enum SandboxCommand {
    /// Start a sandbox on a repository, and print its id
    #[command(after_help = examples![
        "hotcell sandbox create --repo . --lifetime 2h --label ticket=812",
    ])]
    Create(Box<Create>),
    /// Run a command in it, and exit with that command's status
    #[command(override_usage = "hotcell sandbox exec [OPTIONS] <SANDBOX> -- <COMMAND>...")]
    #[command(after_help = examples![
        "hotcell sandbox exec SANDBOX -- make test",
        "hotcell sandbox exec --background SANDBOX -- python3 -m http.server",
    ])]
    Exec {
        sandbox: String,
        /// Only start it, and print its id; with -i or -t it takes input from `attach`
        #[arg(short = 'd', long)]
        background: bool,
        #[command(flatten)]
        process: Process,
    },
    /// Open a shell in it, on a terminal
    #[command(after_help = examples!["hotcell sandbox shell SANDBOX --user root"])]
    Shell {
        sandbox: String,
        #[command(flatten)]
        user: User,
    },
    /// List its running commands
    #[command(after_help = examples!["hotcell sandbox ps SANDBOX --all"])]
    Ps {
        sandbox: String,
        /// Also those that have finished
        #[arg(short, long)]
        all: bool,
        #[command(flatten)]
        shown: Limit,
    },
    /// Follow a command's output, and exit with its status
    #[command(after_help = examples!["hotcell sandbox attach SANDBOX COMMAND"])]
    Attach(Attach),
    /// Print what is stored of a command's output
    #[command(after_help = examples!["hotcell sandbox logs SANDBOX COMMAND"])]
    Logs { sandbox: String, command: String },
    /// Send a command a signal
    #[command(after_help = examples!["hotcell sandbox kill SANDBOX COMMAND --signal SIGTERM"])]
    Kill {
        sandbox: String,
        command: String,
        /// SIGKILL reaches all its descendants, and the others its process group
        #[arg(short, long, default_value = "SIGKILL")]
        signal: String,
    },
    /// Copy a file or a directory in or out; one side is SANDBOX:PATH, and "-" is stdin or stdout
    #[command(after_help = examples![
        "hotcell sandbox cp notes.txt SANDBOX:docs/",
        "hotcell sandbox cp SANDBOX:build/. out",
    ])]
    Cp {
        from: OsString,
        to: OsString,
        #[command(flatten)]
        user: User,
    },
    /// List a directory
    #[command(after_help = examples!["hotcell sandbox ls SANDBOX:src"])]
    Ls {
        #[arg(value_name = "SANDBOX[:PATH]")]
        place: OsString,
        #[command(flatten)]
        user: User,
    },
    /// Move a file or a directory within a sandbox
    #[command(after_help = examples!["hotcell sandbox mv SANDBOX:old.py new.py"])]
    Mv {
        #[arg(value_name = "SANDBOX:PATH")]
        from: OsString,
        #[arg(value_name = "NEW_PATH")]
        to: OsString,
        #[command(flatten)]
        user: User,
    },
    /// Print the changes below a directory as they happen
    #[command(after_help = examples!["hotcell sandbox watch SANDBOX:src"])]
    Watch {
        #[arg(value_name = "SANDBOX[:PATH]")]
        place: OsString,
        #[command(flatten)]
        user: User,
    },
    /// Take a diff and show it; SANDBOX@N shows an earlier one
    #[command(after_help = examples![
        "hotcell sandbox diff SANDBOX --stat",
        "hotcell sandbox diff SANDBOX@3 --since 1",
    ])]
    Diff {
        #[arg(value_name = "SANDBOX[@N]")]
        sandbox: String,
        /// Compare with the sandbox's diff N, in place of its base
        #[arg(long, value_name = "N")]
        since: Option<u32>,
        #[command(flatten)]
        form: DiffForm,
    },
    /// Merge a newer tree and its commits into it; later diffs count from there
    #[command(after_help = examples![
        "hotcell sandbox sync SANDBOX",
        "hotcell sandbox sync SANDBOX --rev origin/main --markers",
    ])]
    Sync {
        sandbox: String,
        #[command(flatten)]
        tree: Tree,
        /// Go on in spite of conflicts, mark their lines, and exit 1
        #[arg(long)]
        markers: bool,
    },
    /// Publish its caches for later tasks and sandboxes
    #[command(after_help = examples!["hotcell sandbox publish SANDBOX"])]
    Publish { sandbox: String },
    /// Kill its processes, and make its workspace the base again
    #[command(after_help = examples!["hotcell sandbox reset SANDBOX"])]
    Reset { sandbox: String },
    /// Store its files and, of a microVM, its processes; and free its memory
    #[command(after_help = examples!["hotcell sandbox pause SANDBOX"])]
    Pause {
        sandbox: String,
        #[command(flatten)]
        snapshot_flags: SnapshotFlags,
    },
    /// Let a paused sandbox go on
    #[command(after_help = examples!["hotcell sandbox resume SANDBOX"])]
    Resume {
        sandbox: String,
        /// Give its files a new guest, without its processes
        #[arg(long)]
        cold: bool,
    },
    /// Make running copies, and print their ids
    #[command(after_help = examples!["hotcell sandbox fork SANDBOX --count 3"])]
    Fork {
        sandbox: String,
        /// How many
        #[arg(long, value_name = "N", default_value_t = 1)]
        count: u32,
        /// Copy this checkpoint, in place of the sandbox as it is
        #[arg(long, value_name = "NAME")]
        checkpoint: Option<String>,
        /// End each after this long [default: 1h]
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        lifetime: Option<Duration>,
        /// A label besides the sandbox's own
        #[arg(long, value_name = "NAME=VALUE", value_parser = label)]
        label: Vec<(String, String)>,
        #[command(flatten)]
        snapshot_flags: SnapshotFlags,
    },
    /// Take a named checkpoint of memory, processes and files; without a name, list them
    #[command(after_help = examples!["hotcell sandbox checkpoint SANDBOX installed"])]
    Checkpoint {
        sandbox: String,
        name: Option<String>,
        /// Remove it instead
        #[arg(long, requires = "name")]
        remove: bool,
        #[command(flatten)]
        snapshot_flags: SnapshotFlags,
    },
    /// Go back to a checkpoint
    #[command(after_help = examples!["hotcell sandbox rollback SANDBOX installed"])]
    Rollback { sandbox: String, checkpoint: String },
    /// Print a URL for HTTP and WebSocket to a port, or forward a local port to it
    #[command(after_help = examples![
        "hotcell sandbox expose SANDBOX 8000",
        "hotcell sandbox expose SANDBOX 5432 --listen 5432",
    ])]
    Expose(Expose),
    /// Give it these rules for the network in place of all that it had, or show them
    #[command(after_help = examples![
        "hotcell sandbox network SANDBOX --allow packages.example",
        "hotcell sandbox network SANDBOX --none",
    ])]
    Network {
        sandbox: String,
        #[command(flatten)]
        rules: Rules,
        /// Close its network
        #[arg(long, conflicts_with_all = ["allow", "policy"])]
        none: bool,
    },
    /// Let it live this long from now
    #[command(after_help = examples!["hotcell sandbox extend SANDBOX 2h"])]
    Extend {
        sandbox: String,
        #[arg(value_name = "DURATION", value_parser = duration)]
        lifetime: Duration,
    },
    /// Set labels, or remove them by name
    #[command(after_help = examples!["hotcell sandbox label SANDBOX ticket=812 --remove draft"])]
    Label {
        sandbox: String,
        #[arg(value_name = "NAME=VALUE", value_parser = label, required_unless_present = "remove")]
        labels: Vec<(String, String)>,
        /// Remove this label
        #[arg(long, value_name = "NAME")]
        remove: Vec<String>,
    },
    /// Show one sandbox
    #[command(after_help = examples!["hotcell sandbox show SANDBOX --json"])]
    Show { sandbox: String },
    /// List running and paused sandboxes, newest first
    #[command(after_help = examples!["hotcell sandbox list --all --label ticket=812"])]
    List {
        /// Also those that have ended
        #[arg(short, long)]
        all: bool,
        /// Only those with this label
        #[arg(long, value_name = "NAME[=VALUE]")]
        label: Vec<String>,
        /// How many
        #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
        limit: u32,
    },
    /// End it, and keep a last diff
    #[command(after_help = examples!["hotcell sandbox stop SANDBOX"])]
    Stop { sandbox: String },
    /// End sandboxes, and delete their output and diffs
    #[command(after_help = examples!["hotcell sandbox rm SANDBOX"])]
    Rm {
        #[arg(required = true)]
        sandboxes: Vec<String>,
        /// Even if the volumes that they write cannot be saved
        #[arg(long)]
        force: bool,
    },
}

#[derive(Args)]
pub struct Create {
    /// End it after this long, with a last diff [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub lifetime: Option<Duration>,
    /// Pause it when it has not been used for this long, and resume it when it is
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub pause_after_idle: Option<Duration>,
    /// Whether a use resumes it [default: true with --pause-after-idle]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub resume_on_use: Option<bool>,
    /// A label to find it by
    #[arg(long, value_name = "NAME=VALUE", value_parser = label)]
    pub label: Vec<(String, String)>,
    /// Set a variable for every command; NAME alone passes on its value here
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    pub env: Vec<(String, String)>,
    #[command(flatten)]
    pub snapshot_flags: SnapshotFlags,
    #[command(flatten)]
    pub workspace: Workspace,
}

#[derive(Args)]
pub struct Mcp {
    /// How many sandboxes the model may have open at once
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=64))]
    pub max_sandboxes: u16,
    #[command(flatten)]
    pub user: User,
    #[command(flatten)]
    pub create: Create,
}

#[derive(Args)]
pub struct SnapshotFlags {
    /// Store its memory although that holds secrets. Else a pause keeps only its files
    #[arg(long)]
    pub allow_secrets: bool,
}

#[derive(Args)]
pub struct Attach {
    pub sandbox: String,
    pub command: String,
    /// Leave out this many bytes of stdout
    #[arg(long, value_name = "BYTES", default_value_t = 0)]
    pub stdout_offset: u64,
    /// Leave out this many bytes of stderr
    #[arg(long, value_name = "BYTES", default_value_t = 0)]
    pub stderr_offset: u64,
    /// Forward stdin
    #[arg(short, long)]
    pub interactive: bool,
}

#[derive(Args)]
pub struct Expose {
    pub sandbox: String,
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    pub port: u16,
    /// The URL needs no token
    #[arg(long, group = "way")]
    pub public: bool,
    /// Stay, and forward plain TCP from this port of this machine; 0 picks one
    #[arg(long, value_name = "[ADDRESS:]PORT", value_parser = local_address, group = "way")]
    pub listen: Option<SocketAddr>,
    /// Take the URL back
    #[arg(long, group = "way")]
    pub close: bool,
}

#[derive(Args)]
pub struct User {
    /// Act as this user, such as root [default: the template's, or user]
    #[arg(long, value_name = "NAME|UID[:GID]")]
    pub user: Option<String>,
}

pub(super) fn label(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

fn local_address(text: &str) -> Result<SocketAddr, String> {
    let on_loopback = text.parse::<u16>().map(|port| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback
        .or_else(|_| text.parse())
        .map_err(|_| "write a port, or an address such as 127.0.0.1:8000".into())
}
