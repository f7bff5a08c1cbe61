//! Decides how many instances a service needs. It does no I/O.

use std::time::{Duration, Instant};

use hotcell_api::{Scaling, ServiceMode};

/// The instances and the requests of a service without keys.
#[derive(Debug, Clone, Copy, Default)]
pub struct Census {
    /// The requests that wait, and those in flight on the instances that `open` counts.
    pub requests: u32,
    /// The instances that may get further requests, now or once their service has restarted.
    pub open: u32,
    /// Those of them that could answer now.
    pub ready: u32,
    pub starting: u32,
    /// The instances that only finish their requests, or are ending.
    pub closing: u32,
}

#[derive(Default)]
pub struct Scaler {
    /// When more than 0, more than 1, and so on instances were last needed.
    needed_at: Vec<Instant>,
}

pub fn concurrency(scaling: &Scaling) -> u32 {
    if scaling.mode == ServiceMode::Request { 1 } else { scaling.concurrency }
}

impl Scaler {
    /// Counts this many instances as needed at `now`.
    pub fn note_need(&mut self, count: u32, now: Instant) {
        let count = count as usize;
        self.needed_at.resize(self.needed_at.len().max(count), now);
        self.needed_at[..count].fill(now);
    }

    /// Returns how many instances to start, and how many open ones to close. `least` stands in for
    /// `scaling.min_instances`, which holds on only one host of a fleet.
    pub fn decide(
        &mut self,
        (scaling, least): (&Scaling, u32),
        census: Census,
        now: Instant,
    ) -> (u32, u32) {
        let Census { requests, open, ready, starting, closing } = census;
        let needed = requests.div_ceil(concurrency(scaling)).min(scaling.max_instances);
        self.note_need(needed, now);
        self.needed_at
            .retain(|at| now.duration_since(*at) < Duration::from_millis(scaling.idle_ms));
        let kept = (self.needed_at.len() as u32).clamp(least, scaling.max_instances);

        // A deploy must not wait for the old instances' last requests.
        let counted =
            open + starting + if scaling.mode == ServiceMode::Request { closing } else { 0 };
        let missing =
            needed.saturating_sub(ready).max(least.saturating_sub(open)).saturating_sub(starting);
        let room = scaling.max_instances.saturating_sub(counted);
        // An instance that stands in for one that restarts is not surplus.
        (missing.min(room), if ready < needed { 0 } else { open.saturating_sub(kept) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn instances_follow_the_requests_at_once_and_go_after_the_idle_time() {
        let scaling =
            Scaling { concurrency: 10, max_instances: 4, idle_ms: 5000, ..Scaling::default() };
        let (mut scaler, start) = (Scaler::default(), Instant::now());
        let mut at = |seconds, least, [requests, open, ready, starting, closing]: [u32; 5]| {
            let census = Census { requests, open, ready, starting, closing };
            scaler.decide((&scaling, least), census, start + Duration::from_secs(seconds))
        };
        assert_eq!(at(0, 0, [0, 0, 0, 0, 0]), (0, 0));
        assert_eq!(at(0, 0, [1, 0, 0, 0, 9]), (1, 0));
        assert_eq!(at(0, 0, [25, 0, 0, 1, 0]), (2, 0));
        assert_eq!(at(1, 0, [900, 3, 3, 0, 0]), (1, 0));
        assert_eq!(at(5, 0, [3, 4, 4, 0, 0]), (0, 0));
        assert_eq!(at(6, 0, [3, 4, 4, 0, 0]), (0, 3));
        assert_eq!(at(7, 0, [3, 1, 0, 0, 0]), (1, 0), "one stands in for one that restarts");
        assert_eq!(at(12, 2, [0, 1, 1, 0, 0]), (1, 0));
        assert_eq!(at(12, 0, [0, 2, 2, 0, 0]), (0, 2));
    }

    #[test]
    fn an_instance_for_one_request_counts_until_it_is_gone() {
        let scaling =
            Scaling { mode: ServiceMode::Request, max_instances: 4, ..Scaling::default() };
        let census = Census { requests: 9, starting: 1, closing: 2, ..Census::default() };
        assert_eq!(Scaler::default().decide((&scaling, 0), census, Instant::now()), (1, 0));
    }
}
