//! Opens and resizes pseudo-terminals.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;

use hotcell_protocol::TerminalSize;
use rustix::fs::Mode;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::user::User;

/// Returns the non-blocking master for the agent, and the peer for the command.
pub fn open(size: TerminalSize, user: &User) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags)?;
    unlockpt(&master)?;
    // gVisor lacks `TIOCGPTPEER`, so there the peer is opened by name.
    let by_name = |_| rustix::fs::open(ptsname(&master, Vec::new())?, flags.into(), Mode::empty());
    let peer = ioctl_tiocgptpeer(&master, flags).or_else(by_name)?;
    fchown(&peer, Some(user.uid), None)?;
    resize(&master, size)?;
    rustix::io::ioctl_fionbio(&master, true)?;
    Ok((master, peer))
}

pub fn resize(master: &OwnedFd, size: TerminalSize) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(tcsetwinsize(master, size)?)
}
