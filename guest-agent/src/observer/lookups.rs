//! Reports the lookups of watched paths, from kprobes on the kernel's two functions that resolve a name.
//!
//! Neither fanotify nor an audit rule can select a path that does not exist, and auditing every failed
//! lookup would slow compilers and interpreters. A probe's filter runs in the kernel.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Mutex;

use anyhow::Result;
use hotcell_protocol::report::{Observation, Report};
use hotcell_protocol::watched::{
    CREDENTIAL_STORES, PROCESS_SECRETS, SCHEDULERS, SCHEDULES, SYSTEM_CREDENTIALS, WAYS_TO_ROOT,
};
use rustix::mount::MountFlags;

use super::records::truncated;
use super::{lock, report};
use crate::boot;

const TRACEFS: &str = "/run/hotcell/tracing";
const EVENT: &str = "events/hotcell/lookup";
/// The second argument of each is a `struct filename`, whose first field points to the name.
const PROBES: &str = "p:hotcell/lookup filename_lookup name=+0(+0($arg2)):string
p:hotcell/lookup do_filp_open name=+0(+0($arg2)):string\n";
const PAGE_BYTES: usize = 4096;
const BUFFER_PAGES: usize = 64;

pub struct Lookups {
    /// The ring buffer of each CPU. These are binary, so no name can pose as another record.
    buffers: Vec<File>,
    is_enabled: Mutex<bool>,
}

impl Lookups {
    pub fn open() -> Result<Self> {
        boot::mount("tracefs", TRACEFS, "tracefs", MountFlags::NOSUID | MountFlags::NODEV, "")?;
        set("buffer_size_kb", &(BUFFER_PAGES * PAGE_BYTES / 1024).to_string())?;
        set("kprobe_events", PROBES)?;
        set(&format!("{EVENT}/filter"), &filter())?;
        let buffers = fs::read_dir(Path::new(TRACEFS).join("per_cpu"))?.map(|cpu| {
            let mut options = OpenOptions::new();
            options.read(true).custom_flags(libc::O_NONBLOCK);
            options.open(cpu?.path().join("trace_pipe_raw"))
        });
        Ok(Self { buffers: buffers.collect::<io::Result<_>>()?, is_enabled: false.into() })
    }

    /// A change patches the kernel's code, which is slow. So the probes stay on in the pool.
    pub fn enable(&self, is_on: bool) -> io::Result<()> {
        let mut is_enabled = lock(&self.is_enabled);
        if *is_enabled != is_on {
            set(&format!("{EVENT}/enable"), if is_on { "1" } else { "0" })?;
            *is_enabled = is_on;
        }
        Ok(())
    }

    /// In place of a pid, each report has the id of its thread.
    pub fn drain(&self, reports: &mut Vec<Report>) {
        let mut page = [0; PAGE_BYTES];
        for mut buffer in &self.buffers {
            for _ in 0..=BUFFER_PAGES {
                let Ok(length @ 1..) = buffer.read(&mut page) else { break };
                read_page(&page[..length], reports);
            }
        }
    }
}

fn set(file: &str, value: &str) -> io::Result<()> {
    fs::write(Path::new(TRACEFS).join(file), value)
}

/// Searching a name for every store is slow, so only names in a home and dot files are searched.
fn filter() -> String {
    let any = |before: &str, names: &[&str], after: &str| {
        let tests = names.iter().map(|name| format!("name ~ \"{before}{name}{after}\""));
        format!("({})", Vec::from_iter(tests).join(" || "))
    };
    format!(
        "({} && !{} && {}) || (name ~ \"/proc/*\" && {}) || {} || {}",
        any("", &["/home/", "/root/", "."], "*"),
        any("*", &["/.npm/", "/.cache/"], "*"),
        any("*", CREDENTIAL_STORES, "*"),
        any("*", PROCESS_SECRETS, ""),
        any("", &[SYSTEM_CREDENTIALS, SCHEDULES].concat(), "*"),
        any("*", &[WAYS_TO_ROOT, SCHEDULERS].concat(), ""),
    )
}

/// Reads one page of a ring buffer. Tracefs describes the layout in `events/header_page`,
/// `events/header_event` and the event's `format`.
fn read_page(page: &[u8], reports: &mut Vec<Report>) -> Option<()> {
    const MISSED_EVENTS: usize = 1 << 31;
    const PADDING: usize = 29;
    let commit = word(page, 8)?;
    if commit & MISSED_EVENTS != 0 {
        reports.push(report(None, Observation::Lost { of_files: true, count: 1 }));
    }
    let mut rest = page.get(16..16 + (commit & 0xffff))?;
    loop {
        let kind = word(rest, 0)? & 0x1f;
        let (start, end) = match kind {
            0 | PADDING => (8, 4 + word(rest, 4)?),
            1..PADDING => (4, 4 + 4 * kind),
            _ => (8, 8),
        };
        let (record, after) = rest.split_at_checked(end)?;
        reports.extend(record.get(start..).filter(|_| kind < PADDING).and_then(lookup));
        rest = after;
    }
}

fn lookup(record: &[u8]) -> Option<Report> {
    let (thread, name) = (word(record, 4)?, word(record, 16)?);
    let path = record.get(name & 0xffff..)?.get(..name >> 16)?.strip_suffix(b"\0")?;
    Some(report(Some(thread as u32), Observation::LookedUp { path: truncated(path.into()) }))
}

fn word(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_filter_fits_the_page_that_the_kernel_allows() {
        assert!(filter().len() < PAGE_BYTES, "{}", filter().len());
    }

    #[test]
    fn short_and_long_names_are_read_past_other_records_and_a_loss_is_told() {
        let record = |name: &str| {
            let head = [0, 7, 0, 0, 20 | (name.len() as u32 + 1) << 16].map(u32::to_ne_bytes);
            let mut bytes = [head.as_flattened(), name.as_bytes(), b"\0"].concat();
            bytes.resize(bytes.len().next_multiple_of(4), 0);
            bytes
        };
        let (long_name, words) = ("\n.ssh".repeat(40), |it: &[u32]| crate::netlink::words(it));
        let (short, long) = (record(".ssh"), record(&long_name));
        let (of_short, of_long) = (short.len() as u32 / 4, long.len() as u32 + 4);
        let data =
            [words(&[30, 1, 29 | 32, 8, 0, of_short]), short, words(&[0, of_long]), long].concat();
        let page = [words(&[0, 0, data.len() as u32 | 1 << 31, 0]), data, vec![1; 40]].concat();
        let mut reports = Vec::new();
        read_page(&page, &mut reports);
        let seen = Vec::from_iter(reports.into_iter().map(|it| (it.pid, it.observation)));
        let looked_up = |path: &str| (Some(7), Observation::LookedUp { path: path.into() });
        let lost = (None, Observation::Lost { of_files: true, count: 1 });
        assert_eq!(seen, [lost, looked_up(".ssh"), looked_up(&long_name)]);
    }
}
