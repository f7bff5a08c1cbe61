//! Runs mmdebstrap with Debian's keys, which other distributions lack or have too old.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use super::asset_builder::tool;

/// The public keys of Debian 12's archive, from the package debian-archive-keyring.
const KEYS: &[u8] = include_bytes!("../../../../rootfs/debian-12-keys.asc");
/// If this file has a key that the others lack, mmdebstrap trusts this file alone.
const HOSTS_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The directory must be kept until the command has ended.
pub fn mmdebstrap() -> Result<(Command, TempDir)> {
    // apt reads the keys as another user.
    let keys = tempfile::tempdir()?;
    fs::set_permissions(&keys, Permissions::from_mode(0o755))?;
    for (name, content) in
        [("own.asc", KEYS), ("host.gpg", &fs::read(HOSTS_KEYRING).unwrap_or_default())]
    {
        if !content.is_empty() {
            fs::write(keys.path().join(name), content)?;
            fs::set_permissions(keys.path().join(name), Permissions::from_mode(0o644))?;
        }
    }
    let mut command = tool("mmdebstrap")?;
    command.arg("--keyring").arg(keys.path());
    Ok((command, keys))
}
