//! The daemon's `config.toml`. `docs/config.toml` lists every key with its default, and a test
//! checks that list.

mod fleet;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use hotcell_api::{Profile, Quota, parse_public_key};
use hotcell_runtime::{DriveRate, JailConfig};
use serde::Deserialize;

pub use self::fleet::Fleet;

const FORMAT_VERSION: u32 = 1;
pub const MIN_DISK: ByteSize = ByteSize::mib(16);
const LONGEST_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    version: Option<u32>,
    pub server: Server,
    pub log: Log,
    pub host: Host,
    pub quotas: Quotas,
    pub tasks: Tasks,
    pub sandboxes: Sandboxes,
    pub templates: BTreeMap<String, Template>,
    pub trust: Trust,
    pub egress: Egress,
    pub ledger: Ledger,
    pub drives: Drives,
    pub gc: Gc,
    pub fleet: Fleet,
    jail: toml::Table,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    pub listen: Option<SocketAddr>,
    pub tls: Option<Tls>,
    pub allow_plain_http: bool,
    pub sandbox_domain: String,
    /// The proxies whose `X-Forwarded-For` and `X-Forwarded-Proto` are believed.
    pub trusted_proxies: Vec<hotcell_api::IpNet>,
    #[serde(with = "humantime_serde")]
    pub request_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub drain_timeout: Duration,
}

