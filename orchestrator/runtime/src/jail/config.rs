use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use hotcell_protocol::container::IDS;
use serde::Deserialize;

const DEFAULTS: &str = include_str!("../../../../jailer-config/jail.toml");

/// `jailer-config/jail.toml` explains each field.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JailConfig {
    pub daemon_uid: u32,
    pub first_uid: u32,
    pub uid_count: u32,
    pub first_container_id: u32,
    pub container_count: u32,
    pub memory_overhead: ByteSize,
    pub cpu_overhead_percent: u16,
    pub cpu_weight: u16,
    pub refill_cpu_weight: u16,
    pub max_threads: u16,
    pub max_open_files: u32,
    pub max_file_size: ByteSize,
    pub console_size: ByteSize,
}

impl JailConfig {
    pub fn with_overrides(overrides: toml::Table) -> Result<Self> {
        let mut table: toml::Table = DEFAULTS.parse().context("jail.toml is malformed")?;
        table.extend(overrides);
        let config: Self = table.try_into()?;
        let last_uid = config.first_uid.checked_add(config.uid_count);
        ensure!(
            config.first_uid >= 65_536 && config.uid_count > 0 && last_uid.is_some(),
            "first_uid and uid_count must give a range between 65536 and 4294967294"
        );
        let first = config.first_container_id;
        let end =
            config.container_count.checked_mul(IDS).and_then(|count| count.checked_add(first));
        ensure!(
            first >= 65_536
                && end.is_some_and(
                    |end| end > first && (end <= config.first_uid || Some(first) >= last_uid)
                ),
            "first_container_id and container_count must give a range between 65536 and 4294967294, apart from that of first_uid"
        );
        let is_free = |id| {
            (1..u32::MAX).contains(&id)
                && !(Some(config.first_uid)..last_uid).contains(&Some(id))
                && !(Some(first)..end).contains(&Some(id))
        };
        ensure!(
            is_free(config.daemon_uid) && is_free(config.daemon_uid + 1),
            "daemon_uid and the id after it must be neither root's nor a guest's"
        );
        for (key, value, range) in [
            ("cpu_weight", config.cpu_weight.into(), 1..=10_000),
            ("refill_cpu_weight", config.refill_cpu_weight.into(), 1..=10_000),
            ("max_threads", config.max_threads.into(), 8..=1024),
            ("max_open_files", config.max_open_files.into(), 64..=65_536),
            ("memory_overhead", config.memory_overhead.0, 32 << 20..=64 << 30),
            ("console_size", config.console_size.0, 16 << 10..=16 << 20),
        ] {
            let (least, most) = (range.start(), range.end());
            ensure!(range.contains(&value), "{key} is {value}, but must be from {least} to {most}");
        }
        Ok(config)
    }
}
