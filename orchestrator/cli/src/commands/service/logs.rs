//! `hotcell service logs`.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use hotcell_api::{ServiceLogs, from_base64};

use crate::client::Client;
use crate::screen::{Access, TerminalFilter};
use crate::terminal::{note, print_json};

/// It polls, since a client that stayed attached would keep the instances from pausing.
const POLL: Duration = Duration::from_millis(500);

pub fn print(
    client: &Client,
    name: &str,
    instance: Option<&str>,
    follow: bool,
    json: bool,
) -> Result<u8> {
    let mut stdout = TerminalFilter::new(io::stdout(), Access::Lines);
    let mut stderr = TerminalFilter::new(io::stderr(), Access::Lines);
    let (mut cursor, mut last_shown) = (String::new(), String::new());
    loop {
        let query = Vec::from_iter(
            [("cursor", cursor.as_str())].into_iter().chain(instance.map(|id| ("instance", id))),
        );
        let logs: ServiceLogs = client.get(&["services", name, "logs"], &query)?;
        for run in logs
            .runs
            .iter()
            .filter(|run| !run.stdout_base64.is_empty() || !run.stderr_base64.is_empty())
        {
            if json {
                print_json(run)?;
                continue;
            } else if std::mem::replace(&mut last_shown, run.command.clone()) != run.command {
                note(format_args!(
                    "instance {}, revision {}, command {}:",
                    run.sandbox, run.revision, run.command
                ));
            }
            stdout
                .write_all(&from_base64("output", &run.stdout_base64)?)
                .and_then(|()| stdout.flush())?;
            stderr.write_all(&from_base64("output", &run.stderr_base64)?)?;
        }
        if !follow {
            return Ok(0);
        }
        cursor = logs.cursor;
        std::thread::sleep(POLL);
    }
}
