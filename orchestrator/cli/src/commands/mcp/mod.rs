//! `hotcell mcp`: sandboxes as tools for a model, over stdio.

mod changes;
mod commands;
mod files;
mod guarded;
mod owned;
mod page;
mod protocol;
mod sandboxes;
mod settings;
mod tool;

use std::sync::{Arc, mpsc};

use anyhow::{Result, anyhow};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use self::owned::OwnedSandboxes;
use self::settings::Settings;
use super::interrupt::on_interrupt;
use crate::arguments::Mcp;

/// The state that all the calls of one client share.
struct Session {
    settings: Settings,
    owned: OwnedSandboxes,
}

pub fn serve(options: Mcp) -> Result<u8> {
    let owned = OwnedSandboxes::new(options.max_sandboxes.into());
    let session = Arc::new(Session { settings: Settings::read(options)?, owned });
    let (by_client, endings) = mpsc::channel();
    let by_signal = by_client.clone();
    on_interrupt(&[SIGINT, SIGTERM, SIGHUP], move |signal| {
        let _ = by_signal.send(Some(signal));
    })?;
    let (served, disconnect_guard) = (session.clone(), protocol::DisconnectGuard(by_client));
    let server = std::thread::spawn(move || protocol::serve(served, disconnect_guard));
    let signal = endings.recv()?;
    session.owned.stop_all();
    match signal {
        Some(signal) => Ok(128 + signal as u8),
        // The server thread is joined so that it can send its pending replies.
        None => server.join().map_err(|_| anyhow!("the server failed"))?.map(|()| 0),
    }
}
