//! Places sandboxes in a fleet. One host holds each sandbox, and the others relay requests to it.
//!
//! If the holder is drained or gone, a paused sandbox moves to the next host that is asked for it.
//! A running one has its files only on its host, so it waits for a lost host until its lifetime
//! ends or its owner gives it up.

use std::sync::Arc;

use hotcell_api::{Code, Command, Diff, Error, Profile, Result, Sandbox, time_until};
use hotcell_engine::{ActiveSandbox, CommandJob, SandboxJob, Sandboxes, remove_logs};
use hotcell_guests::Log;
use hotcell_home::create_dir;
use hotcell_records::{Paging, Table, Unfinished};
use hotcell_sync::blocking;
use hotcell_tenant::Tenant;

use super::membership::{Heartbeat, Peer};
use super::outbox::Dependencies;
use super::row::{Row, SandboxInfo, WorkInfo};
use super::work_index::IndexedWork;
use super::{Cluster, skip_unless_outage};

/// Lists the objects and files that a sandbox refers to. `machine` is this host's fingerprint.
pub fn sandbox_dependencies(
    sandboxes: &Sandboxes,
    tenant: &Tenant,
    row: &Row,
    machine: &str,
) -> Result<Dependencies> {
    let (record, paths) = (row.record::<Sandbox>()?, &tenant.paths);
    let ledger = paths.ledger_of(&record.sandbox);
    let blobs = record.artifacts.iter().map(|artifact| artifact.digest).collect();
    let Some(job) = row.job::<SandboxJob>()? else {
        return Ok(Dependencies {
            trees: vec![record.base],
            blobs,
            logs: vec![ledger],
            ..Dependencies::default()
        });
    };
    let directory = paths.checkpoints_of(&record.sandbox);
    let fixed: Vec<_> = job.saved().into_keys().map(|name| directory.join(name)).collect();
    let is_uploaded = |path: &std::path::PathBuf| {
        row.about.files.keys().any(|it| paths.0.join(it).starts_with(path))
    };
    let machine = match &row.about.post {
        Some(WorkInfo::Sandbox(earlier)) if fixed.iter().all(is_uploaded) => &earlier.machine,
        _ => machine,
    };
    let trees = job.trees().into_iter().chain([record.base]).chain(record.git_dir);
    let trees = Vec::from_iter(std::collections::BTreeSet::from_iter(trees));
    let mut needs = Dependencies { trees, blobs, fixed, ..Dependencies::default() };
    if job.paused.is_some() {
        let commands = sandboxes.running_command_ids(tenant, &record.sandbox);
        let stems = commands.into_iter().map(|id| paths.logs_of(&record.sandbox).join(id));
        needs.logs = stems.flat_map(|stem| Log::all_paths(&stem)).chain([ledger]).collect();
    } else if is_uploaded(&ledger) {
        // The ledger of the last pause stays in S3, in case this host is lost.
        needs.fixed.push(ledger);
    }
    let (is_paused, token_holders) = (job.paused.is_some(), job.e2b_options.token_holders);
    let profile = job.plan.routing.profile;
    needs.post = Some(WorkInfo::Sandbox(SandboxInfo {
        is_paused,
        machine: machine.into(),
        profile,
        token_holders,
    }));
    Ok(needs)
}

impl Cluster {
    /// Reads from the index the tenant's sandboxes that this host does not hold. It blocks.
    pub(super) fn active_elsewhere(
        &self,
        tenant: &Tenant,
        only: Option<&str>,
    ) -> Vec<ActiveSandbox> {
        let is_elsewhere = |it: &IndexedWork| {
            it.tenant == tenant.id
                && it.task().is_none()
                && it.holder.as_ref() != Some(&self.fleet.host)
        };
        let ids = match only {
            Some(id) => Vec::from_iter(
                self.fleet.work_index.get(id).filter(is_elsewhere).map(|_| id.to_owned()),
            ),
            None => {
                self.fleet.work_index.filter_map(|id, it| is_elsewhere(it).then(|| id.to_owned()))
            }
        };
        let read = |id: String| {
            // The fleet has these records, so this need not wait for the local disk.
            let both = self.fleet.records.peek(|it| {
                Ok(it.find(&tenant.id, &id)?.zip(it.job::<Sandbox, _>(&tenant.id, &id)?))
            });
            both.ok().flatten().map(|(record, job)| ActiveSandbox::of(record, &job))
        };
        ids.into_iter().filter_map(read).collect()
    }

    /// Whether the tenant has this sandbox, unless that has ended.
    pub fn has_sandbox(&self, tenant: &Tenant, id: &str) -> bool {
        self.fleet.work_index.get(id).is_some_and(|it| it.tenant == tenant.id)
    }

