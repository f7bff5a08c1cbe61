//! How a command ends, and what its user is told.

use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use hotcell_protocol::{Reply, Status};

use crate::guest::{Plan, Size, unexpected};
use crate::model::{CommandSpec, Outcome, Run, RunState, timestamp};
use crate::{Error, Result};

const TIMED_OUT: u8 = 124;
const FAILED: u8 = 125;
const CANCELLED: u8 = 130;

/// What explains an exit.
pub struct Circumstances<'a> {
    pub cancelled: bool,
    pub timeout_ms: Option<u64>,
    pub plan: &'a Plan,
    pub size: Size,
    pub max_processes: u32,
}

impl Run {
    pub(crate) fn new(state: RunState, command: &CommandSpec) -> Self {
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
        }
    }

    pub(crate) fn end_as(&mut self, outcome: Outcome) {
        self.outcome = Some(outcome);
        self.exit_code = match outcome {
            Outcome::TimedOut => Some(TIMED_OUT),
            Outcome::Failed => Some(FAILED),
            Outcome::Cancelled => Some(CANCELLED),
            Outcome::Exited | Outcome::Signaled | Outcome::OutOfMemory => self.command_exit_code,
        };
    }

    /// The first failure stands.
    pub(crate) fn fail(&mut self, error: Error) {
        self.error.get_or_insert(error);
        self.end_as(Outcome::Failed);
    }

    pub(crate) fn mark_finished(&mut self) {
        self.state = RunState::Finished;
        self.finished_at = Some(timestamp(SystemTime::now()));
    }

    /// Fails unless the reply is an exit.
    pub(crate) fn record_reply(
        &mut self,
        reply: Reply,
        circumstances: &Circumstances<'_>,
    ) -> Result<()> {
        let Reply::Exited(exit) = reply else { return Err(unexpected(reply)) };
        let &Circumstances { cancelled, timeout_ms, plan, size, max_processes } = circumstances;
        let (code, natural) = match exit.status {
            Status::Code(code) => (code, Outcome::Exited),
            Status::Signal(signal) => (signal | 128, Outcome::Signaled),
        };
        self.command_exit_code = Some(code);
        self.end_as(match natural {
            _ if exit.timed_out => Outcome::TimedOut,
            Outcome::Signaled if cancelled => Outcome::Cancelled,
            _ if exit.out_of_memory && code != 0 => Outcome::OutOfMemory,
            natural => natural,
        });

        let template = &plan.template;
        let mut notice = |applies: bool, text: std::fmt::Arguments<'_>| {
            self.notices.extend(applies.then(|| text.to_string()));
        };
        let limit =
            humantime::format_duration(Duration::from_millis(timeout_ms.unwrap_or_default()));
        notice(
            exit.timed_out,
            format_args!("the command timed out after {limit}; raise --timeout"),
        );
        notice(
            exit.out_of_memory,
            format_args!(
                "the guest ran out of its {} MiB of memory and killed a process; raise memory \
                 under [templates.{template}]",
                size.memory_mib
            ),
        );
        notice(
            exit.hit_process_limit,
            format_args!(
                "the command reached the limit of {max_processes} processes and threads; raise \
                 tasks.max_processes"
            ),
        );
        let (disk, root_disk) = (ByteSize(plan.disk_bytes), ByteSize(size.root_disk_bytes));
        notice(
            exit.workspace_full,
            format_args!("the workspace disk of {disk} is full; raise --disk"),
        );
        notice(
            exit.root_full,
            format_args!(
                "the root disk of {root_disk} is full; raise root_disk under [templates.{template}]"
            ),
        );
        Ok(())
    }
}
