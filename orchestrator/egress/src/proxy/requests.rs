//! Tells downloads from uploads, enforces download-only rules, and looks for decoys in requests.

use std::time::Duration;

use hotcell_evidence::{Event, Kind, Source};
use hotcell_protocol::escape_start;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_TYPE, UPGRADE};
use hyper::{Method, Request};
use tokio::time::timeout;

use super::brokering::OVERRIDES;
use super::connection::Connection;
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
    pub status: Option<u16>,
}

impl<'a> RequestRecord<'a> {
    /// Every upload is recorded, and every download under a download-only rule. Such a rule refuses
    /// an upload, and that is reported here.
    pub async fn admit(
        connection: &'a Connection,
        request: &mut Request<Incoming>,
        is_tls: bool,
    ) -> Result<Self, Refusal> {
        let (is_limited, is_download) = (connection.is_download_only(), is_download(request));
        let mut record = Self { connection, event: None, is_sent: false, status: None };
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
}

impl Drop for RequestRecord<'_> {
    fn drop(&mut self) {
        if let Some(event) = self.event.take().filter(|_| self.is_sent) {
            self.connection.report(Event { status: self.status, ..event });
        }
    }
}

/// Git fetches with a POST, which only names the commits that it wants.
fn is_download(request: &Request<impl Body>) -> bool {
    let is_git_fetch = || {
        let kind = request.headers().get(CONTENT_TYPE);
        request.uri().path().ends_with("/git-upload-pack")
            && request.uri().query().is_none()
            && kind.is_some_and(|kind| kind == "application/x-git-upload-pack-request")
    };
    !request.headers().contains_key(UPGRADE)
        && match *request.method() {
            Method::GET | Method::HEAD => request.body().is_end_stream(),
            Method::POST => is_git_fetch(),
            _ => false,
        }
}

fn url_of(connection: &Connection, request: &Request<Incoming>, is_tls: bool) -> String {
    let (scheme, usual_port) = if is_tls { ("https", 443) } else { ("http", 80) };
    let port =
        if connection.port == usual_port { String::new() } else { format!(":{}", connection.port) };
    let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
    let url = format!("{scheme}://{}{port}{target}", connection.host());
    escape_start(url.as_bytes(), MAX_RECORDED_URL_BYTES)
}

fn search_head(connection: &Connection, request: &Request<Incoming>) {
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

async fn search_body(connection: &Connection, body: &mut Incoming) {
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
    use http_body_util::Full;

    use super::*;

    #[test]
    fn only_a_read_without_a_body_and_a_git_fetch_are_downloads() {
        let git = ("content-type", "application/x-git-upload-pack-request");
        let plain = ("accept", "*/*");
        for (method, target, (name, value), body, expected) in [
            ("GET", "/a", plain, "", true),
            ("HEAD", "/a", plain, "", true),
            ("POST", "/a.git/git-upload-pack", git, "want", true),
            ("GET", "/a", plain, "data", false),
            ("GET", "/a", ("upgrade", "websocket"), "", false),
            ("DELETE", "/a", plain, "", false),
            ("POST", "/a.git/git-receive-pack", git, "data", false),
            ("POST", "/a?/git-upload-pack", git, "data", false),
            ("PUT", "/a.git/git-upload-pack", git, "data", false),
        ] {
            let request = Request::builder().method(method).uri(target).header(name, value);
            let request = request.body(Full::new(body.as_bytes())).unwrap();
            assert_eq!(is_download(&request), expected, "{method} {target}");
        }
    }
}
