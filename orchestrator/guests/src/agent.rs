//! Requests to a guest's agent, and the time that it gets to answer.

use std::time::Duration;

use hotcell_api::{Code, Error, Result};
use hotcell_protocol::host::Link;
use hotcell_protocol::{LinkError, Reply, Request};
use hotcell_runtime::escape_for_message;
use tokio::time::timeout;

/// The timeout for steps that a healthy guest completes at once.
pub const GRACE: Duration = Duration::from_secs(15);

/// The timeout for a request that may have to wait behind others.
pub const REQUEST_TIMEOUT: Duration = Duration::from_mins(2);

/// Awaits `work`, and fails if the guest has not answered within [`REQUEST_TIMEOUT`].
pub async fn with_timeout<T>(work: impl Future<Output = Result<T, LinkError>>) -> Result<T> {
    let silent = |_| {
        let limit = humantime::format_duration(REQUEST_TIMEOUT);
        Code::GuestFailed.because(format!(
            "the guest has not answered for {limit}; try again, or remove the sandbox"
        ))
    };
    Ok(timeout(REQUEST_TIMEOUT, work).await.map_err(silent)??)
}

pub async fn ask(link: &Link, request: Request) -> Result<Reply> {
    with_timeout(async { link.call_with_backpressure(request).await.reply().await }).await
}

/// Fails unless the reply is `Done`.
pub fn expect_done(reply: Reply) -> Result<()> {
    match reply {
        Reply::Done => Ok(()),
        other => Err(unexpected(other)),
    }
}

/// Turns a reply that the caller did not expect into an error.
pub fn unexpected(reply: Reply) -> Error {
    match reply {
        Reply::Refused(reason) => Code::InvalidRequest.because(escape_for_message(&reason)),
        Reply::Failed(reason) => Code::GuestFailed.because(escape_for_message(&reason)),
        Reply::DriveFailed => write_failed(),
        _ => Error::violation("a reply fits no request"),
    }
}

pub fn write_failed() -> Error {
    Code::HostDiskFull.because(
        "the host failed a write to the guest's drives, so the guest was stopped; free some space on the host's disk",
    )
}
