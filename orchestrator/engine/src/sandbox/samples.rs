//! A sandbox's recent resource usage, as its guest reports it. The samples are kept only in memory.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use hotcell_api::Result;
use hotcell_guests::{GRACE, ask};
use hotcell_protocol::{Reply, Request, Usage};
use hotcell_sync::lock;
use hotcell_tenant::Tenant;
use tokio::time::{sleep, timeout};

use super::Sandboxes;
use super::live::LiveSandbox;

const PERIOD: Duration = Duration::from_secs(5);
/// A request takes a new sample if the last one is older than this.
const FRESH: Duration = Duration::from_secs(1);
const MAX_SAMPLES: usize = 720;

#[derive(Clone, Copy)]
pub struct Sample {
    pub at: SystemTime,
    /// The usage of all CPUs together since the previous sample.
    pub cpu_percent: f64,
    pub usage: Usage,
}

#[derive(Default)]
pub(super) struct Samples {
    /// The previous reading. The first reading is only a baseline, and yields no sample.
    last: Option<Usage>,
    kept: VecDeque<Sample>,
}

impl Samples {
    fn add(&mut self, usage: Usage) {
        let Some(last) = self.last.replace(usage) else { return };
        let all = usage.all_ticks.saturating_sub(last.all_ticks).max(1);
        let busy = usage.busy_ticks.saturating_sub(last.busy_ticks).min(all);
        let cpu_percent = 100.0 * busy as f64 / all as f64;
        self.kept.push_back(Sample { at: SystemTime::now(), cpu_percent, usage });
        self.kept.drain(..self.kept.len().saturating_sub(MAX_SAMPLES));
    }
}

impl Sandboxes {
    /// Returns the samples, oldest first. This neither resumes the sandbox nor keeps it awake.
    pub async fn samples(&self, tenant: &Tenant, id: &str) -> Result<Vec<Sample>> {
        let live = self.live_sandbox(tenant, id).await?;
        let newest = lock(&live.samples).kept.back().and_then(|sample| sample.at.elapsed().ok());
        if newest.is_none_or(|age| age > FRESH) {
            live.sample().await;
        }
        Ok(lock(&live.samples).kept.iter().copied().collect())
    }
}

impl LiveSandbox {
    pub(super) async fn sample_regularly(&self) -> Infallible {
        let mut record = self.record.subscribe();
        while lock(&self.job).e2b_options.is_sampled {
            let _ = record.wait_for(|record| record.paused_at.is_none()).await.map(drop);
            self.sample().await;
            sleep(PERIOD).await;
        }
        std::future::pending().await
    }

    /// Takes one sample, or none if the guest does not answer.
    async fn sample(&self) {
        if let Ok(link) = self.guest().map(|guest| guest.link().clone())
            && let Ok(Ok(Reply::Usage(usage))) = timeout(GRACE, ask(&link, Request::Usage)).await
        {
            lock(&self.samples).add(usage);
        }
    }
}
