//! Reads the kernel's audit log for execs, connections, mount calls and denied paths. The log has the
//! arguments that the kernel really used, whereas a process can change them after a seccomp
//! notification.

use std::io;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::netlink::AUDIT;

use crate::netlink::{Socket, words};

pub const STATUS: u16 = 1000;
const SET: u16 = 1001;
const MARKER: u16 = 1005;
const ADD_RULE: u16 = 1011;
const MARKER_TIMEOUT: Duration = Duration::from_secs(2);
/// A batch with this many records may have overflowed, so the kernel is asked for its lost count.
const OVERFLOW_THRESHOLD: usize = 1000;

/// One condition of an audit rule: a field, a comparison and a value.
type Condition = [u32; 3];
const EQUAL: u32 = 0x4000_0000;
const NOT_THE_AGENT: Condition = [0, 0x3000_0000, 1];
const X86_64: Condition = [11, EQUAL, 0xc000_003e];
const I386: Condition = [11, EQUAL, 0x4000_0003];
const SUCCEEDED: Condition = [104, EQUAL, 1];
/// The third argument of `connect` is the size of an IPv4 address.
const TO_IPV4: Condition = [202, EQUAL, 16];

/// The mount system calls, each with its name and its numbers on x86-64 and on i386.
pub const MOUNT_CALLS: [(&str, u32, u32); 7] = [
    ("mount", 165, 21),
    ("umount", 166, 52),
    ("umount", 166, 22),
    ("pivot_root", 155, 217),
    ("move_mount", 429, 429),
    ("fsopen", 430, 430),
    ("mount_setattr", 442, 442),
];
/// The x86-64 system calls that open, create, link, rename or remove a path.
const PATH_CALLS: [u32; 17] =
    [2, 76, 82, 83, 84, 85, 86, 87, 88, 257, 258, 263, 264, 265, 266, 316, 437];

pub struct Audit {
    pub events: Socket,
    /// A separate socket for requests, so that their replies do not mix with the events.
    control: Socket,
}

impl Audit {
    pub fn open() -> io::Result<Self> {
        let audit =
            Self { events: Socket::open(Some(AUDIT), 0)?, control: Socket::open(Some(AUDIT), 0)? };
        super::enlarge_receive_buffer(&audit.events)?;
        // These settings make failures silent, send records to this socket, queue up to 8,192 of
        // them, and never make a process wait for the queue.
        audit.events.request(SET, 0, &words(&[0x36, 0, 0, 1, 0, 8192, 0, 0, 0, 0]))?;
        audit.add_rule("exec", &[59, 322], &[X86_64, SUCCEEDED])?;
        audit.add_rule("exec", &[11, 358], &[I386, SUCCEEDED])?;
        audit.add_rule("mount", &MOUNT_CALLS.map(|call| call.1), &[X86_64, NOT_THE_AGENT])?;
        audit.add_rule("mount", &MOUNT_CALLS.map(|call| call.2), &[I386])?;
        audit.add_rule("connect", &[42], &[TO_IPV4, X86_64, NOT_THE_AGENT])?;
        for errno in [libc::EACCES, libc::EROFS] {
            let failed_with = [103, EQUAL, (-errno).cast_unsigned()];
            audit.add_rule("refused", &PATH_CALLS, &[failed_with, X86_64, NOT_THE_AGENT])?;
        }
        // The kernel can audit only processes that started after auditing was first enabled.
        audit.enable(true).and_then(|()| audit.enable(false)).map(|()| audit)
    }

    pub fn enable(&self, is_on: bool) -> io::Result<()> {
        self.control.request(SET, 0, &words(&[1, is_on.into()]))
    }

    /// Passes every pending record to `take`. A kernel thread delivers records asynchronously, so
    /// while auditing is on, this sends a marker through the same queue and reads up to it.
    pub fn drain(&self, is_on: bool, mut take: impl FnMut(u16, &[u8])) {
        let mut awaits_marker = is_on && self.control.send(MARKER, 0, b"marker\0").is_ok();
        let (deadline, mut buffer, mut count) = (Instant::now() + MARKER_TIMEOUT, [0; 9 << 10], 0);
        while Instant::now() < deadline {
            match self.events.receive(&mut buffer) {
                // If this is a late marker of an earlier batch, the loop still reads on until the
                // socket is empty.
                Ok(Some((MARKER, _))) => awaits_marker = false,
                Ok(Some((kind, text))) => {
                    count += 1;
                    take(kind, text);
                }
                Ok(None) if !awaits_marker => break,
                Ok(None) => {
                    let pause = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
                    let _ = poll(&mut [PollFd::new(&self.events, PollFlags::IN)], Some(&pause));
                }
                Err(_) => count = OVERFLOW_THRESHOLD,
            }
        }
        if count >= OVERFLOW_THRESHOLD {
            let _ = self.events.send(STATUS, 0, &[]);
        }
    }

    /// Adds a rule that logs `calls` on exit under `key`. The layout is `struct audit_rule_data`.
    fn add_rule(&self, key: &str, calls: &[u32], conditions: &[Condition]) -> io::Result<()> {
        let conditions = [conditions, &[[210, EQUAL, key.len() as u32]]].concat();
        let [mut mask, mut fields, mut values, mut comparisons] = [[0; 64]; 4];
        calls.iter().for_each(|call| mask[*call as usize / 32] |= 1 << (call % 32));
        for (index, condition) in conditions.iter().enumerate() {
            [fields[index], comparisons[index], values[index]] = *condition;
        }
        let rule = [
            &[4, 2, conditions.len() as u32][..],
            &mask,
            &fields,
            &values,
            &comparisons,
            &[key.len() as u32],
        ];
        self.control.request(ADD_RULE, 0, &[&words(&rule.concat()), key.as_bytes()].concat())
    }
}
