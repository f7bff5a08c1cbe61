//! The two ways to stop: drain and leave nothing, or leave every guest to the next daemon.

use std::sync::Arc;
use std::time::Duration;

use hotcell_api::Result;
use hotcell_guests::REQUEST_TIMEOUT;
use hotcell_sync::blocking;
use hotcell_tenant::Caller;
use tokio::time::{sleep, timeout};

use super::Daemon;

/// What is not torn down by then is swept by the next daemon.
const POOL_TIMEOUT: Duration = Duration::from_secs(5);

impl Daemon {
    /// Refuses new work from now on. What still runs after `limit` is cut short, and keeps its
    /// diff; what is still queued then waits for the next daemon. Asking again can hasten that.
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
        // Again, for what the teardown was doing to its jails meanwhile.
        close().await
    }

    /// Removes the pooled VMs. The caller then exits without unwinding, as if it were killed: to
    /// drop a guest or a call would end what the next daemon is to take over.
    pub async fn hand_over(&self, caller: &Caller) {
        caller.audit_best_effort("daemon.stop", "hand over to the next daemon".into()).await;
        self.lifecycle.halted.cancel();
        self.pools.all().iter().for_each(|pool| pool.empty());
        self.lifecycle.background.close();
        let _ = timeout(POOL_TIMEOUT, self.lifecycle.background.wait()).await;
    }
}
