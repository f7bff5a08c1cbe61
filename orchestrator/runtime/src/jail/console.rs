use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use anyhow::Result;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};

use crate::host::last_lines;

/// The guest's serial output and the errors of what runs it, in a memory file that is sealed against
/// growth. The kernel enforces the limit, so it holds while no daemon runs.
pub struct Console(pub File);

impl Console {
    pub fn new(capacity: u64) -> Result<Self> {
        let file =
            File::from(memfd_create("console", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        file.set_len(capacity)?;
        fcntl_add_seals(&file, SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok(Self(file))
    }

    /// Reopens the console of a running process. Firecracker could have replaced its stdout with
    /// anything, so only a sealed file within `capacity` is accepted.
    pub fn of(pid: i32, capacity: u64) -> Option<Self> {
        let mut options = fs::OpenOptions::new();
        options.read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
        let file = options.open(format!("/proc/{pid}/fd/1")).ok()?;
        let is_sealed = fcntl_get_seals(&file).ok()?.contains(SealFlags::GROW);
        (is_sealed && file.metadata().ok()?.len() <= capacity).then_some(Self(file))
    }

    /// The last non-empty lines, escaped. The stack trace and registers after a kernel panic are
    /// left out.
    pub fn tail(&self) -> String {
        let mut text = self.text();
        if let Some(end_of_line) = end_of_panic_line(&text) {
            text.truncate(end_of_line);
        }
        last_lines(&text, 12)
    }

    pub fn shows_panic(&self) -> bool {
        end_of_panic_line(&self.text()).is_some()
    }

    fn text(&self) -> Vec<u8> {
        let mut text = vec![0; self.0.metadata().map_or(0, |file| file.len() as usize)];
        let _ = self.0.read_exact_at(&mut text, 0);
        text.retain(|&byte| byte != 0);
        text
    }
}

fn end_of_panic_line(text: &[u8]) -> Option<usize> {
    const MARK: &[u8] = b"Kernel panic - not syncing";
    let start = text.windows(MARK.len()).position(|window| window == MARK)?;
    let length = text[start..].iter().take_while(|&&byte| byte != b'\n').count();
    Some(start + length)
}
