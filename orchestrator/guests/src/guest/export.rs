//! Takes a guest's changes: first those of its volumes, which are saved at once, and then those of its
//! workspace and its `.git`.
//!
//! `base` is always the tree that the diff counts from. After a sync, that is not the one on the
//! guest's drive.

use std::path::Path;
use std::sync::Arc;

use hotcell_api::{Code, JsonPath, MAX_NOTES, Result, Start};
use hotcell_protocol::host::{Call, Link};
use hotcell_protocol::{Access, Channel, ExportPart, LinkError, Reply, Request, TreePath};
use hotcell_records::Durability;
use hotcell_runtime::{Tracking, escape_for_message, remove_path};
use hotcell_store::{Digest, Store, list_changes};
use hotcell_sync::{blocking, lock};
use tokio::time::{sleep, timeout};

use super::{Guest, attach, attachment, builder};
use crate::agent::{GRACE, REQUEST_TIMEOUT, expect_done};
use crate::export::{Exported, Importer, StreamReader, archive, artifacts, malformed, refused};

/// The paths that syncs have added must fit one request to the guest.
const MAX_SYNCED_PATH_BYTES: usize = 768 << 10;

/// Returns the paths that `synced` has and `original` lacks. It blocks.
pub fn synced_paths(store: &Store, original: Digest, synced: Digest) -> Result<Vec<TreePath>> {
    let (mut paths, mut bytes) = (Vec::new(), 0);
    list_changes(store, original, synced, |change| {
        let kinds = [change.before, change.after].map(|side| side.map(|it| it.is_directory()));
        if change.after.is_some() && kinds[0] != kinds[1] && bytes <= MAX_SYNCED_PATH_BYTES {
            bytes += change.path.as_bytes().len() + 2;
            paths.push(change.path);
        }
        Ok(())
    })?;
    (bytes <= MAX_SYNCED_PATH_BYTES).then_some(paths).ok_or_else(|| {
        Code::LimitExceeded.because(format!(
            "the paths that syncs add would pass the limit of {MAX_SYNCED_PATH_BYTES} bytes; make a new sandbox on the newer tree"
        ))
    })
}

impl Guest {
    /// Exports the changes, with every command frozen meanwhile.
    pub async fn export(&self, base: Digest) -> Result<Exported> {
        if self.vm.container().is_some() {
            return self.with_agent_frozen(self.export_from(self.link(), base, None)).await;
        }
        self.within_diff_timeout(self.link(), self.export_from(self.link(), base, None)).await
    }

    /// Saves what has changed outside the workspace as a layer, within `room` bytes. Commands are
    /// frozen meanwhile.
    pub async fn export_root(&self, target: &Path, room: u64) -> Result<hotcell_image::Digest> {
        const WHAT: &str = "what the sandbox wrote outside its workspace";
        let exported = match self.vm.container() {
            Some(container) => {
                let export = builder::export_root(
                    container,
                    &self.recorder,
                    Default::default(),
                    (target, room, WHAT),
                );
                self.with_agent_frozen(export).await
            }
            None => {
                let export = self.link().call(Request::ExportRoot);
                archive::receive(&export, target, room, WHAT, &self.recorder.masker).await
            }
        };
        self.require_sound_drives().await.and(exported)
    }

    /// Stores what a sandbox has in `/artifacts` now. The caller pins the new objects.
    pub async fn export_artifacts(&self) -> Result<artifacts::Collected> {
        let (recorder, max_bytes) = (self.recorder.clone(), self.plan.disk_bytes);
        let spool = artifacts::spool_file(&self.tenant.paths.logs_of(&recorder.id));
        remove_path(&spool)?;
        let call = self.link().call(Request::ExportArtifacts { max_bytes });
        let spooled = artifacts::spool(self.guests.disk.clone(), spool.clone(), call, max_bytes);
        // A pause or an end must not wait long for a guest that has hung.
        let overdue = async {
            sleep(GRACE).await;
            if spool.exists() {
                sleep(self.guests.config.tasks.diff_timeout).await;
            }
        };
        let spooled = tokio::select! {
            spooled = spooled => spooled,
            () = overdue => Err(Code::GuestFailed.because("the guest did not send its artifacts in time")),
        };
        blocking(move || {
            let collect = |()| {
                artifacts::collect(&recorder.tenant.store, &spool, max_bytes, &recorder.masker)
            };
            let collected = spooled.and_then(collect);
            remove_path(&spool)?;
            collected
        })
        .await
    }

