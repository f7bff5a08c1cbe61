//! A command's output, from the guest to its logs, where any number of clients follow it. The guest
//! keeps what is not in a log yet, so the daemon's death loses none of it.

use std::collections::HashMap;
use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use hotcell_api::{Code, Error, OutputStream, Result, Run};
use hotcell_evidence::MaskStream;
use hotcell_protocol::Channel;
use hotcell_protocol::host::Call;
use hotcell_sync::blocking;
use tokio::sync::watch;
use tokio::time::sleep;

use super::log::{Extent, Log};
use crate::recorder::LedgerRecorder;

/// Once a log's head is full, the command is paused when it is this far ahead of a follower.
const LEAD_BYTES: u64 = 1 << 20;

pub struct Output {
    stem: PathBuf,
    pub(super) state: watch::Sender<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub extents: [Extent; 2],
    /// Whether the output is complete.
    pub is_closed: bool,
    /// Whether backpressure is off. Once the command has ended, no follower may delay its result.
    is_backpressure_lifted: bool,
    follower_offsets: HashMap<u64, [u64; 2]>,
    last_follower: u64,
    /// The number of writes that failed because the disk was full.
    stalls: u64,
}

/// Pauses the command while one follower lags too far behind, until it is dropped.
pub struct Backpressure {
    output: Arc<Output>,
    id: u64,
}

impl Output {
    /// Opens the logs with the path prefix `stem`, including any that are already on disk.
    pub fn open(stem: PathBuf, run: &Run) -> Arc<Self> {
        let lengths = [run.stdout_bytes, run.stderr_bytes];
        let extents = OutputStream::BOTH
            .map(|stream| Log::new(&stem, stream).extent(lengths[stream as usize]));
        Arc::new(Self { stem, state: watch::Sender::new(State { extents, ..State::default() }) })
    }

    pub(super) fn log(&self, stream: OutputStream) -> Log {
        Log::new(&self.stem, stream)
    }

