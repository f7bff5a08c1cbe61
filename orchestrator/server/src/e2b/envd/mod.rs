//! The API of envd, E2B's guest agent. The daemon serves it through our own agent.

mod filesystem;
pub mod frames;
mod framing;
mod place;
mod process;
mod transfer;
mod watch;

use axum::http::{Method, StatusCode};
use hotcell_api::Scope;

pub use self::watch::Watchers;
use super::errors::gone;
use super::gate::Target;
use super::table::Table;
use crate::ApiError;
use crate::access::{Access, NeedsTrust};

pub const LACKING: [&str; 2] = ["/process.Process/{other}", "/filesystem.Filesystem/{other}"];

pub fn routes() -> anyhow::Result<Table> {
    let steers = Access::new(Scope::Run, NeedsTrust::Work);
    let mut table = Table::default();
    table.add(steers, Method::GET, "/health", health)?;
    table.add(steers, Method::GET, "/files", transfer::download)?;
    table.add(steers, Method::POST, "/files", transfer::upload)?;
    table.add(steers, Method::POST, "/process.Process/Start", process::start)?;
    table.add(steers, Method::POST, "/process.Process/Connect", process::connect)?;
    table.add(steers, Method::POST, "/process.Process/List", process::list)?;
    table.add(steers, Method::POST, "/process.Process/SendInput", process::send_input)?;
    table.add(steers, Method::POST, "/process.Process/StreamInput", process::stream_input)?;
    table.add(steers, Method::POST, "/process.Process/CloseStdin", process::close_stdin)?;
    table.add(steers, Method::POST, "/process.Process/SendSignal", process::send_signal)?;
    table.add(steers, Method::POST, "/process.Process/Update", process::update)?;
    table.add(steers, Method::POST, "/filesystem.Filesystem/Stat", filesystem::stat)?;
    table.add(
        steers,
        Method::POST,
        "/filesystem.Filesystem/MakeDir",
        filesystem::make_directory,
    )?;
    table.add(steers, Method::POST, "/filesystem.Filesystem/ListDir", filesystem::list)?;
    table.add(steers, Method::POST, "/filesystem.Filesystem/Move", filesystem::rename)?;
    table.add(steers, Method::POST, "/filesystem.Filesystem/Remove", filesystem::remove)?;
    table.add(steers, Method::POST, "/filesystem.Filesystem/WatchDir", watch::stream)?;
    table.add(steers, Method::POST, "/filesystem.Filesystem/CreateWatcher", watch::create)?;
    table.add(steers, Method::POST, "/filesystem.Filesystem/GetWatcherEvents", watch::poll)?;
    table.add(steers, Method::POST, "/filesystem.Filesystem/RemoveWatcher", watch::remove)?;
    Ok(table)
}

/// Reports whether the sandbox is running, without resuming it.
async fn health(target: Target) -> Result<StatusCode, ApiError> {
    if target.is_paused() { Err(gone(&target.id).into()) } else { Ok(StatusCode::NO_CONTENT) }
}
