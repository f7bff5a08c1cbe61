//! Why an image cannot be unpacked. All text from it is escaped, and a message holds its cause.

use std::io;

use crate::Digest;

#[derive(Debug, thiserror::Error)]
pub enum UnpackError {
    #[error("the image has {found} layers, above the limit of {limit}; squash it")]
    TooManyLayers { found: usize, limit: usize },
    /// `number` counts from 1, the lowest.
    #[error("layer {number}: {cause}")]
    Layer { number: usize, cause: LayerError },
    #[error("cannot write the root image: {0}")]
    Write(io::Error),
}

impl From<io::Error> for UnpackError {
    fn from(error: io::Error) -> Self {
        Self::Write(error)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum LayerError {
    #[error("`{path}`: {cause}")]
    Entry { path: String, cause: Box<LayerError> },
    #[error("{0} leaves the image's root; do not trust this image")]
    LeavesRoot(String),
    #[error("the image passes the limit of {limit} {of}; use a smaller one")]
    Limit { limit: u64, of: &'static str },
    #[error("its content is {found}, but the image names {expected}; fetch or build it again")]
    WrongDiffId { expected: Digest, found: Digest },
    #[error("the layer is cut short; fetch or build the image again")]
    Truncated,
    #[error("the layer cannot be read ({0}); fetch or build the image again")]
    Unreadable(String),
    #[error("the layer is malformed: {0}; build the image again")]
    Malformed(&'static str),
    #[error("it is a hard link to `{0}`, which is missing or a directory; build the image again")]
    BadLink(String),
    #[error("{0}; build the image without that")]
    Unsupported(String),
    #[error("cannot write the scratch file: {0}")]
    Scratch(io::Error),
}
