//! Reads a container's changes and limit hits directly on the host. For a VM, the agent reports
//! them.

use std::io::{BufReader, BufWriter, pipe};
use std::sync::atomic::Ordering;
use std::time::Instant;

use hotcell_api::Result;
use hotcell_protocol::{ExportPart, Reply, Request};
use hotcell_runtime::{Container, ExportError, renewal};
use hotcell_store::Digest;
use hotcell_sync::blocking;

use super::Guest;
use crate::agent::{ask, expect_done};
use crate::export::{Exported, Importer, refused};

impl Guest {
    /// Adds the limits that a container has hit to an exit reply. The host enforces them, so the
    /// agent cannot know.
    pub fn add_limit_hits(&self, mut reply: Reply) -> Reply {
        if let (Reply::Exited(exit), Some(container)) = (&mut reply, self.vm.container()) {
            let refusals = container.new_limit_hits();
            exit.out_of_memory |= refusals.out_of_memory_kills > 0;
            exit.hit_process_limit |= refusals.forks > 0;
        }
        reply
    }

    /// Returns false if a container has left the cache unchanged. For a VM it returns true, since
    /// the agent checks that when it exports the cache.
    pub(super) async fn may_have_changed_cache(&self, index: u8) -> bool {
        let Some(drives_on_host) = self.vm.container().map(Container::drives_on_host) else {
            return true;
        };
        blocking(move || Ok(drives_on_host.has_changed_cache(index)?)).await.unwrap_or(true)
    }

    /// Awaits an export of a running container. The agent is frozen first, so that no file is
    /// caught in the middle of a change.
    pub(super) async fn with_agent_frozen<T>(
        &self,
        export: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        expect_done(ask(self.link(), Request::Freeze).await?)?;
        let exported = export.await;
        expect_done(ask(self.link(), Request::Thaw(renewal(false)?)).await?).and(exported)
    }

    pub(super) async fn finish_container(&self, sync: bool, base: Digest) -> Result<Exported> {
        let finish = self.link().call(Request::Finish { sync });
        self.within_diff_timeout(self.link(), async { expect_done(finish.reply().await?) }).await?;
        self.recorder.await_last_report().await;
        self.export_last(base).await
    }

    pub(super) async fn export_last(&self, base: Digest) -> Result<Exported> {
        let (exported, noted) =
            tokio::join!(self.export_from(self.link(), base, None), self.note_root_changes());
        exported.and_then(|exported| noted.map(|()| exported))
    }

    /// Records the changes to a container's root filesystem in the ledger. Only the first call has
    /// an effect.
    pub async fn note_root_changes(&self) -> Result<()> {
        let container =
            self.vm.container().filter(|_| !self.has_noted_root.swap(true, Ordering::Relaxed));
        let (Some(drives_on_host), recorder) =
            (container.map(Container::drives_on_host), self.recorder.clone())
        else {
            return Ok(());
        };
        blocking(move || {
            Ok(drives_on_host.root_changes().map(|changes| recorder.note_changes(changes))?)
        })
        .await
    }

    pub(super) async fn export_on_host(
        &self,
        container: &Container,
        part: &ExportPart,
        importer: &Importer,
    ) -> Result<Exported> {
        let export = || {
            let (drives_on_host, part, importer) =
                (container.drives_on_host(), part.clone(), importer.clone());
            let deadline = Instant::now() + self.guests.config.tasks.diff_timeout;
            blocking(move || {
                let (reader, writer) = pipe()?;
                std::thread::scope(|scope| {
                    let sending = scope
                        .spawn(|| drives_on_host.export(&part, deadline, BufWriter::new(writer)));
                    let imported = importer.import(BufReader::new(reader));
                    let Err(error) =
                        sending.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                    else {
                        return imported;
                    };
                    match error.downcast_ref() {
                        Some(ExportError::Limit(problem)) => Err(refused(problem)),
                        // The import failed first and closed the pipe, so its error is the cause.
                        Some(ExportError::Send(_)) if imported.is_err() => imported,
                        _ => Err(error.into()),
                    }
                })
            })
        };
        let attempt = || async {
            let exported = export().await;
            self.require_sound_drives().await.and(exported)
        };
        self.within_diff_timeout(self.link(), self.guests.disk.retry_while_full(attempt)).await
    }
}
