//! Evidence of what a guest did: ledgers, receipts, and the masking that keeps secrets out of them.
//! This crate does not depend on the runtime.

mod denial;
mod event;
mod keyring;
mod keys;
pub mod ledger;
mod mask;
mod paths;
pub mod receipt;
mod sha256;

pub use denial::{Denial, DenialKind, Denials};
pub use event::{Event, Filter, Kind, Source, Verdict};
pub use keyring::{Keyring, keyed_hash};
pub use keys::HostKeys;
pub use mask::{MaskStream, Masker};
pub use paths::PathClass;
pub use sha256::Sha256;

/// The reason why a ledger, a receipt or a key failed verification.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Unverified(pub String);

pub fn digest(bytes: &[u8]) -> String {
    format!("blake3:{}", blake3::hash(bytes))
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
