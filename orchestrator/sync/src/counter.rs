//! A byte counter from which each charge is subtracted again when it is dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Debug, Default, Clone)]
pub struct ByteCounter(Arc<AtomicU64>);

/// Bytes that count towards a [`ByteCounter`] until this value is dropped.
#[derive(Debug)]
pub struct Charge {
    tally: ByteCounter,
    bytes: AtomicU64,
}

impl ByteCounter {
    pub fn total(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    pub fn add(&self, bytes: u64) -> Charge {
        let charge = Charge { tally: self.clone(), bytes: AtomicU64::new(0) };
        charge.set(bytes);
        charge
    }
}

impl Charge {
    pub fn set(&self, bytes: u64) {
        let before = self.bytes.swap(bytes, Ordering::Relaxed);
        self.tally.0.fetch_add(bytes.wrapping_sub(before), Ordering::Relaxed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
