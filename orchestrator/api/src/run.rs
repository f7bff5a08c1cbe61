//! What tasks and the commands of a sandbox have in common.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::containment::{Denial, DenialKind};
use crate::encoding::timestamp;
use crate::error::{Code, Error};

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CommandSpec {
    /// The program and its arguments. No shell is involved.
    pub argv: Vec<String>,
    /// The exact bytes of `argv`, if they are not UTF-8. It takes the place of `argv`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub argv_base64: Option<Vec<String>>,
    pub env: BTreeMap<String, String>,
    /// The working directory: absolute, or relative to the workspace.
    pub directory: Option<String>,
    /// The user to run as: a name or `UID[:GID]`. By default `user`, who owns the workspace.
    pub user: Option<String>,
    /// Keep stdin open for input. Otherwise it is empty.
    pub stdin: bool,
    /// Run on a terminal of this size. It takes input, and all output is stdout.
    pub terminal: Option<TerminalSize>,
    /// How long the command may run. By default `tasks.timeout` for a task, and no limit in a
    /// sandbox.
    #[schema(minimum = 1)]
    pub timeout_ms: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TerminalSize {
    #[schema(maximum = 65535)]
    pub columns: u16,
    #[schema(maximum = 65535)]
    pub rows: u16,
}

impl From<TerminalSize> for hotcell_protocol::TerminalSize {
    fn from(TerminalSize { columns, rows }: TerminalSize) -> Self {
        Self { columns, rows }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SignalRequest {
    /// A name, such as `SIGTERM`. `SIGKILL` reaches every descendant of the command, and the others
    /// its process group.
    pub signal: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    Queued,
    Running,
    Finished,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Exited,
    Signaled,
    TimedOut,
    OutOfMemory,
    Cancelled,
    /// Hotcell itself failed, and `error` says why.
    Failed,
}

/// One run of a command.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Run {
    pub state: RunState,
    pub outcome: Option<Outcome>,
    /// What the CLI exits with: the command's status, 128 + N for signal N, 124 for a timeout, 125
    /// for a failure, 130 for a cancellation.
    pub exit_code: Option<u8>,
    /// The command's own status, which is known even if Hotcell then fails.
    pub command_exit_code: Option<u8>,
    pub error: Option<Error>,
    pub argv: Vec<String>,
    /// Whether the command's stdin accepts input.
    #[serde(default)]
    pub stdin: bool,
    #[serde(default)]
    pub terminal: bool,
    pub created_at: String,
    pub finished_at: Option<String>,
    /// How many bytes the command has written to stdout so far.
    #[serde(default)]
    pub stdout_bytes: u64,
    #[serde(default)]
    pub stderr_bytes: u64,
    /// Whether the command wrote more to stdout than its stored log holds.
    pub stdout_truncated: bool,
    pub stderr_truncated: bool,
    /// Warnings for the user, such as that the disk was full.
    pub notices: Vec<String>,
    /// The actions that were denied while the command ran: the first 50 of each kind.
    #[serde(default)]
    pub denials: Vec<super::Denial>,
}

/// A task or a command.
pub trait Runs: Clone + Send + Sync + 'static {
    fn id(&self) -> &str;
    fn run(&self) -> &Run;
    fn run_mut(&mut self) -> &mut Run;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OutputStream {
    Stdout,
    Stderr,
}

impl OutputStream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];

    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }
}

/// One line of a stream of events. Kinds may be added: skip those that you do not know.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event<R> {
    /// The first event.
    Accepted {
        id: String,
    },
    /// A piece of stdout. If `offset` is past the end of the previous piece, the bytes between them
    /// were not kept.
    Stdout {
        offset: u64,
        data_base64: String,
    },
    Stderr {
        offset: u64,
        data_base64: String,
    },
    /// The task's host was lost. Output starts again from offset 0.
    Restarted {
        attempt: u32,
    },
    /// The last event. A stream that ends without it was cut: attach again.
    Finished {
        result: R,
    },
    #[serde(other)]
    Keepalive,
}

const TIMED_OUT: u8 = 124;
const FAILED: u8 = 125;
const CANCELLED: u8 = 130;

impl Run {
    pub fn new(state: RunState, command: &CommandSpec) -> Self {
        Self {
            state,
            outcome: None,
            exit_code: None,
            command_exit_code: None,
            error: None,
            argv: command.argv.clone(),
            stdin: command.stdin || command.terminal.is_some(),
            terminal: command.terminal.is_some(),
            created_at: timestamp(SystemTime::now()),
            finished_at: None,
            stdout_bytes: 0,
            stderr_bytes: 0,
            stdout_truncated: false,
            stderr_truncated: false,
            notices: Vec::new(),
            denials: Vec::new(),
        }
    }

    pub fn end_as(&mut self, outcome: Outcome) {
        self.outcome = Some(outcome);
        self.exit_code = match outcome {
            Outcome::TimedOut => Some(TIMED_OUT),
            Outcome::Failed => Some(FAILED),
            Outcome::Cancelled => Some(CANCELLED),
            Outcome::Exited | Outcome::Signaled | Outcome::OutOfMemory => self.command_exit_code,
        };
    }

    /// Marks the run as failed. If it has an error already, that one is kept.
    pub fn fail(&mut self, error: Error) {
        self.error.get_or_insert(error);
        self.end_as(Outcome::Failed);
    }

    pub fn mark_finished(&mut self) {
        self.state = RunState::Finished;
        self.finished_at = Some(timestamp(SystemTime::now()));
    }

    /// If the run failed because it exceeded a limit, also lists that among its denials.
    pub fn note_refusing_limit(&mut self) {
        if let Some(error) = self.error.as_ref().filter(|error| error.code == Code::LimitExceeded) {
            let (rule, advice) = error
                .message
                .rsplit_once("; ")
                .map_or((error.message.as_str(), None), |(rule, advice)| {
                    (rule, Some(advice.into()))
                });
            self.denials.push(Denial::new(DenialKind::Limit, "result", rule, advice));
        }
    }
}