    /// Returns the peer to relay a sandbox's request to, or `None` to answer here. A sandbox
    /// without a host is taken over first.
    pub async fn locate_sandbox(&self, id: &str) -> Result<Option<Peer>> {
        for is_last_look in [false, false, true] {
            let Some(IndexedWork { holder, tenant, post: WorkInfo::Sandbox(post), .. }) =
                self.fleet.work_index.get(id)
            else {
                break;
            };
            let Some(tenant) = self.engine.guests.registry.with_id(&tenant) else { break };
            match holder.as_deref() {
                Some(holder)
                    if holder == self.fleet.host && self.engine.sandboxes.is_here(&tenant, id) =>
                {
                    break;
                }
                Some(holder) if let Some(peer) = self.fleet.members.peer(holder) => {
                    return Ok(Some(peer));
                }
                Some(holder) if holder != self.fleet.host && !post.is_paused => break,
                _ if is_last_look => break,
                _ => {}
            }
            match self.better_host(&post).filter(|_| holder.as_ref() != Some(&self.fleet.host)) {
                Some(peer) => return Ok(Some(peer)),
                None => self.take_sandbox(&tenant, id).await?,
            }
        }
        Ok(None)
    }

    /// Returns the lost host that a running sandbox is waiting for, if any.
    pub(super) fn awaited_host(&self, id: &str) -> Option<String> {
        let IndexedWork { holder, post: WorkInfo::Sandbox(post), .. } =
            self.fleet.work_index.get(id)?
        else {
            return None;
        };
        holder.filter(|it| {
            !post.is_paused && *it != self.fleet.host && self.fleet.members.peer(it).is_none()
        })
    }

    /// Takes over a sandbox from a lost host without its files, for a request that does not need
    /// them.
    pub(super) async fn take_from_lost_host(&self, tenant: &Arc<Tenant>, id: &str) -> Result<()> {
        match self.awaited_host(id) {
            Some(_) if self.has_sandbox(tenant, id) => self.take_sandbox(tenant, id).await,
            _ => Ok(()),
        }
    }

    /// Lets another host take a sandbox that is paused here.
    async fn release_sandbox(&self, id: &str) -> Result<()> {
        let fleet = &self.fleet;
        fleet.publish_batch(id).await?;
        let (Some(mut row), replica) = fleet.row(Table::Sandbox, id).await? else {
            return Ok(());
        };
        if row.about.holder.take().as_ref() == Some(&fleet.host) {
            row.set(&Sandbox { host: None, ..row.record()? }, &row.job::<SandboxJob>()?)?;
            fleet.swap(Table::Sandbox, id, Some(row), replica.revision).await?;
        }
        Ok(())
    }

    /// Finds a peer for a paused sandbox, if this host is draining or cannot restore it.
    fn better_host(&self, post: &SandboxInfo) -> Option<Peer> {
        let is_open = !self.fleet.members.is_drained(&self.fleet.host)
            && !self.engine.host.lifecycle.draining.is_cancelled();
        let can_restore =
            |machine: &str| post.profile != Profile::Microvm || machine == post.machine;
        let is_fit = can_restore(&self.engine.host.runtime.host_fingerprint)
            && self.engine.host.profiles.has(post.profile);
        let mut peers = self
            .fleet
            .members
            .open_peers()
            .into_iter()
            .filter(|_| post.is_paused && !(is_open && is_fit));
        let fits = |it: &(Peer, _)| matches!(&it.1, Heartbeat { machine, profiles, .. } if can_restore(machine) && profiles.contains(&post.profile));
        peers.find(fits).map(|(peer, _)| peer)
    }

