//! Tells downloads from uploads, enforces download-only rules, and looks for decoys in requests.

use std::time::Duration;

use hotcell_evidence::{Event, Kind, Source};
use hotcell_protocol::escape_start;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::{LOCATION, UPGRADE};
use hyper::{Method, Request, Response};
use tokio::time::timeout;

use super::brokering::OVERRIDES;
use super::connection::Connection;
use super::git_fetch;
use super::http::Body;
use crate::{Refusal, Rule};

const MAX_RECORDED_URL_BYTES: usize = 2000;
/// How much of a refused upload is searched for a decoy, and for how long.
const MAX_SEARCHED_BYTES: usize = 4 << 20;
const SEARCH_TIMEOUT: Duration = Duration::from_secs(5);

/// Reports a request when it is dropped, so that one without an answer is on record too.
pub struct RequestRecord<'a> {
    connection: &'a Connection,
    event: Option<Event>,
    pub is_sent: bool,
}

impl<'a> RequestRecord<'a> {
    /// Every upload is recorded, and every download under a download-only rule. Such a rule refuses
    /// an upload, and that is reported here.
    pub async fn admit(
        connection: &'a Connection,
        request: &mut Request<Body>,
        is_tls: bool,
    ) -> Result<Self, Refusal> {
        let is_limited = connection.is_download_only();
        let is_download = is_read(request)
            || (git_fetch::has_its_head(request)
                && (!is_limited || is_git_fetch(connection, request).await));
        let mut record = Self { connection, event: None, is_sent: false };
        if is_download && !is_limited {
            return Ok(record);
        }
        connection.proxy.attempts.ready().await;
        connection.proxy.attempts.spend(1);
        let method = escape_start(request.method().as_str().as_bytes(), 20);
        let (method, url) = (Some(method), Some(url_of(connection, request, is_tls)));
        search_head(connection, request);
        if is_download || !is_limited {
            let action = if is_download { "download" } else { "upload" };
            let event = Event::new(Kind::Network, Source::Host, action);
            record.event = Some(Event { method, url, ..event });
            OVERRIDES
                .iter()
                .filter(|_| is_limited)
                .for_each(|it| _ = request.headers_mut().remove(*it));
            return Ok(record);
        }
        let refusal = Refusal {
            rule: "its rule is download-only".into(),
            allow_with: Some(format!(
                "--allow {}",
                Rule::text_for(&connection.host(), connection.port)
            )),
        };
        connection.report(Event { method, url, ..connection.refusal("upload", refusal.clone()) });
        let _ = timeout(SEARCH_TIMEOUT, search_body(connection, request.body_mut())).await;
        Err(refusal)
    }

    pub fn note_reply<B>(&mut self, reply: &Response<B>) {
        let Some(event) = &mut self.event else { return };
        let location = reply.headers().get(LOCATION).filter(|_| reply.status().is_redirection());
        event.status = Some(reply.status().as_u16());
        // Only its length is kept, since a brokered secret could come back in it.
        event.detail = location.map(|it| format!("{}{}", Event::REDIRECT, it.len()));
    }
}

impl Drop for RequestRecord<'_> {
    fn drop(&mut self) {
        if let Some(event) = self.event.take().filter(|_| self.is_sent) {
            self.connection.report(event);
        }
    }
}

fn is_read(request: &Request<impl hyper::body::Body>) -> bool {
    matches!(*request.method(), Method::GET | Method::HEAD)
        && request.body().is_end_stream()
        && !request.headers().contains_key(UPGRADE)
}

/// Reads the whole body before any of it is sent, and puts it back.
async fn is_git_fetch(connection: &Connection, request: &mut Request<Body>) -> bool {
    let read = Limited::new(request.body_mut(), git_fetch::MAX_BODY_BYTES).collect().await;
    let Ok(body) = read.map(|it| it.to_bytes()) else { return false };
    let plain = git_fetch::decompressed(request.headers(), &body);
    *request.body_mut() = Full::new(body).map_err(|never| match never {}).boxed_unsync();
    !request.headers().contains_key(UPGRADE)
        && plain.is_some_and(|it| {
            git_fetch::has_only_commands(&it) && !connection.proxy.decoy.finds(&it)
        })
}

fn url_of(connection: &Connection, request: &Request<Body>, is_tls: bool) -> String {
    let (scheme, usual_port) = if is_tls { ("https", 443) } else { ("http", 80) };
    let port =
        if connection.port == usual_port { String::new() } else { format!(":{}", connection.port) };
    let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
    let url = format!("{scheme}://{}{port}{target}", connection.host());
    escape_start(url.as_bytes(), MAX_RECORDED_URL_BYTES)
}

fn search_head(connection: &Connection, request: &Request<Body>) {
    let decoy = &connection.proxy.decoy;
    if decoy.finds(request.uri().to_string().as_bytes()) {
        report_leak(connection, "a URL");
    }
    let mut headers = request.headers().iter();
    if let Some((name, _)) =
        headers.find(|(name, it)| decoy.finds(it.as_bytes()) || decoy.finds(name.as_ref()))
    {
        report_leak(connection, &format!("the header {}", escape_start(name.as_ref(), 40)));
    }
}

async fn search_body(connection: &Connection, body: &mut Body) {
    let (decoy, mut searched) = (&connection.proxy.decoy, 0);
    let mut search = decoy.stream();
    while !decoy.is_empty()
        && searched < MAX_SEARCHED_BYTES
        && let Some(Ok(frame)) = body.frame().await
    {
        let piece = frame.into_data().unwrap_or_default();
        searched += piece.len();
        if search.finds_in(&piece) {
            return report_leak(connection, "an upload");
        }
    }
}

fn report_leak(connection: &Connection, place: &str) {
    let detail = Some(format!("in {place}"));
    connection.report(Event { detail, ..Event::new(Kind::Secret, Source::Host, "leak") });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_has_no_body_and_no_upgrade() {
        for (method, header, body, expected) in [
            ("GET", "accept", "", true),
            ("HEAD", "accept", "", true),
            ("GET", "accept", "data", false),
            ("GET", "upgrade", "", false),
            ("DELETE", "accept", "", false),
        ] {
            let request = Request::builder().method(method).header(header, "websocket");
            let request = request.body(Full::new(body.as_bytes())).unwrap();
            assert_eq!(is_read(&request), expected, "{method} {header}");
        }
    }
}
