//! A tenant that sends the most that the limits allow, reads slowly and hangs up, for a test and a
//! benchmark. It talks to the test's own daemon, on loopback.

mod pack;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit, setrlimit};
use serde_json::{Value, json};

pub use self::pack::Pack;
use crate::routes::{self, Names, Route};
use crate::{Api, Instance, noise, text};

pub const TENANT: &str = "noisy";
const MAX_JSON_BYTES: usize = 4 << 20;
/// Just below the tenant's limit of open requests.
const MANY: usize = 500;

/// The configuration of a daemon that runs containers, and the address that it will listen on.
pub fn config(more: &str) -> (String, SocketAddr) {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let host = "[host]\nprofiles = ['container']\nmin_free_disk = '64 MiB'";
    (Instance::small_config(1, &format!("{host}\n[server]\nlisten = '{address}'\n{more}")), address)
}

/// Creates a tenant whose trusted work may run in containers, and returns a client with its key.
pub fn tenant(daemon: &Instance, name: &str, quota: Value) -> Api {
    let waived = ["secrets", "native_code", "root"];
    let settings = json!({ "floor": "container", "waived": waived, "overrides": quota });
    daemon.api().send("PUT", &format!("tenants/{name}"), settings.to_string()).ok();
    let key = json!({ "tenant": name, "scope": "admin", "trust": "internal" });
    daemon.api().with_key(&text(&daemon.api().post("keys", key).ok()["key"]))
}

pub fn container() -> Value {
    json!({ "trust": "internal", "profile": "container" })
}

/// Runs a task that must succeed, and returns how long it took to get the result and the patch.
#[track_caller]
pub fn run_task(api: &Api, word: &str) -> Duration {
    let argv = ["sh", "-c", "echo $0 > made", word];
    let started = Instant::now();
    let task = api.post("tasks", json!({ "command": { "argv": argv }, "sandbox": container() }));
    let task = api.finished(&text(&task.ok()["task"]));
    assert_eq!(task["exit_code"], 0, "{task}");
    let patch = api.get(&format!("trees/{}/patch", text(&task["result"]))).text();
    assert!(patch.ends_with(&format!("+{word}\n")), "{patch}");
    started.elapsed()
}

pub struct Neighbour {
    pub api: Api,
    address: SocketAddr,
    names: Names,
    access_token: String,
    /// The digests of three trees, which expand to 3,000 copies of one text, to four million files,
    /// and to the largest possible directory.
    trees: [String; 3],
    /// The id of a finished task that has very long arguments and a large output.
    long_task: String,
}

impl Neighbour {
    pub fn move_in(daemon: &Instance, address: SocketAddr) -> Self {
        let files = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, rustix::process::Rlimit { current: files.maximum, ..files })
            .unwrap();
        let api = tenant(daemon, TENANT, json!({ "sandboxes": 3, "queued": 64 }));
        let mut pack = Pack::default();
        let lines: String = (0..100_000).map(|line| format!("line {line}\n")).collect();
        let (lines, small) = (pack.blob(lines.as_bytes()), pack.blob(b"x"));
        let (blob, row) = (pack.blob(&noise(1, 40 << 20)), pack.directory(small, 1999, 4));
        let trees = [(lines, 3000, 4), (row, 2000, 4), (small, 141_000, 255)]
            .map(|(object, count, name_bytes)| pack.directory(object, count, name_bytes).digest());
        let base = pack.directory(small, 1, 1);
        api.send("POST", "objects", pack.finish()).ok();

