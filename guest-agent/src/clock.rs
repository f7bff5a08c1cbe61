//! The clock for command timeouts. It stops from `Freeze` to `Thaw`, because the kernel's clock may
//! jump by the length of a pause.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

/// File times advance in steps of up to this length.
pub const CLOCK_TICK: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub struct Clock(watch::Sender<Reading>);

#[derive(Clone, Copy)]
struct Reading {
    before: Duration,
    running_since: Option<Instant>,
}

impl Reading {
    fn now(self) -> Duration {
        self.before + self.running_since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

impl Clock {
    pub fn start() -> Self {
        let running_since = Some(Instant::now());
        Self(watch::Sender::new(Reading { before: Duration::ZERO, running_since }))
    }

    pub fn stop(&self) {
        self.0.send_modify(|it| *it = Reading { before: it.now(), running_since: None });
    }

    pub fn resume(&self) {
        self.0.send_modify(|it| _ = it.running_since.get_or_insert_with(Instant::now));
    }

    pub async fn sleep(&self, length: Duration) {
        let mut readings = self.0.subscribe();
        let end = readings.borrow().now().saturating_add(length);
        while let Ok(reading) =
            readings.wait_for(|it| it.running_since.is_some()).await.map(|it| *it)
            && let Some(left) = end.checked_sub(reading.now())
        {
            sleep(left).await;
        }
    }
}
