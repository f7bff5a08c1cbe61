//! A blocking client of the daemon's API.

mod events;
mod output;
mod tunnel;
mod upload;

use std::env;
use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use hotcell_api::{Code, Problem, Status, Task};
use hotcell_home::Home;
use hotcell_home::endpoint::{Endpoint, UNIX_SCHEME, key_file, short_socket_path};
use reqwest::blocking::{RequestBuilder, Response};
use reqwest::{Certificate, Method, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::events::{Progress, Subscription};
use crate::places;

/// How long to retry while a daemon restarts, or while the tenant is rate-limited.
const RETRY_TIMEOUT: Duration = Duration::from_mins(2);
pub const RETRY_DELAY: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Client {
    /// The daemon's URL, as the user would write it.
    pub url: String,
    base: reqwest::Url,
    key: Option<String>,
    http: reqwest::blocking::Client,
    /// The home in which this daemon was found. After a restart, it names the new daemon.
    home: Option<Home>,
    _socket_dir: Option<Arc<File>>,
}

/// The daemon could not be reached, or did not answer.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct NoResponse {
    message: String,
    /// Whether the request was sent, in which case the daemon may have acted on it.
    was_sent: bool,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

impl Client {
    /// Finds the daemon through `HOTCELL_URL` or the home.
    pub fn connect() -> Result<Self> {
        let mut client = match variable("HOTCELL_URL") {
            Some(url) => Self::new(url, None)?,
            None => Self::of_home(&places::serving_home()?)?,
        };
        client.key = variable("HOTCELL_KEY").or(client.key);
        Ok(client)
    }

    pub fn of_home(home: &Home) -> Result<Self> {
        let client = match Endpoint::read(home) {
            Some(Endpoint { url, .. }) if url.starts_with(UNIX_SCHEME) => Self::new(url, None)?,
            // The home must be locked: once its daemon is dead, anybody could listen on the port
            // and collect the key.
            Some(Endpoint { url, .. }) if home.is_locked() => {
                let key =
                    fs::read_to_string(key_file(home)).context("cannot read the home's key")?;
                Self::new(url, Some(key))?
            }
            _ => {
                let message = format!("no daemon runs in {}; {}", home.0.display(), how_to_start());
                return Err(NoResponse { message, was_sent: false }.into());
            }
        };
        Ok(Self { home: Some(home.clone()), ..client })
    }

    pub fn with_key(&self, key: String) -> Self {
        Self { key: Some(key), home: None, ..self.clone() }
    }

    fn new(url: String, key: Option<String>) -> Result<Self> {
        let (builder, base, socket_dir) = transport(&url)?;
        let http = reqwest::blocking::ClientBuilder::from(builder).timeout(None).build();
        let http = http.context("name the certificates to trust in HOTCELL_CA")?;
        Ok(Self { url, base, key, http, home: None, _socket_dir: socket_dir.map(Arc::new) })
    }

    pub fn is_unix_socket(&self) -> bool {
        self.url.starts_with(UNIX_SCHEME)
    }

    /// Where the daemon listens on TCP, as far as this client can tell.
    pub fn tcp_url(&self) -> Option<reqwest::Url> {
        match self.is_unix_socket() {
            true => Endpoint::read(self.home.as_ref()?)?.tcp_url?.parse().ok(),
            false => Some(self.base.clone()),
        }
    }

    /// Returns the daemon's origin with another host name.
    pub fn origin_of(&self, host: &str) -> String {
        let url = self.tcp_url().unwrap_or_else(|| self.base.clone());
        let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
        format!("{}://{host}{port}", url.scheme())
    }

    /// The URL at which a browser reaches an exposed port or a service.
    pub fn visitor_url(&self, host: &str, token: Option<&str>) -> String {
        let query = token.map(|token| format!("?hotcell_token={token}"));
        format!("{}/{}", self.origin_of(host), query.unwrap_or_default())
    }

    /// What to tell the user if no browser can reach this daemon.
    pub fn socket_hint(&self) -> Option<&'static str> {
        self.tcp_url().is_none().then_some(
            "this daemon is reached through its socket: for a browser, set server.listen; else use `curl --unix-socket`",
        )
    }

    /// Builds a request for `segments` below `/v1`. Each is percent-encoded, so a name from the
    /// user stays one segment.
    pub fn request(
        &self,
        method: Method,
        segments: &[&str],
        query: &[(&str, &str)],
    ) -> RequestBuilder {
        let mut url = self.base.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            let kept = segments
                .iter()
                .map(|&segment| if matches!(segment, "." | "..") { "" } else { segment });
            path.pop_if_empty().push("v1").extend(kept);
        }
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        let request = self.http.request(method, url);
        match &self.key {
            Some(key) => request.bearer_auth(key.trim()),
            None => request,
        }
    }

    /// Sends a request, retrying while it is rate-limited. An error response becomes a [`Problem`].
    pub fn send(&self, request: RequestBuilder) -> Result<Response> {
        retry_rate_limited(|| {
            self.send_once(request.try_clone().context("a stream needs `upload`")?)
        })
    }

    fn send_once(&self, request: RequestBuilder) -> Result<Response> {
        let response = self
            .http
            .execute(Self::checked(request)?)
            .map_err(|error| self.transport_error(error))?;
        match response.status() {
            status if status.is_success() => Ok(response),
            status => Err(self.error_response(status, response.json())),
        }
    }

    fn checked(request: RequestBuilder) -> Result<reqwest::blocking::Request> {
        let request = request.build().context("HOTCELL_KEY holds characters that no key has")?;
        let path = request.url().path();
        // With an empty segment, the path would reach a different route.
        ensure!(!path.ends_with('/') && !path.contains("//"), "an id or a name is missing");
        Ok(request)
    }

    fn transport_error(&self, error: reqwest::Error) -> anyhow::Error {
        let (was_sent, error) = (!error.is_connect(), anyhow::Error::from(error));
        let kind = error.chain().find_map(|cause| cause.downcast_ref().map(io::Error::kind));
        no_response_error(&self.url, kind, &error.root_cause(), was_sent)
    }

    fn error_response(
        &self,
        status: StatusCode,
        problem: reqwest::Result<Problem>,
    ) -> anyhow::Error {
        problem.map_or_else(
            |_| anyhow!("{} answered {status}; is it a Hotcell daemon?", self.url),
            Into::into,
        )
    }

    /// Sends an idempotent request. If no daemon answers, this retries until one has restarted or
    /// the fleet is available again.
    pub fn send_with_retry(&self, request: impl Fn(&Self) -> RequestBuilder) -> Result<Response> {
        let mut answer = self.refreshed().and_then(|client| client.send(request(&client)));
        let deadline = Instant::now() + RETRY_TIMEOUT;
        while answer
            .as_ref()
            .is_err_and(|it| it.is::<NoResponse>() || has_code(it, Code::Unavailable))
            && Instant::now() < deadline
        {
            sleep(RETRY_DELAY);
            answer = self.refreshed().and_then(|client| client.send(request(&client)));
        }
        answer
    }

    /// Returns a client for the home's current endpoint, since an emulated daemon gets a new port
    /// at each start.
    fn refreshed(&self) -> Result<Self> {
        match self.home.as_ref().filter(|_| !self.is_unix_socket()) {
            Some(home)
                if !home.is_locked()
                    || Endpoint::read(home).is_none_or(|now| now.url != self.url) =>
            {
                Ok(Self { key: self.key.clone(), ..Self::of_home(home)? })
            }
            _ => Ok(self.clone()),
        }
    }

    pub fn open(&self, segments: &[&str], query: &[(&str, &str)]) -> Result<Response> {
        self.send(self.request(Method::GET, segments, query))
    }

    pub fn get<T: DeserializeOwned>(&self, segments: &[&str], query: &[(&str, &str)]) -> Result<T> {
        parse(self.open(segments, query)?)
    }

    pub fn post<T: DeserializeOwned>(&self, segments: &[&str], body: &impl Serialize) -> Result<T> {
        self.exchange(self.request(Method::POST, segments, &[]).json(body))
    }

    pub fn exchange<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        parse(self.send(request)?)
    }

    pub fn delete(&self, segments: &[&str]) -> Result<()> {
        self.send(self.request(Method::DELETE, segments, &[])).map(drop)
    }

    /// Collects up to `limit` items from the pages of a list. `field` names the items in each page.
    pub fn list<T: DeserializeOwned>(
        &self,
        segments: &[&str],
        query: &[(&str, &str)],
        field: &str,
        limit: u32,
    ) -> Result<Vec<T>> {
        let (mut items, mut cursor) = (Vec::new(), None::<String>);
        loop {
            let wanted = (limit as usize).saturating_sub(items.len()).min(1000).to_string();
            let mut query = [query, &[("limit", &wanted)]].concat();
            query.extend(cursor.as_deref().map(|cursor| ("cursor", cursor)));
            let mut page: serde_json::Map<String, Value> = self.get(segments, &query)?;
            items.extend(serde_json::from_value::<Vec<T>>(page.remove(field).unwrap_or_default())?);
            cursor = page.get("next_cursor").and_then(Value::as_str).map(Into::into);
            if cursor.is_none() || items.len() >= limit as usize {
                return Ok(items);
            }
        }
    }

    /// Gets the status. The timeout is for a daemon that is starting, which accepts connections but
    /// does not answer yet.
    pub fn status(&self, timeout: Duration) -> Result<Status> {
        parse(self.send(self.request(Method::GET, &["status"], &[]).timeout(timeout))?)
    }

    pub fn task(&self, id: &str) -> Result<Task> {
        ensure!(!matches!(id, "" | "." | ".."), "\"{id}\" is no task; `hotcell tasks` lists them");
        self.get(&["tasks", id], &[])
    }
}

