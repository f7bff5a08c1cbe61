//! Checks and measures the host. Each failed check comes with advice on how to fix it.

use std::fs::{self, OpenOptions};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use hotcell_api::Profile;
use rustix::fs::StatVfsMountFlags;
use rustix::mount::{FsOpenFlags, fsopen};
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};
use serde::Serialize;

use crate::OciRuntime;
pub use crate::jail::sys::{
    close_inherited_descriptors, return_free_memory, return_large_blocks_at_once,
};

pub(crate) const CGROUP_ROOT: &str = "/sys/fs/cgroup";
pub(crate) const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
const USE_EMULATION: &str = "or try Hotcell, slowly, with `hotcell up --emulate`";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Ok,
    Warning,
    Error,
}

#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub severity: Severity,
    pub message: String,
    pub fix: Option<String>,
}

impl Finding {
    pub fn ok(check: &'static str, message: impl Into<String>) -> Self {
        Self { check, severity: Severity::Ok, message: message.into(), fix: None }
    }

    pub fn error(check: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { check, severity: Severity::Error, message: message.into(), fix: Some(fix.into()) }
    }

    pub fn warning(
        check: &'static str,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self { severity: Severity::Warning, ..Self::error(check, message, fix) }
    }

    pub fn require(self) -> Result<()> {
        if self.severity == Severity::Error {
            bail!("{}; {}", self.message, self.fix.unwrap_or_default());
        }
        Ok(())
    }
}

/// Whether QEMU emulates this CPU. It asks CPUID, so the answer does not depend on a flag being
/// passed.
pub fn is_emulated() -> bool {
    let hypervisor = std::arch::x86_64::__cpuid(0x4000_0000);
    [hypervisor.ebx, hypervisor.ecx, hypervisor.edx].map(u32::to_le_bytes).as_flattened()
        == b"TCGTCGTCGTCG"
}

/// The first value of a field of `/proc/cpuinfo`.
pub fn cpu_field(name: &str) -> String {
    let text = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    let value = fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim());
    value.unwrap_or_default().to_owned()
}

pub fn memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram * u64::from(system.mem_unit)
}

