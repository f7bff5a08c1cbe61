//! Docker's credential file. No message quotes its content.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;

use super::FetchError;
use crate::escaped;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: BTreeMap<String, Login>,
    creds_store: String,
    cred_helpers: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Login {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

pub enum Credentials {
    None,
    /// `USER:PASSWORD` in base64.
    Basic(String),
    /// The credentials are kept by a helper program, or are an identity token.
    Unsupported,
}

pub fn default_file() -> Option<PathBuf> {
    let dir = env::var_os("DOCKER_CONFIG").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    Some(dir.or_else(|| Some(env::home_dir()?.join(".docker")))?.join("config.json"))
}

pub fn find(file: &Path, registry: &str) -> Result<Credentials, FetchError> {
    let what = escaped(file.as_os_str().as_bytes());
    let bytes = match fs::read(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Credentials::None),
        read => read.map_err(|error| FetchError::read(&what, &error))?,
    };
    let config: DockerConfig = serde_json::from_slice(&bytes).map_err(|error| {
        let cause = format!("it is malformed in line {}; mend or remove it", error.line());
        FetchError::Read { what, cause }
    })?;
    let is_ours = |key: &String| host(key).eq_ignore_ascii_case(host(registry));
    let similar = || config.auths.iter().find(|(key, _)| is_ours(key)).map(|(_, login)| login);
    Ok(match config.auths.get(registry).or_else(similar) {
        Some(login) if !login.identitytoken.is_empty() => Credentials::Unsupported,
        Some(login) if !login.auth.is_empty() => Credentials::Basic(login.auth.clone()),
        Some(Login { username, password, .. }) if !username.is_empty() => {
            Credentials::Basic(STANDARD.encode(format!("{username}:{password}")))
        }
        _ if config.cred_helpers.keys().any(is_ours) => Credentials::Unsupported,
        Some(_) if !config.creds_store.is_empty() => Credentials::Unsupported,
        _ => Credentials::None,
    })
}

/// A key can be a URL, and Docker Hub has three names.
fn host(key: &str) -> &str {
    let key = key.split_once("://").map_or(key, |(_, rest)| rest);
    match key.split_once('/').map_or(key, |(host, _)| host) {
        "index.docker.io" | "registry-1.docker.io" => "docker.io",
        host => host,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_serves_only_its_own_host_and_port() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let config = r#"{"auths": {"https://index.docker.io/v1/": {"auth": "hub"},
            "a.test:5000": {"username": "u", "password": "p"}}}"#;
        fs::write(&file, config).unwrap();
        let login = |registry| match find(file.path(), registry).unwrap() {
            Credentials::Basic(login) => Some(login),
            _ => None,
        };
        assert_eq!(login("docker.io").as_deref(), Some("hub"));
        assert_eq!(login("a.test:5000").as_deref(), Some("dTpw"));
        for other in ["a.test", "a.test:500", "b.a.test:5000", "docker.io.test"] {
            assert_eq!(login(other), None, "{other}");
        }
    }
}
