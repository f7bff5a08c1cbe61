//! Daemons with a home each, on real NATS servers and Ceph. They run containers, at native speed.

mod churn;
mod nats;

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;

use serde_json::{Value, json};

pub use self::churn::churn;
pub use self::nats::Nats;
use crate::{Api, Instance, Run, eventually, text};

/// The options for trusted code in a container.
pub const CONTAINER: [&str; 4] = ["--trust", "internal", "--profile", "container"];
pub const SHORT_TIMEOUT: &str = "[fleet]\nhost_timeout = '6s'\n";

pub struct Fleet {
    /// They stop before NATS does.
    pub hosts: Vec<Instance>,
    pub nats: Nats,
    pub name: String,
    /// Where its hosts find NATS and S3.
    pub address: String,
}

/// One that runs containers, and has not started.
pub fn host(name: &str, config: &str) -> Instance {
    Instance::new(name, &Instance::small_config(1, config))
}

impl Fleet {
    /// With no host yet.
    pub fn new(name: &str, servers: usize) -> Self {
        Self {
            hosts: Vec::new(),
            nats: Nats::start(servers, ""),
            name: name.into(),
            address: "127.0.0.1".into(),
        }
    }

    /// With three NATS servers.
    #[track_caller]
    pub fn start(name: &str, hosts: usize, config: &str) -> Self {
        let mut fleet = Self::new(name, 3);
        (0..hosts).for_each(|_| fleet.add(config));
        fleet
    }

    #[track_caller]
    pub fn add(&mut self, config: &str) {
        let host = host(&format!("{}-{}", self.name, self.hosts.len()), config);
        self.up(&host).run().ok();
        self.hosts.push(host);
    }

    pub fn up(&self, host: &Instance) -> Command {
        self.up_with(host, &["--profiles", "container"])
    }

    pub fn up_with(&self, host: &Instance, options: &[&str]) -> Command {
        let (nats, s3) = (self.nats.urls(&self.address), format!("s3://cells/{}", self.name));
        let mut up = host.command(&[&["up", "--nats", &nats, "--s3", &s3], options].concat());
        up.env("AWS_ENDPOINT_URL", format!("http://{}:8333", self.address));
        up
    }

    pub fn name_of(&self, index: usize) -> String {
        text(&self.hosts[index].hotcell(&["status", "--json"]).ok().json()["host"])
    }

    /// Of the host that a record names.
    #[track_caller]
    pub fn index_of(&self, record: &Value) -> usize {
        let is_it = |host: &Instance| {
            std::fs::read_to_string(host.home.join("data/fleet.json"))
                .unwrap()
                .contains(&text(&record["host"]))
        };
        self.hosts.iter().position(is_it).unwrap()
    }

    /// A new tenant that may run containers. Returns its key's way to each host.
    pub fn tenant(&self, name: &str, mut settings: Value) -> Vec<Api> {
        let owner = self.hosts[0].api();
        settings["floor"] = "container".into();
        owner.send("PUT", &format!("tenants/{name}"), settings.to_string()).ok();
        let key = owner
            .post("keys", json!({ "tenant": name, "scope": "admin", "trust": "internal" }))
            .ok();
        self.hosts.iter().map(|host| host.api().with_key(&text(&key["key"]))).collect()
    }

    /// The keys in the bucket below the fleet's prefix and then `prefix`.
    pub fn keys(&self, prefix: &str) -> Vec<String> {
        let listing =
            s3("GET", &format!("?prefix={}%2F{}", self.name, prefix.replace('/', "%2F")), "");
        listing.split("<Key>").skip(1).map(|rest| rest.split('<').next().unwrap().into()).collect()
    }
}

/// The request for a shell script in a container.
pub fn script(script: &str) -> Value {
    json!({ "command": { "argv": ["sh", "-c", script] }, "sandbox": container() })
}

pub fn container() -> Value {
    json!({ "trust": "internal", "profile": "container" })
}

/// The record of a task, once a host has taken it.
pub fn started(api: &Api, task: &str) -> Value {
    eventually("the task starts", || {
        Some(api.get(&format!("tasks/{task}")).json()).filter(|it| it["start"].is_string())
    })
}

/// As curl sees the bucket.
#[track_caller]
pub fn s3(method: &str, key: &str, body: &str) -> String {
    let variable = |name| std::env::var(name).expect("these tests run under tests/with-s3");
    let user = format!("{}:{}", variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY"));
    let mut curl = Command::new("curl");
    curl.args([
        "--silent",
        "--fail-with-body",
        "--aws-sigv4",
        "aws:amz:us-east-1:s3",
        "--user",
        &user,
        "--request",
        method,
    ]);
    curl.args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--data-raw", body]);
    curl.arg(format!("{}/cells/{key}", variable("AWS_ENDPOINT_URL"))).run().ok().out()
}

pub fn fetch(url: &str) -> String {
    Command::new("curl").args(["--silent", "--fail", url]).run().ok().out()
}

/// The S3 gateway's own counters, from its admin socket.
pub fn s3_counters() -> Value {
    let mut socket = UnixStream::connect(std::env::var("HOTCELL_TEST_S3_SOCKET").unwrap()).unwrap();
    socket.write_all(b"{\"prefix\": \"perf dump\"}\0").unwrap();
    let mut reply = Vec::new();
    socket.read_to_end(&mut reply).unwrap();
    // Its length comes first.
    serde_json::from_slice(&reply[4..]).unwrap()
}