/// What the kernel could give a new process without swapping.
pub fn available_memory_bytes() -> Option<u64> {
    // This runs before every task, so read only the first lines.
    let mut start = [0; 256];
    let length = rustix::io::read(fs::File::open("/proc/meminfo").ok()?, &mut start).ok()?;
    let report = String::from_utf8_lossy(&start[..length]);
    let line = report.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// The sum of the fields of a process's `smaps_rollup` that start with `kind`, in bytes.
pub fn memory_of(pid: i32, kind: &str) -> Option<u64> {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
    let fields = rollup.lines().filter(|line| line.starts_with(kind));
    fields.map(|line| Some(line.split_whitespace().nth(1)?.parse::<u64>().ok()? << 10)).sum()
}

/// The memory and CPU time that a set of processes has used so far.
#[derive(Default)]
pub struct Cost {
    pub private_bytes: u64,
    pub cpu_ns: u64,
    pub wakeups: u64,
}

impl Cost {
    /// Threads that have already exited are not counted.
    pub fn of(pids: &[i32]) -> Self {
        let mut cost = Self::default();
        for &pid in pids {
            cost.private_bytes += memory_of(pid, "Private_").unwrap_or(0);
            for thread in fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten()
            {
                let text = fs::read_to_string(thread.path().join("schedstat")).unwrap_or_default();
                let mut counters = text.split_whitespace().map(|it| it.parse().unwrap_or(0));
                cost.cpu_ns += counters.next().unwrap_or(0);
                cost.wakeups += counters.nth(1).unwrap_or(0);
            }
        }
        cost
    }
}

/// The id changes at each boot, which tells the daemon that unflushed writes may have been lost.
pub fn boot_id() -> std::io::Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

/// The free space of the filesystem that holds `path`, or that would hold it if it existed.
pub fn free_bytes(path: &Path) -> u64 {
    let space = path.ancestors().find_map(|path| rustix::fs::statvfs(path).ok());
    space.map_or(0, |space| space.f_bavail * space.f_frsize)
}

/// Fails early if a write of this size would not fit, so that it does not fill the disk under other
/// tasks first.
pub fn require_room(path: &Path, bytes: u64) -> std::io::Result<()> {
    const RESERVED_BYTES: u64 = 256 << 20;
    if free_bytes(path) < bytes.saturating_add(RESERVED_BYTES) {
        let needed = format!("{} is needed", bytesize::ByteSize(bytes));
        return Err(std::io::Error::new(std::io::ErrorKind::StorageFull, needed));
    }
    Ok(())
}

/// Checks for KVM. Some machines have a `/dev/kvm` that opens but cannot run a stock guest, so the
/// CPU flags are checked too.
pub fn virtualisation() -> Finding {
    let check = "virtualisation";
    if !cpu_field("flags").split(' ').any(|flag| matches!(flag, "vmx" | "svm")) {
        let message = "this machine has no hardware virtualisation (no vmx or svm CPU flag)";
        Finding::error(
            check,
            message,
            format!(
                "enable it in the firmware, run only trusted code with `hotcell up --profiles container,gvisor`, {USE_EMULATION}"
            ),
        )
    } else if !Path::new("/dev/kvm").exists() {
        let fix = format!("load the kvm_intel or kvm_amd module, {USE_EMULATION}");
        Finding::error(check, "/dev/kvm is missing", fix)
    } else {
        Finding::ok(check, if is_emulated() { "KVM on an emulated CPU" } else { "KVM" })
    }
}

pub fn findings_for(profile: Profile, home: &Path) -> Vec<Finding> {
    match OciRuntime::of(profile) {
        Some(runtime) => container_findings(runtime, home),
        None => microvm_findings(home),
    }
}

/// Only root can run the checks, so the daemon asks its warden.
pub fn require_for(profile: Profile, home: &Path) -> Result<()> {
    let met = findings_for(profile, home).into_iter().try_for_each(Finding::require);
    met.map_err(|lack| anyhow::anyhow!("the profile {profile} cannot run here: {lack}"))
}

/// Checks everything that microVMs need of the host, the most basic first.
pub fn microvm_findings(home: &Path) -> Vec<Finding> {
    vec![
        virtualisation(),
        privileges("to make jails"),
        kernel([5, 14], "kill a cgroup"),
        cgroups(false),
        user_namespaces(),
        device("tun", "/dev/net/tun"),
        home_directory(home),
        tool("mke2fs"),
        start_delays(),
    ]
}

/// Since Linux 6.1, KVM moves a thread of each new VM into the VM's cgroup, and the move waits for
/// all CPUs. Linux 6.13 starts that thread in place.
fn start_delays() -> Finding {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let release = version_numbers(&rustix::system::uname().release().to_string_lossy());
    let is_affected = (vec![6, 1]..vec![6, 13]).contains(&release)
        && !read("/proc/self/mounts").contains("favordynmods")
        && read("/sys/module/kvm/parameters/nx_huge_pages").trim() != "never";
    if !is_affected {
        return Finding::ok("start delays", "none known");
    }
    Finding::warning(
        "start delays",
        "on this kernel, each new VM may wait tens of milliseconds for a lock on cgroups",
        format!(
            "run `mount -o remount,favordynmods {CGROUP_ROOT}`; or, if the CPU is not affected by iTLB multihit, load kvm with nx_huge_pages=never"
        ),
    )
}

/// Checks everything that the containers of one OCI runtime need of the host.
fn container_findings(runtime: OciRuntime, home: &Path) -> Vec<Finding> {
    let mut findings = vec![
        oci_runtime(runtime),
        privileges("to mount a container's drives"),
        kernel([5, 19], "map the owners of an overlay's layers"),
        cgroups(true),
        user_namespaces(),
        allows("seccomp filters", "kernel.seccomp.actions_avail"),
        device("loop", "/dev/loop-control"),
        filesystem("overlay"),
        filesystem("ext4"),
        home_directory(home),
        tool("mke2fs"),
    ];
    // Only root can find out whether root may raise the limit.
    findings.extend((runtime == OciRuntime::Runc && geteuid().is_root()).then(core_file_limit));
    findings
}

/// A container needs a limit on core files of exactly 1, and sudo lowers the hard limit to 0.
pub(crate) fn raise_core_file_limit() -> rustix::io::Result<()> {
    match getrlimit(Resource::Core).maximum {
        Some(0) => setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(1) }),
        _ => Ok(()),
    }
}

