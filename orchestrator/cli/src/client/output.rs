//! Reads part of a command's stored output, without waiting for new output.

use std::io::{BufRead, BufReader};

use anyhow::{Context, Result};
use hotcell_api::{Event, OutputStream, from_base64};
use serde::de::IgnoredAny;

use super::Client;

impl Client {
    /// Returns an offset and up to `limit` contiguous bytes of a stream from there. The offset is
    /// later than `offset` if the bytes there were not stored. `lengths` are the known lengths of
    /// both streams.
    pub fn stored_output(
        &self,
        route: &[&str],
        lengths: [u64; 2],
        stream: OutputStream,
        offset: u64,
        limit: usize,
    ) -> Result<(u64, Vec<u8>)> {
        let (length, mut offsets) = (lengths[stream as usize], lengths);
        let (mut start, mut bytes) = (offset, Vec::new());
        if offset >= length {
            return Ok((start, bytes));
        }
        offsets[stream as usize] = offset;
        let [stdout, stderr] = offsets.map(|offset| offset.to_string());
        let query = [("stdout_offset", stdout.as_str()), ("stderr_offset", &stderr)];
        let events = self.open(&[route, &["events"]].concat(), &query)?;
        for line in BufReader::with_capacity(256 << 10, events).lines() {
            let line = line.context("the daemon went away; try again when it is back")?;
            let event: Event<IgnoredAny> =
                serde_json::from_str(&line).context("the daemon sent a malformed event")?;
            let (at, data) = match (event, stream) {
                (Event::Stdout { offset, data_base64 }, OutputStream::Stdout)
                | (Event::Stderr { offset, data_base64 }, OutputStream::Stderr) => {
                    (offset, data_base64)
                }
                _ => continue,
            };
            if bytes.is_empty() {
                start = at;
            } else if at.checked_sub(start) != Some(bytes.len() as u64) {
                break;
            }
            bytes.extend(from_base64("output", &data)?);
            if bytes.len() >= limit || bytes.len() as u64 >= length.saturating_sub(start) {
                break;
            }
        }
        bytes.truncate(length.saturating_sub(start).min(limit as u64) as usize);
        Ok((start, bytes))
    }
}
