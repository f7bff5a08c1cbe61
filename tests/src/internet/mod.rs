//! A simulated internet with no route out. The daemon and a web server each have their own
//! namespaces, which a veth pair connects.

mod registry;
mod squid;
mod web;

use std::fs::File;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

pub use self::web::Web;
use crate::{Directory, Instance, Run, Running, profile};

/// The web server's two addresses, `PUBLIC` and `PRIVATE`, exist only in its namespace.
pub const PUBLIC: &str = "11.0.0.2";
pub const PRIVATE: &str = "10.9.0.2";
/// The address of the daemon's end of the veth pair.
pub const HOST: &str = "11.0.0.1";
pub const PROXY_PORT: u16 = 3128;
/// The names in the server's certificate. `forged.test` resolves to the server too, but is not in
/// the certificate.
const NAMES: [&str; 3] = ["web.test", "api.test", "files.cdn.test"];

/// A secret with the characters that encodings treat specially.
pub const TOKEN: &str = "s3cr3t/value+of the-token";
/// A script that makes the package `tiny` for pip and npm, among the server's files.
pub const PUBLISH_TINY: &str = r#"
    set -e; umask 022
    mkdir -p simple/tiny package tiny-1.dist-info
    echo 'print("from pip")' > tiny.py; : > tiny-1.dist-info/RECORD
    printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1\n' > tiny-1.dist-info/METADATA
    printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > tiny-1.dist-info/WHEEL
    python3 -m zipfile -c tiny-1-py3-none-any.whl tiny.py tiny-1.dist-info
    echo '<a href="/tiny-1-py3-none-any.whl">tiny</a>' > simple/tiny/index.html
    echo '{"name": "tiny", "version": "1.0.0"}' > package/package.json; echo from npm > package/text
    tar -czf tiny.tgz package
"#;

/// `get HOST PORT [NAME]` prints the status of a plain request, or `-`. It costs no process.
pub const GET: &str = r#"get() { ( exec 3<> /dev/tcp/$1/$2 && printf 'GET /echo?%s HTTP/1.1\r\nHost: %s\r\n\r\n' "$mark" "${3:-$1}" >&3 && read -r _ status _ <&3 && echo "$status" ) 2> /dev/null || echo -; }"#;

/// A repository whose `script` can use [`GET`], and marks its requests.
pub fn bash(mark: &str, script: &str) -> Directory {
    Directory::with(&[("script", &format!("mark={mark}; {GET}\n{script}"))])
}

pub struct Internet {
    host: Holder,
    server: Holder,
    pub web: Arc<Web>,
    settings: Directory,
}

/// A process that keeps namespaces alive, and ends when its stdin closes.
struct Holder {
    pid: u32,
    _child: Option<Child>,
}

impl Holder {
    fn start() -> Self {
        let mut unshare = Command::new("unshare");
        unshare.args(["--net", "--mount", "sh", "-c", "echo ready; exec cat"]);
        let child = Running::until_ready(unshare.stdin(Stdio::piped())).child;
        Self { pid: child.id(), _child: Some(child) }
    }

    fn enter(&self) -> Command {
        let mut nsenter = Command::new("nsenter");
        nsenter.args(["--net", "--mount", "--target", &self.pid.to_string()]);
        nsenter
    }

    fn sh(&self, script: &str) {
        self.enter().args(["sh", "-ec", script]).run().ok();
    }
}

impl Internet {
    pub fn start() -> Self {
        Self::around(Holder::start())
    }

    /// Makes this process's own namespaces the daemon's, so that clients reach its TCP port and the
    /// server. `scripts/test` must have made them. An emulated host trusts the server too.
    pub fn around_this_process() -> Self {
        let links = std::fs::read_to_string("/proc/self/net/dev").unwrap();
        assert_eq!(links.matches(':').count(), 1, "these tests need namespaces of their own");
        let internet = Self::around(Holder { pid: std::process::id(), _child: None });
        internet.settings.write("certs/ca-certificates.crt", internet.authority());
        internet.host.sh(&format!(
            "mkdir -p /etc/ssl/certs; mount --bind {} /etc/ssl/certs",
            internet.settings.at("certs")
        ));
        internet
    }

