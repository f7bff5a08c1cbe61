//! Lets later requests act on a running command, a file being written, or a connection.

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hotcell_protocol::{Reply, RequestId, TerminalSize};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use rustix::net::{Shutdown, shutdown};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, Notify};

use crate::terminal;

/// The byte that Ctrl-D sends.
const END_OF_FILE: &[u8] = b"\x04";

/// The control of each request that is under way.
#[derive(Clone, Default)]
pub struct Controls(Rc<RefCell<HashMap<RequestId, Weak<Control>>>>);

impl Controls {
    pub fn insert(&self, id: RequestId, control: &Rc<Control>) {
        let mut controls = self.0.borrow_mut();
        controls.retain(|_, control| control.strong_count() > 0);
        controls.insert(id, Rc::downgrade(control));
    }

    pub fn get(&self, id: RequestId) -> Option<Rc<Control>> {
        self.0.borrow().get(&id)?.upgrade()
    }
}

#[derive(Default)]
pub struct Control {
    input: Mutex<Input>,
    /// Set when the host ends the input properly, which tells a complete write from an abandoned
    /// one.
    pub input_ended: Arc<AtomicBool>,
    pub killed: Notify,
    group: Option<Pid>,
    terminal: Option<OwnedFd>,
    socket: Option<OwnedFd>,
}

#[derive(Default)]
struct Input {
    pipe: Option<pipe::Sender>,
    written: u64,
}

impl Control {
    pub fn new(pipe: Option<pipe::Sender>, leader: Option<u32>, terminal: Option<OwnedFd>) -> Self {
        Self {
            input: Mutex::new(Input { pipe, written: 0 }),
            group: leader.map(|pid| Pid::from_raw(pid.cast_signed())),
            terminal,
            ..Self::default()
        }
    }

    pub fn for_socket(socket: OwnedFd) -> std::io::Result<Self> {
        // Tokio's pipe type only calls `write` on the descriptor, so it works for a socket too.
        let pipe = pipe::Sender::from_owned_fd_unchecked(socket.try_clone()?)?;
        Ok(Self { socket: Some(socket), ..Self::new(Some(pipe), None, None) })
    }

    pub fn leader(&self) -> Option<u32> {
        self.group.map(|pid| pid.as_raw().cast_unsigned())
    }

    /// Writes `bytes`, which start at `offset` in the input. Bytes that were already written are
    /// skipped, so the host can safely resend. If the reader has gone, the input is dropped, as in
    /// a shell pipeline. This is safe to cancel.
    pub async fn feed(&self, offset: Option<u64>, bytes: &[u8], end: bool) -> Reply {
        let Input { pipe: slot, written } = &mut *self.input.lock().await;
        let Some(pipe) = slot else { return Reply::Done };
        let Some(repeated) = written.checked_sub(offset.unwrap_or(*written)) else {
            return Reply::Refused(format!("offset: stdin has taken only {written} bytes so far"));
        };
        let mut rest = bytes.get(repeated as usize..).unwrap_or_default();
        while !rest.is_empty() {
            let Ok(count) = pipe.write(rest).await else {
                *slot = None;
                return Reply::Done;
            };
            (*written, rest) = (*written + count as u64, &rest[count..]);
        }
        if end && self.terminal.is_some() {
            let _ = pipe.write_all(END_OF_FILE).await;
        } else if end {
            self.input_ended.store(true, Ordering::SeqCst);
            self.socket.iter().for_each(|socket| _ = shutdown(socket, Shutdown::Write));
            *slot = None;
        }
        Reply::Done
    }

    /// Sends SIGKILL to every descendant of the command, or any other signal to its process group.
    pub fn signal(&self, number: u8) {
        match (Signal::try_from(i32::from(number)), self.group) {
            (Ok(Signal::SIGKILL), _) => self.killed.notify_one(),
            // `killpg` fails only if the group has just ended.
            (Ok(signal), Some(group)) => drop(killpg(group, signal)),
            _ => {}
        }
    }

    pub fn resize(&self, size: TerminalSize) {
        if let Some(master) = &self.terminal {
            let _ = terminal::resize(master, size);
        }
    }
}
