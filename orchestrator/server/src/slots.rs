//! Limits a listener's connections. When the slots run out, an idle or unauthenticated connection
//! is closed, so that such clients cannot lock others out.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

/// Idle connections are limited, since each can hold a partial request in memory.
const MAX_IDLE: usize = 1024;
/// Up to this many idle connections may be new ones that have yet to show a key, so anonymous ones
/// are closed first.
const FRESH_IDLE: usize = 64;
const LOOK_AGAIN: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    /// The connection waits for a request, or for the rest of its headers.
    Idle,
    /// The connection serves a request without a key, such as one for an exposed port.
    Anonymous,
    /// The connection serves a tenant's request, and is never closed to make room.
    Authenticated,
}

#[derive(Default)]
struct Queues {
    /// The idle and the anonymous connections, each in the order in which they became so.
    waiting: [BTreeMap<u64, CancellationToken>; 2],
    clock: u64,
}

pub struct Slots {
    room: Arc<Semaphore>,
    queues: Arc<Mutex<Queues>>,
}

pub struct Slot {
    /// The connection must close when this is cancelled.
    pub evicted: CancellationToken,
    /// How many requests are open. Only HTTP/2 has more than one.
    pub requests: AtomicUsize,
    queues: Arc<Mutex<Queues>>,
    since: Mutex<u64>,
    _room: Option<OwnedSemaphorePermit>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Slots {
    pub fn new(count: usize) -> Self {
        Self { room: Arc::new(Semaphore::new(count)), queues: Arc::default() }
    }

    /// Takes a slot. This waits only while every connection is [`Activity::Authenticated`].
    pub async fn take(&self) -> Slot {
        let room = loop {
            self.make_room();
            // A request may end meanwhile, and leave an idle connection.
            let waiting = self.room.clone().acquire_owned();
            if let Ok(room) = tokio::time::timeout(LOOK_AGAIN, waiting).await {
                break room.ok();
            }
        };
        let (evicted, requests, since) = Default::default();
        let slot = Slot { evicted, requests, queues: self.queues.clone(), since, _room: room };
        slot.set(Activity::Idle);
        slot
    }

    fn make_room(&self) {
        let [idle, anonymous] = &mut lock(&self.queues).waiting;
        let is_full = self.room.available_permits() == 0;
        let oldest = if is_full && idle.len() <= FRESH_IDLE {
            anonymous.pop_first().or_else(|| idle.pop_first())
        } else if is_full || idle.len() >= MAX_IDLE {
            idle.pop_first()
        } else {
            None
        };
        oldest.inspect(|(_, evicted)| evicted.cancel());
    }
}

impl Slot {
    pub fn set(&self, activity: Activity) {
        let (mut queues, mut since) = (lock(&self.queues), lock(&self.since));
        queues.waiting.iter_mut().for_each(|queue| _ = queue.remove(&since));
        queues.clock += 1;
        *since = queues.clock;
        if let Some(queue) = queues.waiting.get_mut(activity as usize) {
            queue.insert(*since, self.evicted.clone());
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // An authenticated slot is in no queue, so this removes the slot from the queues.
        self.set(Activity::Authenticated);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn visitors_and_idlers_give_way_oldest_first_and_a_keys_request_never() {
        use Activity::*;
        let (slots, mut taken) = (Slots::new(4), Vec::new());
        for activity in [Authenticated, Idle, Anonymous, Idle] {
            taken.push(slots.take().await);
            taken.last().unwrap().set(activity);
        }
        for evicted in [[0, 0, 1, 0], [0, 1, 1, 0], [0, 1, 1, 1], [0, 1, 1, 1]] {
            slots.make_room();
            let found: Vec<_> =
                taken.iter().map(|it| u8::from(it.evicted.is_cancelled())).collect();
            assert_eq!(found, evicted);
        }
    }
}
