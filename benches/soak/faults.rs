//! Injects faults during the soak test.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use hotcell_e2e::privileges::Process;
use hotcell_e2e::{Instance, SmallDisk, eventually};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};

use crate::footprint::mib;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    KillVm,
    FillDisk,
    KillDaemon,
    KillWarden,
    /// A proxy or a page server.
    KillHelper,
    HandOver,
}

impl Fault {
    fn is_restart(self) -> bool {
        matches!(self, Self::KillDaemon | Self::KillWarden | Self::HandOver)
    }
}

pub struct Faults<'a> {
    instance: &'a Instance,
    disk: &'a SmallDisk,
    random: fastrand::Rng,
    /// Each fault so far, and when it was at work.
    past: Vec<(Fault, Range<Instant>)>,
    peak_kib: u64,
    pub counts: BTreeMap<String, usize>,
}

impl<'a> Faults<'a> {
    pub fn new(instance: &'a Instance, disk: &'a SmallDisk, seed: u64) -> Self {
        Self {
            instance,
            disk,
            random: fastrand::Rng::with_seed(seed),
            past: Vec::new(),
            peak_kib: 0,
            counts: BTreeMap::new(),
        }
    }

    /// Injects the faults in a random order, spread over a round of `tasks`. `done` counts the
    /// tasks that have ended.
    pub fn inject(&mut self, mut plan: Vec<Fault>, tasks: usize, done: &AtomicUsize) {
        self.random.shuffle(&mut plan);
        for (index, fault) in plan.iter().enumerate() {
            let due = tasks.saturating_sub(crate::CONCURRENCY / 2) * index / plan.len();
            eventually("tasks get done", || (done.load(Ordering::SeqCst) >= due).then_some(()));
            sleep(Duration::from_millis(self.random.u64(..1000)));
            let (started, instance) = (Instant::now(), self.instance);
            self.peak_mib();
            match fault {
                Fault::KillVm => self.kill_a_vm(),
                Fault::FillDisk => self.fill_the_disk(),
                Fault::KillDaemon => instance.kill_daemon(),
                Fault::KillWarden => instance.kill_warden(),
                Fault::KillHelper if self.kill_a_helper() => {}
                Fault::KillHelper => continue,
                Fault::HandOver => _ = instance.hotcell(&["down", "--keep-running"]).ok(),
            }
            if fault.is_restart() {
                crate::up(instance);
            }
            self.past.push((*fault, started..Instant::now()));
            *self.counts.entry(format!("{fault:?}")).or_default() += 1;
        }
    }

    /// Whether the faults during a task's life explain that it failed with `code`. A restart alone
    /// explains nothing.
    pub fn can_explain(&self, code: &str, lifetime: &Range<Instant>) -> bool {
        let during =
            self.past.iter().filter(|(_, it)| it.start <= lifetime.end && lifetime.start <= it.end);
        let mut faults = during.map(|(fault, _)| *fault);
        match code {
            "guest_failed" | "host_disk_full" => faults.any(|it| !it.is_restart()),
            // A full disk costs a guest before its task's failure can be recorded. If the daemon
            // ends in between, the next one knows only that the guest is gone.
            "interrupted" => {
                faults.any(|it| it == Fault::FillDisk) && faults.any(Fault::is_restart)
            }
            _ => false,
        }
    }

    /// Returns the highest resident memory of any daemon so far.
    pub fn peak_mib(&mut self) -> f64 {
        self.peak_kib = self.peak_kib.max(Process(self.instance.daemon_pid()).figure("VmHWM"));
        mib(self.peak_kib)
    }

    /// The fault lasts until the guest has ended. A pooled one has little claim to the CPU, so it
    /// can die slowly enough for a later task to take it.
    fn kill_a_vm(&mut self) {
        let victim = eventually("a VM is there to kill", || {
            let running: Vec<_> =
                self.instance.vms().into_iter().filter(|vm| vm.is_running()).collect();
            let pid = Pid::from_raw(self.random.choice(running)?.pid)?;
            let victim = pidfd_open(pid, PidfdFlags::empty()).ok()?;
            pidfd_send_signal(&victim, Signal::KILL).ok().map(|()| victim)
        });
        poll(&mut [PollFd::new(&victim, PollFlags::IN)], None).expect("a killed guest ends");
    }

    /// Returns whether there was one within a few seconds.
    fn kill_a_helper(&mut self) -> bool {
        (0..50).any(|_| {
            sleep(Duration::from_millis(100));
            let mut processes = self.instance.processes();
            processes.retain(|it| it.command().contains(" serve-"));
            let helper = self.random.choice(processes).and_then(|it| Pid::from_raw(it.0));
            helper.is_some_and(|pid| kill_process(pid, Signal::KILL).is_ok())
        })
    }

    /// Fills the disk completely, and keeps refilling it for five seconds as space is freed.
    fn fill_the_disk(&self) {
        for _ in 0..10 {
            self.disk.fill();
            sleep(Duration::from_millis(500));
        }
        self.disk.free();
    }
}
