//! The warden's process. It ends with its daemon.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use hotcell_api::OPTIONAL_TEMPLATES;
use hotcell_overlay::Marks;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, getppid, pidfd_open};

use super::drives::Drives;
use super::request::{Failure, Reply, Request};
use super::{Charter, Ids, files, wire};
use crate::jail::{self, Cgroup, steering, sys};
use crate::{host, remove_path};

struct Warden {
    charter: Charter,
    ids: Ids,
    daemon: Pid,
    drives: Drives,
}

/// Its stdin is a socket, on which the daemon sends the charter and then each new connection.
pub fn serve() -> Result<()> {
    // A stop may signal every process of the unit, and the daemon needs the warden while it drains.
    sys::disregard_sigterm();
    let control = io::stdin();
    // With the home's lock, no next daemon starts before this process has ended.
    let ((charter, ids), _lock) = wire::receive(&control)?;
    let daemon = getppid().context("the daemon has ended")?;
    // A child of the daemon could keep the socket open, and the daemon's id could then be reused.
    let process = pidfd_open(daemon, PidfdFlags::empty())?;
    std::thread::spawn(move || {
        while poll(&mut [PollFd::new(&process, PollFlags::IN)], None).is_err() {}
        std::process::exit(0)
    });
    let warden = &*Box::leak(Box::new(Warden { charter, ids, daemon, drives: Drives::default() }));
    loop {
        match wire::receive::<u8>(&control) {
            Ok((_, connections)) => {
                for connection in connections {
                    // Without a thread, the connection closes and its request fails.
                    let _ = std::thread::Builder::new().spawn(move || warden.attend(&connection));
                }
            }
            Err(error) if error.kind() == io::ErrorKind::Other => {}
            Err(_) => std::process::exit(0),
        }
    }
}

impl Warden {
    fn attend(&self, connection: &OwnedFd) -> io::Result<()> {
        loop {
            let (request, given) = wire::receive(connection)?;
            let mut value = Vec::new();
            let (reply, made): (Reply, _) = match self.answer(request, &given, &mut value) {
                Ok(made) => (Ok(value), made),
                Err(error) => (Err(Failure::of(&error)), Vec::new()),
            };
            drop(given);
            wire::send(connection, &reply, &Vec::from_iter(made.iter().map(AsFd::as_fd)))?;
        }
    }

    fn answer(
        &self,
        request: Request,
        given: &[OwnedFd],
        value: &mut Vec<u8>,
    ) -> Result<Vec<OwnedFd>> {
        let Self { charter, ids, daemon, .. } = self;
        match (request, given) {
            (Request::MakeDevices, [directory]) => files::make_devices(directory, ids)?,
            (Request::Listen { thread }, []) => {
                return steering::listen(steering::namespace_of(thread, *daemon, &charter.home)?);
            }
            (Request::AcceptBareAddresses(accepts), [map, listener]) => {
                steering::accept_bare_addresses(map, accepts.then(|| listener.as_fd()))?
            }
            (Request::Link { source, target }, []) => files::link(&source, &target, charter)?,
            (Request::Open(path), []) => return Ok(vec![files::open(&path, charter)?]),
            (Request::MountDrive { is_writable }, [image]) => {
                return Ok(vec![self.drives()?.mount(image, is_writable, ids)?]);
            }
            (Request::ShareDrive, [mount, users]) => {
                return Ok(vec![self.drives()?.share(mount, users)?]);
            }
            (Request::EnableBarriers, [mount]) => Drives::enable_barriers(mount)?,
            (Request::MountOverlay { has_upper, is_read_only }, [namespace, layers @ ..]) => {
                let mounted =
                    self.drives()?.overlay(namespace, layers, (has_upper, is_read_only), ids);
                return Ok(vec![mounted?]);
            }
            (Request::ReadMarks, [directory]) => {
                *value = postcard::to_stdvec(&Marks::read_as_root(directory.as_fd())?)?
            }
            (Request::CheckHost(profile), []) => host::require_for(profile, &charter.home)?,
            (Request::MakeTemplate(name), []) => self.make_template(&name)?,
            (Request::RemoveJails, []) => {
                Cgroup::of_process("self")?.take_in(*daemon)?;
                jail::remove_all_of(&charter.home)?
            }
            (Request::Withdraw, []) => {
                charter.published.iter().try_for_each(|it| remove_path(it))?
            }
            _ => bail!("the request has the wrong descriptors"),
        }
        Ok(Vec::new())
    }

    fn drives(&self) -> Result<&Drives> {
        ensure!(self.charter.allows_containers, "host.profiles allows no container");
        Ok(&self.drives)
    }

    fn make_template(&self, name: &str) -> Result<()> {
        ensure!(self.charter.allows_downloads, "egress.enabled is false");
        ensure!(OPTIONAL_TEMPLATES.contains(&name), "there is no such template");
        let mut setup = Command::new("/proc/self/exe");
        setup.arg0("hotcell").args(["setup", "--template", name]).stdin(Stdio::null());
        host::run_tool(setup.env("HOTCELL_ASSETS", &self.charter.assets)).map(drop)
    }
}

impl Failure {
    fn of(error: &anyhow::Error) -> Self {
        let errno = error.chain().find_map(|cause| {
            let errno = cause.downcast_ref::<rustix::io::Errno>().map(|it| it.raw_os_error());
            errno.or_else(|| cause.downcast_ref::<io::Error>()?.raw_os_error())
        });
        Self { errno, message: format!("{error:#}") }
    }
}
