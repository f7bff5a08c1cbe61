//! `docker-registry`, and a stand-in for other servers. Both listen on loopback.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use super::layout::Layout;

/// Registries of one layout share their storage.
pub struct Registry {
    process: Child,
    pub host: String,
}

impl Registry {
    pub fn start(layout: &Layout, mut config: Value) -> Self {
        config["version"] = json!("0.1");
        config["storage"] = json!({"filesystem": {"rootdirectory": layout.path("storage")}});
        config["http"]["addr"] = json!("127.0.0.1:0");
        let (path, log) = (layout.path("registry.yml"), layout.path("registry.log"));
        fs::write(&path, config.to_string()).unwrap();
        let output = File::create(&log).unwrap();
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(path).stdout(output.try_clone().unwrap()).stderr(output);
        let mut registry = Self { process: command.spawn().unwrap(), host: String::new() };
        for _ in 0..3000 {
            let said = fs::read_to_string(&log).unwrap();
            let listens = said.split_once("listening on ");
            if let Some((host, _)) = listens.and_then(|(_, rest)| rest.split_once(['"', ','])) {
                registry.host = host.to_owned();
                return registry;
            }
            assert!(registry.process.try_wait().unwrap().is_none(), "{said}");
            thread::sleep(Duration::from_millis(20));
        }
        panic!("docker-registry does not listen");
    }

    /// An open one, with each of `tags` in the repository `team/app`.
    pub fn holding(layout: &Layout, tags: &[&str]) -> Self {
        let registry = Self::start(layout, json!({}));
        for tag in tags {
            registry.push(layout, "--all", tag, tag);
        }
        registry
    }

    pub fn push(&self, layout: &Layout, flags: &str, tag: &str, new_tag: &str) {
        let to = format!("--dest-tls-verify=false docker://{}", self.name(new_tag));
        layout.sh(&format!("skopeo --insecure-policy copy {flags} oci:oci:{tag} {to}"));
    }

    pub fn name(&self, tag: &str) -> String {
        format!("{}/team/app:{tag}", self.host)
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

#[derive(Debug, Clone)]
pub struct Request {
    pub path: String,
    pub authorization: Option<String>,
    pub range: Option<String>,
    pub body: String,
}

pub struct Mock {
    pub host: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Mock {
    /// `answer` gives the status with any headers after it, and the body. An empty status
    /// hangs up.
    pub fn start(answer: impl Fn(&Request) -> (String, Vec<u8>) + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock =
            Self { host: listener.local_addr().unwrap().to_string(), requests: Arc::default() };
        let requests = mock.requests.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let mut reader = BufReader::new(&stream);
                if !matches!(reader.fill_buf().unwrap(), [b'G' | b'P', ..]) {
                    continue; // The attempt at TLS.
                }
                let lines = reader.by_ref().lines().map(Result::unwrap);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let header = |name| head.iter().find_map(|line| line.strip_prefix(name));
                let mut body = String::new();
                let length = header("content-length: ").map_or(0, |text| text.parse().unwrap());
                reader.take(length).read_to_string(&mut body).unwrap();
                let request = Request {
                    path: head[0].split(' ').nth(1).unwrap().to_owned(),
                    authorization: header("authorization: ").map(str::to_owned),
                    range: header("range: ").map(str::to_owned),
                    body,
                };
                let (status, body) = answer(&request);
                requests.lock().unwrap().push(request);
                if status.is_empty() {
                    continue;
                }
                let head = format!("HTTP/1.1 {status}\r\nConnection: close\r\n\r\n");
                // The client may have hung up, as it should on too much.
                let _ = stream.write_all(&[head.as_bytes(), &body].concat());
            }
        });
        mock
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

/// Answers as a registry with the layout's `v1` would.
pub fn serve(layout: &Layout) -> impl Fn(&Request) -> (String, Vec<u8>) + use<> {
    let (manifest, blobs) =
        (layout.blob(&layout.descriptor("v1")["digest"]), layout.path("oci/blobs"));
    move |request| {
        let blob =
            request.path.split_once("sha256:").map(|(_, hex)| blobs.join("sha256").join(hex));
        ("200 OK".into(), fs::read(blob.as_ref().unwrap_or(&manifest)).unwrap())
    }
}
