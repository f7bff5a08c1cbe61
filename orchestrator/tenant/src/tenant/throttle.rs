//! A rate limiter (a leaky bucket) that allows a burst of one second's requests.

use std::time::Instant;

pub struct Throttle {
    /// Requests that have not drained yet.
    level: f64,
    at: Instant,
}

impl Throttle {
    pub fn new(now: Instant) -> Self {
        Self { level: 0.0, at: now }
    }

    pub fn allows(&mut self, now: Instant, per_second: u64) -> bool {
        let rate = per_second as f64;
        let drained = now.saturating_duration_since(self.at).as_secs_f64() * rate;
        (self.level, self.at) = ((self.level.min(rate) - drained).max(0.0), now);
        let allowed = self.level + 1.0 <= rate;
        self.level += f64::from(u8::from(allowed));
        allowed
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_burst_is_one_seconds_worth_and_refusals_cost_nothing() {
        let start = Instant::now();
        let mut throttle = Throttle::new(start);
        let mut allowed_at = |milliseconds| {
            let now = start + Duration::from_millis(milliseconds);
            (0..100).filter(|_| throttle.allows(now, 8)).count()
        };
        assert_eq!([0, 0, 250, 60_000].map(&mut allowed_at), [8, 0, 2, 8]);
    }
}