    /// Kills every process, then exports the changes. With `sync` the drives are flushed first.
    pub async fn finish(&self, sync: bool, base: Digest) -> Result<Exported> {
        // Check the quota first, so that changes which exceed it never reach the store.
        self.usage.read();
        if self.vm.container().is_some() {
            return self.finish_container(sync, base).await;
        }
        let finish = self.link().call(Request::Finish { sync });
        // Asking at once saves a round trip. The agent works in order, so volumes rule that out.
        let is_plain = base == self.plan.base && self.plan.containment.policy.volumes.is_empty();
        let asked = (is_plain && !self.plan.read_only)
            .then(|| self.request(self.link(), &self.workspace_part(Vec::new())));
        let exported = async {
            expect_done(self.check_for_drive_failure(finish.reply().await?))?;
            let exported = self.export_from(self.link(), base, asked).await;
            self.recorder.await_last_report().await;
            exported
        };
        self.within_diff_timeout(self.link(), exported).await
    }

    /// Stops this VM, and exports its workspace drive from a fresh VM that never ran the task's
    /// code.
    pub async fn export_in_clean_room(&self, base: Digest) -> Result<Exported> {
        self.hang_up();
        if self.vm.container().is_some() {
            return self.export_last(base).await;
        }
        let (guests, pool) = (&self.guests, self.guests.pools.clean_pool()?);
        let attempt = || async {
            let layers = guests.drives.layers_to_inspect(&self.tenant, &self.plan).await?;
            let mut clean =
                pool.claim(&self.tenant, Start::Pool, &layers.repository, Tracking::Off).await?;
            clean.vm_mut()?.take_workspace_of(self.vm.vm()?, self.placement.workspace).await?;
            let drives = attachment(&layers, &self.recorder, &self.plan, Access::Inspect);
            attach(&mut clean, &drives, |_| ()).await?;
            self.within_diff_timeout(clean.link(), self.export_from(clean.link(), base, None)).await
        };
        let patient = timeout(
            2 * guests.config.tasks.diff_timeout + REQUEST_TIMEOUT,
            guests.disk.retry_while_full(attempt),
        );
        patient.await.unwrap_or_else(|_| {
            Err(Code::HostDiskFull.because("the host's disk stayed full; free some space"))
        })
    }

    /// `asked` is the request for the workspace, if that has been sent already.
    pub(super) async fn export_from(
        &self,
        link: &Link,
        base: Digest,
        asked: Option<Call>,
    ) -> Result<Exported> {
        let (plan, tenant) = (&self.plan, self.tenant.clone());
        let importer = Importer {
            tenant: tenant.clone(),
            masker: self.recorder.masker.clone(),
            scratch: self.guests.runtime.scratch(),
            max_bytes: plan.disk_bytes,
            bases: (plan.base, base),
            git_dir: plan.git_dir.filter(|_| plan.agent_is_current),
        };
        let (mut withheld, mut failure) = (Vec::new(), None);
        for (index, volume) in plan.containment.policy.written_volumes() {
            let importer =
                Importer { bases: (volume.tree, volume.tree), git_dir: None, ..importer.clone() };
            // One that is too large must not keep the others from being saved.
            let saved =
                match self.export_part(link, ExportPart::Volume(index), importer, None).await {
                    Ok(saved) => saved,
                    Err(error) => {
                        failure.get_or_insert(
                            error.code.because(format!("the volume {}: {error}", volume.name)),
                        );
                        continue;
                    }
                };
            self.save_volume(&volume.name, saved.tree).await?;
            for mut file in saved.notes.withheld {
                file.path = JsonPath::of_bytes(
                    &[volume.path.as_bytes(), b"/", &file.path.bytes()?].concat(),
                );
                withheld.push(file);
            }
        }
        failure.map_or(Ok(()), Err)?;
        let mut exported = if plan.read_only {
            self.require_sound_drives().await?;
            Exported { git: importer.git_dir, ..Exported::unchanged(base) }
        } else {
            let original = plan.base;
            let synced = match base == original {
                true => Vec::new(),
                false => {
                    let _trees = tenant.fetch_to_read(&[original, base], &[]).await?;
                    blocking(move || synced_paths(&tenant.store, original, base)).await?
                }
            };
            self.export_part(link, self.workspace_part(synced), importer, asked).await?
        };
        exported.notes.withheld.extend(withheld.into_iter().take(MAX_NOTES));
        Ok(exported)
    }

