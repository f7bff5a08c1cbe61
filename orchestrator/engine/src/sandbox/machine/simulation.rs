//! Drives the machine against the model of a host. Requests come in any order. Any step can fail,
//! be cut off by a crash or a loss of power, or race with a removal, an expiry or a collection.

use std::rc::Rc;

use hotcell_api::{Code, EndReason};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::world::{Model, Record, World};
use super::{End, Event, LastDiff, OnFailure, Purpose, State};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Request {
    Write,
    Pause {
        keeps_memory: bool,
        keeps_less: bool,
    },
    Resume {
        is_cold: bool,
    },
    Copy(Purpose),
    RollBack,
    Stop,
    /// It happens while no run of the machine is under way.
    Alone(Incident),
}

/// What happens during one step.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Incident {
    Nothing,
    StepFails(Code),
    GuestDies,
    Crash,
    PowerLoss,
    Removal,
    Expiry,
    Collection,
}

struct Daemon {
    world: World,
    incidents: std::vec::IntoIter<Incident>,
    /// The sandboxes that a client has been told of.
    known: Vec<Rc<usize>>,
    /// The ends that wait for the present run of the machine.
    ends: Vec<(usize, End)>,
}

impl Daemon {
    fn new(incidents: Vec<Incident>) -> Self {
        let mut world = World::default();
        let known = vec![world.new_sandbox(0)];
        Self { world, incidents: incidents.into_iter(), known, ends: Vec::new() }
    }

    fn give_up(&mut self, id: usize, reason: EndReason, last_diff: LastDiff) {
        self.world.sandboxes[id].may_lose_files = true;
        self.ends.push((id, End::new(reason, None, last_diff)));
    }

    fn happen(&mut self, id: usize, incident: Incident) {
        match incident {
            Incident::GuestDies => self.world.sandboxes[id].guest = None,
            Incident::Removal => {
                self.world.sandboxes[id].guest = None;
                self.give_up(id, EndReason::Stopped, LastDiff::Unwanted);
            }
            Incident::Expiry => self.give_up(id, EndReason::Expired, LastDiff::IfPossible),
            Incident::Collection => self.world.collect_garbage(),
            Incident::Crash | Incident::PowerLoss => self.restart(incident == Incident::PowerLoss),
            Incident::Nothing | Incident::StepFails(_) => {}
        }
        self.world.assert_nothing_is_lost();
    }

    /// Does what the next daemon does as it takes over.
    fn restart(&mut self, is_after_power_loss: bool) {
        self.ends.clear();
        for sandbox in &mut self.world.sandboxes {
            sandbox.directories.retain(|_, it| it.is_durable || !is_after_power_loss);
            let is_running = matches!(sandbox.record, Record::Running { .. });
            sandbox.guest.take_if(|_| is_after_power_loss || !is_running);
            sandbox.freeze(false);
            sandbox.sweep();
        }
    }

    /// Runs the machine, and returns whether the client is told of success.
    fn drive(&mut self, id: usize, mut state: State<Model>) -> bool {
        loop {
            match state {
                State::Sweeping(outcome) => {
                    self.world.sandboxes[id].sweep();
                    return outcome.map(|forks| self.known.extend(forks)).is_ok();
                }
                // What this daemon lets go of is the next one's.
                State::Leaving(outcome) => {
                    self.world.sandboxes[id].guest = None;
                    self.world.sandboxes[id].sweep();
                    return outcome.is_ok();
                }
                _ => {}
            }
            let incident = self.incidents.next().unwrap_or(Incident::Nothing);
            let failure = if let Incident::StepFails(code) = incident { Some(code) } else { None };
            let event = self.world.step(id, &state, failure);
            state = state.next(event);
            self.happen(id, incident);
            if matches!(incident, Incident::Crash | Incident::PowerLoss) {
                return false;
            }
        }
    }

    /// Does what each sandbox's own task does between requests, until none has anything to do.
    fn catch_up(&mut self) {
        loop {
            let sandboxes = &self.world.sandboxes;
            let has_lost_its_guest = sandboxes
                .iter()
                .position(|it| it.guest.is_none() && matches!(it.record, Record::Running { .. }));
            let is_unclaimed = sandboxes
                .iter()
                .position(|it| it.owner.strong_count() == 0 && it.files().is_some());
            if let Some((id, end)) = self.ends.pop() {
                if sandboxes[id].files().is_some() {
                    self.drive(id, State::end(sandboxes[id].paused(), end));
                }
            } else if let Some(id) = is_unclaimed {
                self.happen(id, Incident::Removal);
            } else if let Some(id) = has_lost_its_guest {
                self.drive(id, State::recover(None, Code::GuestFailed.because("gone")));
            } else {
                return;
            }
        }
    }

