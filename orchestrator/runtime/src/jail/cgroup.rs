//! Control groups: one for each home, and in it one for each guest. Version 2 holds, freezes and kills
//! the processes. On a hybrid host, which can run only containers, the limits are version 1's.

use std::fs::{self, File, OpenOptions};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::host::{CGROUP_ROOT, CONTROLLERS, has_hybrid_cgroups};

const CPU_PERIOD_MICROS: u64 = 100_000;
const PATIENCE: Duration = Duration::from_secs(60);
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

/// What its limits have refused so far.
#[derive(Debug, Clone, Copy, Default)]
pub struct Refusals {
    pub out_of_memory_kills: u64,
    pub forks: u64,
}

/// Its processes stand still until this is dropped.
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

    /// Makes a top-level cgroup whose children can have limits.
    pub fn create_parent(&self) -> Result<()> {
        self.create()?;
        let controllers = CONTROLLERS.map(|name| format!("+{name}")).join(" ");
        let levels = [&Self { name: String::new() }, self];
        levels
            .iter()
            .filter(|_| !*IS_HYBRID)
            .try_for_each(|it| it.set("cgroup.subtree_control", &controllers))
    }

    pub fn create(&self) -> Result<()> {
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

    /// A process with one thread joins by writing "0" to each.
    pub fn entrances(&self) -> Result<Vec<File>> {
        let open = |hierarchy| {
            // To move a thread takes no lock that waits for the other CPUs.
            let path = self.path(hierarchy).join(if hierarchy == UNIFIED {
                "cgroup.procs"
            } else {
                "tasks"
            });
            OpenOptions::new()
                .write(true)
                .open(&path)
                .with_context(|| format!("cannot open {}", path.display()))
        };
        self.hierarchies().map(open).collect()
    }

    /// Those of its children too.
    pub fn processes(&self) -> Vec<i32> {
        let listed = self.read("cgroup.procs");
        let own = listed.lines().filter_map(|line| line.parse().ok());
        own.chain(self.children().iter().flat_map(Self::processes)).collect()
    }

    pub fn refusals(&self) -> Refusals {
        // Whether an event counts where the limit is, or where the process is, depends on the kernel.
        let family = [vec![self.clone()], self.children()].concat();
        let count = |file: &str, key: &str| {
            let of = |it: &Self| {
                it.read(file).lines().find_map(|line| line.strip_prefix(key)?.parse().ok())
            };
            family.iter().filter_map(of).max().unwrap_or(0)
        };
        let memory = if *IS_HYBRID { "memory.oom_control" } else { "memory.events" };
        Refusals {
            out_of_memory_kills: count(memory, "oom_kill "),
            forks: count("pids.events", "max "),
        }
    }

    /// A process that waits for the agent's word on a system call cannot freeze once the agent has.
    /// So an attempt that takes long is given up for another.
    pub fn freeze(&self) -> Result<Frozen> {
        let (started, mut limit) = (Instant::now(), Duration::from_millis(5));
        while started.elapsed() < PATIENCE {
            self.set("cgroup.freeze", 1)?;
            let (frozen, until) = (Frozen(self.clone()), Instant::now() + limit);
            let mut checks = std::iter::once(())
                .chain(pauses(Duration::from_micros(50)).take_while(|()| Instant::now() < until));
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
        // An OCI runtime makes it in every hierarchy. The one that lists it goes last.
        let others = directories_in(Path::new(CGROUP_ROOT))
            .filter(|path| *IS_HYBRID && !path.ends_with(UNIFIED));
        let mut pauses = pauses(Duration::from_millis(2));
        for path in others.map(|root| root.join(&self.name)).chain([self.path(UNIFIED)]) {
            while let Err(error) = remove_tree(&path) {
                // If this fails, either it is gone already or the deadline reports it.
                let _ = self.set("cgroup.kill", 1);
                ensure!(
                    error.kind() == ErrorKind::ResourceBusy && pauses.next().is_some(),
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

    /// Its name starts with that of its controller.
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

/// Each step sleeps longer than the last, and there is none once the patience is used up.
fn pauses(first: Duration) -> impl Iterator<Item = ()> {
    let deadline = Instant::now() + PATIENCE;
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
    match fs::remove_dir(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
