//! A web server and forward proxy that remembers every request.

use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::TOKEN;
use crate::{Directory, Run};

const KEEP_ALIVE: &str = "keep-alive";

/// The web server. `/echo` answers with the request's head, `/redirect` redirects to `/echo` on
/// `web.test`, `/zeros/N` returns N zero bytes, `/cut` breaks off halfway, and `/hold` never ends.
/// `/smart/NAME` serves that git repository of `files` to whoever has the token. Any other path is
/// served from `files`, and the bodies that are posted to a file in `/hooks` are kept.
/// `/hooks/flaky` fails every other time. A connection without TLS stays open after a request with
/// `keep-alive`.
pub struct Web {
    pub files: Directory,
    requests: Mutex<Vec<String>>,
    posted: Mutex<Vec<(String, Vec<u8>)>>,
    tls: Arc<ServerConfig>,
}

impl Web {
    /// Creates a server for `names`, and returns it with the PEM certificate of its CA.
    pub(super) fn new(names: &[&str]) -> (Arc<Self>, String) {
        let mut authority = rcgen::CertificateParams::default();
        authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        authority.distinguished_name.push(rcgen::DnType::CommonName, "the tests' authority");
        let [signer, key] = [(); 2].map(|()| rcgen::KeyPair::generate().unwrap());
        let issuer = rcgen::CertifiedIssuer::self_signed(authority, signer).unwrap();
        let names: Vec<_> = names.iter().map(ToString::to_string).collect();
        let leaf = rcgen::CertificateParams::new(names).unwrap().signed_by(&key, &issuer).unwrap();
        crate::api::choose_cryptography();
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        #[expect(deprecated, reason = "the provider is chosen above")]
        let tls = ServerConfig::builder().with_no_client_auth();
        let tls = tls.with_single_cert(vec![leaf.der().clone()], key).unwrap().into();
        (
            Self {
                files: Directory::empty(),
                requests: Mutex::default(),
                posted: Mutex::default(),
                tls,
            }
            .into(),
            issuer.pem(),
        )
    }

    /// The heads of the requests that have `mark` in them, in lower case.
    pub fn requests(&self, mark: &str) -> Vec<String> {
        self.requests.lock().unwrap().iter().filter(|head| head.contains(mark)).cloned().collect()
    }

    /// The JSON bodies that were posted to this file.
    pub fn posted(&self, path: &str) -> Vec<serde_json::Value> {
        let posted = self.posted.lock().unwrap();
        posted
            .iter()
            .filter(|it| it.0 == path)
            .map(|it| serde_json::from_slice(&it.1).unwrap())
            .collect()
    }

    pub(super) fn serve(&self, stream: TcpStream, is_tls: bool) -> io::Result<()> {
        if is_tls {
            let mut stream =
                StreamOwned::new(ServerConnection::new(self.tls.clone()).unwrap(), stream);
            self.answer(&self.read_request(BufReader::new(&mut stream))?, &mut stream)?;
            stream.conn.send_close_notify();
            return stream.flush();
        }
        let mut requests = BufReader::new(&stream);
        loop {
            let request @ (head, _) = &self.read_request(&mut requests)?;
            if let Some(target) = head.strip_prefix("CONNECT ").and_then(|it| it.split(' ').next())
            {
                return tunnel(stream, TcpStream::connect(target)?);
            }
            self.answer(request, &stream)?;
            if !head.contains(KEEP_ALIVE) {
                return Ok(());
            }
        }
    }

    fn read_request(&self, mut stream: impl BufRead) -> io::Result<(String, Vec<u8>)> {
        let mut head = String::new();
        for line in (&mut stream).lines() {
            match line? {
                line if line.is_empty() => break,
                line => head += &(line + "\n"),
            }
        }
        self.requests.lock().unwrap().push(head.to_lowercase());
        let mut body = Vec::new();
        if head.starts_with("POST /smart/") || head.starts_with("POST /hooks/") {
            stream.take(header(&head, "content-length").parse().unwrap()).read_to_end(&mut body)?;
        }
        Ok((head, body))
    }

