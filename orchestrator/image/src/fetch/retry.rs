//! How long to wait before a failed request is sent again, and when to give up.

use std::thread;
use std::time::Duration;

const MAX_RETRIES: u32 = 5;
/// A server that asks for a longer wait has used up a quota, and the user had better hear of it.
const MAX_WAIT: Duration = Duration::from_secs(60);

/// An exponential back-off.
#[derive(Clone, Copy)]
pub struct Backoff {
    first_wait: Duration,
    retries: u32,
}

impl Backoff {
    pub fn new(first_wait: Duration) -> Self {
        Self { first_wait, retries: 0 }
    }

    /// Sleeps until the next try, and for at least `retry_after`. Returns false at once if there
    /// is to be no next try.
    pub fn wait(&mut self, retry_after: Duration) -> bool {
        if self.retries == MAX_RETRIES || retry_after > MAX_WAIT {
            return false;
        }
        thread::sleep(retry_after.max(self.first_wait * (1 << self.retries)));
        self.retries += 1;
        true
    }

    pub fn reset(&mut self) {
        self.retries = 0;
    }
}
