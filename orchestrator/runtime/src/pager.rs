//! The page server answers a restored VM's page faults from its memory image and layers. It is a
//! confined process in the VM's cgroup, so it outlives the daemon and is killed with the VM.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{IoSliceMut, Write};
use std::mem::{MaybeUninit, offset_of};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;

use anyhow::{Context, Result, bail};
use linux_raw_sys::general::{UFFD_EVENT_PAGEFAULT, UFFD_EVENT_REMOVE, uffd_msg};
use nix::errno::Errno;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use serde::Deserialize;
use vm_memory::{FileOffset, MmapRegion, VolatileMemory};

use crate::confine;
use crate::jail::sys::fill_pages;
use crate::memory::{MemoryChain, PAGE_BYTES};

pub const COMMAND: &str = "serve-pages";
pub(crate) const SOCKET: &str = "pages.sock";
/// Lists the runs of pages that a VM touched first, in order, each as a little-endian `u32`. The
/// server prefetches those that are listed, and appends new ones. A jail has this file exactly if
/// its VM has a page server.
pub(crate) const WORKING_SET_FILE: &str = "working-set";
/// Handling a fault costs far more than copying a page, so each is answered with a run of this
/// many.
const RUN_PAGES: usize = 16;
/// The most runs in a working set, which makes 32 MiB.
const MAX_WORKING_SET: usize = 512;
const MESSAGE_BYTES: usize = size_of::<uffd_msg>();
const EVENT_OFFSET: usize = offset_of!(uffd_msg, event);
const ADDRESS_OFFSET: usize = offset_of!(uffd_msg, arg.pagefault.address);

/// A region of guest memory, as Firecracker describes it in its first message.
#[derive(Deserialize)]
struct Region {
    base_host_virt_addr: u64,
    size: u64,
    offset: u64,
}

struct Server {
    faults: OwnedFd,
    regions: Vec<Region>,
    files: Vec<MmapRegion>,
    /// For each page, the index in `files` that has its newest content.
    page_sources: Vec<u8>,
    /// For each run of pages, whether it has been copied into the VM.
    is_served: Vec<bool>,
    /// The runs that have faulted and wait to be served.
    pending: VecDeque<usize>,
}

/// Whether a jailed Firecracker can get a userfaultfd. It lacks the privilege for the system call,
/// so it needs `/dev/userfaultfd` from Linux 6.1. The jailer provides that device if `/proc/misc`
/// lists it.
pub(crate) fn is_available() -> bool {
    device_minor().is_some()
}

pub(crate) fn device_minor() -> Option<u32> {
    let devices = fs::read_to_string("/proc/misc").ok()?;
    devices.lines().find_map(|line| line.strip_suffix(" userfaultfd")?.trim().parse().ok())
}

/// Runs in the jail's directory, with the listening socket as stdin.
pub fn serve(uid: u32) -> Result<()> {
    let chain = MemoryChain::load(Path::new("."))?;
    let files = chain.files().map(map).collect::<Result<Vec<_>>>()?;
    let page_sources =
        chain.page_sources(files.first().map_or(0, MmapRegion::size) / PAGE_BYTES as usize)?;
    let known = fs::read(WORKING_SET_FILE)?;
    let mut record = File::options().append(true).open(WORKING_SET_FILE)?;
    confine::enter(uid, confine::Helper::PageServer)?;

    let (faults, regions) = accept_firecracker()?;
    let mut server = Server {
        faults,
        regions,
        files,
        is_served: vec![false; page_sources.len().div_ceil(RUN_PAGES)],
        page_sources,
        pending: VecDeque::new(),
    };
    let mut room = MAX_WORKING_SET.saturating_sub(known.len() / 4);
    for run in known.as_chunks().0.iter().take(MAX_WORKING_SET) {
        server.serve_run(u32::from_le_bytes(*run) as usize)?;
    }
    loop {
        // The prefetch may have read faults already.
        while let Some(run) = server.pending.pop_front() {
            if server.serve_run(run)? && room > 0 {
                room -= 1;
                // The working set is only a hint, so a failed write does not matter.
                let _ = record.write(&(run as u32).to_le_bytes());
            }
        }
        poll_for_events(&server.faults)?;
        server.read_events()?;
    }
}