/// Returns a client builder for `url`, the base URL of its routes, and for a Unix socket the
/// directory that must stay open while the client is used.
fn transport(url: &str) -> Result<(reqwest::ClientBuilder, reqwest::Url, Option<File>)> {
    // This fails only if a provider is already installed.
    #[expect(deprecated, reason = "the daemon has the same provider")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut builder = reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(10))
        // The daemon may close a connection that has been idle for a second.
        .pool_idle_timeout(Duration::from_millis(500));
    let (mut base, mut socket_dir) = (url, None);
    if let Some(socket) = url.strip_prefix(UNIX_SCHEME) {
        let (dir, short) = short_socket_path(Path::new(socket))
            .map_err(|error| no_response_error(url, Some(error.kind()), &error, false))?;
        (builder, base, socket_dir) = (builder.unix_socket(short), "http://localhost", Some(dir));
    }
    let base =
        reqwest::Url::parse(base).ok().filter(|base| matches!(base.scheme(), "http" | "https"));
    let base = base
        .context("HOTCELL_URL must be like https://HOST:PORT, http://HOST:PORT or unix:///PATH")?;
    builder = match variable("HOTCELL_CA") {
        // Plain HTTP skips the system's certificates, which take longer to load than a task to run.
        _ if base.scheme() == "http" => builder.tls_certs_only([]),
        Some(path) => builder.tls_certs_only(certificates(&path)?),
        None => builder,
    };
    Ok((builder, base, socket_dir))
}