    fn serve(&mut self, id: usize, request: Request) {
        let sandbox = &mut self.world.sandboxes[id];
        let (paused, known) = (sandbox.paused(), self.known.len());
        let first = match (request, sandbox.record) {
            (Request::Alone(incident), _) => return self.happen(id, incident),
            (_, Record::Ended { .. }) => return,
            (Request::Write, Record::Running { .. }) => {
                let guest = sandbox.guest.as_mut().unwrap();
                assert!(!guest.is_frozen, "the guest was left frozen");
                self.world.drives[guest.drive] += 1;
                guest.is_dirty = true;
                sandbox.acknowledged += 1;
                return;
            }
            (Request::Pause { keeps_memory, keeps_less }, Record::Running { .. }) => State::pause(
                keeps_memory,
                if keeps_less { OnFailure::KeepLess } else { OnFailure::Report },
            ),
            (Request::Resume { is_cold }, Record::Paused { checkpoint }) => {
                match is_cold || sandbox.directories[&checkpoint].memory.is_none() {
                    true => State::Booting(checkpoint),
                    false => State::Restoring(checkpoint),
                }
            }
            (Request::Copy(purpose), _) => State::copy(paused, purpose),
            (Request::RollBack, _) => match sandbox.named {
                Some((name, _)) => State::RollingBack(name),
                None => return,
            },
            (Request::Stop, _) => {
                State::end(paused, End::new(EndReason::Stopped, None, LastDiff::Required))
            }
            _ => return,
        };
        let has_succeeded = self.drive(id, first);
        if let Request::Copy(Purpose::Forks(wanted)) = request {
            assert_eq!(self.known.len() - known, if has_succeeded { wanted } else { 0 });
        }
    }

    fn assert_nothing_is_left(&mut self) {
        self.world.collect_garbage();
        let mut diffs = 0;
        for sandbox in &self.world.sandboxes {
            let is_needed = |name: &usize| {
                sandbox.files() == Some(*name) || sandbox.named.is_some_and(|it| it.0 == *name)
            };
            assert!(sandbox.directories.keys().all(is_needed), "a directory is left");
            assert_eq!(sandbox.guest.is_some(), matches!(sandbox.record, Record::Running { .. }));
            diffs += usize::from(matches!(sandbox.record, Record::Ended { diff: Some(_) }));
        }
        assert_eq!(self.world.objects.len(), diffs, "an object is left");
    }
}

fn incident() -> impl Strategy<Value = Incident> {
    let codes = vec![Code::HostDiskFull, Code::GuestFailed, Code::LimitExceeded];
    prop_oneof![
        20 => Just(Incident::Nothing),
        5 => select(codes).prop_map(Incident::StepFails),
        4 => select(vec![Incident::GuestDies, Incident::Crash, Incident::PowerLoss]),
        4 => Just(Incident::Collection),
        1 => select(vec![Incident::Removal, Incident::Expiry]),
    ]
}

fn request() -> impl Strategy<Value = Request> {
    prop_oneof![
        4 => Just(Request::Write),
        3 => any::<(bool, bool)>().prop_map(|(keeps_memory, keeps_less)| Request::Pause { keeps_memory, keeps_less }),
        3 => any::<bool>().prop_map(|is_cold| Request::Resume { is_cold }),
        2 => select(vec![Purpose::Keep, Purpose::Forks(1), Purpose::Forks(3)]).prop_map(Request::Copy),
        1 => Just(Request::RollBack),
        1 => Just(Request::Stop),
        2 => incident().prop_map(Request::Alone),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_acknowledged_write_is_lost_no_command_runs_twice_and_nothing_is_left(
        requests in vec((any::<Index>(), request()), 0..24),
        incidents in vec(incident(), 0..60),
    ) {
        let mut daemon = Daemon::new(incidents);
        for (index, request) in requests {
            daemon.serve(**index.get(&daemon.known), request);
            daemon.catch_up();
            daemon.world.assert_nothing_is_lost();
            daemon.assert_nothing_is_left();
        }
    }
}

#[test]
fn a_pause_that_must_happen_does_whichever_step_of_saving_fails() {
    for (step, code) in (0..3).flat_map(|it| [(it, Code::HostDiskFull), (it, Code::GuestFailed)]) {
        let incidents = [vec![Incident::Nothing; step], vec![Incident::StepFails(code)]];
        let mut daemon = Daemon::new(incidents.concat());
        daemon.serve(0, Request::Pause { keeps_memory: true, keeps_less: true });
        assert!(daemon.world.sandboxes[0].paused().is_some(), "{code:?} at step {step}");
    }
}

#[test]
fn a_stop_whose_export_fails_leaves_a_pause_that_can_be_stopped() {
    let mut daemon = Daemon::new(vec![Incident::Nothing, Incident::StepFails(Code::HostDiskFull)]);
    daemon.serve(0, Request::Stop);
    assert!(daemon.world.sandboxes[0].paused().is_some());
    daemon.serve(0, Request::Stop);
    assert!(matches!(daemon.world.sandboxes[0].record, Record::Ended { diff: Some(_) }));
}

#[test]
fn a_sandbox_whose_files_are_on_a_lost_host_ends_with_that_error() {
    let failed = |code: Code| Event::Failed(code.because("injected"));
    let lost = State::<Model>::recover(None, Code::HostLost.because("gone"));
    let state = lost.next(failed(Code::Conflict)).next(failed(Code::Conflict)).next(Event::Done);
    let State::RecordingEnd(end, None) = state else { panic!("it does not end") };
    assert_eq!((end.reason, end.error.unwrap().code), (EndReason::Failed, Code::HostLost));
}
