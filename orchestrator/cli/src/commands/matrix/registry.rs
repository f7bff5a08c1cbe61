//! Serves one project's packages at a time, inside the matrix's own network namespace.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const URL: &str = "http://192.0.2.1";
const MAX_REQUEST_BYTES: u64 = 16 << 10;

#[derive(Clone, Default)]
pub struct Registry(Arc<Mutex<Option<PathBuf>>>);

impl Registry {
    pub fn start() -> io::Result<Self> {
        let (listener, registry) = (TcpListener::bind((ADDRESS, 80))?, Self::default());
        let shared = registry.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let root = shared.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
                let _ = std::thread::Builder::new().spawn(move || answer(stream, root.as_deref()));
            }
        });
        Ok(registry)
    }

    pub fn serve(&self, directory: Option<PathBuf>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = directory;
    }
}

fn answer(mut stream: TcpStream, root: Option<&Path>) -> io::Result<()> {
    let lines = BufReader::new((&stream).take(MAX_REQUEST_BYTES)).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let target = head.first().and_then(|line| line.strip_prefix("GET /")?.split([' ', '?']).next());
    let Some(mut file) = root.zip(target).and_then(|(root, target)| open_below(root, target))
    else {
        return stream.write_all(
            b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\nconnection: close\r\n\r\n",
        );
    };
    let head = format!(
        "HTTP/1.1 200 OK\r\ncontent-length: {}\r\nconnection: close\r\n\r\n",
        file.metadata()?.len()
    );
    stream.write_all(head.as_bytes())?;
    io::copy(&mut file, &mut stream).map(drop)
}

/// Opens a file only if it is inside `root`, because `target` comes from an untrusted guest.
fn open_below(root: &Path, target: &str) -> Option<File> {
    let (root, path) = (root.canonicalize().ok()?, root.join(target).canonicalize().ok()?);
    (path.starts_with(root) && path.is_file()).then(|| File::open(path).ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_outside_its_directory_is_served() {
        let top = tempfile::tempdir().unwrap();
        let (root, secret) = (top.path().join("root"), top.path().join("secret"));
        std::fs::create_dir(&root).unwrap();
        [&secret, &root.join("package")].iter().for_each(|file| std::fs::write(file, "").unwrap());
        std::os::unix::fs::symlink(&secret, root.join("link")).unwrap();
        let served = ["package", "../secret", "link", secret.to_str().unwrap(), ""]
            .map(|it| open_below(&root, it).is_some());
        assert_eq!(served, [true, false, false, false, false]);
    }
}
