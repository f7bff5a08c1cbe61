//! The two ways to stop: drain and leave nothing, or leave every guest to the next daemon.

use std::sync::Arc;
use std::time::Duration;

use hotcell_api::Result;
use hotcell_guests::REQUEST_TIMEOUT;
use hotcell_sync::blocking;
use hotcell_tenant::Caller;
use tokio::time::{sleep, timeout};

use super::Daemon;

/// How long a handover waits for pooled VMs to be torn down. The next daemon removes the rest.
const POOL_TIMEOUT: Duration = Duration::from_secs(5);

impl Daemon {
    /// Starts to refuse new work. Work that still runs after `limit` is cut short and keeps its
    /// diff; queued work waits for the next daemon. A later call can shorten the wait.
    pub async fn begin_drain(self: &Arc<Self>, caller: &Caller, limit: Option<Duration>) {
        let limit = limit.unwrap_or(self.config.server.drain_timeout);
        let detail = format!("drain for up to {}", humantime::format_duration(limit));
        caller.audit_best_effort("daemon.stop", detail).await;
        self.lifecycle.draining.cancel();
        self.replication.announce_drain();
        let stopping = self.lifecycle.stopping.clone();
        tokio::spawn(async move {
            sleep(limit).await;
            stopping.cancel();
        });
    }

    /// Waits for a drain to begin and to end, and then removes every VM.
    pub async fn drained(&self) -> Result<()> {
        self.lifecycle.draining.cancelled().await;
        self.lifecycle.work.close();
        let overdue = async {
            self.lifecycle.stopping.cancelled().await;
            sleep(self.config.tasks.diff_timeout + REQUEST_TIMEOUT).await;
        };
        tokio::select! {
            () = self.lifecycle.work.wait() => {}
            () = overdue => tracing::error!("some work did not end, and is given up"),
        }
        self.lifecycle.halted.cancel();
        self.replication.leave().await;
        self.lifecycle.background.close();
        let close = || {
            let jails = self.runtime.jails.clone();
            blocking(move || Ok(jails.close()?))
        };
        if let Err(error) = close().await {
            tracing::warn!(%error, "cannot remove every VM at once");
        }
        self.lifecycle.background.wait().await;
        // Jails are closed again, since background work may have touched them meanwhile.
        close().await
    }

    /// Removes the pooled VMs. The caller must then exit without unwinding, because dropping a
    /// guest or a call would end work that the next daemon should take over.
    pub async fn hand_over(&self, caller: &Caller) {
        caller.audit_best_effort("daemon.stop", "hand over to the next daemon".into()).await;
        self.lifecycle.halted.cancel();
        self.pools.all().iter().for_each(|pool| pool.empty());
        self.lifecycle.background.close();
        let _ = timeout(POOL_TIMEOUT, self.lifecycle.background.wait()).await;
    }
}