        let submit = |argv: Value| {
            let request =
                json!({ "command": { "argv": argv, "stdin": true }, "sandbox": container() });
            text(&api.post("tasks", request).ok()["task"])
        };
        let mut argv = vec!["sh".to_owned(), "-c".into(), "head -c 20000000 /dev/zero".into()];
        argv.extend(std::iter::repeat_n("x".repeat(100_000), 10));
        let long_tasks: Vec<_> = (0..4).map(|_| api.finished(&submit(json!(argv)))).collect();
        let sandbox =
            text(&api.post("sandboxes", json!({ "sandbox": container() })).ok()["sandbox"]);
        let script = "head -c 20000000 /dev/zero | tee /tmp/large; sleep 3000";
        let command = api.start(&format!("sandboxes/{sandbox}"), script);
        api.post(&format!("sandboxes/{sandbox}/diffs"), json!({})).ok();
        let connected =
            api.post(&format!("/sandboxes/{sandbox}/connect"), json!({ "timeout": 3000 }));
        let mut names = routes::absent_names();
        names.extend([
            ("task", submit(json!(["sleep", "3000"]))),
            ("sandbox", sandbox),
            ("command", command.rsplit('/').next().unwrap().into()),
            ("tenant", TENANT.into()),
            ("tree", trees[0].clone()),
            ("base", base.digest()),
            ("blob", blob.digest()),
            ("trust", "internal".into()),
        ]);
        let (access_token, long_task) =
            (text(&connected.ok()["envdAccessToken"]), text(&long_tasks[0]["task"]));
        Self { api, address, names, access_token, trees, long_task }
    }

    /// Floods each costly route in turn. A flood's connections stay open while `meanwhile` runs
    /// with the flood's name, and are then closed.
    pub fn flood_the_costly_routes(&self, mut meanwhile: impl FnMut(&str)) {
        let Self { names, trees: [texts, files, directory], long_task, .. } = self;
        let sandbox = format!("sandboxes/{}", names["sandbox"]);
        for (route, count) in [
            (format!("trees/{texts}/stat"), 700),
            (format!("trees/{texts}/patch"), 80),
            (format!("trees/{files}/changes"), 80),
            (format!("trees/{files}/stat"), 80),
            (format!("trees/{directory}/patch"), 80),
            (format!("blobs/{}", names["blob"]), 80),
            ("tasks?limit=1000".into(), MANY),
            (format!("tasks/{long_task}/events"), MANY),
            (format!("tasks/{long_task}/logs/stdout"), MANY),
            (format!("{sandbox}/commands/{}/events", names["command"]), MANY),
            (format!("{sandbox}/files?path=/tmp/large"), MANY),
        ] {
            let _open: Vec<_> =
                (0..count).map(|_| self.send("GET", &format!("/v1/{route}"), 0, b"")).collect();
            meanwhile(&route);
        }
        let unfinished = vec![b' '; MAX_JSON_BYTES - 1];
        let stdin = format!("/v1/tasks/{}/stdin", names["task"]);
        for (route, length) in [("/v1/tasks", MAX_JSON_BYTES), (&stdin, 1 << 20)] {
            let send = |_| self.send("POST", route, length, &unfinished[..length - 1]);
            let _open: Vec<_> = (0..MANY).map(send).collect();
            meanwhile(route);
        }
        let _idle: Vec<_> = (0..4100).map(|_| TcpStream::connect(self.address).unwrap()).collect();
        meanwhile("idle connections");
    }

    /// Starts many uploads for an E2B build, and sends no byte of any.
    pub fn stall_uploads(&self) -> Vec<TcpStream> {
        let link = text(&self.api.get("/templates/any/files/0a").ok()["url"]);
        let target = &link[link.find("/template-files/").unwrap()..];
        (0..MANY).map(|_| self.send("PUT", target, 1, b"")).collect()
    }

    /// Sends each route its largest body, reads no more than the status, and disconnects. This ends
    /// the neighbour's task and sandbox.
    pub fn try_every_route(&self, mut meanwhile: impl FnMut(&str)) {
        let mut all = routes::own(&self.api);
        all.extend(routes::of_e2b(&self.api));
        let ends_work = |route: &Route| {
            route.method == "delete"
                || ["/stop", "/cancel", "/signal", "/reset"]
                    .iter()
                    .any(|it| route.path.ends_with(it))
        };
        all.sort_by_key(ends_work);
        for group in all.chunks(12) {
            let mut open: Vec<_> =
                group.iter().map(|route| self.send_largest(route, true)).collect();
            open.extend(group.iter().chain(group).map(|route| self.send_largest(route, false)));
            meanwhile(&group[0].name());
        }
    }

    /// Sends a route its largest body. With `is_whole`, it then waits briefly for the status.
    /// Otherwise it holds back the body's last byte.
    fn send_largest(&self, route: &Route, is_whole: bool) -> TcpStream {
        let mut body = route.body(&self.names).to_string().into_bytes();
        let most = if route.path.ends_with("/stdin") { 1 << 20 } else { MAX_JSON_BYTES };
        let mut headers = String::new();
        if route.is_inside_a_sandbox() {
            let is_stream = ["/Start", "/Connect", "/StreamInput", "/WatchDir"]
                .iter()
                .any(|it| route.path.ends_with(it));
            let kind = if is_stream { "connect+json" } else { "octet-stream" };
            headers = format!(
                "e2b-sandbox-id: {}\r\ne2b-sandbox-port: 49983\r\nx-access-token: {}\r\ncontent-type: application/{kind}\r\n",
                self.names["sandbox"], self.access_token
            );
            if is_stream {
                body = [&[0][..], &(most as u32 - 5).to_be_bytes(), &body].concat();
            }
        }
        body.resize(if route.method == "get" { 0 } else { most }, b' ');
        let target = format!("{}?path=/tmp/large&limit=1000", route.target(&self.names));
        let method = route.method.to_uppercase();
        let mut stream = self.open(&method, &target, &headers, body.len());
        if !is_whole {
            return offer(stream, &body[..body.len().saturating_sub(1)]);
        }
        // A route that takes no body answers without reading it.
        let _ = stream.write_all(&body);
        stream.set_read_timeout(Some(Duration::from_secs(2))).unwrap();
        let mut status = [0; 12];
        let _ = stream.read_exact(&mut status);
        assert!(!status.ends_with(b"401") && !status.ends_with(b"500"), "{}", route.name());
        stream
    }

    fn send(&self, method: &str, target: &str, length: usize, start: &[u8]) -> TcpStream {
        offer(self.open(method, target, "", length), start)
    }

    fn open(&self, method: &str, target: &str, headers: &str, length: usize) -> TcpStream {
        let key = self.api.key.as_ref().unwrap();
        let head = format!(
            "{method} {target} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {key}\r\n{headers}content-length: {length}\r\n\r\n"
        );
        // The sleep keeps the tenant within its rate limit, so that the request is not refused.
        sleep(Duration::from_millis(1));
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.write_all(head.as_bytes()).unwrap();
        stream
    }
}

/// Writes as many of the bytes as the daemon accepts without waiting.
fn offer(mut stream: TcpStream, bytes: &[u8]) -> TcpStream {
    stream.set_write_timeout(Some(Duration::from_millis(1))).unwrap();
    let _ = stream.write_all(bytes);
    stream
}
