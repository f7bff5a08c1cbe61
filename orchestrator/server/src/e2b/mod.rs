//! E2B's API, as a front on the engine. `docs/e2b.md` says what it has and lacks.

mod control;
mod envd;
mod errors;
mod gate;
mod notes;
pub mod ports;
mod table;
mod volume_content;

use std::sync::Arc;

use axum::Router;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::put;
use hotcell_sync::KeyedMutex;

pub use self::errors::translator;
pub use self::gate::signer;
use self::table::Table;
use crate::App;

/// The envd version that we report, from which the SDKs choose features. It must be plain `x.y.z`.
const ENVD_VERSION: &str = "0.6.4";

/// The E2B layer's in-memory state, which a restart loses.
#[derive(Default)]
pub struct Memory {
    /// Serializes creations with the same tenant and idempotency key.
    creations: KeyedMutex,
    watchers: envd::Watchers,
    builds: control::templates::Builds,
    uploads: control::templates::Uploads,
}

pub type Shared = Arc<Memory>;

/// Whether E2B's agent in a sandbox has such a path.
pub fn has_sandbox_route(path: &str) -> bool {
    matches!(path, "/files" | "/health") || is_call(path)
}

fn is_call(path: &str) -> bool {
    path.starts_with("/process.Process/") || path.starts_with("/filesystem.Filesystem/")
}

/// E2B's routes. Their paths never overlap with those of our own API.
pub struct Routes {
    control: Table,
    envd: Table,
    volumes: Table,
}

impl Routes {
    pub fn complete() -> anyhow::Result<Self> {
        Ok(Self {
            control: control::routes()?,
            envd: envd::routes()?,
            volumes: volume_content::routes()?,
        })
    }

    pub fn described(&self) -> Vec<serde_json::Value> {
        [&self.control, &self.envd, &self.volumes]
            .into_iter()
            .flat_map(|it| it.described.clone())
            .collect()
    }

    pub fn into_router(self, app: &App) -> Router<App> {
        let control = self.control.into_router(&control::LACKING);
        let control = control.layer(from_fn_with_state(app.clone(), gate::by_key));
        let envd = self.envd.into_router(&envd::LACKING);
        let envd = envd.layer(from_fn_with_state(app.clone(), gate::by_pass));
        let volumes = self.volumes.into_router(&[]);
        let volumes = volumes.layer(from_fn_with_state(app.clone(), gate::by_volume_token));
        // The SDKs send no key with an upload. Its URL has a pass.
        let uploads =
            Router::new().route("/template-files/{tenant}", put(control::templates::upload));
        control.merge(envd).merge(volumes).merge(uploads).layer(from_fn(errors::reshape))
    }
}
