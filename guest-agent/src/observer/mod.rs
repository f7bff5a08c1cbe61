//! Reports to the host what processes do. The kernel queues the events and a thread collects them
//! in batches, so no process waits for the observer.

mod audit;
mod calls;
mod files;
mod processes;
mod records;

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::io::{BufWriter, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use hotcell_protocol::export::write_record;
use hotcell_protocol::report::{Observation, Report};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::time::{ClockId, Timespec, clock_gettime};

use self::audit::Audit;
use self::files::FileEvents;
use self::processes::{ProcessEvents, ProcessTable};
use crate::blocking::BlockingStream;

const BATCH_INTERVAL: Duration = Duration::from_millis(100);
/// The most events that are remembered for deduplication. Past this, repeats are reported again.
const MAX_REMEMBERED: usize = 200_000;
const MAX_QUEUED_REPORTS: usize = 4096;

#[derive(Clone)]
pub struct Observer(Arc<Watch>);

/// The event sources that need root in the guest's own kernel, which only a microVM has.
struct KernelSources {
    audit: Audit,
    process_events: ProcessEvents,
    file_events: FileEvents,
}

#[derive(Default)]
struct Watch {
    kernel: Option<KernelSources>,
    /// Passes data from the agent's main thread, which must never wait for the collector's lock.
    inbox: Mutex<Inbox>,
    collector: Mutex<Collector>,
}

#[derive(Default)]
struct Inbox {
    is_watching: bool,
    sink: Option<Sink>,
    reports: Vec<Report>,
    lost: u64,
}

#[derive(Default)]
struct Collector {
    sink: Option<Sink>,
    table: ProcessTable,
    records: records::Assembler,
}

struct Sink {
    stream: BufWriter<BlockingStream>,
    since: Timespec,
    count: u64,
    reported: HashSet<u64>,
    hasher: RandomState,
}

impl Observer {
    pub fn for_microvm() -> Result<Self> {
        let kernel = KernelSources {
            audit: Audit::open().context("cannot start auditing")?,
            process_events: ProcessEvents::open().context("cannot watch processes")?,
            file_events: FileEvents::open().context("cannot watch files")?,
        };
        let watch = Arc::new(Watch { kernel: Some(kernel), ..Watch::default() });
        let background = watch.clone();
        std::thread::spawn(move || {
            while let Some(KernelSources { audit, process_events, file_events }) =
                &background.kernel
            {
                let readable = PollFlags::IN;
                let mut sources = [
                    PollFd::new(&audit.events, readable),
                    PollFd::new(&process_events.0, readable),
                    PollFd::new(&file_events.0, readable),
                ];
                let _ = poll(&mut sources, None);
                std::thread::sleep(BATCH_INTERVAL);
                drop(background.collect());
            }
        });
        Ok(Self(watch))
    }

    /// Starts a container's observer. `listener` receives the seccomp notifications, if there are
    /// any.
    pub fn for_container(listener: Option<OwnedFd>) -> Self {
        let watch = Arc::<Watch>::default();
        let Some(listener) = listener else { return Self(watch) };
        let (sender, receiver) = (watch.clone(), watch.clone());
        let sending = std::thread::spawn(move || {
            loop {
                std::thread::park();
                std::thread::sleep(BATCH_INTERVAL);
                drop(sender.collect());
            }
        });
        std::thread::spawn(move || {
            calls::serve_notifications(&listener, |report| {
                let mut inbox = lock(&receiver.inbox);
                match inbox.reports.len() {
                    _ if !inbox.is_watching => return,
                    ..MAX_QUEUED_REPORTS => inbox.reports.push(report),
                    _ => inbox.lost += 1,
                }
                sending.thread().unpark();
            });
        });
        Self(watch)
    }

    /// Starts sending reports to `stream`, which replaces any earlier stream.
    pub fn send_to(&self, stream: BufWriter<BlockingStream>) -> Result<()> {
        let mut inbox = lock(&self.0.inbox);
        if !std::mem::replace(&mut inbox.is_watching, true) {
            self.0.listen(true)?;
        }
        // The kernel stamps files with the coarse clock, so `since` must come from it too.
        let since = clock_gettime(ClockId::RealtimeCoarse);
        inbox.sink = Some(Sink {
            stream,
            since,
            count: 0,
            reported: HashSet::new(),
            hasher: RandomState::new(),
        });
        inbox.reports = files::mount_table()?
            .into_iter()
            .map(|observation| report(None, observation))
            .collect();
        Ok(())
    }

    /// Watches the whole filesystem of each path, for reads and writes or for writes alone.
    pub fn watch_files(&self, read: &[&Path], written: &[&Path]) -> Result<()> {
        let kernel = self.0.kernel.as_ref().filter(|_| lock(&self.0.inbox).is_watching);
        kernel.map_or(Ok(()), |kernel| kernel.file_events.watch(read, written))
    }

    pub fn report_outlived(&self, pids: Vec<u32>) {
        let describe = |pid| {
            let program = self.0.kernel.is_none().then(|| calls::program_of(pid)).flatten();
            Report { program, ..report(Some(pid), Observation::Outlived) }
        };
        let reports: Vec<_> = pids.into_iter().map(describe).collect();
        lock(&self.0.inbox).reports.extend(reports);
    }

    /// Sends all events so far. This call blocks.
    pub fn flush(&self) {
        drop(self.0.collect());
    }

    /// Sends all events so far and the changes outside the workspace, then ends the stream.
    pub fn finish(&self) {
        let Some(mut sink) = self.0.collect().sink.take() else { return };
        let changes = files::root_changes(sink.since);
        let _ = sink.send(changes.into_iter().map(|observation| report(None, observation)));
    }

    /// Turns observation off after a warm-up, so that an unobserved guest pays nothing for it. This
    /// call blocks.
    pub fn stop(&self) -> Result<()> {
        self.0.kernel.iter().try_for_each(|kernel| kernel.file_events.unwatch_all())?;
        let mut collector = self.0.collect();
        *collector = Collector::default();
        if std::mem::take(&mut lock(&self.0.inbox).is_watching) {
            self.0.listen(false)?;
        }
        Ok(())
    }
}

impl Watch {
    fn listen(&self, is_on: bool) -> std::io::Result<()> {
        let switch = |kernel: &KernelSources| {
            kernel.audit.enable(is_on).and_then(|()| kernel.process_events.listen(is_on))
        };
        self.kernel.iter().try_for_each(switch)
    }

    /// Reads every source and sends the reports. The order of the reads ensures that a process's
    /// fork and exec are known by the time its opens and its exit are reported.
    fn collect(&self) -> MutexGuard<'_, Collector> {
        let mut collector = lock(&self.collector);
        let Collector { sink, table, records } = &mut *collector;
        let (mut reports, is_watching) = {
            let mut inbox = lock(&self.inbox);
            *sink = inbox.sink.take().or(sink.take());
            if let count @ 1.. = std::mem::take(&mut inbox.lost) {
                inbox.reports.push(report(None, Observation::Lost { of_files: false, count }));
            }
            (std::mem::take(&mut inbox.reports), inbox.is_watching)
        };
        if let Some(KernelSources { audit, process_events, file_events }) = &self.kernel {
            let already_timed = reports.len();
            process_events.drain(table);
            let exits = table.take_exits();
            file_events.drain(&mut reports);
            audit.drain(is_watching, |kind, text| reports.extend(records.add(kind, text)));
            process_events.drain(table);
            table.complete(&mut reports, already_timed, exits);
        }
        reports.sort_by_key(|report| {
            (!matches!(report.observation, Observation::Mounted { .. }), report.unix_ms)
        });
        sink.take_if(|sink| sink.send(reports).is_err());
        collector
    }
}

