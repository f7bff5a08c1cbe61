//! Connects this process's stdio, signals and terminal to a task or a command.

use std::io::{self, IsTerminal, Read, Stderr, Stdout, Write};
use std::thread::{sleep, spawn};
use std::time::Duration;

use anyhow::Result;
use hotcell_api::{Code, MAX_INPUT_BYTES, OutputStream, Run, RunState, text_and_base64};
use reqwest::Method;
use reqwest::blocking::RequestBuilder;
use serde::Serialize;
use serde_json::json;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGWINCH};
use signal_hook::iterator::Signals;
use signal_hook::low_level::signal_name;

use super::interrupt::on_interrupt;
use super::tty::{self, RawMode};
use crate::client::{Client, Progress, has_code};
use crate::screen::{Access, TerminalFilter};
use crate::terminal::{note, print_json};

#[derive(Clone, Copy, PartialEq)]
pub enum OnInterrupt {
    Cancel,
    Forward,
    /// Detaches and lets the command run on. Another client started it, and may have sent it input.
    Detach,
}

pub struct Console {
    client: Client,
    on_interrupt: OnInterrupt,
    forwards_stdin: bool,
    has_terminal: bool,
    is_quiet: bool,
    // These come before `_raw` so that they are dropped first: the terminal must stop sending mouse
    // and focus reports before its pending input is discarded.
    stdout: TerminalFilter<Stdout>,
    stderr: TerminalFilter<Stderr>,
    _raw: Option<RawMode>,
}

/// A handle with which background threads reach the task or command. The threads end with the
/// process.
#[derive(Clone)]
struct Remote {
    client: Client,
    route: Vec<String>,
}

impl Console {
    pub fn new(
        client: &Client,
        on_interrupt: OnInterrupt,
        stdin: bool,
        has_terminal: bool,
        is_quiet: bool,
    ) -> Self {
        let access = match has_terminal {
            false => Access::Lines,
            true if io::stdin().is_terminal() => Access::ScreenAndInput,
            true => Access::Screen,
        };
        Self {
            client: client.clone(),
            on_interrupt,
            forwards_stdin: stdin || has_terminal,
            has_terminal,
            is_quiet,
            stdout: TerminalFilter::new(io::stdout(), access),
            stderr: TerminalFilter::new(io::stderr(), access),
            _raw: None,
        }
    }

    pub fn show(&mut self, progress: Progress<'_>) -> Result<()> {
        let copy_out = |bytes, target: &mut dyn Write| {
            Ok(target.write_all(bytes).and_then(|()| target.flush())?)
        };
        match progress {
            Progress::Accepted(route) => self.join(Remote {
                client: self.client.clone(),
                route: route.iter().map(|&part| part.into()).collect(),
            }),
            Progress::Output(..) if self.is_quiet => Ok(()),
            Progress::Output(OutputStream::Stdout, bytes) => copy_out(bytes, &mut self.stdout),
            Progress::Output(OutputStream::Stderr, bytes) => copy_out(bytes, &mut self.stderr),
        }
    }

    fn join(&mut self, remote: Remote) -> Result<()> {
        if self.on_interrupt != OnInterrupt::Detach {
            let signals: &[_] =
                if self.has_terminal { &[SIGINT, SIGTERM, SIGHUP] } else { &[SIGINT, SIGTERM] };
            let (remote, cancels, has_terminal) =
                (remote.clone(), self.on_interrupt == OnInterrupt::Cancel, self.has_terminal);
            on_interrupt(signals, move |signal| {
                // An interactive shell ignores SIGINT and SIGTERM, so a terminal gets SIGHUP.
                let name =
                    signal_name(if has_terminal { SIGHUP } else { signal }).unwrap_or_default();
                let (action, doing) = if cancels {
                    ("cancel", "cancelling the task".into())
                } else {
                    ("signal", format!("sending {name}"))
                };
                note(format_args!("{doing}; interrupt again to leave at once"));
                let _ =
                    remote.post(action, &[], |request| request.json(&json!({ "signal": name })));
            })?;
        }
        if self.has_terminal {
            self._raw = RawMode::enter();
            let (remote, mut resizes) = (remote.clone(), Signals::new([SIGWINCH])?);
            let is_stale = self.on_interrupt == OnInterrupt::Detach;
            spawn(move || {
                let mut occasions =
                    is_stale.then_some(SIGWINCH).into_iter().chain(resizes.forever());
                occasions.try_for_each(|_| {
                    remote.post("resize", &[], |request| request.json(&tty::size()))
                })
            });
        }
        if self.forwards_stdin {
            let offset = (self.on_interrupt != OnInterrupt::Detach).then_some(0);
            // Sending fails only once the command has ended, when its input no longer matters.
            spawn(move || remote.send_stdin(offset));
        }
        Ok(())
    }
}

impl Remote {
    fn post(
        &self,
        action: &str,
        query: &[(&str, &str)],
        with_body: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<()> {
        let route: Vec<_> = self.route.iter().map(String::as_str).chain([action]).collect();
        loop {
            match self
                .client
                .send_with_retry(|client| with_body(client.request(Method::POST, &route, query)))
            {
                Err(error) if has_code(&error, Code::SandboxPaused) => {
                    sleep(Duration::from_secs(1))
                }
                answer => return answer.map(drop),
            }
        }
    }

    fn send_stdin(&self, mut offset: Option<usize>) -> Result<()> {
        let mut buffer = vec![0; MAX_INPUT_BYTES / 4];
        loop {
            let length = match io::stdin().read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                read => read.unwrap_or(0),
            };
            let (end, at) = ((length == 0).to_string(), offset.map(|offset| offset.to_string()));
            let query: Vec<_> = [("end", end.as_str())]
                .into_iter()
                .chain(at.as_deref().map(|at| ("offset", at)))
                .collect();
            self.post("stdin", &query, |request| request.body(buffer[..length].to_vec()))?;
            offset = offset.map(|offset| offset + length);
            if length == 0 {
                return Ok(());
            }
        }
    }
}

/// A command's stored output, as it appears in JSON.
#[derive(Serialize)]
pub struct Output {
    stdout: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    stdout_base64: Option<String>,
    stderr: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    stderr_base64: Option<String>,
}

impl Output {
    pub fn fetch(client: &Client, route: &[&str], run: &Run) -> Result<Self> {
        let fetch = |stream, length| -> Result<_> {
            if length == 0 && run.state == RunState::Finished {
                return Ok(Default::default());
            }
            let log = client.send_with_retry(|client| {
                client.request(Method::GET, &[route, &["logs", stream]].concat(), &[])
            })?;
            Ok(text_and_base64(&log.bytes()?))
        };
        let ((stdout, stdout_base64), (stderr, stderr_base64)) =
            (fetch("stdout", run.stdout_bytes)?, fetch("stderr", run.stderr_bytes)?);
        Ok(Self { stdout, stdout_base64, stderr, stderr_base64 })
    }
}

pub fn print_logs(client: &Client, route: &[&str], run: &Run, json: bool) -> Result<u8> {
    if json {
        print_json(&Output::fetch(client, route, run)?)?;
    } else {
        let open = |stream| client.open(&[route, &["logs", stream]].concat(), &[]);
        io::copy(&mut open("stdout")?, &mut TerminalFilter::new(io::stdout(), Access::Lines))?;
        io::stdout().flush()?;
        io::copy(&mut open("stderr")?, &mut TerminalFilter::new(io::stderr(), Access::Lines))?;
    }
    if run.stdout_truncated || run.stderr_truncated {
        note("the output was longer than what is stored (tasks.stored_output)");
    }
    Ok(0)
}
