//! A template's service: a command that is running and ready in every guest of that template.

use hotcell_api::Code;
use std::future::ready;
use std::time::Duration;

use anyhow::{Result, bail};
use hotcell_evidence::Masker;
use hotcell_protocol::files::{FileOperation, FileRequest};
use hotcell_protocol::host::{Call, Link};
use hotcell_protocol::{Channel, Command, LinkError, Reply, Request, Status};
use serde::Serialize;
use tokio::time::{sleep, timeout};

use crate::escape_for_message;
use crate::host::last_lines;

const POLL: Duration = Duration::from_millis(100);
const TAIL_BYTES: usize = 8 << 10;
const TAIL_LINES: usize = 20;

#[derive(Debug, Clone, Default, Serialize)]
pub struct Service {
    /// The working directory, which is made if the image lacks it.
    pub directory: Option<String>,
    pub start: Option<Command>,
    /// The service is ready once all of these checks have passed.
    pub ready: Vec<Readiness>,
    pub timeout: Duration,
    /// Start the service in each VM, instead of once before the snapshot. All clones of a process
    /// have the same keys and random state, so a service may be in a snapshot only if it renews
    /// those.
    pub starts_in_each_clone: bool,
}

#[derive(Debug, Clone, Serialize)]
pub enum Readiness {
    Port(u16),
    Command(Command),
}

/// The last bytes of a command's output.
#[derive(Default)]
struct Tail(Vec<u8>);

impl Tail {
    fn add(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
        self.0.drain(..self.0.len().saturating_sub(TAIL_BYTES));
    }

    fn error(&self, summary: String) -> hotcell_api::Error {
        Code::BuildFailed.because(match self.0.is_empty() {
            true => format!("{summary}, without output"),
            false => format!("{summary}; its output ends:\n{}", last_lines(&self.0, TAIL_LINES)),
        })
    }
}

impl Service {
    /// Starts the service, and returns once it is ready. Its later output is discarded.
    pub async fn start(&self, link: &Link) -> Result<()> {
        if let Some(directory) = &self.directory {
            let request = FileRequest {
                is_privileged: false,
                user: "root".into(),
                path: directory.clone().into(),
                operation: FileOperation::MakeDirectory,
            };
            // The reply is ignored. If the directory is unusable, the command that needs it reports
            // why.
            timeout(self.timeout, link.call(Request::File(request)).reply()).await??;
        }
        let Some(start) = &self.start else { return Ok(()) };
        let (call, mut output, mut last_failure) =
            (link.call(Request::Exec(start.clone())), Tail::default(), String::new());
        let failed = async {
            match follow(&call, &Masker::default(), |bytes| {
                output.add(&bytes);
                ready(())
            })
            .await?
            {
                // A start command that succeeds may have left a daemon running, so keep waiting for
                // the checks.
                None => std::future::pending().await,
                Some(failure) => anyhow::Ok(failure),
            }
        };
        let checked = timeout(self.timeout, self.await_readiness(link, &mut last_failure));
        let summary = tokio::select! {
            biased;
            failure = failed => format!("the start command {}", failure?),
            checked = checked => match checked {
                Ok(checked) => return checked,
                Err(_) => format!(
                    "the service was not ready within {:?} (ready.timeout): {last_failure}\nThe start command runs",
                    self.timeout
                ),
            },
        };
        Err(output.error(summary).into())
    }

    /// Starts the service in a VM that was restored on demand, unless it is in the snapshot and so
    /// runs already.
    pub async fn start_in_clone(&self, link: &Link) -> Result<()> {
        if !self.starts_in_each_clone {
            return Ok(());
        }
        // Reseed the kernel's random generator first, since it still has the snapshot's state.
        let renewed = link.call(Request::Thaw(crate::renewal(true)?));
        timeout(crate::rehearsal::TIMEOUT, crate::expect_done(&renewed)).await??;
        self.start(link).await
    }

