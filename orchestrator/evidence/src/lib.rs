//! What shows afterwards what a guest did, and what keeps secrets out of that. It knows no VM.

mod denial;
mod event;
mod keys;
pub mod ledger;
mod mask;
mod paths;
pub mod receipt;

pub use denial::{Denial, DenialKind, Denials};
pub use event::{Event, Filter, Kind, Source, Verdict};
pub use keys::HostKeys;
pub use mask::{MaskStream, Masker};
pub use paths::PathClass;

/// Why evidence cannot be believed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Unverified(pub String);

pub fn digest(bytes: &[u8]) -> String {
    format!("blake3:{}", blake3::hash(bytes))
}