    /// Opens the stored start of a stream, or returns `None` if it is empty.
    pub fn head(&self, stream: OutputStream) -> Result<Option<File>> {
        match File::open(&self.log(stream).paths()[0]) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            file => Ok(Some(file?)),
        }
    }

    /// Reads the first `start` bytes of a stream and, past those, up to `end` of its last ones.
    pub fn ends(&self, stream: OutputStream, start: u64, end: u64) -> Result<[Vec<u8>; 2]> {
        let extent = self.state.borrow().extents[stream as usize];
        let start = start.min(extent.head);
        let last = extent.first_kept(extent.length.saturating_sub(end).max(start))..extent.length;
        Ok([self.read(stream, extent, 0..start)?, self.read(stream, extent, last)?])
    }

    /// Reads up to `limit` of a stream's last bytes, but none before `from`. Also returns its length.
    pub fn tail(&self, stream: OutputStream, from: u64, limit: u64) -> Result<(Vec<u8>, u64)> {
        let extent = self.state.borrow().extents[stream as usize];
        let start = extent.first_kept(extent.length.saturating_sub(limit).max(from));
        Ok((self.read(stream, extent, start..extent.length)?, extent.length))
    }

    fn read(&self, stream: OutputStream, extent: Extent, range: Range<u64>) -> Result<Vec<u8>> {
        let (mut log, mut bytes) = (self.log(stream), Vec::new());
        while let at = range.start + bytes.len() as u64
            && at < range.end
        {
            bytes.extend(log.read(extent, at, range.end - at)?);
        }
        Ok(bytes)
    }

    pub fn describe(&self, run: &mut Run) {
        let extents = self.state.borrow().extents;
        [run.stdout_bytes, run.stderr_bytes] = extents.map(|extent| extent.length);
        let [stdout, stderr] = extents.map(|extent| extent.length > extent.head);
        run.stdout_truncated |= stdout;
        run.stderr_truncated |= stderr;
    }

    /// Copies a stream to its end, or until the link closes. It goes to the log from `start` on.
    pub(super) async fn pump(
        &self,
        LedgerRecorder { config, tenant, masker, .. }: &LedgerRecorder,
        stream: OutputStream,
        (exec, start): (&Call, u64),
    ) -> Result<()> {
        let (index, channel) = (stream as usize, Channel::BOTH[stream as usize]);
        let (mut log, mut offset) = (self.log(stream), start + exec.position(channel));
        let mut extent = self.state.borrow().extents[index];
        extent.length = extent.length.max(offset);
        self.state.send_modify(|state| state.extents[index] = extent);
        // The ring starts where the head ends, so the head must not grow once the ring exists, even
        // if the limit was raised.
        let limit = if log.has_wrapped() { 0 } else { config.tasks.stored_output.0 };
        let mut changes = self.state.subscribe();
        let (mut mask, mut is_open) = (masker.stream(), true);
        while is_open {
            let bytes = tokio::select! {
                biased;
                read = exec.read_keeping(channel, mask.retained()) => match read {
                    Ok(Some(bytes)) => mask.push(bytes),
                    _ => {
                        is_open = false;
                        mask.release()
                    }
                },
                () = sleep(MaskStream::IDLE_TIMEOUT), if mask.can_release_safely() => mask.release(),
            };
            if bytes.is_empty() {
                continue;
            }
            let before = extent;
            // The write only reaches the page cache, so it is too quick to need a blocking thread.
            extent = loop {
                match log.write(before, limit, offset, &bytes).map_err(Error::from) {
                    Err(error) if error.code == Code::HostDiskFull => {
                        self.state.send_modify(|state| state.stalls += 1);
                        tenant.disk().make_room().await;
                    }
                    written => break written?,
                }
            };
            offset += bytes.len() as u64;
            tenant.count_bytes(extent.bytes_on_disk() - before.bytes_on_disk());
            self.state.send_modify(|state| state.extents[index] = extent);
            let is_near = |place: &[u64; 2]| {
                extent.length.saturating_sub(place[index].max(extent.head)) <= LEAD_BYTES
            };
            let _ = changes
                .wait_for(|state| {
                    state.is_backpressure_lifted || state.follower_offsets.values().all(is_near)
                })
                .await;
        }
        Ok(())
    }

    pub(super) fn lift_backpressure(&self, is_lifted: bool) {
        self.state.send_modify(|state| state.is_backpressure_lifted = is_lifted);
    }

    pub(super) fn stalls(&self) -> u64 {
        self.state.borrow().stalls
    }

    pub fn hold_back(self: &Arc<Self>, offsets: [u64; 2]) -> Backpressure {
        let mut id = 0;
        self.state.send_modify(|state| {
            state.last_follower += 1;
            id = state.last_follower;
            state.follower_offsets.insert(id, offsets);
        });
        Backpressure { output: self.clone(), id }
    }

    pub fn is_followed(&self) -> bool {
        !self.state.borrow().follower_offsets.is_empty()
    }

    pub async fn make_durable(&self) -> Result<()> {
        if self.state.borrow().extents == [Extent::default(); 2] {
            return Ok(());
        }
        let mut paths = Log::all_paths(&self.stem);
        paths.push(self.stem.with_file_name("."));
        blocking(move || sync_files(&paths)).await
    }
}

/// Calls fsync on each of `paths` that exists.
pub fn sync_files(paths: &[PathBuf]) -> Result<()> {
    paths.iter().try_for_each(|path| match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        file => Ok(file.and_then(|it| it.sync_all()).context("cannot make the output durable")?),
    })
}

impl Backpressure {
    pub(super) fn advance(&self, offsets: [u64; 2]) {
        self.output.state.send_modify(|state| _ = state.follower_offsets.insert(self.id, offsets));
    }
}

impl Drop for Backpressure {
    fn drop(&mut self) {
        self.output.state.send_modify(|state| _ = state.follower_offsets.remove(&self.id));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_that_cannot_be_opened_is_not_durable() {
        let dir = tempfile::tempdir().unwrap();
        let [log, absent, broken] = ["log", "absent", "broken"].map(|name| dir.path().join(name));
        std::fs::write(&log, "output").unwrap();
        std::os::unix::fs::symlink(&broken, &broken).unwrap();
        sync_files(&[log.clone(), absent]).unwrap();
        let error = sync_files(&[log, broken]).unwrap_err();
        assert!(error.message.contains("cannot make the output durable"), "{error}");
    }
}
