//! Drives the machine against a model of the disk and the guest. Requests come in any order, and
//! any step can fail, or be cut off by a crash of the daemon or a loss of power.

use std::collections::BTreeMap;

use hotcell_api::Code;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::{Event, OnFailure, Resources, State};

struct Numbers;

impl Resources for Numbers {
    type Checkpoint = usize;
    /// Its drive.
    type Guest = usize;
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Request {
    Write,
    Pause { keeps_memory: bool, keeps_less: bool },
    Resume { is_cold: bool },
    GuestDies,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    None,
    Error,
    GuestFails,
    Crash,
    PowerLoss,
}

struct Directory {
    drive: usize,
    /// The writes that the drive had when the memory was saved.
    memory: Option<u32>,
    is_durable: bool,
}

#[derive(Clone, Copy)]
enum Record {
    Running { drives: usize },
    Paused { checkpoint: usize },
}

struct World {
    /// The number of writes that each drive holds. Directories and guests link to these.
    drives: Vec<u32>,
    directories: BTreeMap<usize, Directory>,
    record: Record,
    /// The drive of the sandbox's guest, and whether that is frozen.
    guest: Option<(usize, bool)>,
    acknowledged: u32,
    last_name: usize,
}

impl World {
    fn new() -> Self {
        let directories = [(0, Directory { drive: 0, memory: None, is_durable: true })].into();
        let (record, guest) = (Record::Running { drives: 0 }, Some((0, false)));
        Self { drives: vec![0], directories, record, guest, acknowledged: 0, last_name: 0 }
    }

    fn named(&self) -> usize {
        let (Record::Running { drives: name } | Record::Paused { checkpoint: name }) = self.record;
        name
    }

    fn paused(&self) -> Option<usize> {
        matches!(self.record, Record::Paused { .. }).then(|| self.named())
    }

    fn add(&mut self, directory: Directory) -> Event<Numbers> {
        self.last_name += 1;
        self.directories.insert(self.last_name, directory);
        Event::Checkpoint(self.last_name)
    }

    fn sweep(&mut self) {
        let named = self.named();
        self.directories.retain(|name, _| *name == named);
    }

    fn step(&mut self, state: &State<Numbers>, fault: Fault) -> Event<Numbers> {
        if let (State::SavingMemory(_), Some((_, is_frozen))) = (state, &mut self.guest) {
            *is_frozen = true;
        }
        match (state, fault) {
            (State::Undoing(..), _) => {
                self.sweep();
                self.guest.iter_mut().for_each(|guest| guest.1 = false);
            }
            (_, Fault::Error) if !matches!(state, State::Unfreezing(_)) => {
                return Event::Failed(Code::HostDiskFull.because("injected"));
            }
            (_, Fault::Error | Fault::GuestFails) => {
                self.guest = None;
                return Event::Failed(Code::GuestFailed.because("injected"));
            }
            (State::SavingMemory(_), _) => {
                let drive = self.guest.unwrap().0;
                return self.add(Directory {
                    drive,
                    memory: Some(self.drives[drive]),
                    is_durable: false,
                });
            }
            (State::Syncing(name, _), _) => {
                self.directories.get_mut(name).unwrap().is_durable = true
            }
            (State::RecordingPause(name, _) | State::RecordingLoss(name, _), _) => {
                (self.record, self.guest) = (Record::Paused { checkpoint: *name }, None);
            }
            (State::WindingDown(_), _) => {}
            (State::KillingGuest(_), _) => {
                self.guest = None;
                return Event::Checkpoint(self.named());
            }
            (State::Booting(name) | State::Restoring(name), _) => {
                let Directory { drive, memory, .. } = self.directories[name];
                assert!(memory.is_none_or(|writes| writes == self.drives[drive]), "stale memory");
                self.drives.push(self.drives[drive]);
                return Event::Guest(self.drives.len() - 1);
            }
            (State::LinkingDrives(drive, _), _) => {
                return self.add(Directory { drive: *drive, memory: None, is_durable: true });
            }
            (State::RecordingGuest { guest, drives, restored_from }, _) => {
                self.record = Record::Running { drives: *drives };
                self.guest = Some((*guest, restored_from.is_some()));
            }
            (State::Unfreezing(_), _) => self.guest.as_mut().unwrap().1 = false,
            (State::Sweeping(_), _) => unreachable!(),
        }
        Event::Done
    }

