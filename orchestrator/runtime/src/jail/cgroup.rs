//! Control groups, version 2: one for each home, and in it one for each VM.

use std::fs::{self, File, OpenOptions};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::JailConfig;
use crate::host::{CGROUP_ROOT, CONTROLLERS};

const CPU_PERIOD_MICROS: u64 = 100_000;
const EXIT_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, Clone)]
pub struct Cgroup {
    /// Relative to the root of the hierarchy.
    pub name: String,
}

impl Cgroup {
    pub fn child(&self, name: &str) -> Self {
        Self { name: format!("{}/{name}", self.name) }
    }

    pub fn children(&self) -> Vec<Self> {
        let entries = fs::read_dir(self.path()).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .map(|entry| self.child(&entry.file_name().to_string_lossy()))
            .collect()
    }

    /// Makes a top-level cgroup whose children can have limits.
    pub fn create_parent(&self) -> Result<()> {
        let controllers = CONTROLLERS.map(|name| format!("+{name}")).join(" ");
        Self { name: String::new() }.set("cgroup.subtree_control", &controllers)?;
        self.create()?;
        self.set("cgroup.subtree_control", &controllers)
    }

    pub fn create_for_vm(&self, vcpus: u8, memory_mib: u32, config: &JailConfig) -> Result<()> {
        self.create()?;
        let percent = u64::from(vcpus) * 100 + u64::from(config.cpu_overhead_percent);
        let quota = CPU_PERIOD_MICROS * percent / 100;
        self.set("cpu.max", format!("{quota} {CPU_PERIOD_MICROS}"))?;
        self.set("pids.max", u32::from(vcpus) + u32::from(config.max_threads))?;
        self.set("memory.max", (u64::from(memory_mib) << 20) + config.memory_overhead.0)?;
        // A kernel without swap has no such file.
        if self.path().join("memory.swap.max").exists() {
            self.set("memory.swap.max", 0)?;
        }
        Ok(())
    }

    pub fn set(&self, file: &str, value: impl ToString) -> Result<()> {
        let (path, value) = (self.path().join(file), value.to_string());
        fs::write(&path, &value)
            .with_context(|| format!("cannot set {} to {value}", path.display()))
    }

    pub fn procs(&self) -> Result<File> {
        let path = self.path().join("cgroup.procs");
        let procs = OpenOptions::new().write(true).open(&path);
        procs.with_context(|| format!("cannot open {}", path.display()))
    }

    pub fn processes(&self) -> Vec<i32> {
        let listed = fs::read_to_string(self.path().join("cgroup.procs")).unwrap_or_default();
        listed.lines().filter_map(|line| line.parse().ok()).collect()
    }

    pub fn was_out_of_memory(&self) -> bool {
        let events = fs::read_to_string(self.path().join("memory.events")).unwrap_or_default();
        events.lines().any(|line| line.starts_with("oom_kill ") && line != "oom_kill 0")
    }

    /// Kills its processes, waits for them, and removes it. Doing so twice is harmless.
    pub fn remove(&self) -> Result<()> {
        let deadline = Instant::now() + EXIT_PATIENCE;
        let mut pause = Duration::from_millis(2);
        loop {
            match fs::remove_dir(self.path()) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
                Err(error)
                    if error.kind() == ErrorKind::ResourceBusy && Instant::now() < deadline =>
                {
                    // If this fails, either it is gone already or the deadline reports it.
                    let _ = self.set("cgroup.kill", 1);
                    std::thread::sleep(pause);
                    pause = (pause * 2).min(Duration::from_millis(50));
                }
                removed => {
                    return removed.with_context(|| format!("cannot remove cgroup {}", self.name));
                }
            }
        }
    }

    fn create(&self) -> Result<()> {
        fs::create_dir_all(self.path()).with_context(|| format!("cannot make cgroup {}", self.name))
    }

    fn path(&self) -> PathBuf {
        Path::new(CGROUP_ROOT).join(&self.name)
    }
}
