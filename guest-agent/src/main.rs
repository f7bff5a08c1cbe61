//! The first process of every guest. It sets the machine up, then does what the host asks.

mod agent;
mod artifacts;
mod blocking;
mod boot;
mod caches;
mod cgroup;
mod control;
mod drive_errors;
mod equipment;
mod exec;
mod files;
mod layer;
mod network;
mod observer;
mod ports;
mod reaper;
mod sys;
mod terminal;
mod user;
mod vsock;
mod workspace;

use anyhow::{Result, ensure};
use hotcell_protocol::guest::Link;
use tokio::sync::mpsc;
use tokio::task::{LocalSet, spawn_local};

use crate::agent::Agent;

fn main() -> Result<()> {
    ensure!(std::process::id() == 1, "the agent runs only as the first process of a Hotcell guest");
    // When this returns the kernel panics, and the host reports the console with our error on it.
    boot::prepare_machine()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, serve())
}

async fn serve() -> Result<()> {
    let (requests, queue) = mpsc::unbounded_channel();
    spawn_local(Agent::start()?.work_through(queue));
    let link = Link::default();
    let listener = vsock::Listener::bind()?;
    let mut connection = listener.accept().await?;
    loop {
        let (reader, writer) = connection.split();
        let serve = link.serve(reader, writer, |request, responder| {
            let _ = requests.send((request, responder));
        });
        // A new connection means that the host has given the old one up.
        connection = tokio::select! {
            _ = serve => listener.accept().await?,
            next = listener.accept() => next?,
        };
    }
}
