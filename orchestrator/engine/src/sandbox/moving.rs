//! Sandboxes in a fleet. One host holds each, and others relay to it. A paused one goes to the host
//! that is next asked for it once its holder is drained or gone. One that ran on a lost host has its
//! files only there, so it waits for that host until its lifetime ends or its owner gives it up.

use std::sync::Arc;

use hotcell_api::{Code, Command, Diff, Profile, Result, Sandbox, time_until};
use hotcell_home::create_dir;
use hotcell_records::{Paging, Table, Unfinished};
use hotcell_sync::{blocking, lock};

use super::commands::CommandJob;
use super::live::{LiveSandbox, SandboxJob};
use super::manner::ActiveSandbox;
use crate::engine::Engine;
use crate::execution::Log;
use crate::fleet::{
    Dependencies, Fleet, Heartbeat, IndexedWork, Peer, Row, SandboxInfo, WorkInfo,
    skip_unless_outage,
};
use crate::maintenance::remove_logs;
use crate::tenancy::Tenant;

/// What a sandbox names. `machine` is this host's kind.
pub fn sandbox_dependencies(tenant: &Tenant, row: &Row, machine: &str) -> Result<Dependencies> {
    let (record, paths) = (row.record::<Sandbox>()?, &tenant.paths);
    let ledger = paths.ledger_of(&record.sandbox);
    let Some(job) = row.job::<SandboxJob>()? else {
        return Ok(Dependencies {
            trees: vec![record.base],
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
    let mut needs = Dependencies { trees: job.plan.trees(), fixed, ..Dependencies::default() };
    if job.paused.is_some() {
        let live = lock(&tenant.sandboxes).get(&record.sandbox).cloned();
        let commands = live.map(|live| Vec::from_iter(lock(&live.commands).keys().cloned()));
        let stems =
            commands.into_iter().flatten().map(|id| paths.logs_of(&record.sandbox).join(id));
        needs.logs = stems.flat_map(|stem| Log::all_paths(&stem)).chain([ledger]).collect();
    } else if is_uploaded(&ledger) {
        // As of its last pause, in case its host is lost.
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

impl Engine {
    /// The other host that answers for a sandbox, if one does. One that has no host comes here.
    pub async fn locate_sandbox(self: &Arc<Self>, id: &str) -> Result<Option<Peer>> {
        let Some(fleet) = &self.fleet else { return Ok(None) };
        for is_last_look in [false, false, true] {
            let Some(IndexedWork { holder, tenant, post: WorkInfo::Sandbox(post), .. }) =
                fleet.work_index.get(id)
            else {
                break;
            };
            let Some(tenant) = self.tenants.with_id(&tenant) else { break };
            match holder.as_deref() {
                Some(holder) if holder == fleet.host && tenant.has_sandbox(id) => break,
                Some(holder) if let Some(peer) = fleet.members.peer(holder) => {
                    return Ok(Some(peer));
                }
                Some(holder) if holder != fleet.host && !post.is_paused => break,
                _ if is_last_look => break,
                _ => {}
            }
            match self.better_host(fleet, &post).filter(|_| holder.as_ref() != Some(&fleet.host)) {
                Some(peer) => return Ok(Some(peer)),
                None => self.take_sandbox(fleet, &tenant, id).await?,
            }
        }
        Ok(None)
    }

    /// The lost host that a running sandbox waits for, if it does.
    pub(super) fn awaited_host(&self, id: &str) -> Option<String> {
        let fleet = self.fleet.as_ref()?;
        let IndexedWork { holder, post: WorkInfo::Sandbox(post), .. } = fleet.work_index.get(id)?
        else {
            return None;
        };
        holder.filter(|it| !post.is_paused && *it != fleet.host && fleet.members.peer(it).is_none())
    }

    /// For a request that has no use for the files on a lost host: the sandbox comes here without them.
    pub(super) async fn stop_awaiting_host(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
    ) -> Result<()> {
        let is_own =
            |fleet: &&Arc<Fleet>| fleet.work_index.get(id).is_some_and(|it| it.tenant == tenant.id);
        match self.fleet.as_ref().filter(is_own).zip(self.awaited_host(id)) {
            Some((fleet, _)) => self.take_sandbox(fleet, tenant, id).await,
            None => Ok(()),
        }
    }

    /// For a paused sandbox, if this host is closed or cannot restore its memory.
    fn better_host(&self, fleet: &Fleet, post: &SandboxInfo) -> Option<Peer> {
        let is_open = !fleet.members.is_drained(&fleet.host) && !self.draining.is_cancelled();
        let can_restore =
            |machine: &str| post.profile != Profile::Microvm || machine == post.machine;
        let is_fit = can_restore(&self.runtime.host_fingerprint) && self.offer.has(post.profile);
        let mut peers = fleet
            .members
            .open_peers()
            .into_iter()
            .filter(|_| post.is_paused && !(is_open && is_fit));
        let fits = |it: &(Peer, _)| matches!(&it.1, Heartbeat { machine, profiles, .. } if can_restore(machine) && profiles.contains(&post.profile));
        peers.find(fits).map(|(peer, _)| peer)
    }

    async fn take_sandbox(
        self: &Arc<Self>,
        fleet: &Arc<Fleet>,
        tenant: &Arc<Tenant>,
        id: &str,
    ) -> Result<()> {
        let (engine, fleet, owner, id) =
            (self.clone(), fleet.clone(), tenant.clone(), id.to_owned());
        self.run_detached(tenant, async move {
            let _turn = fleet.locks.lock(&id).await;
            let earlier =
                lock(&owner.sandboxes).get(&id).cloned().filter(|live| live.moved.is_cancelled());
            if let Some(earlier) = earlier {
                earlier.ended.cancelled().await;
            }
            tokio::try_join!(fleet.hosts.catch_up(), fleet.rows.catch_up())?;
            let (Some(mut row), replica) = fleet.row(Table::Sandbox, &id).await? else {
                return Ok(());
            };
            let is_held =
                replica.holder.as_ref().is_some_and(|it| fleet.members.peer(it).is_some());
            let (Some(job), false) = (row.job::<SandboxJob>()?, is_held || owner.has_sandbox(&id))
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
            // First, or a daemon that starts might take it up without its ledger.
            match fleet.fetch_files(&owner, Table::Sandbox, &id, &paths.logs()).await {
                Err(error) if error.code == Code::ObjectDamaged => {
                    tracing::error!(sandbox = id, %error, "a log is lost")
                }
                fetched => fetched?,
            }
            create_dir(&paths.logs_of(&id), 0o700)?;
            // Its holder may have been lost between publishing a diff and publishing its number.
            let newest = Paging::new(None, Some(1))?;
            let last: Option<Diff> =
                engine.records.page(Some(&owner.id), &id, newest, |_| true).await?.0.pop();
            (record.last_diff, record.result) = last.map(|diff| (diff.diff, diff.result)).unzip();
            (record.host, row.about.holder) = (Some(fleet.host.clone()), Some(fleet.host.clone()));
            row.set(&record, &job)?;
            if !fleet.swap(Table::Sandbox, &id, Some(row), replica.revision).await? {
                return remove_logs(paths, &id).map(drop);
            }
            // The holder's last commands may have come after the look above.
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
                LiveSandbox::adopt(&engine, &owner, (record, job), commands, Some(lost));
                Ok(())
            })
            .await
        })
        .await
    }

    /// Ends those whose lifetime has run out on a lost host, and gives up paused ones that another host should have.
    pub(crate) async fn tend_sandboxes(self: &Arc<Self>, fleet: &Arc<Fleet>) -> Result<()> {
        let all = fleet.work_index.filter_map(|id, it| match &it.post {
            WorkInfo::Sandbox(post) => {
                Some((id.to_owned(), it.tenant.clone(), it.holder.clone()?, post.clone()))
            }
            WorkInfo::Task(_) => None,
        });
        let is_leaving =
            fleet.members.is_drained(&fleet.host) && !fleet.members.open_peers().is_empty();
        for (id, tenant, holder, post) in all {
            let Some(tenant) =
                self.tenants.with_id(&tenant).filter(|_| !self.draining.is_cancelled())
            else {
                continue;
            };
            let live = lock(&tenant.sandboxes).get(&id).cloned();
            let is_abandoned = match holder == fleet.host {
                true => live.is_none(),
                false => {
                    let is_over = |it: ActiveSandbox| {
                        it.e2b_options.pause_on_expiry.is_none()
                            && time_until(&it.sandbox.expires_at).is_zero()
                    };
                    !fleet.members.is_alive(&holder)
                        && fleet.members.is_leader()
                        && tenant.active(&id).is_some_and(is_over)
                }
            };
            match live {
                Some(live)
                    if post.is_paused
                        && (is_leaving || self.better_host(fleet, &post).is_some()) =>
                {
                    skip_unless_outage(&id, live.give_up(fleet).await)?
                }
                _ if !post.is_paused && is_abandoned => {
                    skip_unless_outage(&id, self.take_sandbox(fleet, &tenant, &id).await)?
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Of other hosts, with the keys that hold passes for each.
    pub(super) fn token_holders_elsewhere(&self) -> Vec<(String, Vec<String>)> {
        let posts = self.fleet.iter().flat_map(|fleet| {
            fleet.work_index.filter_map(|id, it| match &it.post {
                WorkInfo::Sandbox(post) if it.holder.as_ref() != Some(&fleet.host) => {
                    Some((id.into(), post.token_holders.clone()))
                }
                _ => None,
            })
        });
        posts.collect()
    }
}

impl Tenant {
    /// As the index has them. It blocks.
    pub(super) fn active_elsewhere(&self, only: Option<&str>) -> Vec<ActiveSandbox> {
        let Some(fleet) = &self.fleet else { return Vec::new() };
        let is_elsewhere = |it: &IndexedWork| {
            it.tenant == self.id && it.task().is_none() && it.holder.as_ref() != Some(&fleet.host)
        };
        let ids = match only {
            Some(id) => {
                Vec::from_iter(fleet.work_index.get(id).filter(is_elsewhere).map(|_| id.to_owned()))
            }
            None => fleet.work_index.filter_map(|id, it| is_elsewhere(it).then(|| id.to_owned())),
        };
        let read = |id: String| {
            let both = fleet.records.read_now(|it| {
                Ok(it.find(&self.id, &id)?.zip(it.job::<Sandbox, _>(&self.id, &id)?))
            });
            both.ok().flatten().map(|(record, job)| ActiveSandbox::of(record, &job))
        };
        ids.into_iter().filter_map(read).collect()
    }
}

impl LiveSandbox {
    /// Another host has it now. Nothing that this one writes of it counts any more.
    pub(crate) fn disown(&self) {
        self.keeps_diff.get_or_init(|| false);
        self.moved.cancel();
        self.ending.cancel();
        self.hang_up("another host has the sandbox");
    }

    async fn give_up(&self, fleet: &Arc<Fleet>) -> Result<()> {
        let (Ok(_alone), Ok(_editing)) = (self.workspace.try_write(), self.editing.try_lock())
        else {
            return Ok(());
        };
        if !self.is_paused() || self.ending.is_cancelled() {
            return Ok(());
        }
        fleet.publish_batch(&self.id).await?;
        let (Some(mut row), replica) = fleet.row(Table::Sandbox, &self.id).await? else {
            return Ok(());
        };
        if row.about.holder.take().as_ref() == Some(&fleet.host) {
            row.set(&Sandbox { host: None, ..row.record()? }, &row.job::<SandboxJob>()?)?;
            fleet.swap(Table::Sandbox, &self.id, Some(row), replica.revision).await?;
        }
        Ok(())
    }

    /// Has other hosts know of its changes, and of the room that it has freed. What cannot be told
    /// now is told later.
    pub(super) async fn publish(&self) -> Result<()> {
        let Some(fleet) = &self.engine.fleet else { return Ok(()) };
        tokio::try_join!(fleet.publish_batch(&self.id), fleet.report(&self.tenant, None)).map(drop)
    }
}
