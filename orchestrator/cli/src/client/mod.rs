//! The daemon's API, as blocking calls.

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

/// How long to wait for a daemon that restarts, or for the tenant's request rate to fall.
const RETRY_TIMEOUT: Duration = Duration::from_mins(2);
const RETRY_DELAY: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Client {
    /// As the user would write it.
    pub url: String,
    base: reqwest::Url,
    key: Option<String>,
    http: reqwest::blocking::Client,
    /// The home that led to this daemon, and will lead to its successor.
    home: Option<Home>,
    _socket_dir: Option<Arc<File>>,
}

/// No answer came.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct NoResponse {
    message: String,
    /// The daemon may have acted on the request.
    was_sent: bool,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

impl Client {
    /// The daemon that the environment names.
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
            // Once its daemon is dead, anybody may listen on a port, and must not get our key.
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

    /// The daemon's scheme and port, with another host name.
    pub fn origin_of(&self, host: &str) -> String {
        format!(
            "{}://{host}{}",
            self.base.scheme(),
            self.base.port().map(|port| format!(":{port}")).unwrap_or_default()
        )
    }

    /// `segments` follow `/v1`, and are encoded, so a name from the user stays one segment.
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

    /// An answer that is no success becomes its [`Problem`].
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
        // Without it, the path would name something else.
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

    /// For a request that is harmless to repeat. If it gets no answer, it waits for the next daemon,
    /// or for the rest of the fleet.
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

    /// An emulated daemon gets another port each time.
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

    /// Up to `limit` of the items that the pages of a list have under `field`.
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

    /// It gives up on a daemon that accepts and then says nothing, as one does that is starting.
    pub fn status(&self, timeout: Duration) -> Result<Status> {
        parse(self.send(self.request(Method::GET, &["status"], &[]).timeout(timeout))?)
    }

    pub fn task(&self, id: &str) -> Result<Task> {
        ensure!(!matches!(id, "" | "." | ".."), "\"{id}\" is no task; `hotcell tasks` lists them");
        self.get(&["tasks", id], &[])
    }
}

/// How to reach `url`, the base of its routes, and a directory that must stay open meanwhile.
fn transport(url: &str) -> Result<(reqwest::ClientBuilder, reqwest::Url, Option<File>)> {
    // It fails only if it has been done before.
    #[expect(deprecated, reason = "the daemon has the same provider")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut builder = reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(10))
        // The daemon may close a connection that idles for a second.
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
        // Reading the system's certificates takes longer than a task.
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
