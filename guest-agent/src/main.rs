//! The first process of every guest. It sets the machine up, then serves the host's requests.

mod agent;
mod artifacts;
mod blocking;
mod boot;
mod build;
mod caches;
mod cgroup;
mod clock;
mod control;
mod decoys;
mod drive_errors;
mod etc;
mod exec;
mod files;
mod flushes;
mod layer;
mod modules;
mod netlink;
mod network;
mod observer;
mod ports;
mod process_set;
mod provisioning;
mod reaper;
mod seccomp;
mod service;
mod sys;
mod terminal;
mod trust;
mod usage;
mod user;
mod vsock;
mod working_set;
mod workspace;

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use hotcell_protocol::Request;
use hotcell_protocol::container::{HOLD, LINK_DIR, SOCKET_FILE, UNDER_RUNC, UNDER_RUNSC};
use hotcell_protocol::guest::{Link, Responder};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::task::{LocalSet, spawn_blocking, spawn_local};

use crate::agent::Agent;

const RECONNECT_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Platform {
    MicroVm,
    Runc,
    Runsc,
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    // The guest now ends, and the host reports its console. The kernel's panic would cut off
    // whatever the console has not yet sent.
    eprintln!("Error: {error:?}");
    let _ = rustix::termios::tcdrain(std::io::stderr());
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    // Any other argument means a microVM, whose kernel passes unknown boot arguments to init.
    let platform = match std::env::args().nth(1).as_deref() {
        Some(HOLD) => loop {
            std::thread::park();
        },
        Some(modules::LOADER_ARGUMENT) => {
            return modules::load(&std::env::args().next_back().unwrap_or_default());
        }
        Some(UNDER_RUNC) => Platform::Runc,
        Some(UNDER_RUNSC) => Platform::Runsc,
        _ => Platform::MicroVm,
    };
    ensure!(std::process::id() == 1, "the agent runs only as the first process of a Hotcell guest");
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    if platform == Platform::MicroVm {
        boot::prepare_machine()?;
    } else {
        boot::prepare_container()?;
    }
    // Idle threads are kept. Starting a new one would cost a task page faults, and could fail in a
    // container, where the agent shares the process limit with the commands.
    runtime.thread_keep_alive(Duration::from_secs(u32::MAX.into()));
    LocalSet::new().block_on(&runtime.enable_all().build()?, serve(platform))
}

async fn serve(platform: Platform) -> Result<()> {
    let (requests, queue) = mpsc::unbounded_channel();
    spawn_local(Agent::start(platform)?.dispatch_requests(queue));
    let enqueue = |request, responder| drop(requests.send((request, responder)));
    match platform {
        Platform::MicroVm => accept_host(&enqueue).await,
        Platform::Runc | Platform::Runsc => {
            // The first blocking thread starts now, while commands cannot have used up the limit.
            spawn_blocking(|| ());
            connect_to_host(&enqueue).await
        }
    }
}

async fn accept_host(enqueue: &impl Fn(Request, Responder)) -> Result<()> {
    let (link, listener) = (Link::default(), vsock::Listener::bind()?);
    let mut connection = listener.accept().await?;
    loop {
        let (reader, writer) = connection.split();
        // A new connection means that the host has abandoned the old one.
        connection = tokio::select! {
            _ = link.serve(reader, writer, enqueue) => listener.accept().await?,
            next = listener.accept() => next?,
        };
    }
}

async fn connect_to_host(enqueue: &impl Fn(Request, Responder)) -> Result<()> {
    let link = Link::default();
    loop {
        if let Ok(mut connection) = UnixStream::connect(Path::new(LINK_DIR).join(SOCKET_FILE)).await
        {
            let (reader, writer) = connection.split();
            let _ = link.serve(reader, writer, enqueue).await;
        }
        tokio::time::sleep(RECONNECT_DELAY).await;
    }
}
