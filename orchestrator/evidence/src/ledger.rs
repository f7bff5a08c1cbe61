//! An append-only file of JSON lines, each of which holds the digest of the line before.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Denials, Event, Kind, PathClass, Sha256, Source, Unverified, digest};

const FORMAT: u32 = 1;
/// A bound for reading untrusted ledgers, which is far above the size of any real event.
const MAX_LINE_BYTES: u64 = 1 << 20;

/// What pins a whole ledger.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = LedgerHead)]
pub struct Head {
    /// The digest of its last line.
    pub head: String,
    pub events: u64,
    /// How many more a flood had.
    pub dropped: u64,
}

impl Head {
    fn for_empty_ledger(owner: &str) -> Self {
        Self { head: digest(owner.as_bytes()), events: 0, dropped: 0 }
    }

    fn advance(&mut self, line: &[u8], event: &Event) {
        let dropped = self.dropped.saturating_add(event.dropped.unwrap_or(0));
        *self = Self { head: digest(line), events: self.events + 1, dropped };
    }
}

/// The events of one class share a byte budget, so a flood in one class cannot hide another.
type Class = (Kind, Source, Option<PathClass>);

#[derive(Default)]
struct Budget {
    spent: u64,
    dropped: u64,
    /// How many of the dropped events the ledger has already counted in a `flood` event.
    reported: u64,
    /// The traffic of the dropped events that it has not counted yet.
    unreported: Traffic,
}

/// The bytes of connections that have closed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub sent: u64,
    pub received: u64,
}

impl Traffic {
    fn add(&mut self, event: &Event) {
        self.sent = self.sent.saturating_add(event.sent.unwrap_or(0));
        self.received = self.received.saturating_add(event.received.unwrap_or(0));
    }
}

pub struct Ledger {
    path: PathBuf,
    length: u64,
    /// Lines that have not been flushed yet, or that wait for room on the disk.
    unwritten: Vec<u8>,
    head: Head,
    /// Of the whole file.
    pub sha256: Sha256,
    class_bytes: u64,
    budgets: BTreeMap<Class, Budget>,
    /// The number of the current guest's last report. A guest may resend reports to a restarted
    /// daemon, which uses this to skip them.
    pub last_report: u64,
    pub has_seen_root: bool,
    pub denials: Denials,
    pub traffic: Traffic,
}

impl Ledger {
    /// Creates a ledger for the task or sandbox with the id `owner`. The first flush creates the
    /// file.
    pub fn new(path: PathBuf, owner: &str, class_bytes: u64) -> Self {
        let (unwritten, budgets, denials, traffic) = Default::default();
        Self {
            path,
            length: 0,
            unwritten,
            head: Head::for_empty_ledger(owner),
            sha256: Sha256::default(),
            class_bytes,
            budgets,
            last_report: 0,
            has_seen_root: false,
            denials,
            traffic,
        }
    }

