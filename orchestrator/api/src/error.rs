use std::io;

use hotcell_protocol::{LinkError, escape_start};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong. Programs may rely on these; new ones may be added.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidRequest,
    /// The request came too slowly.
    RequestTimeout,
    Unauthenticated,
    /// The key's scope does not allow this.
    Forbidden,
    NotFound,
    /// In a sandbox.
    FileNotFound,
    /// The guest does not let this user do that to the file.
    FileDenied,
    UnknownTemplate,
    /// Send the objects, then try again.
    ObjectsMissing,
    ObjectDamaged,
    LimitExceeded,
    /// The thing is not in a state that allows this.
    Conflict,
    /// Too much is waiting: try again later.
    Busy,
    /// The tenant makes too many requests: try again later.
    RateLimited,
    /// The tenant has all that its quota allows.
    QuotaExceeded,
    TemplateBroken,
    /// A layer, a step or a command of a template failed. The message has its output.
    BuildFailed,
    /// The template lacks a signature that the host demands.
    Untrusted,
    /// Resume it first.
    SandboxPaused,
    /// A checkpoint's memory cannot be restored on this host.
    SnapshotUnfit,
    /// The host does not run the profile that the work needs, or the profile cannot do this.
    ProfileUnavailable,
    /// Nothing in the sandbox listens there.
    PortClosed,
    /// The guest panicked, hung, was killed or broke the protocol.
    GuestFailed,
    /// The daemon stopped before the work was done.
    Interrupted,
    HostDiskFull,
    /// NATS, S3 or another host of the fleet is out of reach: try again later.
    Unavailable,
    /// The host that ran it died or was cut off.
    HostLost,
    #[serde(other)]
    Internal,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    /// The cause and the next step. Text from a guest is escaped in it.
    pub message: String,
    /// Tells a guest's full drive from other limits, which E2B's API reports differently.
    #[serde(skip)]
    pub is_guest_disk_full: bool,
}

impl Code {
    pub fn because(self, message: impl Into<String>) -> Error {
        Error { code: self, message: message.into(), is_guest_disk_full: false }
    }
}

impl Error {
    pub fn stopping() -> Self {
        Code::Interrupted.because("the daemon is stopping; try again after `hotcell up`")
    }

    /// Also for what belongs to another tenant.
    pub fn absent(kind: &str, id: &str, lister: &str) -> Self {
        let id = escape_start(id.as_bytes(), 100);
        Code::NotFound.because(format!("there is no {kind} \"{id}\"; `{lister}` lists them"))
    }

    pub fn violation(what: &str) -> Self {
        LinkError::Violation(what.into()).into()
    }

    fn of_the_host(message: String, disk_is_full: bool) -> Self {
        if disk_is_full {
            let advice = "the host's disk is full; free some space or run `hotcell gc`";
            return Code::HostDiskFull.because(format!("{advice} ({message})"));
        }
        Code::Internal.because(message)
    }
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.downcast::<Self>() {
            Ok(ours) => ours,
            Err(error) => Self::of_the_host(error.to_string(), is_full(&error)),
        }
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        let full = error.sqlite_error_code() == Some(rusqlite::ErrorCode::DiskFull);
        Self::of_the_host(format!("the database failed: {error}"), full)
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Code::Internal.because(format!("a record is unreadable: {error}"))
    }
}

impl From<LinkError> for Error {
    fn from(error: LinkError) -> Self {
        Code::GuestFailed.because(error.to_string())
    }
}

impl From<hotcell_store::Error> for Error {
    fn from(error: hotcell_store::Error) -> Self {
        use hotcell_store::Error::*;
        let message = error.to_string();
        match error {
            Missing(_) => Code::ObjectsMissing.because(message),
            Damaged(_) => Code::ObjectDamaged.because(message),
            Invalid(_) | Path(_) => Code::InvalidRequest.because(message),
            Limit(_) => Code::LimitExceeded.because(message),
            Io { cause, .. } => match cause.downcast::<Self>() {
                Ok(ours) => ours,

                Err(cause) => Self::of_the_host(message, is_full(&cause)),
            },
            Database(cause) => cause.into(),
        }
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        let message = format!("{error:#}");
        if error.is::<LinkError>() {
            return Code::GuestFailed.because(message);
        }
        if let Some(ours) = error.downcast_ref::<Self>() {
            return ours.code.because(message);
        }
        let full = error.chain().filter_map(|cause| cause.downcast_ref()).any(is_full);
        match error.downcast::<hotcell_store::Error>() {
            Ok(store) => store.into(),
            Err(_) => Self::of_the_host(message, full),
        }
    }
}

/// The one shape of every error, as RFC 9457 gives it.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{detail}")]
pub struct Problem {
    pub title: String,
    pub status: u16,
    pub code: Code,
    /// The cause and the next step.
    pub detail: String,
}
