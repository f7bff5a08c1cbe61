//! Stores one output stream on disk. The head file keeps its start, up to a limit. The rest goes to
//! a ring buffer in a second file, so that a client that lost its connection can catch up.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use hotcell_api::OutputStream;

/// This many bytes at the end of a stream stay readable.
pub const TAIL_BYTES: u64 = 4 << 20;
/// The ring is larger than the tail, so that writes which the extent does not cover yet, as after a
/// crash, overwrite nothing readable.
const RING_BYTES: u64 = TAIL_BYTES + (1 << 20);

/// The length of a stream, and how much of it is in the head file.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Extent {
    /// The length of the head file.
    pub head: u64,
    pub length: u64,
}

impl Extent {
    /// Returns the first offset at or after `wanted` that is still stored.
    pub fn first_kept(self, wanted: u64) -> u64 {
        if wanted < self.head { wanted } else { wanted.max(self.length.saturating_sub(TAIL_BYTES)) }
    }

    pub fn bytes_on_disk(self) -> u64 {
        self.head + (self.length - self.head).min(RING_BYTES)
    }
}

/// The two files of one stream. They are opened on demand, so a stream without output has none.
pub struct Log {
    paths: [PathBuf; 2],
    files: [Option<File>; 2],
}

const HEAD: usize = 0;
const RING: usize = 1;

impl Log {
    pub fn new(stem: &Path, stream: OutputStream) -> Self {
        let name = stream.name();
        let paths = [stem.with_extension(name), stem.with_extension(format!("{name}-tail"))];
        Self { paths, files: [None, None] }
    }

    /// Returns the paths of the files of both stdout and stderr.
    pub fn all_paths(stem: &Path) -> Vec<PathBuf> {
        OutputStream::BOTH.into_iter().flat_map(|stream| Self::new(stem, stream).paths).collect()
    }

    pub fn paths(&self) -> &[PathBuf; 2] {
        &self.paths
    }

    /// Returns the extent of a stream that is known to be at least `length` bytes long.
    pub fn extent(&self, length: u64) -> Extent {
        let head = self.paths[HEAD].metadata().map_or(0, |file| file.len());
        Extent { head, length: length.max(head) }
    }

    pub fn has_wrapped(&self) -> bool {
        self.paths[RING].exists()
    }

    /// Writes `bytes` at `offset`, and returns the new extent. Repeating a write changes nothing.
    pub fn write(
        &mut self,
        mut extent: Extent,
        limit: u64,
        offset: u64,
        bytes: &[u8],
    ) -> io::Result<Extent> {
        let end = offset + bytes.len() as u64;
        let part = |from: u64, to: u64| &bytes[(from - offset) as usize..(to - offset) as usize];
        if (offset..end.min(limit)).contains(&extent.head) && extent.length == extent.head {
            self.file(HEAD, true)?.write_all_at(part(extent.head, end.min(limit)), extent.head)?;
            extent.head = end.min(limit);
        }
        let mut from = offset.max(extent.head);
        while from < end {
            let place = (from - extent.head) % RING_BYTES;
            let to = end.min(from + RING_BYTES - place);
            self.file(RING, true)?.write_all_at(part(from, to), place)?;
            from = to;
        }
        Ok(Extent { length: extent.length.max(end), ..extent })
    }

    /// Reads at most `limit` bytes from `offset`, which must still be stored.
    pub fn read(&mut self, extent: Extent, offset: u64, limit: u64) -> io::Result<Vec<u8>> {
        let (which, place, available) = match offset.checked_sub(extent.head) {
            None => (HEAD, offset, extent.head - offset),
            Some(past) => (
                RING,
                past % RING_BYTES,
                (extent.length - offset).min(RING_BYTES - past % RING_BYTES),
            ),
        };
        let mut bytes = vec![0; available.min(limit) as usize];
        self.file(which, false)?.read_exact_at(&mut bytes, place)?;
        Ok(bytes)
    }

    fn file(&mut self, which: usize, for_writing: bool) -> io::Result<&File> {
        let open = || {
            let mut options = OpenOptions::new();
            options.read(true).write(for_writing).create(for_writing).open(&self.paths[which])
        };
        let file = self.files[which].take().map_or_else(open, Ok)?;
        Ok(self.files[which].insert(file))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 24, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default()
        })]

        /// After a daemon restart, the guest resends some output that was already written.
        #[test]
        fn the_start_and_the_end_are_kept_exactly_across_restarts(
            limit in prop_oneof![Just(0u64), 0..3_000_000u64],
            writes in vec((1..262_144u64, prop::option::weighted(0.1, 0..262_144u64)), 0..100),
        ) {
            let mut content = vec![0; 27 << 20];
            blake3::Hasher::new().finalize_xof().fill(&mut content);
            let dir = tempfile::tempdir().unwrap();
            let open = || Log::new(&dir.path().join("t"), OutputStream::Stdout);
            let (mut log, mut extent, mut offset, mut furthest) = (open(), Extent::default(), 0, 0);
            for (length, restart) in writes {
                if let Some(unacknowledged) = restart {
                    offset = u64::saturating_sub(furthest, unacknowledged);
                    log = open();
                    extent = log.extent(offset);
                }
                let bytes = &content[offset as usize..(offset + length) as usize];
                extent = log.write(extent, limit, offset, bytes).unwrap();
                offset += length;
                furthest = furthest.max(offset);
            }
            prop_assert_eq!(extent.head, furthest.min(limit));
            let (mut at, mut kept) = (extent.first_kept(0), 0);
            while at < extent.length {
                let bytes = log.read(extent, at, 100_000).unwrap();
                prop_assert!(bytes == content[at as usize..][..bytes.len()]);
                kept += bytes.len() as u64;
                at = extent.first_kept(at + bytes.len() as u64);
            }
            prop_assert_eq!(kept, extent.length.min(extent.head + TAIL_BYTES));
        }
    }
}
