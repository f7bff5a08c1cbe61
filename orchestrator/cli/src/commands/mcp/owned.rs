//! Tracks the sandboxes that this server has created. It acts on no others, and stops them all when
//! it ends.

use std::collections::BTreeSet;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use hotcell_api::{Code, Sandbox};
use reqwest::Method;

use crate::client::{Client, has_code};
use crate::terminal::note;

/// How long the server waits for the daemon when it ends. The daemon finishes each stop regardless.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(30);

pub struct OwnedSandboxes {
    limit: usize,
    state: Mutex<State>,
    has_started: Condvar,
}

#[derive(Default)]
struct State {
    open: BTreeSet<String>,
    /// Closed sandboxes are remembered, because their diffs can still be read and applied.
    closed: BTreeSet<String>,
    starting: usize,
    client_has_left: bool,
}

impl State {
    fn list_open(&self) -> String {
        let ids: Vec<_> = self.open.iter().map(String::as_str).collect();
        if ids.is_empty() { "none".into() } else { ids.join(", ") }
    }
}

impl OwnedSandboxes {
    pub fn new(limit: usize) -> Self {
        Self { limit, state: Mutex::default(), has_started: Condvar::new() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn require_own(&self, id: &str) -> Result<()> {
        let state = self.state();
        ensure!(
            state.open.contains(id) || state.closed.contains(id),
            "this server did not open that sandbox; call `open`, or name one that is open: {}",
            state.list_open()
        );
        Ok(())
    }

    /// Reserves room for `count` sandboxes, and tracks those that `start` creates. If the call was
    /// cancelled or the client has left meanwhile, they are deleted instead.
    pub fn admit(
        &self,
        client: &Client,
        count: usize,
        is_cancelled: impl Fn() -> bool,
        start: impl FnOnce() -> Result<Vec<Sandbox>>,
    ) -> Result<Vec<Sandbox>> {
        self.reserve(count)?;
        let started = start();
        let ids = || started.iter().flatten().map(|sandbox| sandbox.sandbox.clone());
        let mut state = self.state();
        let is_wanted = !state.client_has_left && !is_cancelled();
        if is_wanted {
            state.open.extend(ids());
        } else {
            drop(state);
            ids().filter_map(|id| client.delete(&["sandboxes", &id]).err()).for_each(note);
            state = self.state();
        }
        state.starting -= count;
        self.has_started.notify_all();
        ensure!(is_wanted, "the call was cancelled");
        started
    }

    fn reserve(&self, count: usize) -> Result<()> {
        let mut state = self.state();
        ensure!(!state.client_has_left, "the server is ending");
        if count > self.limit - state.open.len() - state.starting {
            bail!(
                "that would pass the limit of {} open sandboxes (--max-sandboxes); ask for fewer, or `close` one of: {}",
                self.limit,
                state.list_open()
            );
        }
        state.starting += count;
        Ok(())
    }

    /// Stops a sandbox, and returns the number of its last diff.
    pub fn stop(&self, client: &Client, id: &str, timeout: Duration) -> Result<Option<u32>> {
        let request = client.request(Method::POST, &["sandboxes", id, "stop"], &[]);
        let last_diff = match client.exchange::<Sandbox>(request.timeout(timeout)) {
            Err(error) if has_code(&error, Code::NotFound) => None,
            stopped => stopped?.last_diff,
        };
        let mut state = self.state();
        state.open.remove(id);
        state.closed.insert(id.into());
        Ok(last_diff)
    }

    /// Stops all sandboxes in parallel, since a client that has left kills its server within
    /// seconds.
    pub fn stop_all(&self) {
        let open = {
            let mut state = self.state();
            state.client_has_left = true;
            state.open.clone()
        };
        let stop = |id: &str| match Client::connect()
            .and_then(|client| self.stop(&client, id, SHUTDOWN_TIMEOUT))
        {
            Ok(_) => note(format_args!("stopped {id}; `hotcell diff {id}` shows its changes")),
            Err(error) => note(format_args!("{id} may still run: {error:#}")),
        };
        std::thread::scope(|scope| open.iter().for_each(|id| drop(scope.spawn(|| stop(id)))));
        let is_starting = |state: &mut State| state.starting > 0;
        drop(self.has_started.wait_timeout_while(self.state(), SHUTDOWN_TIMEOUT, is_starting));
    }
}
