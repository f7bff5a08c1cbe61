//! Lets a caller cancel the store's long reads, and throttle those that need much memory. The
//! supervisor is thread-local, so that every walk and patch obeys it without an extra parameter.

use std::cell::RefCell;
use std::io;

use crate::{IoContext, Result};

/// A callback that runs before each step, with the bytes that the step will hold in memory. It may
/// block, and an error from it ends the work.
pub type Supervisor = Box<dyn FnMut(u64) -> io::Result<()>>;

thread_local! {
    static SUPERVISOR: RefCell<Option<Supervisor>> = const { RefCell::new(None) };
}

/// Runs `work` under `supervisor`, which is dropped afterwards.
pub fn supervise<T>(supervisor: Supervisor, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Supervisor>);
    impl Drop for Restore {
        fn drop(&mut self) {
            SUPERVISOR.set(self.0.take());
        }
    }
    let _restore = Restore(SUPERVISOR.replace(Some(supervisor)));
    work()
}

/// Asks this thread's supervisor, if it has one, before a step that holds about `bytes`.
pub fn before_step(bytes: u64) -> Result<()> {
    ask(bytes).cannot(|| "go on")
}

pub(crate) fn ask(bytes: u64) -> io::Result<()> {
    SUPERVISOR.with_borrow_mut(|supervisor| supervisor.as_mut().map_or(Ok(()), |ask| ask(bytes)))
}

pub(crate) fn is_active() -> bool {
    SUPERVISOR.with_borrow(Option::is_some)
}
