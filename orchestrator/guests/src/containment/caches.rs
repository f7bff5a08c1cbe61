//! Checks the caches and the volumes that a request asks for.

use std::path::{Component, Path, PathBuf};

use hotcell_api::{Code, Result};
use hotcell_protocol::{Slot, escape_start, is_git_dir};

const MAX_PATH_BYTES: usize = 1024;

const MAX_PROJECT_BYTES: usize = 200;

pub fn check_project(name: Option<&str>) -> Result<String> {
    match name.unwrap_or("default") {
        name if (1..=MAX_PROJECT_BYTES).contains(&name.len())
            && !name.contains(char::is_control) =>
        {
            Ok(name.into())
        }
        _ => Err(Code::InvalidRequest
            .because(format!("project: a name has 1 to {MAX_PROJECT_BYTES} bytes of plain text"))),
    }
}

/// Validates the paths of caches and volumes, and makes them absolute.
pub fn check_mount_paths(given: &[&String], workspace: &str) -> Result<Vec<String>> {
    if given.len() > Slot::CACHES.len() {
        return Err(Code::LimitExceeded.because(format!(
            "there can be at most {} caches and volumes; name a directory that holds several",
            Slot::CACHES.len()
        )));
    }
    let mut paths = Vec::<String>::new();
    for text in given {
        let path: PathBuf = Path::new(workspace).join(text).components().collect();
        let is_odd = |part: Component<'_>| {
            part == Component::ParentDir || is_git_dir(part.as_os_str().as_encoded_bytes())
        };
        let advice = if text.starts_with('~') {
            "write the guest's own path, such as /home/user/.cache"
        } else if text.len() > MAX_PATH_BYTES
            || text.contains(char::is_control)
            || path.components().any(is_odd)
        {
            "write up to 1,024 bytes, without .. and .git"
        } else if Path::new(workspace).starts_with(&path)
            || ["/artifacts", "/dev", "/proc", "/run", "/sys"]
                .iter()
                .any(|own| path.starts_with(own))
        {
            "that place is Hotcell's own"
        } else if paths
            .iter()
            .any(|other| path.starts_with(other) || Path::new(other).starts_with(&path))
        {
            "one cannot lie within another"
        } else {
            paths.push(path.to_string_lossy().into());
            continue;
        };
        return Err(Code::InvalidRequest.because(format!(
            "no cache or volume can be at \"{}\": {advice}",
            escape_start(text.as_bytes(), 100)
        )));
    }
    Ok(paths)
}
