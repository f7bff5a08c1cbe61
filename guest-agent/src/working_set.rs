//! The working set: the pages of the template's files that its usual programs need. They are read
//! into the page cache before the snapshot, so all clones share them and none reads them again.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use hotcell_protocol::Slot;
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use nix::sys::fanotify::{EventFFlags, Fanotify, InitFlags, MarkFlags, MaskFlags};
use rustix::mount::{MountFlags, UnmountFlags, mount_remount, unmount};

use crate::{boot, sys};

const PAGE_BYTES: u64 = 4096;
/// A claim waits for at most one read of this size.
const CHUNK_BYTES: usize = 32 << 10;
const ROOT_FLAGS: MountFlags = MountFlags::BIND.union(MountFlags::NOATIME).union(MountFlags::NODEV);

/// Notes which files commands open. Meanwhile the root is read-only and `/tmp` is a new one, so the
/// commands cannot change the template.
pub struct Recording {
    opened: Fanotify,
    /// The read-ahead setting of each of the template's drives, with its usual value.
    read_ahead: Vec<(String, String)>,
}

#[derive(Clone, Default)]
pub struct WorkingSet {
    files: Arc<Vec<UsedFile>>,
    is_interrupted: Arc<AtomicBool>,
}

struct UsedFile {
    path: PathBuf,
    length: u64,
    /// The byte ranges that the commands have read or mapped.
    used: Vec<Range<u64>>,
}

impl Recording {
    pub fn start() -> Result<Self> {
        let flags = InitFlags::FAN_CLASS_NOTIF | InitFlags::FAN_CLOEXEC | InitFlags::FAN_NONBLOCK;
        let opened = Fanotify::init(flags, EventFFlags::O_CLOEXEC | EventFFlags::O_NONBLOCK)?;
        let mount = MarkFlags::FAN_MARK_ADD | MarkFlags::FAN_MARK_MOUNT;
        opened.mark(mount, MaskFlags::FAN_OPEN, AT_FDCWD, Some("/"))?;
        // Without read-ahead, a page is in the cache only if a command has needed it.
        let turn_off = |slot: Slot| {
            let setting = slot.device().replace("/dev", "/sys/block") + "/queue/read_ahead_kb";
            let usual = fs::read_to_string(&setting)?;
            fs::write(&setting, "0").map(|()| (setting, usual))
        };
        let read_ahead = [Slot::Root, Slot::Steps].map(turn_off).into_iter();
        let read_ahead = read_ahead.collect::<io::Result<_>>()?;
        boot::mount("tmpfs", "/tmp", "tmpfs", MountFlags::NODEV, "mode=1777")?;
        mount_remount("/", ROOT_FLAGS | MountFlags::RDONLY, "").context("cannot lock the root")?;
        Ok(Self { opened, read_ahead })
    }

    /// Undoes [`Recording::start`], and returns up to `max_bytes` of the pages that were used. What
    /// is left of that budget reads the rest of their files, which other inputs are likely to need.
    pub fn finish(self, max_bytes: u64) -> Result<WorkingSet> {
        mount_remount("/", ROOT_FLAGS, "").context("cannot unlock the root")?;
        unmount("/tmp", UnmountFlags::DETACH)?;
        self.read_ahead.iter().try_for_each(|(setting, usual)| fs::write(setting, usual))?;
        let mut files = self.used_files()?;
        drop(self.opened);
        let mut room = max_bytes;
        let mut fits = |bytes| room.checked_sub(bytes).map(|left| room = left).is_some();
        files.retain(|file| fits(file.used_bytes()));
        files.sort_by_key(UsedFile::unused_bytes);
        for file in files.iter().filter(|file| file.unused_bytes() > 0 && fits(file.unused_bytes()))
        {
            io::copy(&mut File::open(&file.path)?, &mut io::sink())?;
        }
        Ok(WorkingSet { files: files.into(), ..WorkingSet::default() })
    }

    /// Lists the files in the order in which they were first opened.
    fn used_files(&self) -> Result<Vec<UsedFile>> {
        let (mut files, mut seen) = (Vec::new(), HashSet::new());
        loop {
            let events = match self.opened.read_events() {
                Err(Errno::EAGAIN) => return Ok(files),
                events => events?,
            };
            for file in events.iter().filter_map(|event| event.fd()) {
                let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
                let length = rustix::fs::fstat(file)?.st_size.cast_unsigned();
                // A file that is empty or special cannot be mapped, and has no pages.
                if seen.insert(path.clone())
                    && let Ok(cached) = sys::cached_pages(file, length)
                {
                    files.push(UsedFile { path, length, used: byte_ranges(&cached) });
                }
            }
        }
    }
}

impl UsedFile {
    fn used_bytes(&self) -> u64 {
        self.used.iter().map(|range| range.end - range.start).sum()
    }

    fn unused_bytes(&self) -> u64 {
        self.length.saturating_sub(self.used_bytes())
    }
}

impl WorkingSet {
    /// Reads the used pages until [`WorkingSet::interrupt`]. The host maps a page into a restored
    /// VM only when the guest first touches it, and this spares a task that wait.
    pub fn touch(&self) -> io::Result<()> {
        let mut chunk = [0; CHUNK_BYTES];
        for file in self.files.iter() {
            // The template's service may have removed it.
            let Ok(open) = File::open(&file.path) else { continue };
            for range in &file.used {
                for offset in range.clone().step_by(CHUNK_BYTES) {
                    if self.is_interrupted.load(Ordering::Relaxed) {
                        return Ok(());
                    }
                    let length = CHUNK_BYTES.min((range.end - offset) as usize);
                    open.read_at(&mut chunk[..length], offset)?;
                }
            }
        }
        Ok(())
    }

    pub fn interrupt(&self, is_interrupted: bool) {
        self.is_interrupted.store(is_interrupted, Ordering::Relaxed);
    }
}

fn byte_ranges(pages: &[bool]) -> Vec<Range<u64>> {
    let mut end = 0;
    let range_of = |run: &[bool]| {
        let start = end;
        end += run.len() as u64 * PAGE_BYTES;
        run[0].then_some(start..end)
    };
    pages.chunk_by(bool::eq).filter_map(range_of).collect()
}