    /// Continues from the existing file, dropping a last line that a crash left incomplete.
    pub fn resume(&mut self) -> io::Result<()> {
        for line in read(&self.path)? {
            let line = line?;
            let Ok(event) = serde_json::from_slice(&line) else { break };
            self.track(&event);
            self.count(&line, &event);
            self.length += line.len() as u64 + 1;
        }
        match OpenOptions::new().write(true).open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            file => file?.set_len(self.length),
        }
    }

    pub fn append(&mut self, event: Event) {
        self.track(&event);
        let class = class_of(&event);
        let budget = self.budgets.entry(class).or_default();
        if budget.spent < self.class_bytes {
            return self.write(event);
        }
        budget.dropped = budget.dropped.saturating_add(event.dropped.unwrap_or(1));
        budget.unreported.add(&event);
        // The count is written each time it doubles, so a crash loses at most half of it.
        if budget.dropped / 2 >= budget.reported.max(1) || budget.reported == 0 {
            self.record_dropped(class);
        }
    }

    /// Writes the pending lines and returns their size. After a failure they are still pending, so
    /// the call can be repeated.
    pub fn flush(&mut self) -> io::Result<u64> {
        if !self.unwritten.is_empty() {
            let file =
                OpenOptions::new().write(true).create(true).truncate(false).open(&self.path)?;
            file.write_all_at(&self.unwritten, self.length)?;
        }
        let gained = std::mem::take(&mut self.unwritten).len() as u64;
        self.length += gained;
        Ok(gained)
    }

    /// Records the remaining counts of dropped events, and returns the head.
    pub fn summarise(&mut self) -> Head {
        for class in self.budgets.keys().copied().collect::<Vec<_>>() {
            self.record_dropped(class);
        }
        self.head.clone()
    }

    fn record_dropped(&mut self, class @ (kind, source, path_class): Class) {
        let budget = self.budgets.entry(class).or_default();
        let unreported = budget.dropped - std::mem::replace(&mut budget.reported, budget.dropped);
        let Traffic { sent, received } = std::mem::take(&mut budget.unreported);
        let [sent, received] = [sent, received].map(|bytes| (bytes > 0).then_some(bytes));
        if unreported > 0 {
            self.write(Event {
                sent,
                received,
                class: path_class,
                dropped: Some(unreported),
                ..Event::new(kind, source, "flood")
            });
        }
    }

    fn write(&mut self, event: Event) {
        let event =
            Event { v: FORMAT, seq: self.head.events + 1, prev: self.head.head.clone(), ..event };
        let line = serde_json::to_vec(&event).expect("an event is plain data");
        self.count(&line, &event);
        self.unwritten.extend(line);
        self.unwritten.push(b'\n');
    }

    fn track(&mut self, event: &Event) {
        event.denial.iter().for_each(|denial| self.denials.add(denial));
        self.traffic.add(event);
        self.has_seen_root |= event.uid == Some(0);
        // The host records drive mounts only for a new guest, whose reports are numbered from 1
        // again.
        let is_new_guest = (event.kind, event.source) == (Kind::Mount, Source::Host);
        self.last_report = event.report.unwrap_or(if is_new_guest { 0 } else { self.last_report });
    }

    fn count(&mut self, line: &[u8], event: &Event) {
        self.head.advance(line, event);
        self.sha256.update(line).update(b"\n");
        self.budgets.entry(class_of(event)).or_default().spent += line.len() as u64;
    }
}

fn class_of(event: &Event) -> Class {
    (event.kind, event.source, event.class)
}

/// Reads the complete lines of a ledger, which may still be growing or may not exist yet.
pub fn read(path: &Path) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>> + use<>> {
    let file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        file => Some(file?),
    };
    let mut lines = file.into_iter().flat_map(lines);
    Ok(std::iter::from_fn(move || match lines.next()? {
        Ok(mut line) => line.pop_if(|last| *last == b'\n').map(|_| Ok(line)),
        failed => Some(failed),
    }))
}

/// Splits `source` into lines, keeping their newlines.
fn lines(source: impl Read) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let mut source = BufReader::new(source);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        let length = (&mut source).take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
        length.map(|length| (length > 0).then_some(line)).transpose()
    })
}

