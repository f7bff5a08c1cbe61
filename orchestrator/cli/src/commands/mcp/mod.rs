//! `hotcell mcp`: sandboxes as tools for a model, over stdio.

mod changes;
mod commands;
mod files;
mod guarded;
mod page;
mod protocol;
mod roster;
mod sandboxes;
mod settings;
mod tool;

use std::sync::{Arc, mpsc};

use anyhow::{Result, anyhow};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use self::roster::Roster;
use self::settings::Settings;
use super::interrupt::on_interrupt;
use crate::arguments::Mcp;

/// What all calls of one client share.
struct Session {
    settings: Settings,
    roster: Roster,
}

pub fn serve(options: Mcp) -> Result<u8> {
    let roster = Roster::new(options.max_sandboxes.into());
    let session = Arc::new(Session { settings: Settings::read(options)?, roster });
    let (by_client, endings) = mpsc::channel();
    let by_signal = by_client.clone();
    on_interrupt(&[SIGINT, SIGTERM, SIGHUP], move |signal| {
        let _ = by_signal.send(Some(signal));
    })?;
    let (served, farewell) = (session.clone(), protocol::Farewell(by_client));
    let server = std::thread::spawn(move || protocol::serve(served, farewell));
    let signal = endings.recv()?;
    session.roster.stop_all();
    match signal {
        Some(signal) => Ok(128 + signal as u8),
        // It still sends the answers that are on their way.
        None => server.join().map_err(|_| anyhow!("the server failed"))?.map(|()| 0),
    }
}
