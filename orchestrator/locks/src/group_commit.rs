//! Lets the transactions of one SQLite database share an `fsync` of its write-ahead log. A writer
//! commits without waiting for the disk, releases the database, and waits here.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::Backlog;

/// The longest that a flush waits for more commits to join it, on a host that keeps up.
const MAX_DELAY: Duration = Duration::from_millis(20);
/// On an overloaded host it waits this long for each start that is queued on a core. A task that
/// went on sooner would only wait in that queue, where each start takes longer than this.
const DELAY_FOR_EACH_START: Duration = Duration::from_millis(12);
const MAX_OVERLOADED_DELAY: Duration = Duration::from_millis(100);

pub struct GroupCommit {
    log: PathBuf,
    state: Mutex<State>,
    flush_ended: Condvar,
}

#[derive(Default)]
struct State {
    /// The number of commits so far, and of those that are on disk.
    committed: u64,
    durable: u64,
    is_flushing: bool,
    /// After a failed `fsync` the kernel may have dropped the pages, and the next one would succeed.
    has_failed: bool,
    /// How long the next flush waits for company.
    delay: Duration,
}

impl GroupCommit {
    pub fn of_database(database: &Path) -> Self {
        let mut log = database.as_os_str().to_owned();
        log.push("-wal");
        Self { log: log.into(), state: Mutex::default(), flush_ended: Condvar::new() }
    }

    /// Call this after a commit that must become durable, while the database is still locked.
    pub fn note_commit(&self) {
        self.state().committed += 1;
    }

    /// Returns once every commit that was noted so far is on disk. The database must not be locked.
    /// If the log cannot be synced, `checkpoint` must write it into the database file instead.
    pub fn await_durable<E>(&self, checkpoint: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
        self.await_flush(|| File::open(&self.log)?.sync_data(), checkpoint)
    }

    fn await_flush<E>(
        &self,
        sync: impl FnOnce() -> io::Result<()>,
        checkpoint: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let state = self.state();
        let wanted = state.committed;
        let mut state = (self.flush_ended)
            .wait_while(state, |state| state.is_flushing && state.durable < wanted)
            .unwrap_or_else(PoisonError::into_inner);
        if state.durable >= wanted {
            return Ok(());
        }
        state.is_flushing = true;
        let (delay, has_failed) = (state.delay, state.has_failed);
        drop(state);
        let gathering = Instant::now();
        std::thread::sleep(delay);
        while gathering.elapsed()
            < MAX_OVERLOADED_DELAY.min(DELAY_FOR_EACH_START * Backlog::depth())
        {
            std::thread::sleep(DELAY_FOR_EACH_START / 2);
        }

        let (covered, started) = (self.state().committed, Instant::now());
        let flushed = if !has_failed && sync().is_ok() { Ok(()) } else { checkpoint() };

        let mut state = self.state();
        // As in ext4's journal, writers that overlap wait about as long as a flush takes. A lone
        // writer never waits.
        let had_company = state.committed > state.durable + 1;
        state.delay = if had_company { started.elapsed().min(MAX_DELAY) } else { Duration::ZERO };
        (state.is_flushing, state.has_failed) = (false, flushed.is_err());
        if flushed.is_ok() {
            state.durable = covered;
        }
        self.flush_ended.notify_all();
        flushed
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

    use super::*;

    #[test]
    fn nobody_returns_before_a_flush_that_began_after_its_commit() {
        let group = GroupCommit::of_database(Path::new("unused"));
        let (written, on_disk) = (Mutex::new(0), AtomicU64::new(0));
        let write = || {
            let mut database = written.lock().unwrap();
            *database += 1;
            group.note_commit();
            let own = *database;
            drop(database);
            let sync = || {
                let seen = *written.lock().unwrap();
                std::thread::yield_now();
                on_disk.store(seen, SeqCst);
                Ok(())
            };
            group.await_flush(sync, || Err(())).unwrap();
            assert!(on_disk.load(SeqCst) >= own);
        };
        std::thread::scope(|scope| {
            for _ in 0..16 {
                scope.spawn(|| (0..50).for_each(|_| write()));
            }
        });
    }

    #[test]
    fn one_flush_covers_many_commits_and_a_failed_one_is_not_trusted_again() {
        let group = GroupCommit::of_database(Path::new("unused"));
        let (no_sync, no_checkpoint) = (|| unreachable!(), || -> Result<(), ()> { unreachable!() });
        (0..3).for_each(|_| group.note_commit());
        group.await_flush(|| Ok(()), no_checkpoint).unwrap();
        group.await_flush(no_sync, no_checkpoint).unwrap();

        group.note_commit();
        assert_eq!(group.await_flush(|| Err(io::ErrorKind::Other.into()), || Err(1)), Err(1));
        assert_eq!(group.await_flush(no_sync, || Err(2)), Err(2));
        assert_eq!(group.await_flush(no_sync, || Ok::<_, u8>(())), Ok(()));
        group.note_commit();
        group.await_flush(|| Ok(()), no_checkpoint).unwrap();
    }
}
