use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;

/// State that several tasks change and wait on.
#[derive(Default)]
pub(crate) struct Shared<S> {
    state: Mutex<S>,
    changed: Notify,
}

impl<S> Shared<S> {
    pub fn update<T>(&self, change: impl FnOnce(&mut S) -> T) -> T {
        let value = change(&mut self.lock());
        self.changed.notify_waiters();
        value
    }

    /// Reads the state. Unlike [`Shared::update`], this wakes no waiters.
    pub fn read<T>(&self, look: impl FnOnce(&S) -> T) -> T {
        look(&self.lock())
    }

    /// Runs `step` now and after each change, until it returns a value. `step` may modify the state
    /// only when it returns one, because waiters are woken only then. This is safe to cancel.
    pub async fn until<T>(&self, mut step: impl FnMut(&mut S) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            let value = step(&mut self.lock());
            if let Some(value) = value {
                self.changed.notify_waiters();
                return value;
            }
            changed.await;
        }
    }

    fn lock(&self) -> MutexGuard<'_, S> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
