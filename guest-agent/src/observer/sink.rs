//! Numbers reports and writes them to the host, without repeats.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use hotcell_protocol::export::write_record;
use hotcell_protocol::report::{Observation, Report};
use rustix::time::{ClockId, Timespec, clock_gettime};

use super::processes::Forks;
use crate::blocking::BlockingStream;

/// The most events that are remembered for deduplication. Past this, repeats are reported again.
const MAX_REMEMBERED: usize = 200_000;

pub struct Sink {
    stream: BufWriter<BlockingStream>,
    pub since: Timespec,
    pub decoys: Option<Vec<PathBuf>>,
    count: u64,
    reported: HashSet<u64>,
    hasher: RandomState,
}

#[derive(Hash)]
enum Act {
    Read,
    Write,
    AnyChange,
    Lookup,
}

impl Sink {
    pub fn new(stream: BufWriter<BlockingStream>, decoys: Option<Vec<PathBuf>>) -> Self {
        // The kernel stamps files with the coarse clock, so `since` must come from it too.
        let since = clock_gettime(ClockId::RealtimeCoarse);
        let (count, reported, hasher) = Default::default();
        Self { stream, since, decoys, count, reported, hasher }
    }

    pub fn send(
        &mut self,
        reports: impl IntoIterator<Item = Report>,
        forks: &Forks,
    ) -> io::Result<()> {
        for report in reports {
            if !self.is_first_occurrence(&report) {
                continue;
            }
            if let Some(&parent) = report.pid.and_then(|pid| forks.get(&pid)) {
                self.write(super::report(report.pid, Observation::Forked { parent }))?;
            }
            self.write(report)?;
        }
        self.stream.flush()
    }

    fn write(&mut self, report: Report) -> io::Result<()> {
        self.count += 1;
        write_record(&mut self.stream, &Report { number: self.count, ..report })
    }

    /// Returns false for a repeat, so that each program's read or write of a path is sent once. Where
    /// findings depend on it, each process counts apart: npm and a package's script are both `node`.
    fn is_first_occurrence(&mut self, Report { pid, program, observation, .. }: &Report) -> bool {
        if self.reported.len() > MAX_REMEMBERED {
            self.reported.clear();
        }
        let mut is_new = |actor: (Option<u32>, Option<&Vec<u8>>), path: &[u8], act: Act| {
            self.reported.insert(self.hasher.hash_one((actor, path, act)))
        };
        let (process, program) = ((*pid, program.as_ref()), (None, program.as_ref()));
        match observation {
            Observation::Read { path } => is_new(program, path, Act::Read),
            Observation::ReadDecoy { path } => is_new(process, path, Act::Read),
            Observation::LookedUp { path } => is_new(process, path, Act::Lookup),
            Observation::Wrote { path } => {
                let writer = if self.decoys.is_some() { process } else { program };
                is_new(writer, path, Act::Write) | is_new((None, None), path, Act::AnyChange)
            }
            Observation::Changed { path, is_deleted } => {
                *is_deleted || is_new((None, None), path, Act::AnyChange)
            }
            _ => true,
        }
    }
}
