//! Stores a client's metadata for a file in extended attributes.

use std::io;
use std::path::Path;

use hotcell_protocol::files::{MAX_METADATA_BYTES, Metadata, metadata_bytes};
use rustix::fs::{XattrFlags, getxattr, listxattr, removexattr, setxattr};

/// E2B uses this prefix, so programs written for E2B find the attributes where they expect.
const PREFIX: &str = "user.e2b.";

/// Reads a file's metadata. Unreadable entries are skipped, and oversized metadata reads as empty.
pub fn read(path: &Path) -> Metadata {
    let with_value = |name: String| {
        let mut value = [0; MAX_METADATA_BYTES];
        let length = getxattr(path, format!("{PREFIX}{name}"), &mut value).ok()?;
        Some((name, String::from_utf8_lossy(&value[..length]).into_owned()))
    };
    let metadata = names(path).into_iter().filter_map(with_value).collect();
    if metadata_bytes(&metadata) <= MAX_METADATA_BYTES { metadata } else { Metadata::new() }
}

pub fn replace(path: &Path, metadata: &Metadata) -> io::Result<()> {
    for name in names(path) {
        removexattr(path, format!("{PREFIX}{name}"))?;
    }
    for (name, value) in metadata {
        setxattr(path, format!("{PREFIX}{name}"), value.as_bytes(), XattrFlags::empty())?;
    }
    Ok(())
}

fn names(path: &Path) -> Vec<String> {
    let mut list = [0; 4096];
    let length = listxattr(path, &mut list).unwrap_or(0);
    let all = list[..length].split(|&byte| byte == 0).flat_map(str::from_utf8);
    all.filter_map(|name| Some(name.strip_prefix(PREFIX)?.to_owned())).collect()
}