    fn around(host: Holder) -> Self {
        let server = Holder::start();
        let names = NAMES.join(" ");
        let hosts = format!(
            "127.0.0.1 localhost loopback.test\n{PUBLIC} {names} forged.test\n{PRIVATE} private.test\n{HOST} host.test\n"
        );
        let settings = Directory::with(&[("hosts", &hosts), ("nsswitch.conf", "hosts: files\n")]);
        host.sh(&format!(
            "ip link add cable type veth peer name cable netns {}
            ip address add {HOST}/24 dev cable; ip address add 10.9.0.1/24 dev cable
            ip link set lo up; ip link set cable up
            for file in hosts nsswitch.conf; do [ ! -e /etc/$file ] || mount --bind {}$file /etc/$file; done",
            server.pid,
            settings.at(""),
        ));
        server.sh(&format!(
            "ip address add {PUBLIC}/24 dev cable; ip address add {PRIVATE}/24 dev cable
            ip link set lo up; ip link set cable up"
        ));
        let (web, certificate) = Web::new(&[&NAMES[..], &[PUBLIC]].concat());
        settings.write("authority.pem", certificate);
        let internet = Self { host, server, web, settings };
        for (port, is_tls) in [(80, false), (443, true), (8080, false), (PROXY_PORT, false)] {
            internet.serve(&internet.server, port, is_tls);
        }
        // This service runs on the daemon's host, and no guest must be able to reach it.
        internet.serve(&internet.host, 80, false);
        internet
    }

    /// Starts the daemon in the host's namespaces, and makes it trust the server's certificate.
    #[track_caller]
    pub fn up(&self, instance: &Instance) {
        let mut up = self.host.enter();
        up.arg("hotcell").args(profile::in_arguments(&["up"])).env("HOTCELL_HOME", &instance.home);
        up.env("SSL_CERT_FILE", self.settings.at("authority.pem")).run().ok();
        instance.allow_the_profile("default");
    }

    /// A repository with the certificate of the server's authority as `ca.pem`.
    pub fn trusting(&self) -> Directory {
        Directory::with(&[("ca.pem", &self.authority())])
    }

    pub fn authority(&self) -> String {
        self.settings.read("authority.pem")
    }

    /// Connects the network namespace of `pid` to the server with a second veth pair, which
    /// bypasses the proxy. Returns the server's address on that link.
    pub fn link_directly(&self, pid: i32) -> &'static str {
        let script = format!(
            "ip link add direct type veth peer name direct netns {}
            ip address add 11.0.1.1/24 dev direct; ip link set direct up
            ip route add 11.0.1.2 dev direct table local; echo 1 > /proc/sys/net/ipv4/ip_forward",
            self.server.pid
        );
        let mut nsenter = Command::new("nsenter");
        nsenter.args(["--net", "--target", &pid.to_string(), "sh", "-ec", &script]).run().ok();
        self.server.sh("ip address add 11.0.1.2/24 dev direct; ip link set direct up
            ip route add 198.18.0.0/30 via 11.0.1.1");
        "11.0.1.2"
    }

    fn serve(&self, place: &Holder, port: u16, is_tls: bool) {
        let namespace = File::open(format!("/proc/{}/ns/net", place.pid)).unwrap();
        let (web, (bound, is_bound)) = (self.web.clone(), std::sync::mpsc::channel());
        std::thread::spawn(move || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            let listener = TcpListener::bind(("0.0.0.0", port)).unwrap();
            bound.send(()).unwrap();
            for stream in listener.incoming().flatten() {
                let web = web.clone();
                std::thread::spawn(move || web.serve(stream, is_tls));
            }
        });
        is_bound.recv().unwrap();
    }
}
