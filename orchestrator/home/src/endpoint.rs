//! How clients on this machine find the daemon of a home.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hotcell_api::KEY_PREFIX;
use hotcell_runtime::remove_path;
use serde::{Deserialize, Serialize};

use crate::config::Server;
use crate::layout::Home;

pub const UNIX_SCHEME: &str = "unix://";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Endpoint {
    pub url: String,
    /// The process id of the daemon, or of QEMU under emulation. It is valid only while the home is
    /// locked.
    pub pid: u32,
    /// Where the daemon also listens, if `url` is its socket.
    #[serde(default)]
    pub tcp_url: Option<String>,
}

impl Endpoint {
    pub fn of_socket(home: &Home, server: &Server) -> Self {
        let scheme = if server.tls.is_some() { "https" } else { "http" };
        Self {
            tcp_url: server.listen.map(|address| format!("{scheme}://{address}")),
            url: format!("{UNIX_SCHEME}{}", socket_file(home).display()),
            pid: std::process::id(),
        }
    }

    pub fn read(home: &Home) -> Option<Self> {
        serde_json::from_slice(&fs::read(endpoint_file(home)).ok()?).ok()
    }

    pub fn publish(&self, home: &Home) -> Result<()> {
        write_whole(&endpoint_file(home), &serde_json::to_vec(self)?, 0o644)
    }
}

/// Removes the endpoint file and the socket. The caller must hold the home's lock.
pub fn withdraw(home: &Home) -> Result<()> {
    files(home).iter().try_for_each(|file| remove_path(file))
}

pub fn files(home: &Home) -> [PathBuf; 2] {
    [endpoint_file(home), socket_file(home)]
}

/// Returns the owner's API key, and creates it on first use, which needs the home's lock. An
/// emulated daemon needs a key because every local user can reach its port.
pub fn owner_key(home: &Home) -> Result<String> {
    let path = key_file(home);
    match fs::read_to_string(&path) {
        Ok(key) if !key.trim().is_empty() => Ok(key.trim().to_owned()),
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(error).with_context(|| format!("cannot read {}", path.display()))
        }
        _ => {
            let key = new_key()?;
            write_whole(&path, key.as_bytes(), 0o600)?;
            Ok(key)
        }
    }
}

pub fn key_file(home: &Home) -> PathBuf {
    home.run().join("key")
}

pub fn socket_file(home: &Home) -> PathBuf {
    home.run().join("api.sock")
}

/// Returns a path to `socket` that fits the 107-byte limit of Unix sockets. The path is valid while
/// the returned file stays open.
pub fn short_socket_path(socket: &Path) -> std::io::Result<(File, PathBuf)> {
    let directory = File::open(socket.parent().unwrap_or(Path::new(".")))?;
    let short = PathBuf::from(format!("/proc/self/fd/{}", directory.as_raw_fd()));
    Ok((directory, short.join(socket.file_name().unwrap_or_default())))
}

fn endpoint_file(home: &Home) -> PathBuf {
    home.run().join("endpoint.json")
}

fn write_whole(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    let write = || -> Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(path.with_file_name("."))?;
        file.write_all(content)?;
        file.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
        Ok(file.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Generates an API key with 192 random bits.
pub fn new_key() -> Result<String> {
    Ok(format!("{KEY_PREFIX}{}", hotcell_runtime::random_hex::<24>()?))
}
