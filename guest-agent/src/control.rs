//! What later requests can do to a running command, or to a file that is being written.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hotcell_protocol::{Reply, TerminalSize};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use rustix::net::{Shutdown, shutdown};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, Notify};

use crate::terminal;

/// What Ctrl-D sends.
const END_OF_FILE: &[u8] = b"\x04";

#[derive(Default)]
pub struct Control {
    input: Mutex<Input>,
    /// Tells input that has ended from input that was given up.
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
        // Tokio's pipes only write the descriptor.
        let pipe = pipe::Sender::from_owned_fd_unchecked(socket.try_clone()?)?;
        Ok(Self { socket: Some(socket), ..Self::new(Some(pipe), None, None) })
    }

    pub fn leader(&self) -> Option<u32> {
        self.group.map(|pid| pid.as_raw().cast_unsigned())
    }

    /// Bytes before `offset` that have been taken already are skipped, so sending again is safe.
    /// Input that nobody reads any more is dropped, as in a shell's pipeline. Safe to cancel.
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

    /// SIGKILL reaches every descendant, and the others the command's process group.
    pub fn signal(&self, number: u8) {
        match (Signal::try_from(i32::from(number)), self.group) {
            (Ok(Signal::SIGKILL), _) => self.killed.notify_one(),
            // It fails only if the group has just ended.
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
