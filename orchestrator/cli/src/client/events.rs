//! Follows a task or a command to its end, across lost connections and restarts of the daemon.

use std::io::{BufRead, BufReader};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use hotcell_api::{
    Code, Command, CommandSpec, Event, OutputStream, Task, TaskRequest, from_base64,
};
use reqwest::Method;
use reqwest::blocking::Response;
use serde::de::DeserializeOwned;

use super::{Client, NoResponse, RETRY_DELAY, RETRY_TIMEOUT, has_code};
use crate::terminal::note;

/// A stream that lasts this long counts as recovered, so a later loss restarts the timeout.
const STABLE_STREAM_TIME: Duration = Duration::from_secs(2);

pub enum Progress<'a> {
    /// The daemon accepted the task or command, which has this route.
    Accepted(&'a [&'a str]),
    Output(OutputStream, &'a [u8]),
}

pub struct Subscription<'a> {
    /// The route of the collection that holds the task or command.
    pub collection: &'a [&'a str],
    pub offsets: [u64; 2],
    /// For a task, the attempt whose output `offsets` refer to.
    pub attempt: Option<u32>,
    /// Whether the daemon should cancel the task if this client disconnects.
    pub cancel_on_disconnect: bool,
}

impl Client {
    /// Runs a task. An idempotency key makes it run only once, even if the request is resent.
    pub fn run_task(
        &self,
        request: &TaskRequest,
        handle: impl FnMut(Progress<'_>) -> Result<()>,
    ) -> Result<Task> {
        let key = hotcell_runtime::random_hex::<16>()?;
        let submit = |client: &Self| {
            client
                .request(Method::POST, &["tasks"], &[("attach", "true")])
                .header("idempotency-key", &key)
                .json(request)
        };
        let first = match self.send(submit(self)) {
            Err(error) if error.downcast_ref::<NoResponse>().is_some_and(|it| it.was_sent) => {
                self.send_with_retry(submit)?
            }
            answer => answer?,
        };
        let subscription = Subscription {
            collection: &["tasks"],
            offsets: [0, 0],
            attempt: Some(1),
            cancel_on_disconnect: true,
        };
        subscription.follow(self, first, || self.send_with_retry(submit), handle)
    }

    /// Runs a command in a sandbox, and follows it to its end.
    pub fn run_command(
        &self,
        sandbox: &str,
        spec: &CommandSpec,
        handle: impl FnMut(Progress<'_>) -> Result<()>,
    ) -> Result<Command> {
        let collection = &["sandboxes", sandbox, "commands"];
        let first =
            self.send(self.request(Method::POST, collection, &[("attach", "true")]).json(spec))?;
        let unnamed = || bail!("look for it with `hotcell sandbox ps --all {sandbox}`");
        let subscription = Subscription {
            collection,
            offsets: [0, 0],
            attempt: None,
            cancel_on_disconnect: false,
        };
        subscription.follow(self, first, unnamed, handle)
    }
}

impl Subscription<'_> {
    /// Follows the event stream to its result, reconnecting as needed. `resubmit` is called if the
    /// stream breaks before it has given the id of the task or command.
    pub fn follow<R: DeserializeOwned>(
        mut self,
        client: &Client,
        mut response: Response,
        resubmit: impl Fn() -> Result<Response>,
        mut handle: impl FnMut(Progress<'_>) -> Result<()>,
    ) -> Result<R> {
        let (mut id, mut lost_at) = (None, None);
        loop {
            let opened = Instant::now();
            if let Some(result) = self.read(response, &mut id, &mut handle)? {
                return Ok(result);
            }
            let gone = format!(
                "the daemon went away; {} may go on when it is back",
                id.as_deref().unwrap_or("the command")
            );
            if lost_at.is_none() || opened.elapsed() > STABLE_STREAM_TIME {
                note("lost the daemon; waiting for it to come back");
                lost_at = Some(Instant::now());
            }
            ensure!(lost_at.is_some_and(|at| at.elapsed() < RETRY_TIMEOUT), gone);
            sleep(RETRY_DELAY);
            let reopened = id.as_ref().map_or_else(&resubmit, |id| self.reopen(client, id));
            response = match (reopened, &id) {
                // A loss of power can take the record of a command that had only just started.
                (Err(error), Some(id)) if has_code(&error, Code::NotFound) => bail!(
                    "the daemon is back, but has no record of {id}, which may have run in part; check what it did before you run it again"
                ),
                (reopened, _) => reopened.context(gone)?,
            };
        }
    }

    pub fn reopen(&self, client: &Client, id: &str) -> Result<Response> {
        let [stdout, stderr] = self.offsets.map(|offset| offset.to_string());
        let mut query = vec![("stdout_offset", stdout.as_str()), ("stderr_offset", &stderr)];
        let attempt = self.attempt.map(|attempt| attempt.to_string());
        query.extend(attempt.as_deref().map(|attempt| ("attempt", attempt)));
        query.extend(self.cancel_on_disconnect.then_some(("cancel_on_disconnect", "true")));
        client.send_with_retry(|client| {
            client.request(Method::GET, &[self.collection, &[id, "events"]].concat(), &query)
        })
    }

    /// Reads one connection's events. Returns `None` if it broke before the result.
    fn read<R: DeserializeOwned>(
        &mut self,
        response: Response,
        known_id: &mut Option<String>,
        handle: &mut impl FnMut(Progress<'_>) -> Result<()>,
    ) -> Result<Option<R>> {
        for line in BufReader::with_capacity(256 << 10, response).lines().map_while(Result::ok) {
            let (stream, offset, data) =
                match serde_json::from_str(&line).context("the daemon sent a malformed event")? {
                    Event::Finished { result } => return Ok(Some(result)),
                    Event::Stdout { offset, data_base64 } => {
                        (OutputStream::Stdout, offset, data_base64)
                    }
                    Event::Stderr { offset, data_base64 } => {
                        (OutputStream::Stderr, offset, data_base64)
                    }
                    Event::Accepted { id } if known_id.is_none() => {
                        handle(Progress::Accepted(
                            &[self.collection, &[known_id.insert(id)]].concat(),
                        ))?;
                        continue;
                    }
                    Event::Restarted { attempt } => {
                        note(format_args!(
                            "its host was lost; the task starts again, as attempt {attempt}"
                        ));
                        (self.attempt, self.offsets) = (Some(attempt), [0, 0]);
                        continue;
                    }
                    Event::Accepted { .. } | Event::Keepalive => continue,
                };
            let (bytes, expected) =
                (from_base64("output", &data)?, &mut self.offsets[stream as usize]);
            if offset > *expected {
                note(format_args!(
                    "{} bytes of {} are not kept (tasks.stored_output)",
                    offset - *expected,
                    stream.name()
                ));
            }
            *expected = offset.saturating_add(bytes.len() as u64);
            handle(Progress::Output(stream, &bytes))?;
        }
        Ok(None)
    }
}