fn core_file_limit() -> Finding {
    let check = "core file limit";
    match raise_core_file_limit() {
        Ok(()) => Finding::ok(check, "above 0"),
        Err(_) => Finding::error(
            check,
            "the hard limit on core files is 0, as sudo leaves it, and raising it takes CAP_SYS_RESOURCE",
            "start Hotcell as root with that capability, or where `ulimit -Hc` is above 0",
        ),
    }
}

fn user_namespaces() -> Finding {
    allows("user namespaces", "user.max_user_namespaces")
}

fn allows(check: &'static str, setting: &str) -> Finding {
    match fs::read_to_string(format!("/proc/sys/{}", setting.replace('.', "/"))) {
        Ok(value) if value.trim() != "0" => Finding::ok(check, "available"),
        Ok(_) => Finding::error(
            check,
            format!("{check} are turned off"),
            format!("raise the sysctl {setting}"),
        ),
        Err(_) => Finding::error(
            check,
            format!("this kernel has no {check}"),
            "boot a kernel that has them",
        ),
    }
}

/// Debian 12 ships a runsc from 2022, under which even `ls -l` fails. So its version is checked.
fn oci_runtime(runtime: OciRuntime) -> Finding {
    const OLDEST_RUNSC: u32 = 20_240_729;
    let (name, found) = (runtime.program(), tool(runtime.program()));
    if runtime == OciRuntime::Runc || found.severity != Severity::Ok {
        return found;
    }
    let version = find_tool(name)
        .and_then(|path| run_tool(std::process::Command::new(path).arg("--version")));
    let version = String::from_utf8_lossy(&version.unwrap_or_default()).into_owned();
    let date = version.split(|it: char| !it.is_ascii_digit()).find(|number| number.len() == 8);
    match date.and_then(|date| date.parse::<u32>().ok()) {
        Some(date) if date < OLDEST_RUNSC => Finding::error(
            name,
            format!("runsc {date} is older than {OLDEST_RUNSC}"),
            install_hint(name),
        ),
        _ => found,
    }
}

fn privileges(purpose: &str) -> Finding {
    if geteuid().is_root() {
        return Finding::ok("privileges", "root");
    }
    let fix = format!("run it with sudo, {USE_EMULATION}");
    Finding::error("privileges", format!("the daemon must start as root, {purpose}"), fix)
}

fn kernel(least @ [major, minor]: [u32; 2], ability: &str) -> Finding {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    if version_numbers(&release) >= least.to_vec() {
        return Finding::ok("kernel", format!("Linux {release}"));
    }
    Finding::error(
        "kernel",
        format!("Linux {release} cannot {ability}"),
        format!("boot {major}.{minor} or later"),
    )
}

/// `[1, 12, 1]` for "1.12.1-dev".
pub fn version_numbers(version: &str) -> Vec<u32> {
    version.split(['.', '-', '+']).map_while(|number| number.parse().ok()).collect()
}

/// Whether cgroup version 2 is mounted beside version 1, which has the controllers.
pub(crate) fn has_hybrid_cgroups() -> bool {
    let has = |name: &str| Path::new(CGROUP_ROOT).join(name).join("cgroup.procs").exists();
    !has("") && has("unified") && CONTROLLERS.into_iter().all(has)
}

fn cgroups(may_be_hybrid: bool) -> Finding {
    if may_be_hybrid && has_hybrid_cgroups() {
        return Finding::ok("cgroups", "versions 1 and 2");
    }
    let offered = fs::read_to_string(format!("{CGROUP_ROOT}/cgroup.controllers"));
    let offered = offered.unwrap_or_default();
    if CONTROLLERS.iter().all(|needed| offered.split_whitespace().any(|name| name == *needed)) {
        return Finding::ok("cgroups", "version 2");
    }
    Finding::error(
        "cgroups",
        format!("{CGROUP_ROOT} is not cgroup version 2 with the cpu, memory and pids controllers"),
        format!("boot with systemd.unified_cgroup_hierarchy=1, {USE_EMULATION}"),
    )
}

