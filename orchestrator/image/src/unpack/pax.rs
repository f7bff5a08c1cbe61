//! The records of a pax header: `LENGTH KEY=VALUE\n`, where a value can hold any byte.

use std::collections::BTreeMap;
use std::str::FromStr;

use hotcell_ext4::Time;

use super::LayerError;

const MALFORMED: LayerError = LayerError::Malformed("a pax header is damaged");

#[derive(Default)]
pub struct Pax(BTreeMap<Vec<u8>, Vec<u8>>);

impl Pax {
    pub fn parse(mut bytes: &[u8]) -> Result<Self, LayerError> {
        let mut records = BTreeMap::new();
        while !bytes.is_empty() {
            let (key, value, rest) = record(bytes).ok_or(MALFORMED)?;
            records.insert(key.to_vec(), value.to_vec());
            bytes = rest;
        }
        Ok(Self(records))
    }

    /// An empty value leaves the field of the ordinary header in force.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.0.get(key.as_bytes()).map(Vec::as_slice).filter(|value| !value.is_empty())
    }

    pub fn number(&self, key: &str) -> Result<Option<u64>, LayerError> {
        self.get(key).map(|value| number(value).ok_or(MALFORMED)).transpose()
    }

    pub fn mtime(&self) -> Result<Option<Time>, LayerError> {
        self.get("mtime").map(|value| time(value).ok_or(MALFORMED)).transpose()
    }

    /// The records whose keys start with `prefix`, without it.
    pub fn below(&self, prefix: &str) -> BTreeMap<Vec<u8>, Vec<u8>> {
        let strip = |key: &[u8]| key.strip_prefix(prefix.as_bytes()).map(<[u8]>::to_vec);
        self.0.iter().filter_map(|(key, value)| Some((strip(key)?, value.clone()))).collect()
    }
}

fn record(bytes: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let (length, _) = split(bytes, b' ')?;
    let (record, rest) = bytes.split_at_checked(number(length)?)?;
    let (key, value) = split(record.get(length.len() + 1..)?.strip_suffix(b"\n")?, b'=')?;
    Some((key, value, rest))
}

fn time(value: &[u8]) -> Option<Time> {
    let (seconds, fraction) = split(value, b'.').unwrap_or((value, &[]));
    let seconds: i64 = number(seconds)?;
    let mut digits = fraction.iter().chain(&[b'0'; 9]).take(9);
    let nanos =
        digits.try_fold(0, |sum, &digit| Some(sum * 10 + char::from(digit).to_digit(10)?))?;
    Some(if value.starts_with(b"-") && nanos > 0 {
        Time { seconds: seconds.saturating_sub(1), nanos: 1_000_000_000 - nanos }
    } else {
        Time { seconds, nanos }
    })
}

fn split(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = bytes.iter().position(|&byte| byte == separator)?;
    Some((&bytes[..at], &bytes[at + 1..]))
}

fn number<T: FromStr>(bytes: &[u8]) -> Option<T> {
    str::from_utf8(bytes).ok()?.parse().ok()
}