    fn answer(
        &self,
        (head, body): &(String, Vec<u8>),
        mut stream: impl Read + Write,
    ) -> io::Result<()> {
        let path = head.split([' ', '?']).nth(1).unwrap_or_default();
        let mut start = |status: &str, length: usize| {
            let fate = if head.contains(KEEP_ALIVE) { KEEP_ALIVE } else { "close" };
            let head = format!(
                "HTTP/1.1 {status}\r\nConnection: {fate}\r\nContent-Length: {length}\r\n\r\n"
            );
            stream.write_all(head.as_bytes()).and_then(|()| stream.flush())
        };
        if let Some(length) = path.strip_prefix("/zeros/").and_then(|text| text.parse().ok()) {
            start("200 OK", length)?;
            let zeros = vec![0; 256 << 10];
            let mut starts = (0..length).step_by(zeros.len());
            return starts
                .try_for_each(|at| stream.write_all(&zeros[..zeros.len().min(length - at)]));
        } else if path == "/cut" {
            start("200 OK", 4 << 20)?;
            return stream.write_all(&vec![0; 2 << 20]);
        } else if path == "/hold" {
            start("200 OK", 1)?;
            return stream.read_exact(&mut [0]);
        } else if path == "/hooks/flaky" && self.requests(path).len() % 2 == 1 {
            return start("503 Service Unavailable", 0);
        }
        let index = if path.ends_with('/') { "index.html" } else { "" };
        let file = std::fs::read(self.files.at(&format!(".{path}{index}")));
        if file.is_ok() && !body.is_empty() {
            self.posted.lock().unwrap().push((path.into(), body.clone()));
        }
        let (status, body) = match (path, file) {
            _ if path.starts_with("/smart/") => self.upload_pack(head, path, body),
            ("/redirect", _) => ("302 Found\r\nLocation: https://web.test/echo?redirected", vec![]),
            (_, Ok(file)) if path.ends_with('/') => ("200 OK\r\nContent-Type: text/html", file),
            (_, Ok(file)) if path.contains("/manifests/") => {
                ("200 OK\r\nContent-Type: application/vnd.oci.image.manifest.v1+json", file)
            }
            (_, Ok(file)) => ("200 OK", file),
            _ if path.starts_with("/echo") => ("200 OK", head.clone().into()),
            _ => ("404 Not Found", vec![]),
        };
        start(status, body.len())?;
        stream.write_all(&body)
    }

    /// Speaks version 2 of git's protocol.
    fn upload_pack(&self, head: &str, path: &str, request: &[u8]) -> (&'static str, Vec<u8>) {
        let login = BASE64_STANDARD.encode(format!("x-access-token:{TOKEN}"));
        if header(head, "authorization") != format!("Basic {login}") {
            return ("401 Unauthorized\r\nWWW-Authenticate: Basic", Vec::new());
        }
        let (status, options): (_, &[_]) = match request {
            [] => (
                "200 OK\r\nContent-Type: application/x-git-upload-pack-advertisement",
                &["--advertise-refs"],
            ),
            _ => ("200 OK\r\nContent-Type: application/x-git-upload-pack-result", &[]),
        };
        let mut input = tempfile::tempfile().unwrap();
        input.write_all(request).and_then(|()| input.rewind()).unwrap();
        let mut git = crate::git(self.files.path());
        git.args(["upload-pack", "--stateless-rpc"])
            .args(options)
            .arg(path.split('/').nth(2).unwrap());
        (status, git.env("GIT_PROTOCOL", "version=2").stdin(input).run().stdout)
    }
}

fn header<'a>(head: &'a str, wanted: &str) -> &'a str {
    let mut headers = head.lines().filter_map(|line| line.split_once(": "));
    headers.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map_or("", |(_, value)| value)
}

fn tunnel(mut client: TcpStream, server: TcpStream) -> io::Result<()> {
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    let copy = |mut from: &TcpStream, mut to: &TcpStream| {
        io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Write))
    };
    std::thread::scope(|scope| {
        scope.spawn(|| copy(&client, &server));
        copy(&server, &client)
    })
}
