//! Reports to the host what processes do. The kernel queues the events and a thread collects them
//! in batches, so no process waits for the observer.

mod audit;
mod calls;
mod files;
mod lookups;
mod processes;
mod records;
mod sink;

use std::io::BufWriter;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use hotcell_protocol::report::{Observation, Report};
use rustix::event::{PollFd, PollFlags, poll};

use self::audit::Audit;
use self::files::FileEvents;
use self::lookups::Lookups;
use self::processes::{Forks, ProcessEvents, ProcessTable};
use self::sink::Sink;
use crate::blocking::BlockingStream;

const BATCH_INTERVAL: Duration = Duration::from_millis(100);
const MAX_QUEUED_REPORTS: usize = 4096;

#[derive(Clone)]
pub struct Observer(Arc<Watch>);

/// The event sources that need root in the guest's own kernel, which only a microVM has.
struct KernelSources {
    audit: Audit,
    process_events: ProcessEvents,
    file_events: FileEvents,
    decoy_events: FileEvents,
    lookups: Lookups,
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
    has_decoys: bool,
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

impl Observer {
    pub fn for_microvm() -> Result<Self> {
        let kernel = KernelSources {
            audit: Audit::open().context("cannot start auditing")?,
            process_events: ProcessEvents::open().context("cannot watch processes")?,
            file_events: FileEvents::open().context("cannot watch files")?,
            decoy_events: FileEvents::open().context("cannot watch decoys")?,
            lookups: Lookups::open().context("cannot watch lookups")?,
        };
        let watch = Arc::new(Watch { kernel: Some(kernel), ..Watch::default() });
        let background = watch.clone();
        std::thread::spawn(move || {
            while let Some(KernelSources { audit, process_events, file_events, .. }) =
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
    pub fn send_to(
        &self,
        stream: BufWriter<BlockingStream>,
        decoys: Option<Vec<PathBuf>>,
    ) -> Result<()> {
        let mut inbox = lock(&self.0.inbox);
        if !std::mem::replace(&mut inbox.is_watching, true) {
            self.0.listen(true)?;
        }
        if let (Some(kernel), Some(decoys)) = (&self.0.kernel, &decoys) {
            kernel.decoy_events.watch_reads_of(decoys)?;
        }
        inbox.has_decoys = decoys.is_some();
        inbox.sink = Some(Sink::new(stream, decoys));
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

    pub fn has_decoys(&self) -> bool {
        lock(&self.0.inbox).has_decoys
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

    /// Sends all events so far and the changes that no event has shown, then ends the stream.
    /// `workspace` is the workspace's upper directory.
    pub fn finish(&self, workspace: Option<&Path>) {
        let Some(mut sink) = self.0.collect().sink.take() else { return };
        let mut changes = files::root_changes(sink.since);
        if let Some(decoys) = &sink.decoys {
            changes
                .extend(workspace.iter().flat_map(|it| files::workspace_changes(it, sink.since)));
            // These were only in the upper directory, so their removal leaves no whiteout.
            changes.extend(decoys.iter().filter(|decoy| !decoy.exists()).map(|decoy| {
                let path = decoy.as_os_str().as_encoded_bytes().into();
                Observation::Changed { path, is_deleted: true }
            }));
        }
        let _ = sink.send(changes.into_iter().map(|it| report(None, it)), &Forks::new());
    }

    /// Takes the probes out of the kernel of a guest that runs a command unobserved.
    pub fn drop_unused_probes(&self) {
        let watch = self.0.clone();
        if watch.kernel.is_some() && !lock(&watch.inbox).is_watching {
            tokio::task::spawn_blocking(move || {
                let inbox = lock(&watch.inbox);
                let unused = watch.kernel.as_ref().filter(|_| !inbox.is_watching);
                unused.map(|kernel| kernel.lookups.enable(false))
            });
        }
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
            if is_on {
                kernel.lookups.enable(true)?;
                kernel.lookups.drain(&mut Vec::new());
            }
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
        let mut forks = Forks::new();
        if let Some(kernel) = &self.kernel {
            let (already_timed, mut decoys, mut lookups) = (reports.len(), Vec::new(), Vec::new());
            kernel.process_events.drain(table);
            let ended = table.take_ended();
            kernel.lookups.drain(&mut lookups);
            kernel.decoy_events.drain(&mut decoys);
            kernel.file_events.drain(&mut reports);
            kernel.audit.drain(is_watching, |kind, text| reports.extend(records.add(kind, text)));
            kernel.process_events.drain(table);
            reports.extend(lookups.into_iter().filter_map(|it| match it.pid {
                Some(thread) => Some(Report { pid: Some(table.process_of(thread)?), ..it }),
                None => Some(it),
            }));
            reports.extend(decoys.into_iter().map(|it| match it.observation {
                Observation::Read { path } => {
                    Report { observation: Observation::ReadDecoy { path }, ..it }
                }
                _ => it,
            }));
            forks = table.complete(&mut reports, already_timed, ended);
        }
        reports.sort_by_key(|report| {
            (!matches!(report.observation, Observation::Mounted { .. }), report.unix_ms)
        });
        sink.take_if(|sink| sink.send(reports, &forks).is_err());
        collector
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
