//! Why an image cannot be fetched. Each message includes its cause, with untrusted text escaped.

use std::error::Error;
use std::io;

use crate::{Digest, escaped};

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error(
        "this names no image ({0}); write [HOST/]NAME[:TAG][@DIGEST], oci:DIR[:TAG] or \
         docker-archive:FILE[:NAME:TAG]"
    )]
    BadSource(String),
    #[error("this names no mirror; write [REGISTRY=]HOST[/PREFIX]")]
    BadMirror,
    #[error("`{0}` is no sha256 or sha512 digest")]
    BadDigest(String),
    #[error(
        "{what} has the digest {found}, not {expected}: it was damaged or changed; \
         push or save the image again"
    )]
    WrongDigest { what: String, expected: Digest, found: Digest },
    #[error(
        "{what} does not have the {expected} bytes that the image states: it was damaged or \
         changed; push or save the image again"
    )]
    WrongSize { what: String, expected: u64 },
    #[error(
        "the image is for {0}, but Hotcell runs linux/amd64; pull or build it with \
         `--platform linux/amd64`"
    )]
    WrongPlatform(String),
    #[error("{what} passes the limit of {limit} {unit}; use a smaller image")]
    Limit { what: String, limit: u64, unit: &'static str },
    #[error("{what} is malformed ({cause}); push or save the image again")]
    Malformed { what: String, cause: String },
    #[error("{0}")]
    Unsupported(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    Registry(String),
    #[error("cannot read {what}: {cause}")]
    Read { what: String, cause: String },
    #[error("cannot write to the scratch directory: {0}")]
    Scratch(io::Error),
}

impl FetchError {
    pub(super) fn malformed(what: &str, cause: impl ToString) -> Self {
        Self::Malformed { what: what.to_owned(), cause: escaped(cause.to_string()) }
    }

    pub(super) fn read(what: &str, error: &io::Error) -> Self {
        Self::Read { what: what.to_owned(), cause: root_cause(error) }
    }
}

/// The outer errors of an HTTP client say little, and can quote a URL that holds a secret.
pub fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    escaped(error.to_string())
}
