//! How bytes, variants and times are written in JSON.

use std::time::{Duration, SystemTime};

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;

use crate::error::{Code, Result};

pub fn to_base64(bytes: &[u8]) -> String {
    BASE64_STANDARD.encode(bytes)
}

pub fn from_base64(field: &str, text: &str) -> Result<Vec<u8>> {
    let bytes = BASE64_STANDARD.decode(text);
    bytes.map_err(|error| Code::InvalidRequest.because(format!("{field} is not base64: {error}")))
}

/// Returns the bytes as lossy text and, if they are not UTF-8, also as base64.
pub fn text_and_base64(bytes: &[u8]) -> (String, Option<String>) {
    let exact = str::from_utf8(bytes).is_err().then(|| to_base64(bytes));
    (String::from_utf8_lossy(bytes).into_owned(), exact)
}

/// Returns the name that an enum's variant has in JSON.
pub fn word(variant: impl serde::Serialize) -> String {
    serde_json::to_string(&variant).unwrap_or_default().replace('"', "")
}

pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

/// RFC 3339 in UTC, at a fixed width, so that text order is time order.
pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

/// How long ago a [`timestamp`] was; zero if it is still to come.
pub fn age_of(timestamp: &str) -> Duration {
    humantime::parse_rfc3339(timestamp)
        .ok()
        .and_then(|time| time.elapsed().ok())
        .unwrap_or_default()
}

/// How long it is until a [`timestamp`]; zero if it has passed.
pub fn time_until(timestamp: &str) -> Duration {
    let time = humantime::parse_rfc3339(timestamp).ok();
    time.and_then(|time| time.duration_since(SystemTime::now()).ok()).unwrap_or_default()
}
