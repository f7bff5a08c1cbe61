//! Places a guest's path: in the workspace, in a home, or elsewhere.

use hotcell_evidence::{Event, Kind, Source};

/// The host's first record of a mount besides the root is that of the workspace.
pub fn workspace_in(event: &Event) -> Option<String> {
    let is_drive =
        (event.kind, event.source, &*event.action) == (Kind::Mount, Source::Host, "attach");
    event.path.clone().filter(|path| is_drive && path != "/")
}

/// Removes `.`, `..` and repeated slashes, as far as the text alone allows.
pub fn normalised(path: &str) -> String {
    let mut names = Vec::new();
    for name in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
        match name {
            ".." => _ = names.pop(),
            name => names.push(name),
        }
    }
    format!("{}{}", if path.starts_with('/') { "/" } else { "" }, names.join("/"))
}

/// Returns what follows the directory `top` in `path`.
pub fn below<'a>(path: &'a str, top: &str) -> Option<&'a str> {
    path.strip_prefix(top)?.strip_prefix('/')
}

pub fn is_at_or_below(path: &str, top: &str) -> bool {
    path == top || below(path, top).is_some()
}

pub fn in_home(path: &str) -> Option<&str> {
    below(path, "/root").or_else(|| Some(below(path, "/home")?.split_once('/')?.1))
}

pub fn is_temporary(path: &str) -> bool {
    ["/tmp", "/var/tmp", "/dev/shm"].iter().any(|top| below(path, top).is_some())
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Writes a path as a finding's subject: relative in the workspace, and with `~` in a user's home.
pub fn shown(path: &str, workspace: &str) -> String {
    let in_users_home = || in_home(path).filter(|_| path.starts_with("/home/"));
    (below(path, workspace).map(String::from))
        .or_else(|| Some(format!("~/{}", in_users_home()?)))
        .unwrap_or_else(|| path.into())
}
