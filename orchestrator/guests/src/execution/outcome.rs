//! How a command ends, and what its user is told.

use std::time::Duration;

use bytesize::ByteSize;
use hotcell_api::{Denial, DenialKind, Outcome, Result, Run};
use hotcell_protocol::{Reply, Status};

use crate::agent::unexpected;
use crate::plan::Plan;
use crate::template::Size;

/// The settings and limits needed to explain an exit to the user.
pub struct ExitContext<'a> {
    pub cancelled: bool,
    pub timeout_ms: Option<u64>,
    pub plan: &'a Plan,
    pub size: Size,
    pub max_processes: u32,
}

pub trait RunExt {
    /// Notes how the command ended. Fails unless the reply is an exit.
    fn record_reply(&mut self, reply: Reply, context: &ExitContext<'_>) -> Result<()>;
}

impl RunExt for Run {
    fn record_reply(&mut self, reply: Reply, context: &ExitContext<'_>) -> Result<()> {
        let Reply::Exited(exit) = reply else { return Err(unexpected(reply)) };
        let &ExitContext { cancelled, timeout_ms, plan, size, max_processes } = context;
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

        let in_template = |key| format!("{key} under [templates.{}]", plan.template);
        let limit =
            humantime::format_duration(Duration::from_millis(timeout_ms.unwrap_or_default()));
        let (disk, root_disk, memory) =
            (ByteSize(plan.disk_bytes), ByteSize(size.root_disk_bytes), size.memory_mib);
        let limits = [
            (
                exit.timed_out,
                "time",
                format!("the command timed out after {limit}"),
                "--timeout".into(),
            ),
            (
                exit.out_of_memory,
                "memory",
                format!("the guest ran out of its {memory} MiB of memory and killed a process"),
                format!("--memory, or {}", in_template("memory")),
            ),
            (
                exit.hit_process_limit,
                "processes",
                format!("the command reached the limit of {max_processes} processes and threads"),
                "tasks.max_processes".into(),
            ),
            (
                exit.workspace_full,
                "workspace disk",
                format!("the workspace disk of {disk} is full"),
                "--disk".into(),
            ),
            (
                exit.root_full,
                "root disk",
                format!("the root disk of {root_disk} is full"),
                in_template("root_disk"),
            ),
        ];
        for (_, subject, rule, setting) in limits.into_iter().filter(|limit| limit.0) {
            self.notices.push(format!("{rule}; raise {setting}"));
            self.denials.push(Denial::new(
                DenialKind::Limit,
                subject,
                rule,
                Some(format!("raise {setting}")),
            ));
        }
        Ok(())
    }
}
