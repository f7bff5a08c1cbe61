//! The few netlink messages that the agent sends. A library would make the agent much larger, and
//! every page of the agent is in every snapshot.

mod route;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{
    AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, bind, recvfrom, send,
    socket_with,
};

pub use self::route::Routes;

const HEADER_BYTES: usize = 16;
const REQUEST: u16 = 1;
const ACKNOWLEDGE: u16 = 4;
const ERROR: u16 = 2;

pub struct Socket(OwnedFd);

impl Socket {
    /// Opens a socket that listens to the multicast groups in the bit mask `groups`.
    pub fn open(protocol: Option<Protocol>, groups: u32) -> io::Result<Self> {
        let socket =
            socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
        bind(&socket, &SocketAddrNetlink::new(0, groups))?;
        Ok(Self(socket))
    }

    pub fn send(&self, kind: u16, flags: u16, body: &[u8]) -> io::Result<()> {
        let length = (HEADER_BYTES + body.len()) as u32;
        let message = [
            &length.to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &(flags | REQUEST).to_ne_bytes(),
            &[0; 8],
            body,
        ];
        Ok(send(&self.0, &message.concat(), SendFlags::empty()).map(drop)?)
    }

    /// Sends a message and waits for the kernel's acknowledgement, skipping any other message.
    pub fn request(&self, kind: u16, flags: u16, body: &[u8]) -> io::Result<()> {
        self.send(kind, flags | ACKNOWLEDGE, body)?;
        loop {
            if let Some((ERROR, body)) = self.next(&mut [0; 512], RecvFlags::empty())? {
                return match body.first_chunk().map(|code| i32::from_ne_bytes(*code)) {
                    Some(code @ ..0) => Err(io::Error::from_raw_os_error(-code)),
                    _ => Ok(()),
                };
            }
        }
    }

    /// Returns the kind and the body of the next message, or `None` if none is waiting.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> io::Result<Option<(u16, &'a [u8])>> {
        self.next(buffer, RecvFlags::DONTWAIT)
    }

    fn next<'a>(
        &self,
        buffer: &'a mut [u8],
        flags: RecvFlags,
    ) -> io::Result<Option<(u16, &'a [u8])>> {
        let is_kernel = |sender| SocketAddrNetlink::try_from(sender).is_ok_and(|it| it.pid() == 0);
        let length = loop {
            match recvfrom(&self.0, &mut *buffer, flags) {
                Ok((length @ HEADER_BYTES.., _, Some(sender))) if is_kernel(sender.clone()) => {
                    break length;
                }
                Ok(_) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(errno) => return Err(errno.into()),
            }
        };
        Ok(Some((u16::from_ne_bytes([buffer[4], buffer[5]]), &buffer[HEADER_BYTES..length])))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Encodes a kernel structure whose fields are all 32 bits wide.
pub fn words(values: &[u32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_ne_bytes()).collect()
}