    async fn take_sandbox(&self, tenant: &Arc<Tenant>, id: &str) -> Result<()> {
        let (Self { engine, fleet }, owner, id) = (self.clone(), tenant.clone(), id.to_owned());
        tenant
            .run_detached(async move {
                let _turn = fleet.locks.lock(&id).await;
                engine.sandboxes.await_abandoned(&owner, &id).await;
                tokio::try_join!(fleet.hosts.catch_up(), fleet.rows.catch_up())?;
                let (Some(mut row), replica) = fleet.row(Table::Sandbox, &id).await? else {
                    return Ok(());
                };
                let is_held =
                    replica.holder.as_ref().is_some_and(|it| fleet.members.peer(it).is_some());
                let (Some(job), false) =
                    (row.job::<SandboxJob>()?, is_held || engine.sandboxes.is_here(&owner, &id))
                else {
                    return Ok(());
                };
                let (mut record, paths) = (row.record::<Sandbox>()?, &owner.paths);
                let lost = Code::HostLost.because(format!(
                    "its host {} was lost, with its files; start it again",
                    replica.holder.as_deref().unwrap_or("that ran it")
                ));
                if replica.holder.as_ref() != Some(&fleet.host) {
                    remove_logs(paths, &id)?;
                }
                // The logs are fetched before the claim, or a restarted daemon might adopt the
                // sandbox without its ledger.
                match fleet.fetch_files(&owner, Table::Sandbox, &id, &paths.logs()).await {
                    Err(error) if error.code == Code::ObjectDamaged => {
                        tracing::error!(sandbox = id, %error, "a log is lost")
                    }
                    fetched => fetched?,
                }
                create_dir(&paths.logs_of(&id), 0o700)?;
                // The old holder may have been lost after it published a diff, but before it
                // updated the sandbox's record.
                let newest = Paging::new(None, Some(1))?;
                let last: Option<Diff> =
                    engine.host.records.page(Some(&owner.id), &id, newest, |_| true).await?.0.pop();
                (record.last_diff, record.result) =
                    last.map(|diff| (diff.diff, diff.result)).unzip();
                (record.host, row.about.holder) =
                    (Some(fleet.host.clone()), Some(fleet.host.clone()));
                row.set(&record, &job)?;
                if !fleet.swap(Table::Sandbox, &id, Some(row), replica.revision).await? {
                    return remove_logs(paths, &id).map(drop);
                }
                // The old holder's last commands may have arrived since the first catch-up.
                fleet.rows.catch_up().await?;
                let of = owner.id.clone();
                let all: Vec<Unfinished<Command, CommandJob>> =
                    fleet.read(move |it| it.readable_unfinished(Some(&of), |_| true)).await?;
                let commands = all
                    .into_iter()
                    .filter(|it| it.record.sandbox == id)
                    .map(|it| (it.record, it.job))
                    .collect();
                tracing::info!(sandbox = id, from = replica.holder, "sandbox taken over");
                blocking(move || {
                    engine.sandboxes.adopt(&owner, (record, job), commands, lost);
                    Ok(())
                })
                .await
            })
            .await
    }

    /// Ends sandboxes that have expired on a lost host, and releases paused ones that belong on
    /// another host.
    pub(crate) async fn tend_sandboxes(&self) -> Result<()> {
        let all = self.fleet.work_index.filter_map(|id, it| match &it.post {
            WorkInfo::Sandbox(post) => {
                Some((id.to_owned(), it.tenant.clone(), it.holder.clone()?, post.clone()))
            }
            WorkInfo::Task(_) => None,
        });
        let is_leaving = self.fleet.members.is_drained(&self.fleet.host)
            && !self.fleet.members.open_peers().is_empty();
        for (id, tenant, holder, post) in all {
            let Some(tenant) = self
                .engine
                .guests
                .registry
                .with_id(&tenant)
                .filter(|_| !self.engine.host.lifecycle.draining.is_cancelled())
            else {
                continue;
            };
            let sandboxes = &self.engine.sandboxes;
            let is_here = sandboxes.is_here(&tenant, &id);
            let is_abandoned = match holder == self.fleet.host {
                true => !is_here,
                false => {
                    let is_over = |it: ActiveSandbox| {
                        it.e2b_options.pause_on_expiry.is_none()
                            && time_until(&it.sandbox.expires_at).is_zero()
                    };
                    !self.fleet.members.is_alive(&holder)
                        && self.fleet.members.is_leader()
                        && sandboxes.active(&tenant, &id).is_some_and(is_over)
                }
            };
            if is_here && post.is_paused && (is_leaving || self.better_host(&post).is_some()) {
                let released = sandboxes.while_paused(&tenant, &id, self.release_sandbox(&id));
                skip_unless_outage(&id, released.await)?;
            } else if !post.is_paused && is_abandoned {
                skip_unless_outage(&id, self.take_sandbox(&tenant, &id).await)?;
            }
        }
        Ok(())
    }

    /// The sandboxes of other hosts, each with the keys that hold an access token for it.
    pub(super) fn token_holders_elsewhere(&self) -> Vec<(String, Vec<String>)> {
        self.fleet.work_index.filter_map(|id, it| match &it.post {
            WorkInfo::Sandbox(post) if it.holder.as_ref() != Some(&self.fleet.host) => {
                Some((id.into(), post.token_holders.clone()))
            }
            _ => None,
        })
    }
}

pub(super) fn awaits_host(id: &str, host: &str) -> Error {
    Code::Unavailable.because(format!(
        "the sandbox's files are on the host {host}, which is lost; it goes on when that host is back, \
         unless you give them up with `hotcell sandbox rollback`, `stop` or `rm {id}`"
    ))
}
