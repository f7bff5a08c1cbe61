//! Decides how many warm VMs have KVM track the pages that they write. A sandbox needs that for its
//! checkpoints. A task does not, and writes to new memory faster without it.

use hotcell_runtime::Tracking;

/// One bit for each of the last claims, set if it needed tracking.
pub struct TrackingDemand(u16);

impl Default for TrackingDemand {
    /// A tracked VM can serve any claim, so a new pool has no others.
    fn default() -> Self {
        Self(u16::MAX)
    }
}

impl TrackingDemand {
    pub fn note_claim(&mut self, tracking: Tracking) {
        self.0 = self.0 << 1 | u16::from(tracking == Tracking::DirtyPages);
    }

    /// The tracked VMs that a pool of this size should have: twice the share of the claims that
    /// needed one, and at least a quarter.
    pub fn wanted(&self, pool_size: usize) -> usize {
        let sixteenths = (2 * self.0.count_ones()).clamp(4, 16) as usize;
        (pool_size * sixteenths).div_ceil(16)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tracked_vms_follow_the_sandboxes_and_never_run_out() {
        let mut demand = TrackingDemand::default();
        let mut after = |claims, tracking| {
            (0..claims).for_each(|_| demand.note_claim(tracking));
            [1, 2, 48].map(|pool_size| demand.wanted(pool_size))
        };
        assert_eq!(after(8, Tracking::Off), [1, 2, 48]);
        assert_eq!(after(100, Tracking::Off), [1, 1, 12]);
        assert_eq!(after(5, Tracking::DirtyPages), [1, 2, 30]);
    }
}
