//! What E2B's agent in the guest would answer. Here the daemon does, through our own agent.

mod filesystem;
pub mod frames;
mod place;
mod process;
mod transfer;
mod watch;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::{any, get, post};

pub use self::watch::Watchers;
use super::control::refuse;
use super::errors::gone;
use super::gate::Target;
use crate::{App, Problem};

pub fn routes() -> Router<App> {
    Router::new()
        .route("/health", get(health))
        .route("/files", get(transfer::download).post(transfer::upload))
        .route("/process.Process/Start", post(process::start))
        .route("/process.Process/Connect", post(process::connect))
        .route("/process.Process/List", post(process::list))
        .route("/process.Process/SendInput", post(process::send_input))
        .route("/process.Process/StreamInput", post(process::stream_input))
        .route("/process.Process/CloseStdin", post(process::close_stdin))
        .route("/process.Process/SendSignal", post(process::send_signal))
        .route("/process.Process/Update", post(process::update))
        .route("/process.Process/{other}", any(refuse))
        .route("/filesystem.Filesystem/Stat", post(filesystem::stat))
        .route("/filesystem.Filesystem/MakeDir", post(filesystem::make_directory))
        .route("/filesystem.Filesystem/ListDir", post(filesystem::list))
        .route("/filesystem.Filesystem/Move", post(filesystem::rename))
        .route("/filesystem.Filesystem/Remove", post(filesystem::remove))
        .route("/filesystem.Filesystem/WatchDir", post(watch::stream))
        .route("/filesystem.Filesystem/CreateWatcher", post(watch::create))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(watch::poll))
        .route("/filesystem.Filesystem/RemoveWatcher", post(watch::remove))
        .route("/filesystem.Filesystem/{other}", any(refuse))
        .method_not_allowed_fallback(refuse)
}

/// To ask does not resume it.
async fn health(target: Target) -> Result<StatusCode, Problem> {
    if target.is_paused() { Err(gone(&target.id).into()) } else { Ok(StatusCode::NO_CONTENT) }
}
