//! Drives the machine against a model of the disk and the guests, with a fault at any step.

use hotcell_api::Code;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Conclusion, Event, Obstacle, Resources, State};

struct Numbers;

impl Resources for Numbers {
    type Guest = usize;
    type Started = usize;
    type Diff = ();
    /// Whether it has a diff.
    type Result = bool;
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    None,
    /// The daemon dies before the step, or halfway through a launch.
    CrashBefore,
    CrashAfter,
    Error,
    Busy,
    Cancel,
    GuestDies,
    HostRestarts,
}

#[derive(Default)]
struct Guest {
    is_alive: bool,
    has_command: bool,
    has_drive: bool,
}

#[derive(Default)]
struct World {
    must_verify: bool,
    guests: Vec<Guest>,
    // The job and the record, which outlive the daemon.
    placement: Option<usize>,
    clean_room: Option<Option<()>>,
    waiting_result: Option<bool>,
    recorded: Option<bool>,
    runs: u32,
    /// The faults that may cost the diff.
    harm: u32,
}

impl World {
    /// A new daemon removes the guests that no job names.
    fn restart(&mut self) -> State<Numbers> {
        for (index, guest) in self.guests.iter_mut().enumerate() {
            if Some(index) != self.placement {
                *guest = Guest::default();
            }
        }
        match self.recorded {
            Some(result) => State::Finished(result, None),
            None => State::first(self.waiting_result, self.placement.is_some()),
        }
    }

    /// `None` if the daemon dies in the step.
    fn step(&mut self, state: &State<Numbers>, fault: Fault) -> Option<Event<Numbers>> {
        let error = || Code::Internal.because("injected");
        Some(match (state, fault) {
            (State::Launching, Fault::CrashBefore) => {
                self.place();
                return None;
            }
            (_, Fault::CrashBefore) => return None,
            (State::Queued | State::Launching, Fault::Cancel) => {
                self.harm += 1;
                Event::Cancelled
            }
            (State::Queued | State::Blocked(_), _) => Event::Done,
            (State::Concluding(conclusion), _) => {
                Event::Concluded(matches!(conclusion, Conclusion::Ran(_)))
            }
            (State::Deferred(result, _), _) => {
                (self.waiting_result, self.placement) = (Some(*result), None);
                Event::Done
            }
            (State::Recording(_), Fault::Busy | Fault::Error) => Event::Deferred(error()),
            (State::Recording(result), _) => {
                assert!(self.recorded.replace(*result).is_none(), "a second result");
                self.placement = None;
                Event::Done
            }
            (_, Fault::Error) => {
                self.harm += 1;
                Event::Failed(error())
            }
            (State::Adopting, _) => match (self.placement.unwrap(), self.clean_room) {
                (guest, _) if !self.guests[guest].has_drive => Event::Failed(error()),
                (guest, Some(diff)) => Event::AdoptedForCleanRoom(guest, diff),
                (guest, None) => Event::Adopted(guest),
            },
            // Of a dead guest nobody can tell, so it counts as started.
            (State::Reconnecting(guest), _) => match self.guests[*guest] {
                Guest { is_alive: true, has_command: false, .. } => Event::NeverStarted,
                _ => Event::Started(*guest),
            },
            (State::Unplacing, _) => {
                self.guests[self.placement.take().unwrap()] = Guest::default();
                Event::Done
            }
            (State::Launching, Fault::Busy) => Event::Blocked(Obstacle::FullDisk),
            (State::Launching, _) => {
                let guest = self.place();
                (self.guests[guest].has_command, self.runs) = (true, self.runs + 1);
                Event::Started(guest)
            }
            (State::Running(guest), _) => {
                let diff = self.guests[*guest].is_alive.then_some(());
                Event::Ended { guest: *guest, diff, must_verify: self.must_verify }
            }
            (State::EnteringCleanRoom(_, diff), _) => {
                self.clean_room = Some(*diff);
                Event::Done
            }
            (State::InCleanRoom(guest, _), _) => {
                assert!(self.clean_room.is_some(), "killed before the job says why");
                self.guests[*guest].is_alive = false;
                Event::Done
            }
            (State::Finished(..) | State::Left, _) => unreachable!(),
        })
    }

    fn place(&mut self) -> usize {
        assert_eq!(self.placement, None, "the job would lose a guest that may have the command");
        self.guests.push(Guest { is_alive: true, has_command: false, has_drive: true });
        *self.placement.insert(self.guests.len() - 1)
    }
}

fn fault() -> impl Strategy<Value = Fault> {
    use Fault::*;
    let faults = [CrashBefore, CrashAfter, Error, Busy, Cancel, GuestDies, HostRestarts];
    prop_oneof![Just(None), proptest::sample::select(faults.to_vec())]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_command_runs_at_most_once_and_one_result_stands(
        must_verify: bool,
        faults in proptest::collection::vec(fault(), 0..24),
    ) {
        let mut world = World { must_verify, ..World::default() };
        let mut state = world.restart();
        for fault in faults.into_iter().chain([Fault::None; 12]) {
            if matches!(state, State::Finished(..)) {
                break;
            }
            if matches!(fault, Fault::GuestDies | Fault::HostRestarts) {
                world.guests.iter_mut().for_each(|guest| guest.is_alive = false);
            }
            if fault == Fault::HostRestarts {
                world.guests.iter_mut().for_each(|guest| guest.has_drive = false);
                world.harm += 1;
                state = world.restart();
                continue;
            }
            state = match world.step(&state, fault) {
                Some(event) if fault != Fault::CrashAfter => state.next(event),
                _ => world.restart(),
            };
            prop_assert!(!matches!(state, State::Left), "a step gave an event that its state does not take");
        }
        let State::Finished(shown, None) = state else { return Err(TestCaseError::fail("the task never finished")) };
        prop_assert!(world.runs <= 1);
        prop_assert_eq!(world.recorded, Some(shown));
        prop_assert!(shown || world.harm > 0, "a crash of the daemon or the guest cost the diff");
        world.restart();
        prop_assert!(world.guests.iter().all(|guest| !guest.has_drive), "a guest is left");
    }
}
