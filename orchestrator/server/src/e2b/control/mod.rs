//! E2B's control plane: sandboxes as a whole, snapshots and templates.

mod create;
mod describe;
mod life;
mod network;
mod repository;
mod snapshots;
pub mod templates;
pub mod volumes;

use std::collections::BTreeMap;

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::response::Response;
use hotcell_api::{Error, Profile, ProfileChoice, Scope, Trust};
use hotcell_tenant::Caller;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::network::Egress;
use super::errors::{plain, unsupported};
use super::table::Table;
use crate::App;
use crate::access::{Access, NeedsTrust};

/// The paths of E2B's control plane that Hotcell does not support.
pub const LACKING: [&str; 8] = [
    "/sandboxes/metrics",
    "/sandboxes/{sandbox}/{*rest}",
    "/v2/{*rest}",
    "/v3/{*rest}",
    "/unstable/{*rest}",
    "/templates/{template}/{*rest}",
    "/secrets",
    "/secrets/{*rest}",
];

pub fn routes() -> anyhow::Result<Table> {
    let reads = Access::new(Scope::Read, NeedsTrust::Any);
    let steers = Access::new(Scope::Run, NeedsTrust::Work);
    // A sandbox from a snapshot has that snapshot's trust.
    let names_a_snapshot = Access::new(Scope::Run, NeedsTrust::Requested);
    let mut table = Table::default();
    table.add(reads, Method::GET, "/sandboxes", describe::list_running)?;
    table.add(reads, Method::GET, "/v2/sandboxes", describe::list)?;
    table.add(reads, Method::GET, "/sandboxes/{sandbox}", describe::detail)?;
    table.add(reads, Method::GET, "/sandboxes/{sandbox}/metrics", describe::metrics)?;
    table.add(reads, Method::GET, "/snapshots", snapshots::list)?;
    table.add(steers, Method::DELETE, "/sandboxes/{sandbox}", life::kill)?;
    table.add(steers, Method::POST, "/sandboxes/{sandbox}/connect", life::connect)?;
    table.add(steers, Method::POST, "/v2/sandboxes/{sandbox}/connect", life::connect)?;
    table.add(steers, Method::POST, "/sandboxes/{sandbox}/timeout", life::set_timeout)?;
    table.add(steers, Method::POST, "/sandboxes/{sandbox}/pause", life::pause)?;
    table.add(steers, Method::POST, "/sandboxes/{sandbox}/fork", life::fork)?;
    table.add(steers, Method::PUT, "/sandboxes/{sandbox}/network", network::update)?;
    table.add(steers, Method::POST, "/sandboxes/{sandbox}/snapshots", snapshots::take)?;
    table.add(names_a_snapshot, Method::POST, "/sandboxes", create::create)?;
    table.add(names_a_snapshot, Method::POST, "/v2/sandboxes", create::create)?;
    table.add(reads, Method::GET, "/volumes", volumes::list)?;
    table.add(reads, Method::GET, "/volumes/{volume}", volumes::describe)?;
    let names_a_volume = Access::new(Scope::Run, NeedsTrust::Requested);
    table.add(names_a_volume, Method::POST, "/volumes", volumes::create)?;
    table.add(names_a_volume, Method::DELETE, "/volumes/{volume}", volumes::remove)?;
    // The handler demands more of a caller who names a template.
    table.add(names_a_snapshot, Method::DELETE, "/templates/{template}", templates::remove)?;
    templates::add_routes(&mut table).map(|()| table)
}

/// Unless its metadata asks for a profile, a client of E2B's gets a microVM or, on a host that has none, what the
/// policy allows to the trust of their key.
fn isolation(app: &App, caller: &Caller) -> (Trust, ProfileChoice) {
    match app.engine.host.profiles.has(Profile::Microvm) {
        true => (Trust::External, ProfileChoice::Microvm),
        false => (caller.trust, ProfileChoice::Auto),
    }
}

pub(super) async fn refuse(request: Request) -> Response {
    let route = format!("{} {}", request.method(), request.uri().path());
    plain(StatusCode::NOT_IMPLEMENTED, &unsupported(&route).message)
}

/// The fields of a request that we do not know.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Others(BTreeMap<String, Value>);

impl Others {
    /// Refuses unknown fields that ask for something, since ignoring them would mislead the client.
    fn refuse(&self, prefix: &str) -> Result<(), Error> {
        let asks = |value: &Value| match value {
            Value::Null => false,
            // In network settings, `false` asks for something too.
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
    // E2B's zero means "end now", so it becomes the shortest lifetime.
    (u64::from(seconds) * 1000).max(1)
}
