//! Turns denials into the tenant's events. The ledger has them all, but a guest must not flood the
//! events.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use hotcell_evidence::Denial;
use hotcell_records::Durability;
use hotcell_sync::lock;

use super::LedgerRecorder;

const WINDOW: Duration = Duration::from_mins(10);
const MOST_IN_WINDOW: usize = 20;

/// The denials that became events within the last [`WINDOW`], oldest first.
#[derive(Default)]
pub(super) struct Announced(VecDeque<(Instant, Denial)>);

impl Announced {
    fn admits(&mut self, now: Instant, denial: &Denial) -> bool {
        self.0.retain(|(at, _)| now.duration_since(*at) < WINDOW);
        let is_new = self
            .0
            .iter()
            .all(|(_, old)| (&old.subject, &old.rule) != (&denial.subject, &denial.rule));
        let is_admitted = is_new && self.0.len() < MOST_IN_WINDOW;
        self.0.extend(is_admitted.then(|| (now, denial.clone())));
        is_admitted
    }
}

impl LedgerRecorder {
    /// [`LedgerRecorder::stop`] waits for the write, so the event comes before that of the work's end.
    pub(super) fn announce(&self, denial: &Denial) {
        if !lock(&self.announced).admits(Instant::now(), denial) {
            return;
        }
        let (tenant, work, denial) = (self.tenant.clone(), self.id.clone(), denial.clone());
        self.background.spawn_blocking(move || {
            let records = tenant.records();
            match records
                .write_now(Durability::DaemonCrash, |it| it.note_denial(&tenant.id, &work, denial))
            {
                Ok(bytes) => tenant.count_bytes(bytes),
                Err(error) => tracing::error!(work, %error, "cannot record the event of a denial"),
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use hotcell_evidence::DenialKind;

    use super::*;

    #[test]
    fn repeats_and_floods_wait_for_the_next_window() {
        let (mut announced, start) = (Announced::default(), Instant::now());
        let denial =
            |number: usize| Denial::new(DenialKind::Path, number.to_string(), "rule", None);
        let admitted = (0..100).filter(|number| announced.admits(start, &denial(number / 2)));
        assert_eq!(admitted.collect::<Vec<_>>(), Vec::from_iter((0..40).step_by(2)));
        assert!(announced.admits(start + WINDOW, &denial(0)));
    }
}
