//! Names and limits that clients and the daemon must agree on.

use crate::error::{Code, Result};

/// The tenant of whoever may open the daemon's socket. Its administrators operate the host.
pub const DEFAULT_TENANT: &str = "default";
pub const DEFAULT_TEMPLATE: &str = "base";
/// The template that adds to `base` what users of E2B expect.
pub const E2B_TEMPLATE: &str = "e2b";
/// The prefix of every API key. E2B's SDKs refuse a key without it.
pub const KEY_PREFIX: &str = "e2b_";
/// The most bytes of stdin that one request may carry.
pub const MAX_INPUT_BYTES: usize = 1 << 20;
/// The most entries in each list of [`crate::DiffNotes`].
pub const MAX_NOTES: usize = 1000;
/// How many digests one request may name.
pub const MAX_DIGESTS: usize = 10_000;
const MAX_NAME_BYTES: usize = 63;

pub fn check_name(kind: &str, name: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    if (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.bytes().all(is_allowed)
        && !name.starts_with('-')
    {
        return Ok(());
    }
    Err(Code::InvalidRequest.because(format!(
        "{kind}: a name has up to {MAX_NAME_BYTES} of a-z, 0-9 and \"-\", and does not start with \"-\""
    )))
}
