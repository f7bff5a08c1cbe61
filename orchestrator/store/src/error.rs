use std::io;

use hotcell_protocol::PathError;

use crate::Digest;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message is complete: it includes its cause, and untrusted text in it is escaped.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} is not in the store")]
    Missing(Digest),
    #[error("{0} is damaged in the store; run `hotcell fsck`, then send the content again")]
    Damaged(Digest),
    /// Malformed input.
    #[error("{0}")]
    Invalid(String),
    /// Well-formed input that is past a stated limit.
    #[error("{0}")]
    Limit(String),
    #[error(transparent)]
    Path(#[from] PathError),
    #[error("cannot {action}: {cause}")]
    Io { action: String, cause: io::Error },
    #[error("the store's database failed: {0}")]
    Database(rusqlite::Error),
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        Self::Database(error)
    }
}

/// Names the step that an I/O error belongs to.
pub trait IoContext<T> {
    /// `action` completes "cannot …".
    fn cannot<S: Into<String>>(self, action: impl FnOnce() -> S) -> Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn cannot<S: Into<String>>(self, action: impl FnOnce() -> S) -> Result<T> {
        self.map_err(|cause| Error::Io { action: action().into(), cause: cause.into() })
    }
}