fn device(module: &'static str, path: &str) -> Finding {
    match OpenOptions::new().read(true).write(true).open(path) {
        Ok(_) => Finding::ok(module, path),
        Err(error) => Finding::error(
            module,
            format!("cannot open {path}: {error}"),
            format!("run `modprobe {module}`"),
        ),
    }
}

/// Opening a filesystem type makes the kernel load its module.
fn filesystem(name: &'static str) -> Finding {
    match fsopen(name, FsOpenFlags::FSOPEN_CLOEXEC) {
        Ok(_) => Finding::ok(name, "available"),
        Err(error) => Finding::error(
            name,
            format!("cannot use the {name} filesystem: {error}"),
            format!("run `modprobe {name}`, outside any container"),
        ),
    }
}

/// The home must allow device nodes and programs, because each jail holds both.
fn home_directory(home: &Path) -> Finding {
    let forbidden =
        StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC | StatVfsMountFlags::RDONLY;
    let mount = home.ancestors().find_map(|path| rustix::fs::statvfs(path).ok());
    if mount.is_some_and(|mount| mount.f_flag.intersects(forbidden)) {
        let message = format!("{} is on a nodev, noexec or read-only mount", home.display());
        return Finding::error("home", message, "set HOTCELL_HOME to a directory elsewhere");
    }
    // Root runs programs from the home, so others must not be able to write it. The user who ran
    // sudo is an exception, since they can become root anyway.
    let invoker = std::env::var("SUDO_UID").ok().and_then(|uid| uid.parse().ok());
    if let Ok(found) = fs::metadata(home)
        && (found.mode() & 0o002 != 0 || (found.uid() != 0 && Some(found.uid()) != invoker))
    {
        let message = format!("others than root can write {}", home.display());
        return Finding::error(
            "home",
            message,
            "give it to root, or set HOTCELL_HOME to a new directory",
        );
    }
    Finding::ok("home", home.display().to_string())
}

/// Finds a program. An ordinary user's `PATH` lacks `sbin`, whose tools work for them too.
pub fn find_tool(name: &str) -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let sbin = std::env::split_paths(&path).map(|directory| directory.with_file_name("sbin"));
    let mut candidates =
        std::env::split_paths(&path).chain(sbin).map(|directory| directory.join(name));
    match candidates.find(|candidate| candidate.is_absolute() && candidate.is_file()) {
        Some(found) => Ok(found),
        None => bail!("{name} is not on the PATH; {}", install_hint(name)),
    }
}

pub fn tool(name: &'static str) -> Finding {
    match find_tool(name) {
        Ok(path) => Finding::ok(name, path.display().to_string()),
        Err(_) => Finding::error(name, format!("{name} is not on the PATH"), install_hint(name)),
    }
}

fn install_hint(tool: &str) -> String {
    let package = match tool {
        "mke2fs" => "e2fsprogs",
        "depmod" | "modprobe" => "kmod",
        "runsc" => "runsc/bookworm-backports",
        "xz" => "xz-utils",
        "sha256sum" => "coreutils",
        "qemu-system-x86_64" => "qemu-system-x86",
        same => same,
    };
    format!("install it with `sudo apt-get install {package}`")
}

/// Runs a program to its end and returns its stdout, or fails with the end of its stderr.
pub fn run_tool(command: &mut std::process::Command) -> Result<Vec<u8>> {
    use anyhow::Context;
    let name = command.get_program().to_string_lossy().into_owned();
    let output = command.output().with_context(|| format!("cannot run {name}"))?;
    if !output.status.success() {
        bail!("{name} failed ({}):\n{}", output.status, last_lines(&output.stderr, 15));
    }
    Ok(output.stdout)
}

/// The last lines of untrusted output, indented and escaped for an error message.
pub fn last_lines(output: &[u8], count: usize) -> String {
    const LINE_BYTES: usize = 300;
    let lines = output.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    let lines = lines.rev().filter(|line| !line.is_empty()).take(count);
    let mut shown: Vec<String> = lines
        .map(|line| format!("  {}", hotcell_protocol::escape_start(line, LINE_BYTES)))
        .collect();
    shown.reverse();
    shown.join("\n")
}