fn map(name: &str) -> Result<MmapRegion> {
    let file = File::open(name).with_context(|| format!("cannot open {name}"))?;
    let size = file.metadata()?.len().try_into()?;
    Ok(MmapRegion::build(Some(FileOffset::new(file, 0)), size, libc::PROT_READ, libc::MAP_SHARED)?)
}

fn accept_firecracker() -> Result<(OwnedFd, Vec<Region>)> {
    let (socket, _) =
        UnixListener::from(std::io::stdin().as_fd().try_clone_to_owned()?).accept()?;
    let (mut text, mut space) =
        ([0; 4096], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let length =
        recvmsg(&socket, &mut [IoSliceMut::new(&mut text)], &mut control, RecvFlags::empty())?
            .bytes;
    let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next() else {
        bail!("Firecracker sent no userfaultfd");
    };
    Ok((
        descriptors.next().context("Firecracker sent no userfaultfd")?,
        serde_json::from_slice(&text[..length])?,
    ))
}

fn poll_for_events(faults: &OwnedFd) -> Result<()> {
    let wait = || poll(&mut [PollFd::new(faults, PollFlags::IN)], None);
    Ok(rustix::io::retry_on_intr(wait).map(drop)?)
}

impl Server {
    /// Adds the faults that have come to `pending`. The only other event says that the guest has
    /// given free pages back. It expects nothing of their content, so they are served as before.
    fn read_events(&mut self) -> Result<()> {
        let mut messages = [0; 16 * MESSAGE_BYTES];
        let length = match rustix::io::read(&self.faults, &mut messages) {
            Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => 0,
            read => read?,
        };
        let run_of = |message: &[u8; MESSAGE_BYTES]| {
            let address = u64::from_le_bytes(*message[ADDRESS_OFFSET..].first_chunk()?);
            let offset = self.regions.iter().find_map(|region| {
                address
                    .checked_sub(region.base_host_virt_addr)
                    .filter(|&inside| inside < region.size)?
                    .checked_add(region.offset)
            });
            offset
                .filter(|_| u32::from(message[EVENT_OFFSET]) == UFFD_EVENT_PAGEFAULT)
                .map(|offset| (offset / PAGE_BYTES) as usize / RUN_PAGES)
        };
        let events = messages[..length].as_chunks().0.iter();
        for event in events.filter(|event| u32::from(event[EVENT_OFFSET]) != UFFD_EVENT_REMOVE) {
            self.pending
                .push_back(run_of(event).context("an event is no fault in the guest's memory")?);
        }
        Ok(())
    }

    /// Copies the missing pages of one run into the VM, and returns whether that was the first time.
    /// No run spans two regions.
    fn serve_run(&mut self, run: usize) -> Result<bool> {
        let Some(was_served) = self.is_served.get_mut(run).map(|it| std::mem::replace(it, true))
        else {
            return Ok(false);
        };
        let (mut page, end) = (run * RUN_PAGES, self.page_sources.len().min((run + 1) * RUN_PAGES));
        while let Some(alike) = self.page_sources[page..end].chunk_by(u8::eq).next() {
            let (file, offset) = (&self.files[usize::from(alike[0])], page as u64 * PAGE_BYTES);
            match self.fill(file, offset, offset + alike.len() as u64 * PAGE_BYTES)? {
                // The kernel refuses to copy until the event of a removal has been read.
                0 => self.read_events()?,
                bytes => page += (bytes / PAGE_BYTES) as usize,
            }
        }
        Ok(!was_served)
    }

    /// Copies pages from `offset` towards `end`, and returns by how many bytes to advance.
    fn fill(&self, file: &MmapRegion, offset: u64, end: u64) -> Result<u64> {
        let address = self.regions.iter().find_map(|region| {
            offset
                .checked_sub(region.offset)
                .filter(|&inside| inside < region.size)?
                .checked_add(region.base_host_virt_addr)
        });
        let source = file.get_slice(offset as usize, (end - offset) as usize)?;
        match fill_pages(&self.faults, address.context("a page is in no region")?, &source) {
            Err(Errno::EEXIST) => Ok(PAGE_BYTES),
            Err(Errno::EAGAIN) => Ok(0),
            filled => filled.context("cannot fill the guest's memory"),
        }
    }
}
