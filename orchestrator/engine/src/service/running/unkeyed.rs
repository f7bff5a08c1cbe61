//! The modes `shared` and `request`, in which any instance can answer a request.

use std::sync::Arc;
use std::time::Instant;

use hotcell_api::{Code, Result, ServiceMode};
use hotcell_sync::lock;

use super::{Admitted, RETRY_PAUSE, RunningService, Slot, State, mode_has_changed};
use crate::service::scaler::{Census, concurrency};

impl State {
    fn is_open(&self, slot: &Slot) -> bool {
        !slot.is_closing
            && !slot.instance.is_ending()
            && slot.instance.about.key_hash.is_none()
            && !self.is_outdated(&slot.instance.about)
    }

    fn open_slots(&self) -> impl Iterator<Item = &Slot> {
        self.slots.values().filter(|slot| self.is_open(slot))
    }

    fn census(&self) -> Census {
        let mut census =
            Census { requests: self.waiting, starting: self.starting, ..Census::default() };
        for slot in self.open_slots() {
            census.requests += slot.in_flight;
            census.open += 1;
            census.ready += u32::from(slot.instance.is_ready());
        }
        Census { closing: self.slots.len() as u32 - census.open + self.ending, ..census }
    }
}

impl RunningService {
    pub(super) async fn admit_to_any(self: &Arc<Self>) -> Result<Admitted> {
        let at_once = {
            let mut state = lock(&self.state);
            (state.waiting == 0).then(|| self.take_any(&mut state)).flatten()
        };
        if let Some(admitted) = at_once {
            return admitted.awake().await;
        }
        let waiting = self.join_queue()?;
        self.scale(&mut lock(&self.state));
        let turn = self.queues.lock("").await;
        let admitted = self.until(|state| {
            if state.scaling().mode == ServiceMode::Key {
                return Some(Err(mode_has_changed()));
            } else if let Some(admitted) = self.take_any(state) {
                return Some(Ok(admitted));
            }
            self.scale(state);
            // While there are other instances, one may become free, or make room by ending.
            let Census { open, starting, closing, .. } = state.census();
            // The last failure may be older than the end of an instance, so that gets one more start.
            let makes_room =
                closing > 0 || state.last_ended_at.is_some_and(|at| at.elapsed() < 2 * RETRY_PAUSE);
            let is_hopeless =
                |code| open + starting == 0 && !(makes_room && code == Code::QuotaExceeded);
            state.recent_failure().filter(|error| is_hopeless(error.code)).cloned().map(Err)
        });
        let admitted = admitted.await;
        drop((waiting, turn));
        admitted?.awake().await
    }

    /// Takes the ready instance with the fewest requests, if it has room for one more.
    fn take_any(self: &Arc<Self>, state: &mut State) -> Option<Admitted> {
        let scaling = state.scaling();
        let has_room =
            |slot: &&Slot| slot.in_flight < concurrency(&scaling) && slot.instance.is_ready();
        let id = state
            .open_slots()
            .filter(has_room)
            .min_by_key(|slot| slot.in_flight)?
            .instance
            .id()
            .to_owned();
        let slot = state.slots.get_mut(&id)?;
        slot.is_closing = scaling.mode == ServiceMode::Request;
        let admitted = self.occupy(slot);
        if scaling.mode == ServiceMode::Shared {
            let requests: u32 = state.open_slots().map(|slot| slot.in_flight).sum();
            state.scaler.note_need(requests.div_ceil(scaling.concurrency), Instant::now());
        }
        Some(admitted)
    }

    pub(super) fn scale(self: &Arc<Self>, state: &mut State) {
        let scaling = state.scaling();
        if scaling.mode == ServiceMode::Key || state.is_removed {
            return;
        }
        let least =
            if scaling.min_instances > 0 && self.is_home() { scaling.min_instances } else { 0 };
        let census = state.census();
        let (missing, surplus) = state.scaler.decide((&scaling, least), census, Instant::now());
        for _ in 0..if state.recent_failure().is_some() { 0 } else { missing } {
            state.starting += 1;
            let service = self.clone();
            self.tenant.spawn(async move {
                let _ = service.start((None, None)).await;
                // The service may have been removed meanwhile, and is then tended no more.
                service.tend();
            });
        }
        if surplus > 0 {
            let mut open = Vec::from_iter(
                state
                    .open_slots()
                    .map(|it| (it.instance.is_ready(), it.in_flight, it.instance.id().to_owned())),
            );
            open.sort();
            for (.., id) in open.into_iter().take(surplus as usize) {
                state.slots.entry(id.clone()).and_modify(|slot| slot.is_closing = true);
                self.tend_slot(state, &id);
            }
        }
    }
}
