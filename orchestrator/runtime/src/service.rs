//! A template's service: a command that is running and ready in every guest of that template.

use std::future::ready;
use std::time::Duration;

use anyhow::{Result, bail};
use hotcell_api::Code;
use hotcell_evidence::Masker;
use hotcell_protocol::files::{FileOperation, FileRequest};
use hotcell_protocol::host::{Call, Link};
use hotcell_protocol::{
    Channel, Command, LinkError, Renewal, Reply, Request, ServiceRequest, Status,
};
use serde::Serialize;
use tokio::time::{sleep, timeout};

use crate::escape_for_message;
use crate::host::last_lines;

const POLL: Duration = Duration::from_millis(100);
const TAIL_BYTES: usize = 8 << 10;
const TAIL_LINES: usize = 20;
/// OpenSSL reseeds itself from the kernel once its seed is an hour old. So a service that goes into a
/// snapshot starts with its clock this far behind, and every clone draws its own seed.
const CLOCK_LAG: Duration = Duration::from_mins(65);

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Service {
    /// The working directory, which is made if the image lacks it.
    pub directory: Option<String>,
    pub start: Option<Command>,
    /// The service is ready once all of these checks have passed.
    pub ready: Vec<Readiness>,
    pub timeout: Duration,
    /// Start the service in each VM, instead of once before the snapshot, whose clones would all have
    /// the keys that the service has made.
    pub starts_in_each_clone: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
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
    /// Starts the service, and returns once it is ready.
    pub async fn start(&self, link: &Link) -> Result<()> {
        self.start_masked(link, &Masker::default()).await
    }

    /// Like [`Service::start`], in a guest that has secrets.
    pub async fn start_masked(&self, link: &Link, masker: &Masker) -> Result<()> {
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
        let started = link.call(Request::Service(ServiceRequest::Start(start.clone())));
        let call = link.call(Request::Service(ServiceRequest::Follow { is_recorded: false }));
        timeout(crate::rehearsal::TIMEOUT, crate::expect_done(&started)).await??;
        self.await_start(link, &call, masker).await
    }

    /// Waits until the service, which `call` runs, is ready. An error has its output.
    pub async fn await_start(&self, link: &Link, call: &Call, masker: &Masker) -> Result<()> {
        let (mut output, mut last_failure) = (Tail::default(), String::new());
        let failed = async {
            let take = |bytes: Vec<u8>| {
                output.add(&bytes);
                ready(())
            };
            match follow(call, masker, take).await? {
                // A start command that succeeds may have left a daemon running, so keep waiting for
                // the checks.
                None => std::future::pending().await,
                Some(failure) => anyhow::Ok(failure),
            }
        };
        let checked = timeout(self.timeout, self.await_readiness(link, masker, &mut last_failure));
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

    /// Starts the service in a VM that is about to become a snapshot, if it belongs there.
    pub(crate) async fn start_for_snapshot(&self, link: &Link) -> Result<()> {
        if self.starts_in_each_clone {
            return Ok(());
        } else if self.start.is_some() {
            let now = crate::renewal(false)?;
            renew(link, Renewal { unix_time: now.unix_time.saturating_sub(CLOCK_LAG), ..now })
                .await?;
        }
        self.start(link).await
    }

    /// Gives a new clone a service with random state of its own: by reseeding the one from the
    /// snapshot, or else by starting it.
    pub async fn start_in_clone(&self, link: &Link) -> Result<()> {
        if self.start.is_none() {
            return Ok(());
        }
        // The kernel's random generator comes first, since it still has the snapshot's state.
        renew(link, crate::renewal(true)?).await?;
        if !self.starts_in_each_clone && reseed(link).await?.is_none() {
            return Ok(());
        }
        self.start(link).await
    }

    /// Makes the service ready in a VM for the pool, with a longer timeout because that runs at the
    /// lowest priority. The checks also map the pages that the service needs to answer.
    pub async fn warm_up(&self, link: &Link) -> Result<()> {
        let limit = self.timeout.max(crate::rehearsal::TIMEOUT);
        Self { timeout: limit, ..self.clone() }.start_in_clone(link).await?;
        if self.starts_in_each_clone {
            return Ok(());
        }
        let (mut last_failure, unmasked) = (String::new(), Masker::default());
        let checked =
            timeout(limit, self.await_readiness(link, &unmasked, &mut last_failure)).await;
        checked.map_err(|_| {
            Code::BuildFailed.because(format!("a clone's service is not ready: {last_failure}"))
        })?
    }

    async fn await_readiness(
        &self,
        link: &Link,
        masker: &Masker,
        last_failure: &mut String,
    ) -> Result<()> {
        *last_failure = "the check has not ended".into();
        for check in &self.ready {
            while let Some(failure) = check.failure(link.call(check.request()), masker).await? {
                *last_failure = failure;
                sleep(POLL).await;
            }
        }
        Ok(())
    }
}

impl Readiness {
    /// The same check, which fails once it has taken `limit`.
    pub fn within(&self, limit: Duration) -> Self {
        match self {
            Self::Port(port) => Self::Port(*port),
            Self::Command(command) => {
                Self::Command(Command { timeout: Some(limit), ..command.clone() })
            }
        }
    }

    pub fn request(&self) -> Request {
        match self {
            Self::Port(port) => Request::Connect { port: *port },
            Self::Command(command) => Request::Exec(command.clone()),
        }
    }

    /// Waits for the `call` of [`Readiness::request`], and returns why the check has failed, if it has.
    pub async fn failure(&self, call: Call, masker: &Masker) -> Result<Option<String>> {
        if let Self::Port(port) = self {
            return Ok(connected(call).await?.err().map(|reason| format!("port {port}: {reason}")));
        }
        let failure = await_end(&call, "the check", masker, |_| ready(())).await?;
        Ok(failure.map(|error| error.message))
    }
}

async fn renew(link: &Link, renewal: Renewal) -> Result<()> {
    let renewed = link.call(Request::Thaw(renewal));
    timeout(crate::rehearsal::TIMEOUT, crate::expect_done(&renewed)).await?
}

/// Reseeds the service's Python and Node.js processes. Returns why that failed, if it did.
pub async fn reseed(link: &Link) -> Result<Option<String>> {
    let call = link.call(Request::Service(ServiceRequest::Reseed));
    match timeout(crate::rehearsal::TIMEOUT, call.reply()).await?? {
        Reply::Done => Ok(None),
        Reply::Refused(reason) => Ok(Some(escape_for_message(&reason))),
        _ => bail!(LinkError::Violation("a reply fits no request".into())),
    }
}

/// Fails with [`Code::BuildFailed`] unless the command exits with 0. Its output is masked.
pub async fn run_to_end<F: Future<Output = ()>>(
    link: &Link,
    title: &str,
    command: Command,
    masker: &Masker,
    show: impl FnMut(Vec<u8>) -> F,
) -> Result<()> {
    let failure = await_end(&link.call(Request::Exec(command)), title, masker, show).await?;
    failure.map_or(Ok(()), |error| Err(error.into()))
}

/// Returns how the command failed, with the end of its output, or `None` if it succeeded.
async fn await_end<F: Future<Output = ()>>(
    call: &Call,
    title: &str,
    masker: &Masker,
    mut show: impl FnMut(Vec<u8>) -> F,
) -> Result<Option<hotcell_api::Error>> {
    let mut output = Tail::default();
    let take = |bytes: Vec<u8>| {
        output.add(&bytes);
        show(bytes)
    };
    let failure = follow(call, masker, take).await?;
    Ok(failure.map(|failure| output.error(format!("{title} {failure}"))))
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
    connected(link.call_with_backpressure(Request::Connect { port }).await).await
}

async fn connected(call: Call) -> Result<Result<Call, String>, LinkError> {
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
