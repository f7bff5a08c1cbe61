//! Where a workspace may be in a guest.

use std::path::{Component, Path, PathBuf};

use hotcell_api::{Code, Result};
use hotcell_protocol::escape_start;

const MAX_PATH_BYTES: usize = 1024;

/// Validates the path of a workspace, and removes any `.` and final slash.
pub fn check_workspace_path(text: &str) -> Result<String> {
    let path: PathBuf = Path::new(text).components().collect();
    let is_own = |top| path.starts_with(top);
    let advice = if !path.is_absolute()
        || text.len() > MAX_PATH_BYTES
        || text.contains(char::is_control)
        || path.components().any(|part| part == Component::ParentDir)
    {
        "write an absolute path of up to 1,024 bytes, without .."
    } else if ["/artifacts", "/dev", "/etc", "/proc", "/run", "/sys"].into_iter().any(is_own)
        || Path::new("/tmp").starts_with(&path)
    {
        "the guest needs that place; choose one such as /app"
    } else {
        return Ok(path.to_string_lossy().into());
    };
    let shown = escape_start(text.as_bytes(), 100);
    Err(Code::InvalidRequest.because(format!("the workspace cannot be at \"{shown}\": {advice}")))
}
