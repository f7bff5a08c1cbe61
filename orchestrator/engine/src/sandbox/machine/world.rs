//! A model of a host: its disk, its records, its store and its guests. It takes the steps that the
//! machine names, as the driver does on a real host.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use hotcell_api::Code;

use super::{Event, Resources, State};

pub struct Model;

impl Resources for Model {
    /// The name of a directory.
    type Checkpoint = usize;
    /// Its drive.
    type Guest = usize;
    /// The number of an object, which is pinned while this lives.
    type Diff = Rc<usize>;
    /// A sandbox is removed once nobody holds this.
    type Fork = Rc<usize>;
}

pub struct Directory {
    pub drive: usize,
    /// The writes that the drive had when the memory was saved.
    pub memory: Option<u32>,
    pub is_durable: bool,
    /// Commands have run on from this memory, so to resume it again would repeat their work.
    pub is_spent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Record {
    Running { drives: usize },
    Paused { checkpoint: usize },
    Ended { diff: Option<usize> },
}

#[derive(Clone, Copy)]
pub struct Guest {
    pub drive: usize,
    pub is_frozen: bool,
    /// It has writes in its memory that it has not been asked to flush.
    pub is_dirty: bool,
}

pub struct Sandbox {
    pub record: Record,
    pub directories: BTreeMap<usize, Directory>,
    /// Its named checkpoint, and the writes that were acknowledged before it.
    pub named: Option<(usize, u32)>,
    pub guest: Option<Guest>,
    pub acknowledged: u32,
    /// What `acknowledged` becomes once the new guest is recorded.
    rolls_back_to: Option<u32>,
    /// Its owner has removed it, or its lifetime has run out.
    pub may_lose_files: bool,
    /// Held by the run that forked it, and then by a client.
    pub owner: Weak<usize>,
}

#[derive(Default)]
pub struct World {
    /// The number of writes that each drive holds. Directories and guests link to these.
    pub drives: Vec<u32>,
    /// The writes that each exported workspace holds, and its pin.
    pub objects: BTreeMap<usize, (u32, Weak<usize>)>,
    pub sandboxes: Vec<Sandbox>,
    last_name: Cell<usize>,
}

impl Sandbox {
    pub fn paused(&self) -> Option<usize> {
        if let Record::Paused { checkpoint } = self.record { Some(checkpoint) } else { None }
    }

    /// The directory with its present files, unless it has ended.
    pub fn files(&self) -> Option<usize> {
        match self.record {
            Record::Running { drives: name } | Record::Paused { checkpoint: name } => Some(name),
            Record::Ended { .. } => None,
        }
    }

    pub fn sweep(&mut self) {
        let needed = [self.files(), self.named.map(|(name, _)| name)];
        self.directories.retain(|name, _| needed.contains(&Some(*name)));
        self.rolls_back_to = None;
    }

    pub fn freeze(&mut self, is_frozen: bool) {
        self.guest.iter_mut().for_each(|guest| guest.is_frozen = is_frozen);
    }
}

impl World {
    fn new_name(&self) -> usize {
        self.last_name.replace(self.last_name.get() + 1)
    }

    fn new_drive(&mut self, writes: u32) -> usize {
        self.drives.push(writes);
        self.drives.len() - 1
    }

    pub fn new_sandbox(&mut self, writes: u32) -> Rc<usize> {
        let (drive, name) = (self.new_drive(writes), self.new_name());
        let owner = Rc::new(self.sandboxes.len());
        let directory = Directory { drive, memory: None, is_durable: true, is_spent: false };
        self.sandboxes.push(Sandbox {
            record: Record::Running { drives: name },
            directories: [(name, directory)].into(),
            named: None,
            guest: Some(Guest { drive, is_frozen: false, is_dirty: false }),
            acknowledged: writes,
            rolls_back_to: None,
            may_lose_files: false,
            owner: Rc::downgrade(&owner),
        });
        owner
    }

    /// Removes the objects that no record names and nobody has pinned.
    pub fn collect_garbage(&mut self) {
        let is_named =
            |name| self.sandboxes.iter().any(|it| it.record == Record::Ended { diff: Some(name) });
        self.objects.retain(|name, (_, pin)| pin.strong_count() > 0 || is_named(*name));
    }

    fn new_directory(&mut self, id: usize, drive: usize, has_memory: bool) -> Event<Model> {
        let (name, memory) = (self.new_name(), has_memory.then(|| self.drives[drive]));
        let directory = Directory { drive, memory, is_durable: !has_memory, is_spent: false };
        self.sandboxes[id].directories.insert(name, directory);
        Event::Checkpoint(name)
    }

    fn export(&mut self, drive: usize) -> Event<Model> {
        let pin = Rc::new(self.new_name());
        self.objects.insert(*pin, (self.drives[drive], Rc::downgrade(&pin)));
        Event::Diff(pin, None)
    }

    /// The writes that a guest would start with. Its memory must be of the same moment.
    fn writes_in(&self, id: usize, name: usize) -> u32 {
        let Directory { drive, memory, .. } = self.sandboxes[id].directories[&name];
        assert!(memory.is_none_or(|writes| writes == self.drives[drive]), "stale memory");
        self.drives[drive]
    }

