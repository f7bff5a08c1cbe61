//! A web server and forward proxy that remembers every request.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex};

use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::Directory;

const KEEP_ALIVE: &str = "keep-alive";

/// The web server. `/echo` answers with the request's head, `/redirect` redirects to `/echo` on
/// `web.test`, `/zeros/N` returns N zero bytes, `/cut` breaks off halfway, and `/hold` never ends.
/// Any other path is served from `files`. A connection without TLS stays open after a request with
/// `keep-alive`.
pub struct Web {
    pub files: Directory,
    requests: Mutex<Vec<String>>,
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
        (Self { files: Directory::empty(), requests: Mutex::default(), tls }.into(), issuer.pem())
    }

    /// The heads of the requests that have `mark` in them, in lower case.
    pub fn requests(&self, mark: &str) -> Vec<String> {
        self.requests.lock().unwrap().iter().filter(|head| head.contains(mark)).cloned().collect()
    }

    pub(super) fn serve(&self, stream: TcpStream, is_tls: bool) -> io::Result<()> {
        if is_tls {
            let mut stream =
                StreamOwned::new(ServerConnection::new(self.tls.clone()).unwrap(), stream);
            self.answer(&self.read_head(BufReader::new(&mut stream))?, &mut stream)?;
            stream.conn.send_close_notify();
            return stream.flush();
        }
        let mut requests = BufReader::new(&stream);
        loop {
            let head = self.read_head(&mut requests)?;
            if let Some(target) = head.strip_prefix("CONNECT ").and_then(|it| it.split(' ').next())
            {
                return tunnel(stream, TcpStream::connect(target)?);
            }
            self.answer(&head, &stream)?;
            if !head.contains(KEEP_ALIVE) {
                return Ok(());
            }
        }
    }

    fn read_head(&self, stream: impl BufRead) -> io::Result<String> {
        let mut head = String::new();
        for line in stream.lines() {
            match line? {
                line if line.is_empty() => break,
                line => head += &(line + "\n"),
            }
        }
        self.requests.lock().unwrap().push(head.to_lowercase());
        Ok(head)
    }

    fn answer(&self, head: &str, mut stream: impl Read + Write) -> io::Result<()> {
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
        }
        let index = if path.ends_with('/') { "index.html" } else { "" };
        let file = std::fs::read(self.files.at(&format!(".{path}{index}")));
        let (status, body) = match (path, file) {
            ("/redirect", _) => ("302 Found\r\nLocation: https://web.test/echo?redirected", vec![]),
            (_, Ok(file)) if path.ends_with('/') => ("200 OK\r\nContent-Type: text/html", file),
            (_, Ok(file)) if path.contains("/manifests/") => {
                ("200 OK\r\nContent-Type: application/vnd.oci.image.manifest.v1+json", file)
            }
            (_, Ok(file)) => ("200 OK", file),
            _ if path.starts_with("/echo") => ("200 OK", head.into()),
            _ => ("404 Not Found", vec![]),
        };
        start(status, body.len())?;
        stream.write_all(&body)
    }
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
