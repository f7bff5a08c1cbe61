//! The commands for a sandbox's files.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use hotcell_api::{Code, FileChange, FileEntry, JsonPath, to_base64};
use reqwest::Method;
use reqwest::blocking::RequestBuilder;
use serde_json::Value;

use super::{copy_in, copy_out};
use crate::arguments::User;
use crate::client::{Client, has_code};
use crate::terminal::{print_json, print_line, print_list, short_time, word};

/// A path in a sandbox.
#[derive(Clone)]
pub struct GuestPath<'a> {
    pub client: &'a Client,
    sandbox: String,
    pub path: PathBuf,
    user: Option<&'a str>,
}

impl<'a> GuestPath<'a> {
    /// Parses `SANDBOX:PATH`, or a bare `SANDBOX`, which means its workspace.
    pub fn of(client: &'a Client, text: &OsStr, user: &'a User) -> Self {
        let mut parts = text.as_bytes().splitn(2, |&byte| byte == b':');
        let sandbox = String::from_utf8_lossy(parts.next().unwrap_or_default()).into_owned();
        let path = parts.next().filter(|path| !path.is_empty()).unwrap_or(b".");
        Self { client, sandbox, path: OsStr::from_bytes(path).into(), user: user.user.as_deref() }
    }

    pub fn join(&self, name: impl AsRef<Path>) -> Self {
        Self { path: self.path.join(name), ..self.clone() }
    }

    pub fn request(
        &self,
        method: Method,
        action: Option<&str>,
        query: &[(&str, &str)],
    ) -> RequestBuilder {
        let path = to_base64(self.path.as_os_str().as_bytes());
        let route = [&["sandboxes", &self.sandbox, "files"], action.as_slice()].concat();
        self.client.request(method, &route, &[&self.query(&path), query].concat())
    }

    fn query<'q>(&'q self, path_base64: &'q str) -> Vec<(&'q str, &'q str)> {
        [("path_base64", path_base64)]
            .into_iter()
            .chain(self.user.map(|user| ("user", user)))
            .collect()
    }

    pub fn stat(&self) -> Result<FileEntry> {
        self.client.exchange(self.request(Method::GET, Some("stat"), &[]))
    }

    /// Returns whether this is a directory or a symlink to one.
    pub fn is_directory(&self) -> Result<bool> {
        match self.join(".").stat() {
            Err(error)
                if has_code(&error, Code::FileNotFound) || has_code(&error, Code::Conflict) =>
            {
                Ok(false)
            }
            found => found.map(|_| true),
        }
    }

    pub fn entries(&self, limit: u32) -> Result<Vec<FileEntry>> {
        let path = to_base64(self.path.as_os_str().as_bytes());
        let query = self.query(&path);
        self.client.list(&["sandboxes", &self.sandbox, "files", "list"], &query, "entries", limit)
    }
}

/// Returns whether `text` is `SANDBOX:PATH`. A local path with a colon needs a slash before the
/// colon, as in `./a:b`.
fn is_remote(text: &OsStr) -> bool {
    text.as_bytes().iter().find(|byte| matches!(byte, b':' | b'/')) == Some(&b':')
}

/// Returns the name that a copy gets inside a directory. `DIR/.` yields `.`, so only its contents
/// are copied.
pub fn base_name(path: &Path) -> &OsStr {
    path.file_name()
        .filter(|_| !path.as_os_str().as_bytes().ends_with(b"/."))
        .unwrap_or(".".as_ref())
}

pub fn ends_with_slash(path: &Path) -> bool {
    path.as_os_str().as_bytes().ends_with(b"/")
}

pub fn copy(client: &Client, from: &OsStr, to: &OsStr, user: &User, json: bool) -> Result<u8> {
    match (is_remote(from), is_remote(to)) {
        (false, true) => copy_in::run(from.as_ref(), &GuestPath::of(client, to, user), json),
        (true, false) => copy_out::run(&GuestPath::of(client, from, user), to.as_ref(), json),
        _ => bail!("write one side as SANDBOX:PATH, and the other as a path of this machine"),
    }
}

pub fn list(guest_path: &GuestPath<'_>, json: bool) -> Result<u8> {
    let entries = if guest_path.is_directory()? {
        guest_path.entries(copy_out::MAX_ENTRIES)?
    } else {
        vec![guest_path.stat()?]
    };
    print_list(&entries, json, ["KIND", "MODE", "UID", "SIZE", "MODIFIED (UTC)", "NAME"], |entry| {
        let target =
            entry.target.as_ref().map(|target| format!(" -> {}", target.path)).unwrap_or_default();
        let (mode, name) = (format!("{:04o}", entry.mode), format!("{}{target}", entry.name));
        [
            word(entry.kind),
            mode,
            entry.uid.to_string(),
            entry.size.to_string(),
            short_time(&entry.modified_at),
            name,
        ]
    })
}

pub fn rename(from: &GuestPath<'_>, to: &OsStr, json: bool) -> Result<u8> {
    let to = to
        .as_bytes()
        .strip_prefix(format!("{}:", from.sandbox).as_bytes())
        .unwrap_or(to.as_bytes());
    let moved: FileEntry = from
        .client
        .exchange(from.request(Method::POST, Some("move"), &[]).json(&JsonPath::of_bytes(to)))?;
    json.then(|| print_json(&moved)).transpose().map(|_| 0)
}

pub fn watch(guest_path: &GuestPath<'_>, json: bool) -> Result<u8> {
    let events = guest_path.client.send(guest_path.request(
        Method::GET,
        Some("watch"),
        &[("recursive", "true")],
    ))?;
    for line in BufReader::new(events).lines() {
        let event: Value = serde_json::from_str(
            &line.ok().context("the watch was cut, as the sandbox or the daemon ended")?,
        )?;
        // This skips keepalives, and events that this version does not know.
        let Ok(change) = serde_json::from_value::<FileChange>(event) else { continue };
        if json {
            print_json(&change)
        } else {
            print_line(format!("{} {}", word(change.event), change.path.path).trim_end())
        }?;
    }
    Ok(0)
}
