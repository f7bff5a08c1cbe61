//! Control groups: one for each home, with a child for each guest. Version 2 is always used to
//! list, freeze and kill processes. On a hybrid host, which can run only containers, version 1 sets
//! the limits.

mod delegation;

use std::fs::{self, File, OpenOptions};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use hotcell_locks::Lock;

use crate::host::{CGROUP_ROOT, CONTROLLERS, has_hybrid_cgroups};

const CPU_PERIOD_MICROS: u64 = 100_000;
const TIMEOUT: Duration = Duration::from_secs(60);
const UNIFIED: &str = "unified";

static IS_HYBRID: LazyLock<bool> = LazyLock::new(has_hybrid_cgroups);

#[derive(Debug, Clone)]
pub struct Cgroup {
    /// Relative to the root of each hierarchy.
    pub name: String,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub cpu_percent: u64,
    pub threads: u64,
    pub memory_bytes: u64,
}

/// How often a cgroup's memory and process limits have been hit.
#[derive(Debug, Clone, Copy, Default)]
pub struct LimitHits {
    pub out_of_memory_kills: u64,
    pub forks: u64,
}

/// Keeps a cgroup frozen until it is dropped.
pub struct Frozen(Cgroup);

impl Cgroup {
    pub fn child(&self, name: &str) -> Self {
        Self { name: format!("{}/{name}", self.name) }
    }

