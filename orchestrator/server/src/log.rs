//! The daemon's log, and what it notes of each request.

use std::io::{self, Write};
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use hotcell_api::{KEY_PREFIX, milliseconds};
use hotcell_home::config::{Log, LogFormat, LogLevel};
use hotcell_tenant::Caller;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::App;

pub fn start(config: Log) {
    let level = match config.level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    // Internal errors are not logged, since on a full disk reporting a lost line would panic.
    let log = tracing_subscriber::fmt()
        .with_writer(|| Redacting)
        .with_max_level(level)
        .log_internal_errors(false)
        .with_target(false);
    // At their debug level, libraries quote what they send.
    let ours = Targets::new().with_default(Level::INFO).with_target("hotcell", level);
    match config.format {
        LogFormat::Json => log.json().flatten_event(true).finish().with(ours).init(),
        LogFormat::Text => log.finish().with(ours).init(),
    }
}

/// Logs and counts a request. It records the route's pattern, and nothing that the client wrote.
pub async fn observe(State(app): State<App>, request: Request, next: Next) -> Response {
    let (started, matched) = (Instant::now(), request.extensions().get::<MatchedPath>().cloned());
    let known = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"];
    let method = known.into_iter().find(|name| request.method() == *name).unwrap_or("other");
    let response = next.run(request).await;
    let (route, status) =
        (matched.as_ref().map_or("none", MatchedPath::as_str), response.status().as_u16());
    app.engine.daemon.count_request(method, route, status, started.elapsed());
    let caller = response.extensions().get::<Caller>();
    let (tenant, key) =
        (caller.map(|caller| caller.tenant.name.as_str()), caller.map(Caller::actor));
    tracing::debug!(
        method,
        route,
        status,
        tenant,
        key,
        ms = milliseconds(started.elapsed()),
        "request"
    );
    response
}

/// Hides API keys in the log, in case a client puts one where it does not belong. Each write is one
/// whole line.
struct Redacting;

impl Write for Redacting {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        io::stderr()
            .write_all(redact(&String::from_utf8_lossy(line)).as_bytes())
            .map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn redact(line: &str) -> String {
    let mut parts = line.split(KEY_PREFIX);
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |done, part| {
        done + "[key]" + part.trim_start_matches(|it: char| it.is_ascii_hexdigit())
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_key_in_a_line_is_hidden() {
        assert_eq!(super::redact(r#"e2b_0f "a":"xe2b_12ab"}"#), r#"[key] "a":"x[key]"}"#);
    }
}
