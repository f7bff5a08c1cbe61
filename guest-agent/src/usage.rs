//! Measures the guest's use of CPU, memory and root disk.

use std::{fs, io};

use hotcell_protocol::Usage;

pub fn measure() -> io::Result<Usage> {
    let (stat, memory) = (fs::read_to_string("/proc/stat")?, fs::read_to_string("/proc/meminfo")?);
    // The columns after the eighth are already included in the earlier ones.
    let ticks: Vec<u64> = stat.split_whitespace().skip(1).take(8).flat_map(str::parse).collect();
    let (all_ticks, idle_ticks) = (ticks.iter().sum(), ticks.iter().skip(3).take(2).sum::<u64>());
    let bytes = |name: &str| {
        let kibibytes = memory.lines().find_map(|line| line.strip_prefix(name));
        kibibytes.and_then(|it| it.split_whitespace().next()?.parse().ok()).unwrap_or(0_u64) << 10
    };
    let disk = rustix::fs::statvfs("/")?;
    Ok(Usage {
        busy_ticks: all_ticks - idle_ticks,
        all_ticks,
        memory_bytes: bytes("MemTotal:"),
        used_memory_bytes: bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
        cached_bytes: bytes("Cached:"),
        disk_bytes: disk.f_blocks * disk.f_frsize,
        used_disk_bytes: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
    })
}
