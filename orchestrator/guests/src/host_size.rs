//! The defaults that follow the size of the host.

/// Most guests wait for their client, so many fit on a core.
const GUESTS_PER_CORE: u64 = 24;

pub struct HostSize {
    pub cores: usize,
    /// The memory that guests may have.
    pub memory_bytes: u64,
}

impl HostSize {
    /// How many guests may run at a time.
    pub fn guests(&self) -> u64 {
        (GUESTS_PER_CORE * self.cores as u64).max(256)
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
            let host = HostSize { cores, memory_bytes: gibibytes << 30 };
            (host.guests(), host.pool(1 << 30))
        };
        assert_eq!(defaults(2, 4), (256, 4));
        assert_eq!(defaults(96, 768), (2304, 48));
        assert_eq!(defaults(96, 128), (2304, 16));
    }
}