    async fn save_volume(&self, name: &str, tree: Digest) -> Result<()> {
        let (recorder, name) = (self.recorder.clone(), name.to_owned());
        let saved = self.guests.records.persist(Durability::PowerLoss, move |tables| {
            let tenant = &recorder.tenant;
            let replaced = tables.save_volume((&tenant.id, &name), Some(&recorder.id), tree)?;
            lock(&tenant.released).extend(replaced);
            Ok(())
        });
        saved.await
    }

    fn workspace_part(&self, synced: Vec<TreePath>) -> ExportPart {
        let with_git = self.plan.agent_is_current && self.plan.git_dir.is_some();
        ExportPart::Workspace { options: self.plan.export.clone(), synced, with_git }
    }

    fn request(&self, link: &Link, part: &ExportPart) -> Call {
        link.call(match self.plan.agent_is_current {
            true => Request::ExportPart(part.clone()),
            false => Request::Export(self.plan.export.clone()),
        })
    }

    /// If the host's disk is full, it takes the part again, so nothing is lost.
    async fn export_part(
        &self,
        link: &Link,
        part: ExportPart,
        importer: Importer,
        mut asked: Option<Call>,
    ) -> Result<Exported> {
        if let Some(container) = self.vm.container() {
            return self.export_on_host(container, &part, &importer).await;
        }
        let attempt = || {
            self.receive(
                asked.take().unwrap_or_else(|| self.request(link, &part)),
                importer.clone(),
            )
        };
        self.guests.disk.retry_while_full(attempt).await
    }

    async fn receive(&self, export: Call, importer: Importer) -> Result<Exported> {
        let export = Arc::new(export);
        let Some(first_bytes) = export.read(Channel::Main).await? else {
            return Err(match self.check_for_drive_failure(export.reply().await?) {
                Reply::Refused(problem) => refused(&escape_for_message(&problem)),
                reply => expect_done(reply).err().unwrap_or_else(|| malformed(&"an empty export")),
            });
        };
        let stream = StreamReader::new(export.clone(), first_bytes);
        let exported = blocking(move || importer.import(stream)).await;
        // A drive that has failed may be why the export is malformed.
        export.try_reply().into_iter().for_each(|reply| _ = self.check_for_drive_failure(reply));
        let exported = exported?;
        expect_done(self.check_for_drive_failure(export.reply().await?)).map(|()| exported)
    }

    pub(super) async fn within_diff_timeout<T>(
        &self,
        link: &Link,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let limit = self.guests.config.tasks.diff_timeout;
        let done = tokio::select! {
            biased;
            failure = self.usage.failure.wait() => return Err(failure.clone()),
            done = timeout(limit, work) => done,
        };
        self.failure().map_or(Ok(()), Err)?;
        done.unwrap_or_else(|_| {
            self.guests.disk.require_room(0)?;
            let limit = humantime::format_duration(limit);
            let reason =
                format!("the guest did not deliver its diff in {limit} (tasks.diff_timeout)");
            link.close(LinkError::Closed(reason.clone()));
            Err(Code::GuestFailed.because(reason))
        })
    }
}
