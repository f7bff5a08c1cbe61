//! Gives an image what a container runtime or an ordinary distribution would. An image may have
//! anything at these paths, so a failure here stops no guest.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{chown, symlink};
use std::path::Path;

use hotcell_protocol::DEFAULT_UID;
use hotcell_protocol::network::RESOLVER;

pub const HOSTNAME: &str = "hotcell";
/// Holds a command's `PATH`, for the script that restores it in a login shell.
pub const PATH_VARIABLE: &str = "HOTCELL_PATH";
const HOME: &str = "/home/user";

/// Sets up the files that Docker mounts into every container.
pub fn prepare_network_files() {
    let _ = fs::create_dir_all("/etc");
    let has_name = |name: &str| read("/etc/hosts").split_whitespace().any(|word| word == name);
    if !has_name("localhost") {
        let _ = append("/etc/hosts", "127.0.0.1 localhost\n::1 localhost");
    }
    if !has_name(HOSTNAME) {
        let _ = append("/etc/hosts", &format!("127.0.0.1 {HOSTNAME}"));
    }
    let _ = replace("/etc/hostname", &format!("{HOSTNAME}\n"));
    let _ = replace("/etc/resolv.conf", &format!("nameserver {RESOLVER}\n"));
    let _ = symlink("/proc/mounts", "/etc/mtab");
}

/// Gives the default user a name and a home, unless the image has that name or that id.
pub fn add_default_user() -> io::Result<()> {
    let has_entry = |file: &str| {
        read(file).lines().any(|line| {
            line.starts_with("user:") || line.split(':').nth(2) == Some(&DEFAULT_UID.to_string())
        })
    };
    if has_entry("/etc/passwd") {
        return Ok(());
    }
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    append("/etc/passwd", &format!("user:*:{DEFAULT_UID}:{DEFAULT_UID}::{HOME}:{shell}"))?;
    if !has_entry("/etc/group") {
        append("/etc/group", &format!("user:*:{DEFAULT_UID}:"))?;
    }
    fs::create_dir_all(HOME)?;
    chown(HOME, Some(DEFAULT_UID), Some(DEFAULT_UID))
}

/// `/etc/profile` resets `PATH`. This script runs first of those after it, so they can still add to
/// the restored value.
pub fn keep_path_in_login_shells() -> io::Result<()> {
    let script = format!("PATH=${{{PATH_VARIABLE}:-$PATH}}\n");
    replace("/etc/profile.d/00-hotcell-path.sh", &script)
}

/// Lets git commit without a setup, and work in a workspace that another user owns. These settings
/// come first, so every other one overrides them.
pub fn add_git_defaults() -> io::Result<()> {
    // In a file of their own, or `git config --system` would find a key twice and refuse to set it.
    const INCLUDE: &str = "[include]\n\tpath = /etc/gitconfig.hotcell\n";
    let defaults =
        "[user]\n\tname = Hotcell\n\temail = hotcell@localhost\n[safe]\n\tdirectory = *\n";
    replace("/etc/gitconfig.hotcell", defaults)?;
    let old = read("/etc/gitconfig");
    let own = old.trim_start_matches('\u{feff}').trim_start_matches(INCLUDE);
    replace("/etc/gitconfig", &format!("{INCLUDE}{own}"))
}

fn read(path: &str) -> String {
    let bytes = Path::new(path).is_file().then(|| fs::read(path).ok()).flatten();
    String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
}

/// Replaces even a dangling symlink, which is what many images have as `/etc/resolv.conf`.
fn replace(path: &str, text: &str) -> io::Result<()> {
    if read(path) == text {
        return Ok(());
    }
    let _ = fs::remove_file(path);
    fs::write(path, text)
}

fn append(path: &str, line: &str) -> io::Result<()> {
    let old = read(path);
    if old.is_empty() {
        return replace(path, &format!("{line}\n"));
    }
    let separator = if old.ends_with('\n') { "" } else { "\n" };
    writeln!(OpenOptions::new().append(true).open(path)?, "{separator}{line}")
}
