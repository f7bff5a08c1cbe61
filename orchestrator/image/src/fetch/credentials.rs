//! The credential files of Docker and Podman, and the helpers that they name. No message quotes a
//! file's content or a helper's output.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;

use super::FetchError;
use crate::escaped;

/// `docker login` stores the login for Docker Hub under this address.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CredentialFile {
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

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperReply {
    #[serde(default)]
    username: String,
    secret: String,
}

pub enum Credentials {
    /// There are none, and this is what the user can do about it. Public images need none.
    Missing(String),
    /// `USER:PASSWORD` in base64.
    Basic(String),
    /// An OAuth 2 refresh token.
    IdentityToken(String),
}

/// Returns the files to search, in order. A variable that names one turns the usual places off.
pub fn default_files() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let in_home = |name| Some(env::home_dir()?.join(name));
    let docker = |dir: PathBuf| dir.join("config.json");
    let podman = |dir: PathBuf| dir.join("containers/auth.json");
    let named = [variable("DOCKER_CONFIG").map(docker), variable("REGISTRY_AUTH_FILE")];
    if named.iter().any(Option::is_some) {
        return named.into_iter().flatten().collect();
    }
    let usual = [
        in_home(".docker").map(docker),
        variable("XDG_RUNTIME_DIR").map(podman),
        variable("XDG_CONFIG_HOME").or_else(|| in_home(".config")).map(podman),
    ];
    // After `su`, the variables still name the other user's directories.
    usual.into_iter().flatten().filter(|file| file.exists()).collect()
}

/// Returns the first credentials that `files` have for a repository in a registry.
pub fn find(
    files: &[PathBuf],
    registry: &str,
    repository: &str,
) -> Result<Credentials, FetchError> {
    let mut advice = "check the name, or run `docker login`".to_owned();
    for file in files {
        let file = CredentialFile::read(file)?;
        match file.helper(registry).map(|helper| ask_helper(helper, registry)) {
            Some(Credentials::Missing(why)) => advice = why,
            Some(found) => return Ok(found),
            None => {}
        }
        if let Some(found) = file.login(registry, repository).and_then(Login::credentials) {
            return Ok(found);
        }
    }
    Ok(Credentials::Missing(advice))
}

impl CredentialFile {
    fn read(path: &Path) -> Result<Self, FetchError> {
        let what = escaped(path.as_os_str().as_bytes());
        let text = match fs::read_to_string(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            read => read.map_err(|error| FetchError::read(&what, &error))?,
        };
        let text = text.trim_start_matches('\u{feff}');
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        serde_json::from_str(text).map_err(|error| {
            let cause = format!("it is malformed in line {}; mend or remove it", error.line());
            FetchError::Read { what, cause }
        })
    }

    fn helper(&self, registry: &str) -> Option<&str> {
        let own = self.cred_helpers.iter().find(|(key, _)| is_same_host(key, registry));
        Some(own.map_or(&*self.creds_store, |(_, name)| name)).filter(|name| !name.is_empty())
    }

    /// Podman can keep a login for each namespace, and the most specific one wins.
    fn login(&self, registry: &str, repository: &str) -> Option<&Login> {
        let name = format!("{registry}/{repository}");
        let mut namespaces = Path::new(&name).ancestors().filter_map(Path::to_str);
        let exact = namespaces.find_map(|namespace| self.auths.get(namespace));
        exact.or_else(|| Some(self.auths.iter().find(|(key, _)| is_same_host(key, registry))?.1))
    }
}

impl Login {
    fn credentials(&self) -> Option<Credentials> {
        if !self.identitytoken.is_empty() {
            Some(Credentials::IdentityToken(self.identitytoken.clone()))
        } else if !self.auth.is_empty() {
            Some(Credentials::Basic(self.auth.clone()))
        } else {
            (!self.username.is_empty()).then(|| basic(&self.username, &self.password))
        }
    }
}

fn basic(username: &str, password: &str) -> Credentials {
    Credentials::Basic(STANDARD.encode(format!("{username}:{password}")))
}

/// The helper shares our standard error, where it asks for a passphrase or says what it lacks.
fn ask_helper(name: &str, registry: &str) -> Credentials {
    let program = format!("docker-credential-{name}");
    let address = if is_same_host(registry, DOCKER_HUB) { DOCKER_HUB } else { registry };
    let mut command = Command::new(&program);
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped());
    let output = command.spawn().and_then(|mut helper| {
        // A helper that knows only one registry may exit without reading.
        let _ = helper.stdin.take().map(|mut stdin| stdin.write_all(address.as_bytes()));
        helper.wait_with_output()
    });
    let program = escaped(program);
    let output = match output {
        Ok(output) => output,
        Err(error) => {
            return Credentials::Missing(format!(
                "install `{program}`, which holds them but cannot be run: {error}"
            ));
        }
    };
    let reply = serde_json::from_slice::<HelperReply>(&output.stdout).ok();
    match reply.filter(|reply| output.status.success() && !reply.secret.is_empty()) {
        Some(reply) if reply.username == "<token>" => Credentials::IdentityToken(reply.secret),
        Some(reply) => basic(&reply.username, &reply.secret),
        None => Credentials::Missing(format!("`{program}` gave none, so check the name or log in")),
    }
}

fn is_same_host(one: &str, other: &str) -> bool {
    host(one).eq_ignore_ascii_case(host(other))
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

    fn login(config: &str, registry: &str, repository: &str) -> Option<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, config).unwrap();
        match find(&[file.path().into()], registry, repository).unwrap() {
            Credentials::Basic(login) => Some(login),
            _ => None,
        }
    }

    #[test]
    fn a_login_serves_only_its_own_host_and_port() {
        let config = r#"{"auths": {"https://index.docker.io/v1/": {"auth": "hub"},
            "a.test:5000": {"username": "u", "password": "p"}}}"#;
        assert_eq!(login(config, "docker.io", "a").as_deref(), Some("hub"));
        assert_eq!(login(config, "a.test:5000", "a").as_deref(), Some("dTpw"));
        for other in ["a.test", "a.test:500", "b.a.test:5000", "docker.io.test"] {
            assert_eq!(login(config, other, "a"), None, "{other}");
        }
    }

    #[test]
    fn the_most_specific_login_wins() {
        let config = "\u{feff}{\"auths\": {\"a.test\": {\"auth\": \"all\"},\r\n\
            \"a.test/team\": {\"auth\": \"team\"}, \"a.test/team/app\": {\"auth\": \"app\"}}}";
        for (repository, wanted) in [("team/app", "app"), ("team/apple", "team"), ("x", "all")] {
            assert_eq!(login(config, "a.test", repository).as_deref(), Some(wanted));
        }
        assert_eq!(login("\n", "a.test", "x"), None);
    }
}