    /// As the driver does, and as the next daemon does if this one is cut off.
    fn drive(&mut self, mut state: State<Numbers>, faults: &mut impl Iterator<Item = Fault>) {
        while !matches!(state, State::Sweeping(_)) {
            let fault = faults.next().unwrap_or(Fault::None);
            let event = self.step(&state, fault);
            if fault == Fault::PowerLoss {
                self.directories.retain(|_, directory| directory.is_durable);
                self.guest = None;
            }
            self.check_files();
            if matches!(fault, Fault::Crash | Fault::PowerLoss) {
                self.guest.iter_mut().for_each(|guest| guest.1 = false);
                break;
            }
            state = state.next(event);
        }
        self.sweep();
        if self.paused().is_none() && self.guest.is_none() {
            self.recover(faults);
        }
    }

    fn recover(&mut self, faults: &mut impl Iterator<Item = Fault>) {
        self.drive(State::recover(self.paused(), Code::GuestFailed.because("gone")), faults);
    }

    fn check_files(&self) {
        let directory = self.directories.get(&self.named()).expect("the record names nothing");
        assert!(directory.is_durable);
        assert_eq!(self.drives[directory.drive], self.acknowledged, "a write is lost");
    }

    fn serve(&mut self, request: Request, faults: &mut impl Iterator<Item = Fault>) {
        match (request, self.paused()) {
            (Request::Write, None) => {
                let (drive, is_frozen) = self.guest.unwrap();
                assert!(!is_frozen, "the guest was left frozen");
                self.drives[drive] += 1;
                self.acknowledged += 1;
            }
            (Request::Pause { keeps_memory, keeps_less }, None) => {
                let on_failure = if keeps_less { OnFailure::KeepLess } else { OnFailure::Report };
                self.drive(State::pause(keeps_memory, on_failure), faults);
            }
            (Request::Resume { is_cold }, Some(name)) => {
                let is_cold = is_cold || self.directories[&name].memory.is_none();
                self.drive(
                    if is_cold { State::Booting(name) } else { State::Restoring(name) },
                    faults,
                );
            }
            (Request::GuestDies, _) => {
                self.guest = None;
                self.recover(faults);
            }
            _ => {}
        }
    }
}

fn request() -> impl Strategy<Value = Request> {
    prop_oneof![
        3 => Just(Request::Write),
        3 => any::<(bool, bool)>().prop_map(|(keeps_memory, keeps_less)| Request::Pause { keeps_memory, keeps_less }),
        3 => any::<bool>().prop_map(|is_cold| Request::Resume { is_cold }),
        1 => Just(Request::GuestDies),
    ]
}

fn fault() -> impl Strategy<Value = Fault> {
    prop_oneof![
        3 => Just(Fault::None),
        1 => select(vec![Fault::Error, Fault::GuestFails, Fault::Crash, Fault::PowerLoss]),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 5_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_acknowledged_write_is_lost_and_nothing_is_left(
        requests in proptest::collection::vec(request(), 0..20),
        faults in proptest::collection::vec(fault(), 0..40),
    ) {
        let (mut world, mut faults) = (World::new(), faults.into_iter());
        for request in requests {
            world.serve(request, &mut faults);
            world.check_files();
            prop_assert_eq!(world.directories.len(), 1);
            prop_assert_eq!(world.guest.is_some(), world.paused().is_none());
        }
    }
}

#[test]
fn a_pause_that_must_happen_does_whichever_step_of_saving_fails() {
    for (step, fault) in (0..3).flat_map(|step| [(step, Fault::Error), (step, Fault::GuestFails)]) {
        let mut world = World::new();
        let mut faults = std::iter::repeat_n(Fault::None, step).chain([fault]);
        world.serve(Request::Pause { keeps_memory: true, keeps_less: true }, &mut faults);
        assert!(world.paused().is_some(), "{fault:?} at step {step}");
    }
}