    pub fn children(&self) -> Vec<Self> {
        let names = directories_in(&self.path(UNIFIED))
            .filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()));
        names.map(|name| self.child(&name)).collect()
    }

    pub fn create(&self) -> Result<()> {
        let _held = Lock::Cgroups.meter();
        self.hierarchies()
            .try_for_each(|name| fs::create_dir_all(self.path(name)))
            .with_context(|| format!("cannot make cgroup {}", self.name))
    }

    pub fn limit(&self, Limits { cpu_percent, threads, memory_bytes }: Limits) -> Result<()> {
        let quota = CPU_PERIOD_MICROS * cpu_percent / 100;
        self.set("pids.max", threads.min(1 << 22))?;
        let (swap, no_swap) = if *IS_HYBRID {
            self.set("cpu.cfs_quota_us", quota)?;
            self.set("memory.limit_in_bytes", memory_bytes)?;
            ("memory.memsw.limit_in_bytes", memory_bytes)
        } else {
            self.set("cpu.max", format!("{quota} {CPU_PERIOD_MICROS}"))?;
            self.set("memory.max", memory_bytes)?;
            ("memory.swap.max", 0)
        };
        // A kernel without swap has no such file.
        if self.file(swap).exists() { self.set(swap, no_swap) } else { Ok(()) }
    }

    pub fn set_cpu_weight(&self, weight: u16) -> Result<()> {
        match *IS_HYBRID {
            true => self.set("cpu.shares", u32::from(weight) * 1024 / 100),
            false => self.set("cpu.weight", weight),
        }
    }

    /// Opens the cgroup's directory in version 2, for a process to be born in. On a hybrid host, the
    /// process must then write "0" to each of the other files.
    pub fn entrances(&self) -> Result<(File, Vec<File>)> {
        let directory = File::open(self.path(UNIFIED));
        let directory = directory.with_context(|| format!("cannot open cgroup {}", self.name))?;
        Ok((
            directory,
            self.hierarchies().skip(1).map(|it| self.join_file(it)).collect::<Result<_>>()?,
        ))
    }

    /// Opens the files through which a single-threaded process joins this cgroup, by writing "0" to
    /// each.
    pub fn join_files(&self) -> Result<Vec<File>> {
        self.hierarchies().map(|hierarchy| self.join_file(hierarchy)).collect()
    }

    fn join_file(&self, hierarchy: &str) -> Result<File> {
        // In version 1, moving one thread avoids a global lock that waits for the other CPUs.
        let name = if hierarchy == UNIFIED { "cgroup.procs" } else { "tasks" };
        let path = self.path(hierarchy).join(name);
        let file = OpenOptions::new().write(true).open(&path);
        file.with_context(|| format!("cannot open {}", path.display()))
    }

    /// The pids in this cgroup and all its descendants.
    pub fn processes(&self) -> Vec<i32> {
        let listed = self.read("cgroup.procs");
        let own = listed.lines().filter_map(|line| line.parse().ok());
        own.chain(self.children().iter().flat_map(Self::processes)).collect()
    }

    /// The CPU time of all that has run in it. Version 2 counts that without a controller.
    pub fn cpu_microseconds(&self) -> Option<u64> {
        let counts = fs::read_to_string(self.path(UNIFIED).join("cpu.stat")).ok()?;
        counts.lines().find_map(|line| line.strip_prefix("usage_usec ")?.parse().ok())
    }

    pub fn limit_hits(&self) -> LimitHits {
        // Kernels differ in whether they count an event in the cgroup with the limit or in the one
        // with the process, so look at both.
        let cgroups = [vec![self.clone()], self.children()].concat();
        let count = |file: &str, key: &str| {
            let of = |it: &Self| {
                it.read(file).lines().find_map(|line| line.strip_prefix(key)?.parse().ok())
            };
            cgroups.iter().filter_map(of).max().unwrap_or(0)
        };
        let memory = if *IS_HYBRID { "memory.oom_control" } else { "memory.events" };
        LimitHits {
            out_of_memory_kills: count(memory, "oom_kill "),
            forks: count("pids.events", "max "),
        }
    }

    /// A process that waits for the agent to answer a seccomp notification cannot freeze once the
    /// agent is frozen. So a slow attempt is undone, and retried with a longer wait.
    pub fn freeze(&self) -> Result<Frozen> {
        let (started, mut limit) = (Instant::now(), Duration::from_millis(5));
        while started.elapsed() < TIMEOUT {
            self.set("cgroup.freeze", 1)?;
            let (frozen, until) = (Frozen(self.clone()), Instant::now() + limit);
            let mut checks = std::iter::once(())
                .chain(backoff(Duration::from_micros(50)).take_while(|()| Instant::now() < until));
            if checks.any(|()| self.read("cgroup.events").contains("frozen 1")) {
                return Ok(frozen);
            }
            drop(frozen);
            std::thread::sleep(Duration::from_millis(2));
            limit = limit * 3 / 2;
        }
        bail!("the processes of cgroup {} do not freeze", self.name)
    }

    pub fn thaw(&self) {
        // It fails only if the cgroup is gone.
        let _ = self.set("cgroup.freeze", 0);
    }

    /// Kills its processes, waits for them, and removes it. Doing so twice is harmless.
    pub fn remove(&self) -> Result<()> {
        // An OCI runtime creates the cgroup in every hierarchy. The unified one goes last, because
        // leftovers are found by listing it.
        let others = directories_in(Path::new(CGROUP_ROOT))
            .filter(|path| *IS_HYBRID && !path.ends_with(UNIFIED));
        let mut backoff = backoff(Duration::from_millis(2));
        for path in others.map(|root| root.join(&self.name)).chain([self.path(UNIFIED)]) {
            while let Err(error) = remove_tree(&path) {
                // If this fails, either it is gone already or the deadline reports it.
                let _ = self.set("cgroup.kill", 1);
                ensure!(
                    error.kind() == ErrorKind::ResourceBusy && backoff.next().is_some(),
                    "cannot remove cgroup {}: {error}",
                    self.name
                );
            }
        }
        Ok(())
    }

    fn hierarchies(&self) -> impl Iterator<Item = &'static str> {
        [UNIFIED].into_iter().chain(CONTROLLERS.into_iter().filter(|_| *IS_HYBRID))
    }

    fn set(&self, file: &str, value: impl ToString) -> Result<()> {
        let (path, value) = (self.file(file), value.to_string());
        fs::write(&path, &value)
            .with_context(|| format!("cannot set {} to {value}", path.display()))
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.file(file)).unwrap_or_default()
    }

    /// The path of a control file, whose name starts with that of its controller.
    fn file(&self, name: &str) -> PathBuf {
        let controller = CONTROLLERS.into_iter().find(|controller| name.starts_with(controller));
        self.path(controller.unwrap_or(UNIFIED)).join(name)
    }

    fn path(&self, hierarchy: &str) -> PathBuf {
        Path::new(CGROUP_ROOT).join(if *IS_HYBRID { hierarchy } else { "" }).join(&self.name)
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        self.0.thaw();
    }
}

/// An iterator that sleeps at each step, for longer and longer, and ends after [`TIMEOUT`].
fn backoff(first: Duration) -> impl Iterator<Item = ()> {
    let deadline = Instant::now() + TIMEOUT;
    let lengths =
        std::iter::successors(Some(first), |last| Some((*last * 2).min(Duration::from_millis(50))));
    lengths.take_while(move |_| Instant::now() < deadline).map(std::thread::sleep)
}

fn directories_in(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

fn remove_tree(path: &Path) -> std::io::Result<()> {
    directories_in(path).try_for_each(|child| remove_tree(&child))?;
    let _held = Lock::Cgroups.meter();
    match fs::remove_dir(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
