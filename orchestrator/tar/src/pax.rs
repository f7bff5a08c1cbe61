//! The records of a pax header: `LENGTH KEY=VALUE\n`, where a value can hold any byte.

use std::str::FromStr;

use crate::{Error, Result};

const MALFORMED: Error = Error::Malformed("a pax header is damaged");

/// Records are parsed again at each use, so that many small ones take no more memory than their text.
#[derive(Default)]
pub struct Pax(Vec<u8>);

impl Pax {
    pub fn parse(bytes: Vec<u8>) -> Result<Self> {
        let mut rest = bytes.as_slice();
        while !rest.is_empty() {
            (_, _, rest) = record(rest).ok_or(MALFORMED)?;
        }
        Ok(Self(bytes))
    }

    /// The last record of a key counts. An empty one leaves the ordinary header's field in force.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        let (_, value) = self.with_prefix(key).filter(|(rest, _)| rest.is_empty()).last()?;
        (!value.is_empty()).then_some(value)
    }

    pub fn number(&self, key: &str) -> Result<Option<u64>> {
        self.get(key).map(|value| number(value).ok_or(MALFORMED)).transpose()
    }

    pub fn mtime(&self) -> Result<Option<(i64, u32)>> {
        self.get("mtime").map(|value| time(value).ok_or(MALFORMED)).transpose()
    }

    /// The records whose keys start with `prefix`, in order: the rest of each key, and its value.
    pub fn with_prefix(&self, prefix: &str) -> impl Iterator<Item = (&[u8], &[u8])> {
        std::iter::successors(record(&self.0), |(_, _, rest)| record(rest))
            .filter_map(move |(key, value, _)| Some((key.strip_prefix(prefix.as_bytes())?, value)))
    }
}

/// Returns the first record's key and value, and the bytes after it.
fn record(bytes: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let (length, _) = split(bytes, b' ')?;
    let (record, rest) = bytes.split_at_checked(number(length)?)?;
    let (key, value) = split(record.get(length.len() + 1..)?.strip_suffix(b"\n")?, b'=')?;
    Some((key, value, rest))
}

fn time(value: &[u8]) -> Option<(i64, u32)> {
    let (seconds, fraction) = split(value, b'.').unwrap_or((value, &[]));
    let seconds: i64 = number(seconds)?;
    let mut digits = fraction.iter().chain(&[b'0'; 9]).take(9);
    let nanos =
        digits.try_fold(0, |sum, &digit| Some(sum * 10 + char::from(digit).to_digit(10)?))?;
    Some(if value.starts_with(b"-") && nanos > 0 {
        (seconds.saturating_sub(1), 1_000_000_000 - nanos)
    } else {
        (seconds, nanos)
    })
}

fn split(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = bytes.iter().position(|&byte| byte == separator)?;
    Some((&bytes[..at], &bytes[at + 1..]))
}

pub fn number<T: FromStr>(bytes: &[u8]) -> Option<T> {
    str::from_utf8(bytes).ok()?.parse().ok()
}
