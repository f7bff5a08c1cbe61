//! Decides whether the processes that are being started get transparent huge pages.
//!
//! That setting belongs to the address space, which a child shares with the daemon until it execs. So
//! it is changed in the daemon, and only starts that want the same setting may overlap. They must be
//! able to, since a start takes milliseconds when the daemon has many descriptors.

use std::sync::{Condvar, Mutex, PoisonError};

use hotcell_locks::{Lock, MeteredMutex};
use nix::sys::prctl::{get_thp_disable, set_thp_disable};

/// Its holder waits for the starts with the other setting to end, and keeps further ones out.
static TURNSTILE: MeteredMutex<()> = MeteredMutex::new(Lock::Spawn, ());
static STARTS: Mutex<Starts> =
    Mutex::new(Starts { count: 0, disables: false, was_disabled: false });
static ALL_ENDED: Condvar = Condvar::new();

struct Starts {
    count: usize,
    disables: bool,
    /// The daemon's own setting.
    was_disabled: bool,
}

/// Holds the setting until it is dropped.
pub struct HugePages(());

impl HugePages {
    pub fn hold(disables: bool) -> nix::Result<Self> {
        let (_turn, starts) =
            (TURNSTILE.lock(), STARTS.lock().unwrap_or_else(PoisonError::into_inner));
        let mut starts = ALL_ENDED
            .wait_while(starts, |it| it.count > 0 && it.disables != disables)
            .unwrap_or_else(PoisonError::into_inner);
        if starts.count == 0 {
            *starts = Starts { count: 0, disables, was_disabled: get_thp_disable()? };
            set_thp_disable(starts.was_disabled || disables)?;
        }
        starts.count += 1;
        Ok(Self(()))
    }
}

impl Drop for HugePages {
    fn drop(&mut self) {
        let mut starts = STARTS.lock().unwrap_or_else(PoisonError::into_inner);
        starts.count -= 1;
        if starts.count == 0 {
            let _ = set_thp_disable(starts.was_disabled);
            ALL_ENDED.notify_all();
        }
    }
}
