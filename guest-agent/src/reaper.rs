//! Reaps every process that exits: the agent's children, and the orphans that PID 1 inherits.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use hotcell_protocol::Status;
use rustix::io::Errno;
use rustix::process::{WaitOptions, wait};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::task::spawn_local;

#[derive(Clone, Default)]
pub struct Reaper(Rc<RefCell<HashMap<u32, oneshot::Sender<Status>>>>);

impl Reaper {
    pub fn start() -> io::Result<Self> {
        let mut child_ended = signal(SignalKind::child())?;
        let reaper = Self::default();
        let background = reaper.clone();
        spawn_local(async move {
            while child_ended.recv().await.is_some() {
                background.reap();
            }
        });
        Ok(reaper)
    }

    /// Returns a receiver for the status of `pid`. Call this after the spawn with no await in
    /// between, so that the reaper, which runs on the same thread, cannot miss the exit.
    pub fn watch(&self, pid: u32) -> oneshot::Receiver<Status> {
        let (sender, receiver) = oneshot::channel();
        self.0.borrow_mut().insert(pid, sender);
        receiver
    }

    /// Kills every process but the agent, including any that left its cgroup as root. All of them
    /// descend from the agent, so they are gone once it has no children.
    pub async fn kill_all(&self) {
        while self.reap() {
            let _ =
                nix::sys::signal::kill(nix::unistd::Pid::from_raw(-1), nix::sys::signal::SIGKILL);
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// Reaps the children that have exited, and returns whether any remain.
    fn reap(&self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => {
                    let status = match status.terminating_signal() {
                        Some(signal) => Status::Signal(signal as u8),
                        None => Status::Code(status.exit_status().unwrap_or_default() as u8),
                    };
                    let pid = pid.as_raw_pid().cast_unsigned();
                    if let Some(watcher) = self.0.borrow_mut().remove(&pid) {
                        let _ = watcher.send(status);
                    }
                }
                Err(Errno::INTR) => {}
                outcome => return outcome.is_ok(),
            }
        }
    }
}