    /// Makes the service ready in a VM for the pool, with a longer timeout because that runs at the
    /// lowest priority. The checks also map the pages that the service needs to answer.
    pub async fn warm_up(&self, link: &Link) -> Result<()> {
        let limit = self.timeout.max(crate::rehearsal::TIMEOUT);
        if self.starts_in_each_clone {
            return Self { timeout: limit, ..self.clone() }.start_in_clone(link).await;
        }
        let mut last_failure = String::new();
        let checked = timeout(limit, self.await_readiness(link, &mut last_failure)).await;
        checked.map_err(|_| {
            Code::BuildFailed.because(format!("a clone's service is not ready: {last_failure}"))
        })?
    }

    async fn await_readiness(&self, link: &Link, last_failure: &mut String) -> Result<()> {
        *last_failure = "the check has not ended".into();
        for check in &self.ready {
            loop {
                *last_failure = match check {
                    Readiness::Port(port) => match connect(link, *port).await? {
                        Ok(_) => break,
                        Err(reason) => format!("port {port}: {reason}"),
                    },
                    Readiness::Command(command) => {
                        match run_to_end(
                            link,
                            "the check",
                            command.clone(),
                            &Masker::default(),
                            |_| ready(()),
                        )
                        .await
                        {
                            Ok(()) => break,
                            Err(error) => error.downcast::<hotcell_api::Error>()?.message,
                        }
                    }
                };
                sleep(POLL).await;
            }
        }
        Ok(())
    }
}

/// Fails with [`Code::BuildFailed`] unless the command exits with 0. Its output is masked.
pub async fn run_to_end<F: Future<Output = ()>>(
    link: &Link,
    title: &str,
    command: Command,
    masker: &Masker,
    mut show: impl FnMut(Vec<u8>) -> F,
) -> Result<()> {
    let (call, mut output) = (link.call(Request::Exec(command)), Tail::default());
    let take = |bytes: Vec<u8>| {
        output.add(&bytes);
        show(bytes)
    };
    match follow(&call, masker, take).await? {
        None => Ok(()),
        Some(failure) => Err(output.error(format!("{title} {failure}")).into()),
    }
}

/// Passes stdout and stderr to `take`. Returns how the command failed, or `None` if it succeeded.
async fn follow<F: Future<Output = ()>>(
    call: &Call,
    masker: &Masker,
    mut take: impl FnMut(Vec<u8>) -> F,
) -> Result<Option<String>> {
    let (mut is_open, mut streams) = ([true; 2], [masker.stream(), masker.stream()]);
    while is_open != [false; 2] {
        let (index, bytes) = tokio::select! {
            bytes = call.read(Channel::Main), if is_open[0] => (0, bytes?),
            bytes = call.read(Channel::Stderr), if is_open[1] => (1, bytes?),
        };
        is_open[index] = bytes.is_some();
        let masked = match bytes {
            Some(bytes) => streams[index].push(bytes),
            None => streams[index].release(),
        };
        if !masked.is_empty() {
            take(masked).await;
        }
    }
    Ok(match call.reply().await? {
        Reply::Exited(exit) => match exit.status {
            _ if exit.timed_out => Some("timed out".into()),
            Status::Code(0) => None,
            _ if exit.out_of_memory => Some("ran out of memory".into()),
            Status::Code(code) => Some(format!("exited with {code}")),
            Status::Signal(signal) => Some(format!("was killed by signal {signal}")),
        },
        Reply::Refused(reason) | Reply::Failed(reason) => {
            Some(format!("cannot run: {}", escape_for_message(&reason)))
        }
        _ => bail!(LinkError::Violation("a reply fits no request".into())),
    })
}

/// Connects to a port in the guest. The inner error is the guest's reason for refusing.
pub async fn connect(link: &Link, port: u16) -> Result<Result<Call, String>, LinkError> {
    let call = link.call_with_backpressure(Request::Connect { port }).await;
    let refusal = tokio::select! {
        reply = call.reply() => Some(reply?),
        connected = call.read(Channel::Stderr) => connected.map(|_| None)?,
    };
    match refusal {
        None => Ok(Ok(call)),
        Some(Reply::Refused(reason)) => Ok(Err(escape_for_message(&reason))),
        Some(_) => Err(LinkError::Violation("a reply fits no request".into())),
    }
}
