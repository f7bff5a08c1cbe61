//! The end of one of the service's output streams.

use std::cell::Cell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::{Rc, Weak};

use hotcell_protocol::guest::Stream;
use tokio::sync::watch;

use crate::exec::Output;

const KEPT_BYTES: usize = 256 << 10;

#[derive(Clone, Default)]
pub struct Log(watch::Sender<State>);

#[derive(Default)]
struct State {
    kept: VecDeque<u8>,
    /// The offset of the first byte that is kept.
    start: u64,
    /// How far the newest follower has read. Nothing past that is dropped while it follows.
    follower: Weak<Cell<u64>>,
    is_closed: bool,
}

/// Closes the log when it is dropped.
pub struct Writer(Log);

/// Wakes a writer that waits for this follower, when it is dropped.
struct Follower(Log, Option<Rc<Cell<u64>>>);

impl State {
    fn end(&self) -> u64 {
        self.start + self.kept.len() as u64
    }

    fn has_room_for(&self, bytes: usize) -> bool {
        let unread = self.follower.upgrade().map_or(0, |read| self.end() - read.get());
        unread as usize + bytes <= KEPT_BYTES
    }
}

impl Log {
    pub fn writer(&self) -> Writer {
        Writer(self.clone())
    }

    /// Copies what is kept and all that follows, until the log is closed.
    pub async fn copy_to(self, stream: Stream) {
        let read = Rc::new(Cell::new(self.0.borrow().start));
        self.0.send_modify(|state| state.follower = Rc::downgrade(&read));
        let (mut changes, follower) = (self.0.subscribe(), Follower(self, Some(read)));
        while let Some(read) = &follower.1 {
            let has_news = |state: &State| state.end() > read.get() || state.is_closed;
            let Ok(state) = changes.wait_for(has_news).await else { return };
            let skipped = read.get().saturating_sub(state.start) as usize;
            let (bytes, end) = (Vec::from_iter(state.kept.range(skipped..).copied()), state.end());
            drop(state);
            if bytes.is_empty() || stream.write(&bytes).await.is_err() {
                return;
            }
            follower.0.0.send_modify(|_| read.set(end));
        }
    }
}

impl Output for Writer {
    fn write<'a>(&'a self, bytes: &'a [u8]) -> Pin<Box<dyn Future<Output = ()> + 'a>> {
        Box::pin(async move {
            for piece in bytes.chunks(KEPT_BYTES / 4) {
                let mut changes = self.0.0.subscribe();
                drop(changes.wait_for(|state| state.has_room_for(piece.len())).await);
                self.0.0.send_modify(|state| {
                    let surplus = (state.kept.len() + piece.len()).saturating_sub(KEPT_BYTES);
                    state.kept.drain(..surplus);
                    state.kept.extend(piece);
                    state.start += surplus as u64;
                });
            }
        })
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.0.0.send_modify(|state| state.is_closed = true);
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.0.0.send_modify(|_| self.1 = None);
    }
}
