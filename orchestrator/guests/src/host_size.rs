//! The defaults that follow the size of the host.

use hotcell_home::config;
use hotcell_runtime::host;
use rustix::process::{Resource, getrlimit};

/// Most guests wait for their client, so many fit on a core.
const GUESTS_PER_CORE: u64 = 24;
/// The daemon holds about half as many for a guest. The rest are for its clients.
const DESCRIPTORS_PER_GUEST: u64 = 32;

/// The most guests that run at once, and the memory that they may have.
pub fn guest_limits(config: &config::Host) -> (u64, u64) {
    let memory_bytes = config.memory.map_or(host::memory_bytes() / 5 * 4, |memory| memory.0);
    (config.sandboxes.unwrap_or(HostSize::with_memory(memory_bytes).guests()), memory_bytes)
}

pub struct HostSize {
    cores: usize,
    /// The memory that guests may have.
    memory_bytes: u64,
    /// How many files the daemon may open.
    descriptors: u64,
}

impl HostSize {
    pub fn with_memory(memory_bytes: u64) -> Self {
        let descriptors = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
        Self { cores: hotcell_locks::cores(), memory_bytes, descriptors }
    }

    /// How many guests may run at a time.
    fn guests(&self) -> u64 {
        (GUESTS_PER_CORE * self.cores as u64).max(256).min(self.descriptors / DESCRIPTORS_PER_GUEST)
    }

    /// How many guests of this size to keep warm: one for two cores, within an eighth of the memory.
    pub fn pool(&self, guest_memory_bytes: u64) -> u16 {
        let by_memory = self.memory_bytes / 8 / guest_memory_bytes;
        by_memory.min(self.cores as u64 / 2).clamp(4, 256) as u16
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_host_gets_large_defaults() {
        let defaults = |cores, gibibytes: u64| {
            let host = HostSize { cores, memory_bytes: gibibytes << 30, descriptors: 524_288 };
            (host.guests(), host.pool(1 << 30))
        };
        assert_eq!(defaults(2, 4), (256, 4));
        assert_eq!(defaults(96, 768), (2304, 48));
        assert_eq!(defaults(96, 128), (2304, 16));
        assert_eq!(HostSize { cores: 96, memory_bytes: 0, descriptors: 4096 }.guests(), 128);
    }
}
