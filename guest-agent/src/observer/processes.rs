//! Tracks forks and exits through the kernel's process connector. They link each program to the one
//! that started it, across any number of subshells.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use hotcell_protocol::report::{Observation, Report};
use rustix::net::netlink::CONNECTOR;
use rustix::time::{ClockId, clock_gettime};

use crate::netlink::{Socket, words};

const FORK: u32 = 1;
const EXEC: u32 = 2;
const EXIT: u32 = 1 << 31;
/// Limits one batch, so that a fork bomb cannot keep the collector from its other work.
const MAX_BATCH: usize = 20_000;

pub struct ProcessEvents(pub Socket);

#[derive(Default)]
pub struct ProcessTable {
    processes: HashMap<u32, Process>,
    exits: Vec<Report>,
    /// The process of each thread but the first.
    threads: HashMap<u32, u32>,
    ended_threads: Vec<u32>,
}

/// What has ended before a batch. It is forgotten only after that batch, which may still name it.
pub struct Ended {
    exits: Vec<Report>,
    threads: Vec<u32>,
}

/// For each reported process that has started no program, the nearest ancestor that has.
pub type Forks = HashMap<u32, u32>;

#[derive(Default)]
struct Process {
    /// The nearest ancestor that has called exec.
    parent: Option<u32>,
    has_exec: bool,
    program: Option<Vec<u8>>,
}

impl ProcessEvents {
    pub fn open() -> io::Result<Self> {
        let socket = Socket::open(Some(CONNECTOR), 1)?;
        super::enlarge_receive_buffer(&socket).map(|()| Self(socket))
    }

    pub fn listen(&self, is_on: bool) -> io::Result<()> {
        // The message is a `struct cn_msg` for the process connector, with four bytes of data.
        self.0.send(3, 0, &words(&[1, 1, 0, 0, 4, if is_on { 1 } else { 2 }]))
    }

    pub fn drain(&self, table: &mut ProcessTable) {
        let uptime = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        let (booted_ms, mut buffer) =
            (super::unix_ms().saturating_sub(uptime.as_millis() as u64), [0; 256]);
        for _ in 0..MAX_BATCH {
            match self.0.receive(&mut buffer) {
                Ok(Some((_, message))) => table.take(message, booted_ms),
                Ok(None) => return,
                Err(_) => table
                    .exits
                    .push(super::report(None, Observation::Lost { of_files: false, count: 1 })),
            }
        }
    }
}

impl ProcessTable {
    /// Applies one event. After the `struct cn_msg` header it has the kind, the CPU, the time, and
    /// then the pid and tgid of each process involved.
    fn take(&mut self, message: &[u8], booted_ms: u64) {
        let Some(event) = message.as_chunks().0.get(5..13).and_then(<[_]>::first_chunk::<8>) else {
            return;
        };
        let [kind, _, low, high, thread, pid, third, fourth] = event.map(u32::from_ne_bytes);
        match kind {
            FORK if third == fourth => {
                let subshell = self.processes.get(&pid).filter(|parent| !parent.has_exec);
                let parent = subshell.and_then(|subshell| subshell.parent).or(Some(pid));
                self.processes.insert(third, Process { parent, ..Process::default() });
            }
            FORK => _ = self.threads.insert(third, fourth),
            EXEC => self.processes.entry(pid).or_default().has_exec = true,
            EXIT if thread == pid => {
                let status = match third & 0x7f {
                    0 => (third >> 8) as u8,
                    signal => signal as u8 | 128,
                };
                let unix_ms = booted_ms + (u64::from(high) << 32 | u64::from(low)) / 1_000_000;
                self.exits.push(Report {
                    unix_ms,
                    ..super::report(Some(pid), Observation::Exit { status })
                });
            }
            EXIT => self.ended_threads.push(thread),
            _ => {}
        }
    }

    pub fn take_ended(&mut self) -> Ended {
        let (exits, threads) = (&mut self.exits, &mut self.ended_threads);
        Ended { exits: std::mem::take(exits), threads: std::mem::take(threads) }
    }

    /// Returns the process of a thread, unless that is the agent.
    pub fn process_of(&self, thread: u32) -> Option<u32> {
        let pid = self.threads.get(&thread).copied().unwrap_or(thread);
        // The table lacks the threads that the agent started before it listened.
        let is_agents = pid == 1 || std::fs::exists(format!("/proc/1/task/{pid}")).unwrap_or(false);
        (!is_agents).then_some(pid)
    }

    /// Fills in the program of each report, and appends the exits of processes that had called
    /// exec. The first `already_timed` reports have an exact time, which is left alone.
    pub fn complete(
        &mut self,
        reports: &mut Vec<Report>,
        already_timed: usize,
        Ended { exits, threads }: Ended,
    ) -> Forks {
        for report in reports.iter_mut() {
            if let (Some(pid), Observation::Exec { parent, .. }) =
                (report.pid, &mut report.observation)
            {
                let process = self.processes.entry(pid).or_default();
                (*parent, process.program) =
                    (process.parent.unwrap_or(*parent), report.program.clone());
            }
        }
        let ends: HashMap<_, _> = exits.iter().map(|exit| (exit.pid, exit.unix_ms)).collect();
        for (index, report) in reports.iter_mut().enumerate() {
            report.program = report.program.take().or_else(|| self.program_of(report.pid?));
            // An open is stamped when it is collected, which may be after its process has exited.
            if let Some(&end) = ends.get(&report.pid).filter(|_| index >= already_timed) {
                report.unix_ms = report.unix_ms.min(end);
            }
        }
        let forks = reports.iter().filter_map(|report| {
            let process = self.processes.get(&report.pid?).filter(|it| it.program.is_none())?;
            report.pid.zip(process.parent)
        });
        let forks = forks.collect();
        threads.iter().for_each(|thread| _ = self.threads.remove(thread));
        for exit in exits {
            let program = exit.pid.and_then(|pid| self.processes.remove(&pid)?.program);
            reports.extend(
                (program.is_some() || exit.pid.is_none()).then_some(Report { program, ..exit }),
            );
        }
        forks
    }

    fn program_of(&self, pid: u32) -> Option<Vec<u8>> {
        let process = self.processes.get(&pid)?;
        process.program.clone().or_else(|| self.processes.get(&process.parent?)?.program.clone())
    }
}
