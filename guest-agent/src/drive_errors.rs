//! Detects writes that the host failed, such as when its disk is full. The kernel reports a failed
//! write-back only in its log, and a later read may return other bytes than were written.

use std::cell::Cell;
use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;

/// Watches the kernel log. The default value reports no errors, and is for containers, whose drives
/// the host watches.
#[derive(Default)]
pub struct DriveErrors {
    kernel_log: Option<File>,
    seen: Cell<bool>,
}

impl DriveErrors {
    pub fn watch() -> io::Result<Self> {
        let mut kernel_log =
            OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")?;
        kernel_log.seek(SeekFrom::End(0))?;
        Ok(Self { kernel_log: Some(kernel_log), seen: Cell::new(false) })
    }

    pub fn any(&self) -> bool {
        let Some(mut kernel_log) = self.kernel_log.as_ref() else { return false };
        let mut record = [0; 8192];
        while !self.seen.get() {
            match kernel_log.read(&mut record) {
                Ok(length) => {
                    let text = String::from_utf8_lossy(&record[..length]);
                    self.seen.set(text.contains("error, dev vd") && text.contains("(WRITE)"));
                }
                // Older records were overwritten, and the next read continues with the newer ones.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                Err(_) => break,
            }
        }
        self.seen.get()
    }
}
