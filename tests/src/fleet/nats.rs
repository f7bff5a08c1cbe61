//! Real NATS servers, in the network namespace that `tests/with-s3` has made.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU16, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use tempfile::TempDir;

use crate::{Run, eventually};

/// Each server has three ports: for clients, for the cluster and for monitoring.
pub struct Nats {
    pub ports: Vec<u16>,
    servers: Vec<Option<Child>>,
    dir: TempDir,
}

impl Nats {
    /// Starts `count` servers, and appends `more` to the configuration of each.
    pub fn start(count: usize, more: &str) -> Self {
        static NEXT_PORT: AtomicU16 = AtomicU16::new(4000);
        let ports: Vec<_> = (0..count).map(|_| NEXT_PORT.fetch_add(3, Ordering::Relaxed)).collect();
        let routes: Vec<_> =
            ports.iter().map(|port| format!("nats://127.0.0.1:{}", port + 1)).collect();
        let dir = tempfile::tempdir_in("/var/tmp").unwrap();
        for port in &ports {
            let mut config = format!(
                "server_name: n{port}\nport: {port}\nhttp: 127.0.0.1:{}\njetstream {{ store_dir: '{}/{port}' }}\n{more}\n",
                port + 2,
                dir.path().display()
            );
            if count > 1 {
                config += &format!(
                    "cluster {{ name: test, listen: 127.0.0.1:{}, no_advertise: true, routes: {routes:?} }}",
                    port + 1
                );
            }
            fs::write(dir.path().join(format!("{port}.conf")), config).unwrap();
        }
        let mut nats = Self { ports, servers: (0..count).map(|_| None).collect(), dir };
        nats.revive();
        nats
    }

    pub fn urls(&self, address: &str) -> String {
        self.ports
            .iter()
            .map(|port| format!("nats://{address}:{port}"))
            .collect::<Vec<_>>()
            .join(",")
    }

    pub fn kill(&mut self, index: usize) {
        if let Some(mut server) = self.servers[index].take() {
            server.kill().and_then(|()| server.wait()).unwrap();
        }
    }

    /// Starts each server that is not running.
    pub fn revive(&mut self) {
        (0..self.ports.len()).for_each(|index| self.revive_one(index));
    }

    /// Runs a script on the servers' files, while none of them runs.
    pub fn while_stopped(&mut self, script: &str) {
        for mut server in self.servers.iter_mut().filter_map(Option::take) {
            crate::signal(server.id() as i32, rustix::process::Signal::INT);
            server.wait().unwrap();
        }
        Command::new("sh").args(["-ec", script]).current_dir(&self.dir).run().ok();
        self.revive();
    }

    /// Returns the stored value of a record, in base64.
    pub fn record(&self, key: &str) -> String {
        let wanted = serde_json::json!({ "last_by_subj": format!("$KV.hotcell-records.{key}") });
        let found = self.request("$JS.API.STREAM.MSG.GET.KV_hotcell-records", wanted.to_string());
        crate::text(&found.unwrap()["message"]["data"])
    }

    /// Writes what [`Nats::record`] has returned, as anybody who controls NATS could.
    pub fn replay(&self, key: &str, value: &str) {
        let bytes = BASE64_STANDARD.decode(value).unwrap();
        assert!(
            self.request(&format!("$KV.hotcell-records.{key}"), bytes).unwrap()["seq"].is_u64()
        );
    }

    pub fn revive_one(&mut self, index: usize) {
        let port = self.ports[index];
        self.servers[index].get_or_insert_with(|| {
            let log = File::options().create(true).append(true).open(self.dir.path().join("log"));
            let mut command = Command::new("setpriv");
            command.args([
                "--pdeathsig",
                "KILL",
                "nats-server",
                "--config",
                &format!("{port}.conf"),
            ]);
            command.current_dir(&self.dir).stderr(log.unwrap()).spawn().unwrap()
        });
        eventually("NATS listens", || TcpStream::connect(("127.0.0.1", port)).ok());
    }

    /// Fetches JSON from a server's monitoring port.
    pub fn monitor(&self, index: usize, route: &str) -> Value {
        serde_json::from_str(&super::fetch(&format!(
            "http://127.0.0.1:{}/{route}",
            self.ports[index] + 2
        )))
        .unwrap()
    }

    /// Returns the leader of the records' stream, once the replicas have caught up.
    pub fn leader(&self) -> usize {
        self.keepers()[0]
    }

    /// Returns the servers that hold the records' stream, the leader first.
    pub fn keepers(&self) -> Vec<usize> {
        eventually("the records have a leader", || {
            let info = self.request("$JS.API.STREAM.INFO.KV_hotcell-records", "")?;
            let replicas = info["cluster"]["replicas"].as_array()?;
            replicas
                .iter()
                .all(|it| it["current"] == true && it["lag"].as_u64() < Some(20))
                .then_some(())?;
            let names = [&info["cluster"]["leader"]]
                .into_iter()
                .chain(replicas.iter().map(|it| &it["name"]));
            names
                .map(|name| self.ports.iter().position(|port| *name == format!("n{port}")))
                .collect()
        })
    }

    /// Sends a NATS request without any of the daemon's code. Returns `None` if no answer comes.
    pub fn request(&self, subject: &str, payload: impl AsRef<[u8]>) -> Option<Value> {
        let port = self.ports[self.servers.iter().position(Option::is_some)?];
        let mut stream = TcpStream::connect(("127.0.0.1", port)).ok()?;
        stream.set_read_timeout(Some(std::time::Duration::from_secs(3))).ok()?;
        let length = payload.as_ref().len();
        let head = format!("CONNECT {{}}\r\nSUB answer 1\r\nPUB {subject} answer {length}\r\n");
        stream.write_all(&[head.as_bytes(), payload.as_ref(), b"\r\n"].concat()).ok()?;
        let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
        lines.find(|line| line.starts_with("MSG"))?;
        serde_json::from_str(&lines.next()?).ok()
    }
}

impl Drop for Nats {
    fn drop(&mut self) {
        (0..self.servers.len()).for_each(|index| self.kill(index));
        if std::thread::panicking() {
            let log = fs::read_to_string(self.dir.path().join("log")).unwrap_or_default();
            eprintln!("NATS:\n{}", &log[log.floor_char_boundary(log.len().saturating_sub(2000))..]);
        }
    }
}
