//! Reports file reads and writes from fanotify, the mount table, and changes in the root overlay.

use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use hotcell_protocol::SECRETS_DIR;
use hotcell_protocol::report::{Observation, Report};
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use nix::sys::fanotify::{EventFFlags, Fanotify, InitFlags, MarkFlags, MaskFlags};
use rustix::time::Timespec;

use super::records::truncated;
use super::report;
use crate::layer;

/// The length of the kernel's fanotify queue.
const MAX_BATCH: usize = 16_384;
const READS: MaskFlags =
    MaskFlags::FAN_OPEN.union(MaskFlags::FAN_ACCESS).union(MaskFlags::FAN_CLOSE_NOWRITE);

pub struct FileEvents(pub Fanotify);

impl FileEvents {
    pub fn open() -> Result<Self> {
        let flags = InitFlags::FAN_CLASS_NOTIF | InitFlags::FAN_CLOEXEC | InitFlags::FAN_NONBLOCK;
        let file_flags =
            EventFFlags::O_CLOEXEC | EventFFlags::O_LARGEFILE | EventFFlags::O_NONBLOCK;
        Ok(Self(Fanotify::init(flags, file_flags)?))
    }

    /// Marks whole filesystems rather than mounts, because a process can get new mounts in its own
    /// namespace. Closes are watched, since only they say whether a file was open for writing.
    pub fn watch(&self, read: &[&Path], written: &[&Path]) -> Result<()> {
        let mark = |path: &Path, mask| {
            self.0.mark(
                MarkFlags::FAN_MARK_ADD | MarkFlags::FAN_MARK_FILESYSTEM,
                mask,
                AT_FDCWD,
                Some(path),
            )
        };
        for &path in read {
            // Secrets are reported on open, because a process may never close them.
            mark(
                path,
                if path == SECRETS_DIR { MaskFlags::FAN_OPEN } else { MaskFlags::FAN_CLOSE },
            )?;
        }
        Ok(written.iter().try_for_each(|path| mark(path, MaskFlags::FAN_CLOSE_WRITE))?)
    }

    /// Watches these files for reads. A file that is only mapped is reported when it is closed.
    pub fn watch_reads_of(&self, files: &[PathBuf]) -> Result<()> {
        let mask = MaskFlags::FAN_ACCESS | MaskFlags::FAN_CLOSE_NOWRITE;
        let mark = |file| self.0.mark(MarkFlags::FAN_MARK_ADD, mask, AT_FDCWD, Some(file));
        Ok(files.iter().try_for_each(mark)?)
    }

    pub fn unwatch_all(&self) -> Result<()> {
        let flags = MarkFlags::FAN_MARK_FLUSH | MarkFlags::FAN_MARK_FILESYSTEM;
        Ok(self.0.mark(flags, MaskFlags::empty(), AT_FDCWD, Some("/"))?)
    }

    pub fn drain(&self, reports: &mut Vec<Report>) {
        let lost = || report(None, Observation::Lost { of_files: true, count: 1 });
        let limit = reports.len() + 2 * MAX_BATCH;
        while reports.len() < limit {
            let events = match self.0.read_events() {
                Ok(events) => events,
                Err(Errno::EAGAIN) => return,
                // The kernel could not open the event's file for the agent.
                Err(_) => {
                    reports.push(lost());
                    continue;
                }
            };
            for event in events {
                let link = event.fd().and_then(|file| {
                    fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
                });
                let Some(path) = link.map(|link| link.into_os_string().into_vec()) else {
                    reports.push(lost());
                    continue;
                };
                let is_gone = || {
                    event
                        .fd()
                        .and_then(|file| rustix::fs::fstat(file).ok())
                        .is_some_and(|file| file.st_nlink == 0)
                };
                let path = truncated(
                    path.strip_suffix(b" (deleted)").filter(|_| is_gone()).unwrap_or(&path).into(),
                );
                let pid = Some(event.pid().cast_unsigned());
                if event.mask().intersects(READS) {
                    reports.push(report(pid, Observation::Read { path: path.clone() }));
                }
                if event.mask().contains(MaskFlags::FAN_CLOSE_WRITE) {
                    reports.push(report(pid, Observation::Wrote { path }));
                }
            }
        }
    }
}

/// Lists the mounts, except the agent's private ones, which only root can reach.
pub fn mount_table() -> Result<Vec<Observation>> {
    let describe = |line: &str| {
        let [_, path, filesystem, options, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let description = format!("{filesystem} {}", options.split(',').next()?);
        let observation = Observation::Mounted {
            path: truncated(path.replace("\\040", " ").into()),
            description,
        };
        (!path.starts_with("/run/hotcell/")).then_some(observation)
    };
    Ok(String::from_utf8_lossy(&fs::read("/proc/self/mounts")?)
        .lines()
        .filter_map(describe)
        .collect())
}

/// Finds recent changes in the root's upper directory. Fanotify misses deletions, renames and new
/// symlinks, because they open no file.
pub fn root_changes(since: Timespec) -> Vec<Observation> {
    let Ok([upper, _]) = layer::root_layers() else { return Vec::new() };
    hotcell_overlay::changed_since(&upper, (since.tv_sec, since.tv_nsec))
}

/// Finds the same in the workspace, whose diff leaves out `.git` and what git ignores.
pub fn workspace_changes(upper: &Path, since: Timespec) -> Vec<Observation> {
    let mut changes = hotcell_overlay::changed_since(upper, (since.tv_sec, since.tv_nsec));
    for change in &mut changes {
        if let Observation::Changed { path, .. } = change {
            *path = truncated([crate::workspace::directory().as_bytes(), path].concat());
        }
    }
    changes
}