impl Default for Server {
    fn default() -> Self {
        Self {
            listen: None,
            tls: None,
            allow_plain_http: false,
            sandbox_domain: "localhost".into(),
            trusted_proxies: Vec::new(),
            request_timeout: Duration::from_secs(30),
            drain_timeout: Duration::from_mins(1),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Trust {
    pub require_signatures: bool,
    pub keys: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Egress {
    pub enabled: bool,
    pub connections: usize,
    pub bytes_per_second: ByteSize,
    pub upstream_proxy: Option<hotcell_egress::Upstream>,
    pub upstream_resolves: bool,
    pub upstream_bypass: Vec<hotcell_egress::Rule>,
    pub sets: hotcell_egress::RuleSets,
    /// For the images that the daemon pulls.
    pub registry_mirrors: Vec<hotcell_image::Mirror>,
}

impl Egress {
    pub fn uplink(&self) -> hotcell_egress::Uplink {
        hotcell_egress::Uplink {
            proxy: self.upstream_proxy.clone(),
            resolves: self.upstream_resolves,
            bypass: self.upstream_bypass.clone(),
        }
    }
}

impl Default for Egress {
    fn default() -> Self {
        Self {
            enabled: true,
            connections: 256,
            bytes_per_second: ByteSize::mib(100),
            upstream_proxy: None,
            upstream_resolves: false,
            upstream_bypass: Vec::new(),
            sets: Default::default(),
            registry_mirrors: Vec::new(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Ledger {
    pub guest_events: bool,
    pub class_size: ByteSize,
}

impl Default for Ledger {
    fn default() -> Self {
        Self { guest_events: true, class_size: ByteSize::mib(8) }
    }
}

/// PEM files, absolute or relative to the home.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub certificate: PathBuf,
    pub private_key: PathBuf,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub format: LogFormat,
    pub level: LogLevel,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    #[default]
    Json,
    Text,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Host {
    pub profiles: Option<Vec<Profile>>,
    pub sandboxes: Option<u64>,
    pub memory: Option<ByteSize>,
    pub queued: u64,
    pub min_free_disk: ByteSize,
    #[serde(with = "humantime_serde")]
    pub pool_idle: Duration,
}

impl Host {
    /// Returns the profiles that have warm pools, cheapest first.
    pub fn warm_profiles(&self) -> Vec<Profile> {
        let named = self.profiles.as_deref().unwrap_or(&[Profile::Microvm]);
        Profile::ALL.into_iter().filter(|profile| named.contains(profile)).collect()
    }
}

impl Default for Host {
    fn default() -> Self {
        Self {
            profiles: None,
            sandboxes: None,
            memory: None,
            queued: 2048,
            min_free_disk: ByteSize::gib(1),
            pool_idle: Duration::from_mins(1),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Quotas {
    sandboxes: u64,
    vcpus: u64,
    memory: ByteSize,
    stored: ByteSize,
    requests_per_second: u64,
    queued: u64,
}

impl Default for Quotas {
    fn default() -> Self {
        Self {
            sandboxes: 32,
            vcpus: 64,
            memory: ByteSize::gib(64),
            stored: ByteSize::gib(100),
            requests_per_second: 1000,
            queued: 256,
        }
    }
}

impl Quotas {
    pub fn quota(&self) -> Quota {
        let Self { sandboxes, vcpus, memory, stored, requests_per_second, queued } = *self;
        Quota {
            sandboxes,
            vcpus,
            memory_bytes: memory.0,
            stored_bytes: stored.0,
            requests_per_second,
            queued,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sandboxes {
    #[serde(with = "humantime_serde")]
    pub lifetime: Duration,
    #[serde(with = "humantime_serde")]
    pub max_lifetime: Duration,
    #[serde(with = "humantime_serde")]
    pub queue_timeout: Duration,
}

impl Default for Sandboxes {
    fn default() -> Self {
        Self {
            lifetime: Duration::from_hours(1),
            max_lifetime: Duration::from_hours(24),
            queue_timeout: Duration::from_secs(45),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tasks {
    #[serde(with = "humantime_serde")]
    pub timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub max_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub diff_timeout: Duration,
    pub disk: ByteSize,
    pub max_disk: ByteSize,
    pub stored_output: ByteSize,
    pub max_processes: u32,
}

impl Default for Tasks {
    fn default() -> Self {
        Self {
            timeout: Duration::from_mins(30),
            max_timeout: Duration::from_hours(24),
            diff_timeout: Duration::from_mins(10),
            disk: ByteSize::gib(10),
            max_disk: ByteSize::gib(100),
            stored_output: ByteSize::mib(64),
            max_processes: 4096,
        }
    }
}

/// The pool and guest size of a template. Some defaults are smaller on an emulated host.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Template {
    pub pool: Option<u16>,
    pub max_pool: Option<u16>,
    pub vcpus: Option<u8>,
    pub memory: Option<ByteSize>,
    pub root_disk: Option<ByteSize>,
    pub working_set: Option<ByteSize>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Drives {
    pub cache_size: ByteSize,
    /// This key has no effect. It is accepted because version 1 files may contain it.
    deltas: bool,
    pub bytes_per_second: ByteSize,
    pub operations_per_second: u64,
}

impl Drives {
    pub fn rate(&self) -> DriveRate {
        DriveRate { bytes: self.bytes_per_second.0, operations: self.operations_per_second }
    }
}

impl Default for Drives {
    fn default() -> Self {
        Self {
            cache_size: ByteSize::gib(20),
            deltas: true,
            bytes_per_second: ByteSize::mib(500),
            operations_per_second: 20_000,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gc {
    #[serde(with = "humantime_serde")]
    pub interval: Duration,
    #[serde(with = "humantime_serde")]
    pub max_age: Duration,
    pub max_size: ByteSize,
    #[serde(with = "humantime_serde")]
    pub events_max_age: Duration,
    #[serde(with = "humantime_serde")]
    pub usage_max_age: Duration,
}

impl Default for Gc {
    fn default() -> Self {
        Self {
            interval: Duration::from_hours(1),
            max_age: Duration::from_hours(30 * 24),
            max_size: ByteSize::gib(50),
            events_max_age: Duration::from_hours(30 * 24),
            usage_max_age: Duration::from_hours(400 * 24),
        }
    }
}

impl Config {
    /// Reads the file at `path`, or returns the defaults if it does not exist.
    pub fn load(path: &Path) -> Result<Self> {
        let bytes = match std::fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Self::default()),
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        Self::parse(bytes).with_context(|| {
            format!("correct {} (docs/config.toml lists every key)", path.display())
        })
    }

    pub fn parse(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        let config: Self = read_toml(bytes.into())?;
        config.check()?;
        Ok(config)
    }

    pub fn jail(&self) -> Result<JailConfig> {
        JailConfig::with_overrides(self.jail.clone()).map_err(|error| {
            anyhow!("under [jail]: {}", error.to_string().trim().replace('\n', " "))
        })
    }

    fn check(&self) -> Result<()> {
        ensure!(
            self.version.is_none_or(|version| version == FORMAT_VERSION),
            "this Hotcell reads only version = {FORMAT_VERSION}"
        );
        self.fleet.check()?;
        let (tasks, largest_drive) = (&self.tasks, self.jail()?.max_file_size);
        let second = Duration::from_secs(1);
        within("tasks.max_timeout", tasks.max_timeout, second, LONGEST_DURATION)?;
        within("tasks.timeout", tasks.timeout, second, tasks.max_timeout)?;
        within("tasks.diff_timeout", tasks.diff_timeout, second, LONGEST_DURATION)?;
        within("tasks.max_disk", tasks.max_disk, MIN_DISK, largest_drive)?;
        within("tasks.disk", tasks.disk, MIN_DISK, tasks.max_disk)?;
        within("tasks.max_processes", tasks.max_processes, 1, 1 << 22)?;
        within("gc.interval", self.gc.interval, second, LONGEST_DURATION)?;
        let (sandboxes, server) = (&self.sandboxes, &self.server);
        within("sandboxes.max_lifetime", sandboxes.max_lifetime, second, LONGEST_DURATION)?;
        within("sandboxes.lifetime", sandboxes.lifetime, second, sandboxes.max_lifetime)?;
        within("sandboxes.queue_timeout", sandboxes.queue_timeout, second, LONGEST_DURATION)?;
        within("server.request_timeout", server.request_timeout, second, Duration::from_hours(1))?;
        within("server.drain_timeout", server.drain_timeout, Duration::ZERO, LONGEST_DURATION)?;
        ensure!(
            !self.host.warm_profiles().is_empty(),
            "host.profiles names none; name one, or leave the key out"
        );
        within("host.sandboxes", self.host.sandboxes.unwrap_or(1), 1, 1 << 16)?;
        within("host.pool_idle", self.host.pool_idle, second, LONGEST_DURATION)?;
        within("host.min_free_disk", self.host.min_free_disk, ByteSize::mib(64), ByteSize::pib(1))?;
        within("egress.connections", self.egress.connections, 1, 4096)?;
        within("ledger.class_size", self.ledger.class_size, ByteSize::kib(16), ByteSize::mib(256))?;
        ensure!(
            self.egress.bytes_per_second.0 == 0
                || self.egress.bytes_per_second >= ByteSize::kib(64),
            "egress.bytes_per_second must be at least 64 KiB, or 0 for no limit"
        );
        ensure!(
            self.egress.upstream_proxy.is_some() || !self.egress.upstream_resolves,
            "egress.upstream_resolves needs egress.upstream_proxy"
        );
        // Zero means no limit. A limit below these minimums would keep a guest from booting.
        if self.drives.bytes_per_second.0 > 0 {
            within(
                "drives.bytes_per_second",
                self.drives.bytes_per_second,
                ByteSize::mib(1),
                ByteSize::tib(1),
            )?;
        }
        if self.drives.operations_per_second > 0 {
            within(
                "drives.operations_per_second",
                self.drives.operations_per_second,
                100,
                1 << 30,
            )?;
        }
        ensure!(server.tls.is_none() || server.listen.is_some(), "server.tls needs server.listen");
        let is_label = |label: &str| {
            !label.is_empty()
                && label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        };
        ensure!(
            server.sandbox_domain.split('.').all(is_label),
            "server.sandbox_domain must be a domain in lower case, such as cells.example"
        );
        let is_key = |key: &String| parse_public_key(key).is_some();
        ensure!(
            self.trust.keys.iter().all(is_key),
            "each of trust.keys must be as `hotcell template sign` prints it: ed25519:BASE64"
        );
        for (name, template) in &self.templates {
            let key = |key| format!("templates.{name:?}.{key}");
            if let Some(max_pool) = template.max_pool {
                within(&key("max_pool"), max_pool, template.pool.unwrap_or(0), u16::MAX)?;
            }
            if let Some(vcpus) = template.vcpus {
                within(&key("vcpus"), vcpus, 1, 32)?;
            }
            if let Some(memory) = template.memory {
                within(
                    &key("memory"),
                    memory,
                    ByteSize::mib(192),
                    largest_drive.min(ByteSize::tib(1)),
                )?;
            }
            if let Some(root_disk) = template.root_disk {
                within(&key("root_disk"), root_disk, MIN_DISK, largest_drive)?;
            }
        }
        Ok(())
    }
}

/// Parses a TOML file that a user wrote. The error message fits on one line.
pub fn read_toml<T: serde::de::DeserializeOwned>(bytes: Vec<u8>) -> Result<T> {
    let text = String::from_utf8(bytes)
        .ok()
        .filter(|text| !text.contains('\0'))
        .context("it is not UTF-8 text; save it as such")?;
    toml::from_str(&text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        let message = hotcell_protocol::escape(error.message().as_bytes());
        anyhow!("line {}: {message}", before.matches('\n').count() + 1)
    })
}

fn within<T: PartialOrd + std::fmt::Debug>(key: &str, value: T, least: T, most: T) -> Result<()> {
    ensure!(
        least <= value && value <= most,
        "{key} is {value:?}, but must be from {least:?} to {most:?}"
    );
    Ok(())
}

/// Rounds `size` down to whole mebibytes, the unit of a drive's size.
pub fn drive_bytes(size: u64) -> u64 {
    size & !((1 << 20) - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_documented_values_are_the_defaults() {
        let documented = Config::parse(include_str!("../../../../docs/config.toml")).unwrap();
        let templates = [("base".to_owned(), Template::default())].into();
        assert_eq!(documented, Config { version: Some(1), templates, ..Config::default() });
    }

    #[test]
    fn a_mistake_is_named_on_one_line() {
        for (text, expected) in [
            ("\n[tasks]\ntimeuot = '1s'", "line 3: unknown field `timeuot`"),
            ("[tasks]\ntimeout = 'soon'", "line 2"),
            ("[tasks]\ntimeout = '2d'", "tasks.timeout is"),
            ("[tasks]\ndisk = 10", "tasks.disk is"),
            ("[templates.base]\nvcpus = 0", "vcpus is 0"),
            ("[jail]\nfirst_uid = 0", "first_uid"),
            ("[jail]\nseccomp = false", "unknown field `seccomp`"),
            ("[fleet]\nname = 'a.b'", "fleet.name"),
            ("[fleet]\nadvertise = 'host'", "HOST:PORT"),
            ("version = 2", "version = 1"),
        ] {
            let message = format!("{:#}", Config::parse(text).unwrap_err());
            assert!(message.contains(expected) && !message.contains('\n'), "{message}");
        }
    }
}
