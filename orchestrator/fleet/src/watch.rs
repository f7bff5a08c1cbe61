//! Follows a table's changes in order, and lets readers wait until it has caught up.

use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use async_nats::jetstream::consumer::DeliverPolicy;
use async_nats::jetstream::consumer::push::OrderedConfig;
use futures_util::StreamExt;
use tokio::sync::{Mutex, watch};
use tokio::time::{sleep, timeout};

use crate::nats::{OUTAGE_TIMEOUT, RETRY_PAUSE, unavailable};
use crate::{Entry, KvTable, Result};

const BATCH: usize = 256;
/// A watch that is behind and silent for this long has lost its server.
const STALL: Duration = Duration::from_millis(750);

pub struct Watch {
    pub table: KvTable,
    applied: watch::Sender<u64>,
    wanted: AtomicU64,
    /// When the leader was last asked for its revision, and its answer.
    asked: Mutex<Option<(Instant, Result<u64>)>>,
}

impl Watch {
    /// Creates a watch that starts after `revision`.
    pub fn new(table: KvTable, revision: u64) -> Self {
        let (wanted, asked) = Default::default();
        Self { table, applied: watch::Sender::new(revision), wanted, asked }
    }

    /// The revision of the last entry that was applied.
    pub fn applied(&self) -> u64 {
        *self.applied.borrow()
    }

    /// Waits until all that any host wrote before this call is applied. Concurrent callers share
    /// one request to NATS.
    pub async fn catch_up(&self) -> Result<()> {
        let called = Instant::now();
        let mut asked = self.asked.lock().await;
        let last = match asked.clone().filter(|(at, _)| *at >= called) {
            Some((_, answer)) => answer,
            None => asked.insert((Instant::now(), self.table.last_revision().await)).1.clone(),
        };
        drop(asked);
        self.reach(last?).await
    }

    pub async fn reach(&self, revision: u64) -> Result<()> {
        self.wanted.fetch_max(revision, Ordering::Relaxed);
        let mut applied = self.applied.subscribe();
        while *applied.borrow_and_update() < revision {
            let stalled = |_| unavailable("its changes do not arrive, or cannot be applied");
            timeout(OUTAGE_TIMEOUT, applied.changed()).await.map(drop).map_err(stalled)?;
        }
        Ok(())
    }

    /// Passes the table's changes to `apply` forever. Entries that `apply` fails on are delivered
    /// again.
    pub async fn follow<E: Display, F>(&self, apply: impl Fn(Vec<Entry>) -> F)
    where
        F: Future<Output = std::result::Result<(), E>>,
    {
        for failures in 0_u64.. {
            if let Err(error) = self.follow_until_lost(&apply).await
                && failures.is_multiple_of(100)
            {
                tracing::warn!(%error, "cannot follow the fleet's changes; trying on");
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn follow_until_lost<E: Display, F>(&self, apply: &impl Fn(Vec<Entry>) -> F) -> Result<()>
    where
        F: Future<Output = std::result::Result<(), E>>,
    {
        let start_sequence = *self.applied.borrow() + 1;
        let config = OrderedConfig {
            deliver_subject: self.table.nats.client.new_inbox(),
            deliver_policy: DeliverPolicy::ByStartSequence { start_sequence },
            ..OrderedConfig::default()
        };
        let consumer = self.table.stream.create_consumer(config).await.map_err(unavailable)?;
        let mut batches = consumer.messages().await.map_err(unavailable)?.ready_chunks(BATCH);
        loop {
            let was_behind = *self.applied.borrow() < self.wanted.load(Ordering::Relaxed);
            let batch = match timeout(STALL, batches.next()).await {
                Ok(batch) => batch.ok_or_else(|| unavailable("the watch has ended"))?,
                Err(_) if was_behind => return Err(unavailable("the watch has stalled")),
                Err(_) => continue,
            };
            let mut entries = Vec::new();
            for message in batch {
                let message = message.map_err(unavailable)?;
                let info = message.info().map_err(unavailable)?;
                let (headers, payload) = (message.headers.as_ref(), message.payload.clone());
                let (revision, time) = (info.stream_sequence, info.published.into());
                entries.push(self.table.entry(&message.subject, headers, payload, revision, time));
            }
            // The client library may deliver old entries again after it reconnects.
            entries.retain(|entry| entry.revision > *self.applied.borrow());
            if let Some(last) = entries.last().map(|entry| entry.revision) {
                apply(entries).await.map_err(unavailable)?;
                self.applied.send_replace(last);
            }
        }
    }
}
