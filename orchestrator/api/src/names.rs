//! Names and limits that clients and the daemon must agree on.

use crate::error::{Code, Result};

/// The tenant of whoever may open the daemon's socket. Its administrators operate the host.
pub const DEFAULT_TENANT: &str = "default";
pub const DEFAULT_TEMPLATE: &str = "base";
/// The template that adds to `base` what users of E2B expect.
pub const E2B_TEMPLATE: &str = "e2b";
pub const DOCKER_TEMPLATE: &str = "docker";
/// The template that E2B's code interpreter asks for.
pub const INTERPRETER_TEMPLATE: &str = "code-interpreter-v1";
/// The built-in templates that a host makes on their first use. A tenant's own template may have
/// one of these names, and then takes its place.
pub const OPTIONAL_TEMPLATES: [&str; 2] = [DOCKER_TEMPLATE, INTERPRETER_TEMPLATE];
/// `NAME:default` is the same as `NAME`.
pub const DEFAULT_TAG: &str = "default";
/// The prefix of every API key. E2B's SDKs refuse a key without it.
pub const KEY_PREFIX: &str = "e2b_";
/// The most bytes of stdin that one request may carry.
pub const MAX_INPUT_BYTES: usize = 1 << 20;
/// The most entries in each list of [`crate::DiffNotes`].
pub const MAX_NOTES: usize = 1000;
/// How many digests one request may name.
pub const MAX_DIGESTS: usize = 10_000;
const MAX_NAME_BYTES: usize = 63;
const MAX_TEMPLATE_NAME_BYTES: usize = 128;

/// Checks `NAME` or `NAME:TAG`, and returns it without a tag `default`.
pub fn check_template_name(text: &str) -> Result<&str> {
    let (name, tag) = split_tag(text);
    let is_made_of = |part: &str, others: &str| {
        let is_allowed =
            |it: char| it.is_ascii_lowercase() || it.is_ascii_digit() || others.contains(it);
        (1..=MAX_TEMPLATE_NAME_BYTES).contains(&part.len()) && part.chars().all(is_allowed)
    };
    // A digest starts with `blake3:`.
    if is_made_of(name, "-_")
        && is_made_of(tag, "-_.")
        && !text.starts_with('-')
        && !text.starts_with("blake3:")
    {
        return Ok(if tag == DEFAULT_TAG { name } else { text });
    }
    Err(Code::InvalidRequest.because(format!(
        "a template's name has up to {MAX_TEMPLATE_NAME_BYTES} of a-z, 0-9, \"-\" and \"_\", and does not start \
         with \"-\"; a tag after \":\" may also have dots"
    )))
}

pub fn split_tag(name: &str) -> (&str, &str) {
    name.split_once(':').unwrap_or((name, DEFAULT_TAG))
}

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
