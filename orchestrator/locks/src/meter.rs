//! Adds up how long each host-wide lock has been held. A loop that only one thread can run limits a
//! host in the same way, and counts as a lock.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lock {
    /// The loops that accept connections.
    Accepting,
    Admission,
    /// The kernel's lock on cgroups. The whole of each call that takes it is counted.
    Cgroups,
    Drives,
    /// The loop that measures what each guest has written.
    Monitoring,
    /// The kernel's lock on network devices, which is counted in the same way.
    Network,
    Pool,
    Records,
    /// The loops that start the refills of each pool.
    Refilling,
    Spawn,
    /// Each tenant has a store of its own. They are counted together, as if one tenant ran all tasks.
    Store,
}

static HELD_NANOSECONDS: [AtomicU64; Lock::ALL.len()] = [const { AtomicU64::new(0) }; _];

impl Lock {
    pub const ALL: [Self; 11] = [
        Self::Accepting,
        Self::Admission,
        Self::Cgroups,
        Self::Drives,
        Self::Monitoring,
        Self::Network,
        Self::Pool,
        Self::Records,
        Self::Refilling,
        Self::Spawn,
        Self::Store,
    ];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// How long this process has held the lock so far.
    pub fn held(self) -> Duration {
        Duration::from_nanos(HELD_NANOSECONDS[self as usize].load(Ordering::Relaxed))
    }

    /// Counts the lock as held until the result is dropped.
    pub fn meter(self) -> impl Sized {
        Holding::of(self)
    }

    /// Counts the time for which `work` runs, without the time for which it waits.
    pub async fn meter_polls<T>(self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        std::future::poll_fn(|context| {
            let _holding = Holding::of(self);
            work.as_mut().poll(context)
        })
        .await
    }
}

struct Holding {
    lock: Lock,
    since: Instant,
}

impl Holding {
    fn of(lock: Lock) -> Self {
        Self { lock, since: Instant::now() }
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        let held = self.since.elapsed().as_nanos() as u64;
        HELD_NANOSECONDS[self.lock as usize].fetch_add(held, Ordering::Relaxed);
    }
}

/// A mutex that counts towards a [`Lock`]. It ignores poisoning, so its data must stay usable after
/// a panic.
pub struct MeteredMutex<T> {
    lock: Lock,
    data: Mutex<T>,
}

pub struct MeteredGuard<'a, T> {
    _holding: Holding,
    data: MutexGuard<'a, T>,
}

impl<T> MeteredMutex<T> {
    pub const fn new(lock: Lock, data: T) -> Self {
        Self { lock, data: Mutex::new(data) }
    }

    pub fn lock(&self) -> MeteredGuard<'_, T> {
        let data = self.data.lock().unwrap_or_else(PoisonError::into_inner);
        MeteredGuard { _holding: Holding::of(self.lock), data }
    }
}

impl<T> Deref for MeteredGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.data
    }
}

impl<T> DerefMut for MeteredGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.data
    }
}
