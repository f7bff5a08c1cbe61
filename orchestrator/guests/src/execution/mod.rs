//! The input, output and exit of one command in a guest, for both tasks and sandboxes.

mod follower;
mod log;
mod outcome;
mod output;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hotcell_api::{Code, Error, OutputStream, Result, RunState, Runs, TerminalSize};
use hotcell_protocol::host::{Call, Link};
use hotcell_protocol::{LinkError, Reply, Request, RequestId, SIGKILL};
use hotcell_records::Durability;
use hotcell_sync::lock;
use nix::sys::signal::Signal;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

pub use self::follower::Follower;
pub use self::log::Log;
pub use self::outcome::{ExitContext, RunExt};
use self::output::Output;
pub use self::output::sync_files;
use crate::agent::{GRACE, ask, expect_done};
use crate::recorder::LedgerRecorder;

/// After a daemon restart, a command waits this long for its clients to reconnect before it
/// overwrites output that they have not read.
const REATTACH_TIMEOUT: Duration = Duration::from_secs(15);

/// A task or a command, running or not.
pub struct Execution<R> {
    id: String,
    record: Mutex<R>,
    output: Arc<Output>,
    stage: watch::Sender<Stage>,
    pub cancel: CancellationToken,
}

#[derive(Clone)]
enum Stage {
    Waiting,
    Running(Link, RequestId),
    Over,
}

pub enum Ending {
    Replied(Reply),
    /// The guest did not end the command by its deadline, or soon after a cancellation.
    Hung,
}

impl<R: Runs> Execution<R> {
    /// Creates an execution whose log files have the path prefix `stem`.
    pub fn new(record: R, stem: PathBuf, cancel: CancellationToken) -> Arc<Self> {
        Arc::new(Self {
            id: record.id().to_owned(),
            output: Output::open(stem, record.run()),
            record: Mutex::new(record),
            stage: watch::Sender::new(Stage::Waiting),
            cancel,
        })
    }

    /// Creates a closed execution from its stored record and logs.
    pub fn past(record: R, stem: PathBuf) -> Arc<Self> {
        let execution = Self::new(record, stem, CancellationToken::new());
        execution.close();
        execution
    }

    pub fn record(&self) -> R {
        let mut record = lock(&self.record).clone();
        // A finished record keeps its own lengths, because its logs may be on another host.
        if record.run().state != RunState::Finished {
            self.output.describe(record.run_mut());
        }
        record
    }

    /// Waits up to `limit` for the execution to end, and returns its record.
    pub async fn wait(&self, limit: Duration) -> R {
        let mut state = self.output.state.subscribe();
        let _ = timeout(limit, state.wait_for(|state| state.is_closed)).await.map(drop);
        self.record()
    }

    /// Opens the stored start of a stream, or returns `None` if it is empty.
    pub fn log(&self, stream: OutputStream) -> Result<Option<std::fs::File>> {
        self.output.head(stream)
    }

    /// Reads the first `start` bytes of a stream and, past those, up to `end` of its last ones.
    pub fn ends_of_log(&self, stream: OutputStream, start: u64, end: u64) -> Result<[Vec<u8>; 2]> {
        self.output.ends(stream, start, end)
    }

    /// Reads up to `limit` of a stream's last bytes, but none before `from`. Also returns its length.
    pub fn tail_of_log(
        &self,
        stream: OutputStream,
        from: u64,
        limit: u64,
    ) -> Result<(Vec<u8>, u64)> {
        self.output.tail(stream, from, limit)
    }

    /// Sends bytes to stdin, and waits while the command is not reading. With the `offset` of the
    /// first byte, sending the same bytes again is harmless.
    pub async fn send_input(&self, offset: Option<u64>, bytes: Vec<u8>, end: bool) -> Result<()> {
        if !lock(&self.record).run().stdin {
            return Err(Code::Conflict.because("the command was started without stdin"));
        }
        let (link, exec) = self.running().await?;
        let input = link.call_with_backpressure(Request::Input { exec, offset, bytes, end }).await;
        let mut stage = self.stage.subscribe();
        tokio::select! {
            biased;
            reply = input.reply() => expect_done(reply?),
            _ = stage.wait_for(|stage| matches!(stage, Stage::Over)) => Ok(()),
        }
    }