pub fn retry_rate_limited<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + RETRY_TIMEOUT;
    loop {
        match attempt() {
            Err(error) if has_code(&error, Code::RateLimited) && Instant::now() < deadline => {
                sleep(RETRY_DELAY)
            }
            outcome => return outcome,
        }
    }
}

fn certificates(path: &str) -> Result<Vec<Certificate>> {
    let read = || -> Result<_> {
        let certificates = Certificate::from_pem_bundle(&fs::read(path)?)?;
        ensure!(!certificates.is_empty(), "it has none");
        Ok(certificates)
    };
    read().with_context(|| {
        format!("HOTCELL_CA must name a file of PEM certificates, and {path} is none")
    })
}

pub fn has_code(error: &anyhow::Error, code: Code) -> bool {
    error.downcast_ref::<Problem>().is_some_and(|problem| problem.code == code)
}

fn parse<T: DeserializeOwned>(response: Response) -> Result<T> {
    serde_json::from_reader(BufReader::new(response)).context("cannot read the daemon's answer")
}

fn no_response_error(
    url: &str,
    kind: Option<ErrorKind>,
    cause: &dyn std::fmt::Display,
    was_sent: bool,
) -> anyhow::Error {
    let message = match kind {
        Some(ErrorKind::PermissionDenied) => {
            format!("you may not open {url}; use sudo, or join the group hotcell and log in again")
        }
        Some(ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
            format!("no daemon answers at {url}; {}", how_to_start())
        }
        _ if !was_sent && url.starts_with("https") => {
            format!(
                "cannot connect to {url}: {cause}; check HOTCELL_URL, and name a private certificate in HOTCELL_CA"
            )
        }
        _ => format!("the exchange with the daemon at {url} failed: {cause}; see `hotcell status`"),
    };
    NoResponse { message, was_sent }.into()
}

fn how_to_start() -> &'static str {
    match hotcell_runtime::host::virtualisation().require() {
        Ok(()) => "start one with `hotcell up`",
        Err(_) => "start one with `hotcell up --emulate`",
    }
}