    /// Takes a step of the sandbox `id`. With `failure`, a step that can fail does.
    pub fn step(&mut self, id: usize, state: &State<Model>, failure: Option<Code>) -> Event<Model> {
        let sandbox = &mut self.sandboxes[id];
        let needs_guest = matches!(
            state,
            State::SavingMemory(_)
                | State::WindingDown(_)
                | State::Unfreezing(_)
                | State::Copying(_)
                | State::CheckingDiff
                | State::Exporting(_)
        );
        let failure = match state {
            // These only log their errors.
            State::Undoing(..) | State::KillingGuest(_) => None,
            State::Unfreezing(_) if failure.is_some() => Some(Code::GuestFailed),
            _ if needs_guest && sandbox.guest.is_none() => Some(Code::GuestFailed),
            _ => failure,
        };
        if matches!(state, State::SavingMemory(_)) {
            sandbox.freeze(true);
        }
        if matches!(state, State::WindingDown(_))
            || matches!(state, State::Exporting(end) if end.must_flush())
        {
            sandbox.guest.iter_mut().for_each(|guest| guest.is_dirty = false);
        }
        if let Some(code) = failure {
            sandbox.guest.take_if(|_| code == Code::GuestFailed);
            return Event::Failed(code.because("injected"));
        }
        let guest = sandbox.guest;
        let drive = || guest.unwrap().drive;
        match state {
            State::SavingMemory(_) => return self.new_directory(id, drive(), true),
            State::Syncing(name, _) | State::SyncingCopy(name) => {
                sandbox.directories.get_mut(name).unwrap().is_durable = true;
            }
            State::RecordingPause(name, _) | State::RecordingLoss(name, _) => {
                (sandbox.record, sandbox.guest) = (Record::Paused { checkpoint: *name }, None);
            }
            State::Undoing(..) => {
                sandbox.sweep();
                sandbox.freeze(false);
            }
            State::KillingGuest(_) => {
                assert!(!sandbox.guest.take().is_some_and(|it| it.is_dirty), "unflushed writes");
                return Event::Checkpoint(sandbox.files().unwrap());
            }
            State::Booting(name) | State::Restoring(name) | State::RollingBack(name) => {
                let is_spent = sandbox.directories[name].is_spent;
                assert!(
                    !(is_spent && matches!(state, State::Restoring(_))),
                    "a command runs twice"
                );
                if matches!(state, State::RollingBack(_)) {
                    sandbox.rolls_back_to = sandbox.named.map(|(_, writes)| writes);
                }
                return Event::Guest(self.new_drive(self.writes_in(id, *name)));
            }
            State::LinkingDrives(drive, _) => return self.new_directory(id, *drive, false),
            State::RecordingGuest { guest, drives, restored_from } => {
                sandbox.record = Record::Running { drives: *drives };
                sandbox.guest = Some(Guest {
                    drive: *guest,
                    is_frozen: restored_from.is_some(),
                    is_dirty: false,
                });
                sandbox.acknowledged = sandbox.rolls_back_to.take().unwrap_or(sandbox.acknowledged);
            }
            State::Unfreezing(name) => {
                sandbox.freeze(false);
                sandbox.directories.get_mut(name).unwrap().is_spent = true;
            }
            State::Copying(_) => {
                let copy = self.new_drive(self.drives[drive()]);
                return self.new_directory(id, copy, true);
            }
            State::RecordingCopy(name) => sandbox.named = Some((*name, sandbox.acknowledged)),
            State::Forking { source, .. } => {
                let acknowledged = sandbox.acknowledged;
                assert_eq!(self.writes_in(id, *source), acknowledged, "a fork lacks a write");
                return Event::Fork(self.new_sandbox(acknowledged));
            }
            State::Exporting(_) => return self.export(drive()),
            State::ExportingPause(name, _) => {
                let drive = sandbox.directories[name].drive;
                return self.export(drive);
            }
            State::RecordingEnd(_, diff) => {
                (sandbox.record, sandbox.named) =
                    (Record::Ended { diff: diff.as_deref().copied() }, None);
            }
            State::RemovingFiles => sandbox.directories.clear(),
            State::WindingDown(_) | State::CheckingDiff | State::ClosingLedger(..) => {}
            State::Sweeping(_) | State::Leaving(_) => unreachable!(),
        }
        Event::Done
    }

    /// Every acknowledged write is in a durable directory that the record names, or in the last
    /// diff, unless the sandbox was given up.
    pub fn assert_nothing_is_lost(&self) {
        for sandbox in &self.sandboxes {
            let present = sandbox.files().map(|name| (name, sandbox.acknowledged));
            for (name, writes) in present.into_iter().chain(sandbox.named) {
                let directory = sandbox.directories.get(&name).expect("the record names nothing");
                assert!(directory.is_durable, "the record names what a loss of power would take");
                assert_eq!(self.drives[directory.drive], writes, "a write is lost");
            }
            match sandbox.record {
                Record::Ended { diff: Some(name) } => {
                    let (writes, _) = self.objects.get(&name).expect("the last diff was collected");
                    assert_eq!(*writes, sandbox.acknowledged, "the last diff lacks a write");
                }
                Record::Ended { diff: None } => assert!(sandbox.may_lose_files, "files are lost"),
                _ => {}
            }
        }
    }
}
