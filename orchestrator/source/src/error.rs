use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use hotcell_protocol::{PathError, escape};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message includes its cause, and untrusted text in it is escaped.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Malformed input, or options that do not go with it.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}; leave that out of the input, or name a smaller one")]
    Limit(String),
    #[error("{0}; rename or remove it in the input")]
    Path(#[from] PathError),
    #[error("\"{path}\" changed while it was read; try again when nothing writes to it")]
    Changed { path: String },
    #[error("cannot read \"{path}\": {cause}; {}", next_step(cause))]
    Unreadable { path: String, cause: io::Error },
    #[error("cannot use a temporary file: {0}; make room, or point TMPDIR elsewhere")]
    Temporary(io::Error),
    /// A repository that is damaged, incomplete or out of reach.
    #[error("{0}")]
    Git(String),
    /// The writer that was given to [`crate::Upload::write_pack`] failed.
    #[error("cannot send the input: {0}")]
    Send(io::Error),
    #[error(transparent)]
    Store(hotcell_store::Error),
}

impl Error {
    pub(crate) fn unreadable(path: &Path, cause: impl Into<io::Error>) -> Self {
        Self::Unreadable { path: show(path), cause: cause.into() }
    }

    pub(crate) fn no_git_dir(reason: &str) -> Self {
        Self::Invalid(format!(
            "--with-git needs a commit of a whole git repository, and {reason}; \
             name the top of a repository, or leave out --with-git"
        ))
    }
}

impl From<hotcell_store::Error> for Error {
    fn from(error: hotcell_store::Error) -> Self {
        match error {
            hotcell_store::Error::Limit(message) => Self::Limit(message),
            // No store is open here, so its only I/O is the writing of a pack.
            hotcell_store::Error::Io { cause, .. } => Self::Send(cause),
            other => Self::Store(other),
        }
    }
}

fn next_step(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::PermissionDenied => "make it readable, or leave it out of the input",
        _ => "check the path",
    }
}

pub(crate) fn show(path: &Path) -> String {
    escape(path.as_os_str().as_bytes())
}
