//! E2B's control plane: sandboxes as a whole, and snapshots.

mod create;
mod describe;
mod life;
mod network;
mod snapshots;

use std::collections::BTreeMap;

use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::Response;
use axum::routing::{any, delete, get, post, put};
use hotcell_engine::Error;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::network::Egress;
use super::errors::{plain, unsupported};
use crate::App;

/// The rest of E2B's paths start with one of these.
const LACKING: [&str; 10] = [
    "/sandboxes/{sandbox}/{*rest}",
    "/v2/{*rest}",
    "/v3/{*rest}",
    "/unstable/{*rest}",
    "/templates",
    "/default-templates",
    "/secrets",
    "/secrets/{*rest}",
    "/volumes",
    "/volumes/{*rest}",
];

pub fn routes() -> Router<App> {
    let routes = Router::new()
        .route("/sandboxes", post(create::create).get(describe::list_running))
        .route("/v2/sandboxes", post(create::create).get(describe::list))
        .route("/sandboxes/metrics", any(refuse))
        .route("/sandboxes/{sandbox}", get(describe::detail).delete(life::kill))
        .route("/sandboxes/{sandbox}/connect", post(life::connect))
        .route("/v2/sandboxes/{sandbox}/connect", post(life::connect))
        .route("/sandboxes/{sandbox}/timeout", post(life::set_timeout))
        .route("/sandboxes/{sandbox}/pause", post(life::pause))
        .route("/sandboxes/{sandbox}/fork", post(life::fork))
        .route("/sandboxes/{sandbox}/metrics", get(describe::metrics))
        .route("/sandboxes/{sandbox}/network", put(network::update))
        .route("/sandboxes/{sandbox}/snapshots", post(snapshots::take))
        .route("/snapshots", get(snapshots::list))
        .route("/templates/{*name}", delete(snapshots::remove))
        .method_not_allowed_fallback(refuse);
    LACKING.into_iter().fold(routes, |routes, path| routes.route(path, any(refuse)))
}

pub(super) async fn refuse(request: Request) -> Response {
    let route = format!("{} {}", request.method(), request.uri().path());
    plain(StatusCode::NOT_IMPLEMENTED, &unsupported(&route).message)
}

/// The fields of a request that we do not know.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Others(BTreeMap<String, Value>);

impl Others {
    /// To ignore one that asks for something would mislead.
    fn refuse(&self, prefix: &str) -> Result<(), Error> {
        let asks = |value: &Value| match value {
            Value::Null => false,
            // In a network's settings, it is false that asks for something.
            Value::Bool(is_set) => *is_set || !prefix.is_empty(),
            Value::Array(items) => !items.is_empty(),
            Value::Object(fields) => !fields.is_empty(),
            _ => true,
        };
        let asking = self.0.iter().find(|(_, value)| asks(value));
        asking.map_or(Ok(()), |(name, _)| Err(unsupported(&format!("{prefix}{name}"))))
    }
}

fn next_token(cursor: Option<String>) -> HeaderMap {
    let value = cursor.and_then(|cursor| HeaderValue::try_from(cursor).ok());
    value
        .map(|value| (axum::http::HeaderName::from_static("x-next-token"), value))
        .into_iter()
        .collect()
}

fn milliseconds(seconds: u32) -> u64 {
    // Zero asks for the end at once.
    (u64::from(seconds) * 1000).max(1)
}