impl Sink {
    fn send(&mut self, reports: impl IntoIterator<Item = Report>) -> std::io::Result<()> {
        for report in reports {
            if self.is_first_occurrence(&report) {
                self.count += 1;
                write_record(&mut self.stream, &Report { number: self.count, ..report })?;
            }
        }
        self.stream.flush()
    }

    /// Returns false for a repeat, so that each program's read or write of a path is sent once.
    fn is_first_occurrence(&mut self, report: &Report) -> bool {
        if self.reported.len() > MAX_REMEMBERED {
            self.reported.clear();
        }
        let mut is_new = |program: Option<&[u8]>, path: &[u8], act: u8| {
            self.reported.insert(self.hasher.hash_one((program, path, act)))
        };
        match (&report.observation, report.program.as_deref()) {
            (Observation::Read { path }, program) => is_new(program, path, 0),
            (Observation::Wrote { path }, program) => {
                is_new(program, path, 1) | is_new(None, path, 2)
            }
            (Observation::Changed { path, is_deleted }, _) => *is_deleted || is_new(None, path, 2),
            _ => true,
        }
    }
}

fn report(pid: Option<u32>, observation: Observation) -> Report {
    Report { number: 0, unix_ms: unix_ms(), pid, program: None, observation }
}

fn unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes the socket's receive buffer large enough for a busy batch.
fn enlarge_receive_buffer(socket: &crate::netlink::Socket) -> std::io::Result<()> {
    Ok(rustix::net::sockopt::set_socket_recv_buffer_size_force(socket, 4 << 20)?)
}
