//! A client of the HTTP API that shares no code with the daemon.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::blocking::{Client, ClientBuilder, RequestBuilder, Response};
use reqwest::header::HeaderMap;
use serde_json::{Value, json};

#[derive(Clone)]
pub struct Api {
    http: Client,
    host: String,
    pub key: Option<String>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

/// Installs a rustls crypto provider, which reqwest needs even without TLS.
pub(crate) fn choose_cryptography() {
    #[expect(deprecated, reason = "the daemon has the same provider")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

impl Api {
    pub fn new(socket: &Path) -> Self {
        Self::of(Client::builder().unix_socket(socket), "localhost".into())
    }

    pub fn over_tcp(address: SocketAddr) -> Self {
        Self::of(Client::builder().no_proxy(), address.to_string())
    }

    fn of(builder: ClientBuilder, host: String) -> Self {
        choose_cryptography();
        // No connection is kept, so that the daemon's descriptors can be counted.
        let http = builder
            .tls_certs_only([])
            .timeout(None)
            .redirect(reqwest::redirect::Policy::none())
            .pool_max_idle_per_host(0);
        Self { http: http.build().unwrap(), host, key: None }
    }

    pub fn with_key(&self, key: &str) -> Self {
        Self { key: Some(key.to_owned()), ..self.clone() }
    }

    pub fn without_key(&self) -> Self {
        Self { key: None, ..self.clone() }
    }

    /// `route` follows `/v1/`, unless it starts with a slash.
    pub fn request(&self, method: &str, route: &str) -> RequestBuilder {
        let prefix = if route.starts_with('/') { "" } else { "/v1/" };
        let request = self.http.request(
            method.to_uppercase().parse().unwrap(),
            format!("http://{}{prefix}{route}", self.host),
        );
        self.key.iter().fold(request, RequestBuilder::bearer_auth)
    }

    #[track_caller]
    pub fn send(&self, method: &str, route: &str, body: impl Into<Vec<u8>>) -> Answer {
        Answer::to(self.request(method, route).body(body.into())).unwrap()
    }

    #[track_caller]
    pub fn get(&self, route: &str) -> Answer {
        self.send("GET", route, "")
    }

    #[track_caller]
    pub fn post(&self, route: &str, body: Value) -> Answer {
        let is_work = matches!(route, "tasks" | "sandboxes");
        self.send(
            "POST",
            route,
            if is_work { crate::profile::in_request(body) } else { body }.to_string(),
        )
    }

    /// Submits a shell script as a task, and returns the task's id.
    #[track_caller]
    pub fn submit(&self, script: &str) -> String {
        text(
            &self
                .post(
                    "tasks",
                    json!({ "command": { "argv": ["sh", "-c", script], "stdin": true } }),
                )
                .ok()["task"],
        )
    }

    #[track_caller]
    pub fn finished(&self, task: &str) -> Value {
        self.get(&format!("tasks/{task}?wait_ms=600000")).ok()
    }

    /// Returns the route of a new, empty sandbox.
    #[track_caller]
    pub fn sandbox(&self) -> String {
        format!("sandboxes/{}", text(&self.post("sandboxes", json!({})).ok()["sandbox"]))
    }

    /// Starts a shell script in a sandbox, and returns the command's route.
    #[track_caller]
    pub fn start(&self, sandbox: &str, script: &str) -> String {
        let command = self.post(
            &format!("{sandbox}/commands"),
            json!({ "argv": ["sh", "-c", script], "stdin": true }),
        );
        format!("{sandbox}/commands/{}", text(&command.ok()["command"]))
    }

    #[track_caller]
    pub fn events(&self, route: &str) -> Events {
        Events::of(self.request("GET", route))
    }
}

impl Answer {
    pub fn to(request: RequestBuilder) -> reqwest::Result<Self> {
        let response = request.send()?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Ok(Self { status, headers, body: response.bytes()?.into() })
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// Parses the body, or returns null if it is not JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    #[track_caller]
    pub fn ok(&self) -> Value {
        assert!((200..300).contains(&self.status), "{} {}", self.status, self.text());
        self.json()
    }

    /// Checks that this is an error with this status and code, and that its detail has `words`.
    #[track_caller]
    pub fn problem(&self, status: u16, code: &str, words: &str) {
        let problem = self.json();
        assert_eq!(
            (self.status, problem["code"].as_str()),
            (status, Some(code)),
            "{}",
            self.text()
        );
        assert!(
            problem["status"] == status && text(&problem["detail"]).contains(words),
            "{problem}"
        );
        assert_eq!(self.headers["content-type"], "application/problem+json");
        assert!(
            status != 429
                || self.headers["retry-after"].to_str().unwrap().parse::<u32>().unwrap() > 0
        );
    }
}

/// A stream of events, without keepalives. It ends silently if the connection is cut.
pub struct Events(std::io::Lines<BufReader<Response>>);

impl Events {
    #[track_caller]
    pub fn of(request: RequestBuilder) -> Self {
        let response = request.send().unwrap();
        assert_eq!(response.status(), 200, "{:?}", response.text());
        Self(BufReader::new(response).lines())
    }

    /// Reads stdout until it ends with `end`.
    #[track_caller]
    pub fn until(&mut self, end: &str) -> String {
        let mut seen = String::new();
        while !seen.ends_with(end) {
            let event = self.next().unwrap_or_else(|| panic!("{end:?} never came after {seen:?}"));
            seen += &String::from_utf8_lossy(&output(&event));
        }
        seen
    }

    /// Reads to the end, and returns the rest of stdout and the result.
    #[track_caller]
    pub fn finish(self) -> (Vec<u8>, Value) {
        let mut events: Vec<_> = self.collect();
        let result =
            events.pop().filter(|last| last["event"] == "finished").expect("a result")["result"]
                .take();
        (events.iter().flat_map(output).collect(), result)
    }
}

impl Iterator for Events {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        let events = self
            .0
            .by_ref()
            .map_while(Result::ok)
            .map(|line| serde_json::from_str::<Value>(&line).unwrap());
        events.into_iter().find(|event| event["event"] != "keepalive")
    }
}

/// Returns the bytes of a `stdout` event, and nothing for any other event.
pub fn output(event: &Value) -> Vec<u8> {
    let data = event["data_base64"].as_str().filter(|_| event["event"] == "stdout");
    BASE64_STANDARD.decode(data.unwrap_or_default()).unwrap()
}

#[track_caller]
pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is no text")).to_owned()
}
