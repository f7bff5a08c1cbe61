//! How many warm VMs to keep. A quarter of the target is a reserve for bursts. Each claim that
//! reaches into it raises the target, and VMs that nobody needed for a whole period lower it again.

use std::time::Duration;

pub struct Target {
    pub least: usize,
    pub most: usize,
    pub now: usize,
    pub period: Duration,
    /// The fewest VMs that a claim has left in this period, besides the reserve.
    low_water: usize,
}

impl Target {
    pub fn new(least: usize, most: usize, period: Duration) -> Self {
        Self { least, most, now: least, period, low_water: usize::MAX }
    }

    /// Records a claim that found `ready` warm VMs.
    pub fn note_claim(&mut self, ready: usize) {
        let above_reserve = ready.saturating_sub(self.now / 4);
        self.low_water = self.low_water.min(above_reserve.saturating_sub(1));
        if above_reserve == 0 {
            self.now = (self.now + 1).min(self.most);
        }
    }

    pub fn end_period(&mut self) {
        let unneeded = std::mem::replace(&mut self.low_water, usize::MAX);
        self.now = self.now.saturating_sub(unneeded).max(self.least);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_demand_between_its_bounds() {
        let mut target = Target::new(1, 6, Duration::ZERO);
        let mut after = |claims: &[usize]| {
            claims.iter().for_each(|&ready| target.note_claim(ready));
            target.end_period();
            target.now
        };
        assert_eq!(after(&[1, 0, 0]), 3);
        assert_eq!(after(&[3, 2, 1]), 3);
        assert_eq!(after(&[0; 20]), 6);
        assert_eq!(after(&[6, 5, 6, 4]), 4);
        assert_eq!(after(&[4, 3, 2, 1]), 5);
        assert_eq!(after(&[]), 1);
    }
}