/// Checks the hash chain and returns its head. Lines that were cut off the end show only when the
/// head is compared with a receipt.
pub fn verify(source: impl Read, owner: &str) -> Result<Head, Unverified> {
    let mut head = Head::for_empty_ledger(owner);
    for line in lines(source) {
        let broken = |what: &dyn std::fmt::Display| {
            Unverified(format!("line {} of the ledger {what}", head.events + 1))
        };
        let line = line.map_err(|error| broken(&format_args!("cannot be read: {error}")))?;
        let line = line.strip_suffix(b"\n").unwrap_or(&line);
        let event: Event = serde_json::from_slice(line).map_err(|_| broken(&"is no event"))?;
        if event.prev != head.head {
            return Err(broken(&"does not follow from what is before it"));
        }
        head.advance(line, &event);
    }
    Ok(head)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(number: u64, kind: Kind) -> Event {
        Event { report: Some(number), ..Event::new(kind, Source::Guest, "test") }
    }

    #[test]
    fn any_change_breaks_the_chain_or_moves_its_head() {
        let dir = tempfile::tempdir().unwrap();
        let mut ledger = Ledger::new(dir.path().join("ledger"), "t1", 1 << 20);
        (1..=3).for_each(|number| ledger.append(report(number, Kind::Read)));
        let head = ledger.summarise();
        ledger.flush().unwrap();
        let bytes = std::fs::read(&ledger.path).unwrap();
        assert_eq!(verify(bytes.as_slice(), "t1").as_ref(), Ok(&head));
        assert!(verify(bytes.as_slice(), "t2").is_err());
        for place in 0..bytes.len() - 1 {
            let mut changed = bytes.clone();
            changed[place] ^= 1;
            assert_ne!(verify(changed.as_slice(), "t1").as_ref(), Ok(&head));
            assert_ne!(verify(&bytes[..place], "t1").as_ref(), Ok(&head));
        }
    }

    #[test]
    fn it_goes_on_after_a_torn_line_and_knows_the_last_report() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("ledger");
        let mut ledger = Ledger::new(path.clone(), "t1", 1 << 20);
        (1..=3).for_each(|number| ledger.append(report(number, Kind::Read)));
        let length = ledger.flush().unwrap();
        File::options().write(true).open(&path).unwrap().set_len(length - 1).unwrap();

        let mut ledger = Ledger::new(path.clone(), "t1", 1 << 20);
        ledger.resume().unwrap();
        (ledger.last_report + 1..=4).for_each(|number| ledger.append(report(number, Kind::Read)));
        ledger.append(Event::new(Kind::Mount, Source::Host, "attach"));
        assert_eq!(ledger.last_report, 0);
        ledger.append(report(1, Kind::Read));
        ledger.flush().unwrap();
        let number = |line: io::Result<Vec<u8>>| {
            serde_json::from_slice::<Event>(&line.unwrap()).unwrap().report
        };
        assert_eq!(read(&path).unwrap().filter_map(number).collect::<Vec<_>>(), [1, 2, 3, 4, 1]);
        let whole = Sha256::default().update(&std::fs::read(&path).unwrap()).digest();
        assert_eq!(ledger.sha256.digest(), whole);
        assert_eq!(verify(File::open(path).unwrap(), "t1"), Ok(ledger.summarise()));
    }

    #[test]
    fn a_flood_hides_no_traffic_from_a_later_daemon() {
        let dir = tempfile::tempdir().unwrap();
        let open = || Ledger::new(dir.path().join("ledger"), "t1", 1);
        let (mut ledger, mut later) = (open(), open());
        let close = Event::new(Kind::Network, Source::Host, "close");
        (0..100).for_each(|_| {
            ledger.append(Event { sent: Some(2), received: Some(3), ..close.clone() })
        });
        ledger.summarise();
        ledger.flush().unwrap();
        later.resume().unwrap();
        assert_eq!([ledger.traffic, later.traffic], [Traffic { sent: 200, received: 300 }; 2]);
    }

    #[test]
    fn a_flood_is_counted_exactly_and_hides_no_other_class() {
        let dir = tempfile::tempdir().unwrap();
        let mut ledger = Ledger::new(dir.path().join("ledger"), "t1", 1);
        (1..=10_000).for_each(|number| ledger.append(report(number, Kind::Write)));
        ledger.append(Event { class: Some(PathClass::Credential), ..report(10_001, Kind::Write) });
        let head = ledger.summarise();
        assert_eq!(head.dropped, 9_999);
        assert!(
            head.events < 20 && String::from_utf8_lossy(&ledger.unwritten).contains("credential")
        );
    }
}
