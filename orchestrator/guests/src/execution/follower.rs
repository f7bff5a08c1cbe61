//! Streams a command's output, and then its result, to one client.

use std::sync::Arc;

use hotcell_api::{Event, OutputStream, Result, RunState, Runs, to_base64};
use tokio::sync::watch;

use super::Execution;
use super::log::Log;
use super::output::{Backpressure, State};

const PIECE_BYTES: u64 = 128 << 10;

pub struct Follower<R: Runs> {
    execution: Arc<Execution<R>>,
    state: watch::Receiver<State>,
    logs: [Log; 2],
    offsets: [u64; 2],
    backpressure: Option<Backpressure>,
    /// The streams take turns, so that neither starves the other.
    order: [OutputStream; 2],
    step: Step,
    cancels_on_drop: bool,
}

#[derive(PartialEq)]
enum Step {
    Greet,
    Follow,
    Done,
}

impl<R: Runs> Execution<R> {
    /// Starts to follow the output from `offsets`. With `at_own_pace`, the command is paused before
    /// it would overwrite output that this client has not read.
    pub fn follow(self: &Arc<Self>, offsets: [u64; 2], at_own_pace: bool) -> Follower<R> {
        Follower {
            execution: self.clone(),
            state: self.output.state.subscribe(),
            logs: OutputStream::BOTH.map(|stream| self.output.log(stream)),
            offsets,
            backpressure: at_own_pace.then(|| self.output.hold_back(offsets)),
            order: OutputStream::BOTH,
            step: Step::Greet,
            cancels_on_drop: false,
        }
    }
}

impl<R: Runs> Follower<R> {
    /// Sets whether the execution is cancelled when this client disconnects.
    pub fn cancel_on_drop(&mut self, cancels: bool) {
        self.cancels_on_drop = cancels;
    }

    /// Returns the next event, and is cancel safe. The events end without `Finished` if the daemon
    /// stops before the command starts.
    pub async fn next(&mut self) -> Result<Option<Event<R>>> {
        if self.step == Step::Greet {
            self.step = Step::Follow;
            return Ok(Some(Event::Accepted { id: self.execution.id.clone() }));
        }
        while self.step == Step::Follow {
            let is_closed = self.state.borrow_and_update().is_closed;
            if let Some(piece) = self.next_piece()? {
                return Ok(Some(piece));
            }
            if is_closed {
                self.step = Step::Done;
                let result = self.execution.record();
                return Ok((result.run().state == RunState::Finished)
                    .then_some(Event::Finished { result }));
            }
            let _ = self.state.changed().await;
        }
        Ok(None)
    }

    fn next_piece(&mut self) -> Result<Option<Event<R>>> {
        for stream in self.order {
            let Some((offset, bytes)) = self.read(stream as usize)? else { continue };
            self.offsets[stream as usize] = offset + bytes.len() as u64;
            self.backpressure.as_ref().inspect(|it| it.advance(self.offsets));
            let data_base64 = to_base64(&bytes);
            return Ok(Some(match stream {
                OutputStream::Stdout => {
                    self.order = [OutputStream::Stderr, stream];
                    Event::Stdout { offset, data_base64 }
                }
                OutputStream::Stderr => {
                    self.order = OutputStream::BOTH;
                    Event::Stderr { offset, data_base64 }
                }
            }));
        }
        Ok(None)
    }

    fn read(&mut self, index: usize) -> Result<Option<(u64, Vec<u8>)>> {
        loop {
            let extent = self.state.borrow().extents[index];
            let offset = extent.first_kept(self.offsets[index]);
            if offset >= extent.length {
                return Ok(None);
            }
            let bytes = self.logs[index].read(extent, offset, PIECE_BYTES)?;
            // Read again if the writer has overwritten this part of the ring meanwhile.
            if self.state.borrow().extents[index].first_kept(offset) == offset {
                return Ok(Some((offset, bytes)));
            }
        }
    }
}

impl<R: Runs> Drop for Follower<R> {
    fn drop(&mut self) {
        if self.cancels_on_drop {
            self.execution.cancel.cancel();
        }
    }
}
