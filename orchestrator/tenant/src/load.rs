//! The size of guests, as quotas and the host's capacity count it.

use hotcell_api::Quota;
use serde::{Deserialize, Serialize};

/// The resources that a set of guests uses, or a limit on them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Load {
    pub sandboxes: u64,
    pub vcpus: u64,
    pub memory_bytes: u64,
}

impl Load {
    pub fn allowed_by(quota: &Quota) -> Self {
        Self { sandboxes: quota.sandboxes, vcpus: quota.vcpus, memory_bytes: quota.memory_bytes }
    }

    /// Returns the quota name and the limit of the first resource that exceeds `limit`.
    pub fn excess(self, limit: Self) -> Option<(&'static str, u64)> {
        [
            ("sandboxes", self.sandboxes, limit.sandboxes),
            ("vcpus", self.vcpus, limit.vcpus),
            ("memory_bytes", self.memory_bytes, limit.memory_bytes),
        ]
        .into_iter()
        .find_map(|(name, wanted, limit)| (wanted > limit).then_some((name, limit)))
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    pub fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            sandboxes: with(self.sandboxes, other.sandboxes),
            vcpus: with(self.vcpus, other.vcpus),
            memory_bytes: with(self.memory_bytes, other.memory_bytes),
        }
    }

    /// Returns whether `more` fits within `limit`. The first guest always fits, so that lowering a
    /// limit does not strand accepted work.
    pub fn takes(self, more: Self, limit: Self) -> bool {
        self.sandboxes == 0 || self.plus(more).excess(limit).is_none()
    }
}