    pub async fn signal(&self, name: &str) -> Result<()> {
        let unknown = |_| Code::InvalidRequest.because("signal: name one, such as SIGTERM");
        let signal = name.parse::<Signal>().map_err(unknown)? as u8;
        let (link, exec) = self.running().await?;
        expect_done(ask(&link, Request::Signal { exec, signal }).await?)
    }

    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        if !lock(&self.record).run().terminal {
            return Err(Code::Conflict.because("the command was started without a terminal"));
        }
        let (link, exec) = self.running().await?;
        expect_done(ask(&link, Request::Resize { exec, size: size.into() }).await?)
    }

    async fn running(&self) -> Result<(Link, RequestId)> {
        let mut stage = self.stage.subscribe();
        match stage.wait_for(|stage| !matches!(stage, Stage::Waiting)).await.as_deref() {
            Ok(Stage::Running(link, exec)) => Ok((link.clone(), *exec)),
            _ => Err(Code::Conflict.because("the command has ended")),
        }
    }

    /// Returns whether the command has ended, even if its record does not say so yet.
    pub fn has_ended(&self) -> bool {
        matches!(*self.stage.borrow(), Stage::Over)
    }

    pub fn publish(&self, record: R) {
        *lock(&self.record) = record;
    }

    /// Wakes all waiters and followers, which then see the record as it is now.
    pub fn close(&self) {
        self.stage.send_replace(Stage::Over);
        self.output.state.send_modify(|state| state.is_closed = true);
    }

    pub fn is_followed(&self) -> bool {
        self.output.is_followed()
    }

    pub fn await_clients(&self) {
        let hold_back = self.output.hold_back([0, 0]);
        tokio::spawn(async move {
            sleep(REATTACH_TIMEOUT).await;
            drop(hold_back);
        });
    }

    /// Writes the lengths of the logs into `record`, and syncs the logs if `durability` requires
    /// it.
    pub async fn seal_output(&self, record: &mut R, durability: Durability) -> Result<()> {
        self.output.describe(record.run_mut());
        match durability {
            Durability::PowerLoss => self.output.make_durable().await,
            Durability::DaemonCrash => Ok(()),
        }
    }

    /// Copies output until the command has ended and all its output has arrived. With a `deadline`,
    /// a guest that has not ended the command by then, or soon after a cancellation, counts as hung
    /// and is disconnected. `starts` are the lengths of the output of an earlier step.
    pub async fn supervise(
        &self,
        recorder: &LedgerRecorder,
        link: &Link,
        (exec, starts): (&Call, [u64; 2]),
        deadline: Option<Instant>,
    ) -> Result<Ending> {
        self.stage.send_replace(Stage::Running(link.clone(), exec.id()));
        self.output.lift_backpressure(false);
        let pump = |stream| self.output.pump(recorder, stream, (exec, starts[stream as usize]));
        let output =
            async { tokio::try_join!(pump(OutputStream::Stdout), pump(OutputStream::Stderr)) };
        let mut output = std::pin::pin!(output);
        let mut ending = std::pin::pin!(self.await_ending(link, exec, deadline));
        let (ending, output_is_in) = tokio::select! {
            ending = &mut ending => (ending, false),
            pumped = &mut output => match pumped {
                Ok(_) => (ending.await, true),
                Err(error) => {
                    let _ = ask(link, Request::Signal { exec: exec.id(), signal: SIGKILL }).await;
                    return Err(error);
                }
            },
        };
        self.stage.send_replace(Stage::Over);
        if matches!(ending, Ok(Ending::Hung)) {
            link.close(LinkError::Closed("the guest hung".into()));
        }
        self.output.lift_backpressure(true);
        if output_is_in {
            return ending;
        }
        loop {
            let stalls = self.output.stalls();
            match timeout(GRACE, &mut output).await {
                Ok(pumped) => return pumped.and(ending),
                Err(_) if self.output.stalls() > stalls => {}
                Err(_) => return Err(Error::violation("output goes on after the command's end")),
            }
        }
    }

    async fn await_ending(
        &self,
        link: &Link,
        exec: &Call,
        deadline: Option<Instant>,
    ) -> Result<Ending> {
        let cancel = async {
            self.cancel.cancelled().await;
            let _kill = link.call(Request::Signal { exec: exec.id(), signal: SIGKILL });
            sleep(GRACE).await;
        };
        tokio::select! {
            biased;
            reply = exec.reply() => Ok(Ending::Replied(reply?)),
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => Ok(Ending::Hung),
            () = cancel, if deadline.is_some() => Ok(Ending::Hung),
        }
    }
}
