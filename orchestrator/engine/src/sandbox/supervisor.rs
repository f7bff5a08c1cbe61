//! Keeps a template's service running. Each run of it is a command of the sandbox. A run that fails,
//! or fails its health checks, is followed by another, after a pause that doubles.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hotcell_api::{Command, CommandSpec, HealthState, Outcome, Result, Run, ServiceHealth, word};
use hotcell_guests::{Execution, GRACE, HealthCheck, Log, SettingsExt, ask, expect_done};
use hotcell_protocol::host::Call;
use hotcell_protocol::{Reply, Request, ServiceRequest};
use hotcell_records::{Durability, Paging};
use hotcell_runtime::{Readiness, remove_path};
use hotcell_sync::{blocking, lock};
use hotcell_tenant::bytes_below;
use tokio::sync::RwLockReadGuard;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::live::LiveSandbox;

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_mins(1);
/// A run that lasts this long sets the back-off back.
const GOOD_RUN: Duration = Duration::from_secs(30);
const READY_POLL: Duration = Duration::from_millis(100);
/// A service that keeps crashing would otherwise fill its tenant's storage.
const KEPT_RUNS: usize = 10;
/// How long a service gets to end after SIGTERM. This is Docker's default.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Supervision {
    /// Cancelled once the first run is among the sandbox's commands.
    listed: CancellationToken,
    /// Cancelled when the service is not to be restarted any more.
    over: CancellationToken,
}

impl LiveSandbox {
    fn has_service(&self) -> bool {
        self.record.borrow().health.is_some()
    }

    pub(super) fn is_service_ready(&self) -> bool {
        self.record.borrow().health.as_ref().is_none_or(|it| it.state == HealthState::Ready)
    }

    pub(super) async fn await_listed_service(&self) {
        if self.has_service() && !self.is_paused() {
            let _ = timeout(GRACE, self.supervision.listed.cancelled()).await;
        }
    }

    /// Asks the service to end, and waits a while for that and for its last output.
    pub(super) async fn stop_service(&self) {
        self.await_listed_service().await;
        self.supervision.over.cancel();
        if let Some(run) = self.present_run().filter(|_| !self.is_paused()) {
            let stopped = async {
                run.signal("SIGTERM").await.is_ok().then_some(run.wait(STOP_TIMEOUT).await)
            };
            let _ = timeout(STOP_TIMEOUT, stopped).await;
        }
    }

    pub(super) async fn supervise_service(self: &Arc<Self>) -> Infallible {
        let supervise = async {
            let mut backoff = FIRST_BACKOFF;
            while self.has_service() {
                let started = Instant::now();
                let failure = self.watch_run().await;
                if started.elapsed() > GOOD_RUN {
                    backoff = FIRST_BACKOFF;
                }
                if let Err(error) = self.recover_service(failure, backoff).await {
                    tracing::debug!(sandbox = self.id, %error, "cannot restart its service");
                }
                backoff = (backoff * 2).min(LONGEST_BACKOFF);
            }
        };
        self.supervision.over.run_until_cancelled(supervise).await;
        std::future::pending().await
    }

    /// Follows the service until it fails, and returns how. `None` means that a new run has taken its
    /// place, as after a reset. An error means that the guest has gone.
    async fn watch_run(self: &Arc<Self>) -> Result<Option<String>> {
        let run = self.find_run().await?;
        self.supervision.listed.cancel();
        let checked = self.check_until_failure(run.is_none());
        let ended = async {
            match &run {
                Some(run) => run.wait(Duration::MAX).await.run,
                None => std::future::pending().await,
            }
        };
        let run = tokio::select! { biased; run = ended => run, checked = checked => return checked.map(Some) };
        // A start command that succeeds may have left a daemon running, which the checks then watch.
        Ok((run.exit_code != Some(0) && !self.has_new_run().await?).then(|| describe_end(&run)))
    }

    /// Returns the run that goes on, and makes it a command if it is none yet.
    async fn find_run(self: &Arc<Self>) -> Result<Option<Arc<Execution<Command>>>> {
        if let Some(run) = self.present_run() {
            return Ok(Some(run));
        } else if !self.has_new_run().await? {
            return Ok(None);
        }
        let live = self.clone();
        let followed = self.tenant.run_detached(async move {
            let starting = live.workspace.read().await;
            let argv = live.plan.settings.start.clone().unwrap_or_default();
            let record = Command {
                service: true,
                ..live.new_command(&CommandSpec { argv, ..Default::default() })?
            };
            let request = Request::Service(ServiceRequest::Follow { is_recorded: true });
            let (record, _) =
                live.record_and_send(starting, (record, Arc::default()), request, false).await?;
            live.service.command(&live.tenant, &live.id, &record.command).await
        });
        followed.await.map(Some)
    }

    fn present_run(&self) -> Option<Arc<Execution<Command>>> {
        let commands = lock(&self.commands);
        commands.values().map(|it| &it.execution).find(|it| it.record().service).cloned()
    }

    async fn has_new_run(&self) -> Result<bool> {
        let _running = self.hold_running_guest().await;
        let reply = ask(self.guest()?.link(), Request::Service(ServiceRequest::Find)).await?;
        Ok(matches!(reply, Reply::Pid(_)))
    }

    /// Waits until the sandbox is not paused, and keeps it from being frozen. A command that was sent
    /// to a frozen guest would hold up the request that thaws it.
    async fn hold_running_guest(&self) -> RwLockReadGuard<'_, ()> {
        let mut changes = self.record.subscribe();
        loop {
            let held = self.workspace.read().await;
            changes.mark_unchanged();
            if !self.is_paused() {
                return held;
            }
            drop(held);
            let _ = changes.changed().await;
        }
    }

    async fn send_to_running_guest(&self, request: Request) -> Result<Call> {
        let _running = self.hold_running_guest().await;
        Ok(self.guest()?.link().call(request))
    }

    async fn failure_of(&self, check: &Readiness) -> Result<Option<String>> {
        let call = self.send_to_running_guest(check.request()).await?;
        Ok(check.failure(call, &self.recorder.masker).await?)
    }

    /// With `has_exited`, the first failure counts, since nothing is known to run.
    async fn check_until_failure(self: &Arc<Self>, has_exited: bool) -> Result<String> {
        if !self.is_service_ready()
            && let Some(failure) = self.await_recovery().await?
        {
            return Ok(failure);
        }
        let settings = self.plan.claimed_settings();
        let Some(HealthCheck { check, interval, retries }) =
            settings.health_check(&self.service.config.tasks)?
        else {
            return std::future::pending().await;
        };
        if has_exited && let Some(failure) = self.failure_of(&check).await? {
            return Ok(format!("it has exited with 0, and its health check fails: {failure}"));
        }
        let mut failures = 0;
        loop {
            sleep(interval).await;
            match self.failure_of(&check).await? {
                Some(failure) if failures + 1 >= retries => {
                    return Ok(format!("its health check fails: {failure}"));
                }
                Some(_) => failures += 1,
                None => failures = 0,
            }
        }
    }

    /// Waits until a restarted service is ready, and runs `on_claim`. Returns why that has failed.
    async fn await_recovery(self: &Arc<Self>) -> Result<Option<String>> {
        let (settings, limits) = (self.plan.claimed_settings(), &self.service.config.tasks);
        let (service, since) = (settings.service(limits)?, Instant::now());
        let paused_before = self.record.borrow().usage.paused_seconds;
        for check in &service.ready {
            while let Some(failure) = self.failure_of(&check.within(service.timeout)).await? {
                let paused = (self.record.borrow().usage.paused_seconds - paused_before).max(0.0);
                if since.elapsed().as_secs_f64() - paused > service.timeout.as_secs_f64() {
                    return Ok(Some(format!(
                        "it was not ready within {:?}: {failure}",
                        service.timeout
                    )));
                }
                sleep(READY_POLL).await;
            }
        }
        if let Some(on_claim) = settings.claim_command(limits)?
            && let Some(failure) = self.failure_of(&Readiness::Command(on_claim)).await?
        {
            return Ok(Some(format!("on_claim has failed: {failure}")));
        }
        self.note_health(|health| health.state = HealthState::Ready).await.map(|()| None)
    }

    async fn recover_service(
        self: &Arc<Self>,
        failure: Result<Option<String>>,
        backoff: Duration,
    ) -> Result<()> {
        let Ok(Some(failure)) = failure else {
            sleep(backoff).await;
            return failure.map(drop);
        };
        let noted = self.note_health(|health| {
            let restarts = health.restarts.saturating_add(1);
            *health = ServiceHealth {
                state: HealthState::Restarting,
                restarts,
                last_failure: Some(failure),
            };
        });
        let noted = noted.await;
        sleep(backoff).await;
        if let Some(run) = self.present_run() {
            drop(self.hold_running_guest().await);
            let _ = run.signal("SIGKILL").await;
            run.wait(GRACE).await;
        }
        if self.present_run().is_none() && !self.has_new_run().await? {
            let start = self.plan.claimed_settings().service(&self.service.config.tasks)?.start;
            if let Some(start) = start.map(ServiceRequest::Start) {
                expect_done(
                    self.send_to_running_guest(Request::Service(start)).await?.reply().await?,
                )?;
            }
        }
        noted.and(self.forget_old_runs().await)
    }

    async fn note_health(
        self: &Arc<Self>,
        change: impl FnOnce(&mut ServiceHealth) + Send + 'static,
    ) -> Result<()> {
        let live = self.clone();
        let noted = self.tenant.run_detached(async move {
            live.edit(|record, _| {
                record.health.as_mut().map(change);
                Ok(())
            })
            .await
        });
        noted.await.map(drop)
    }

    async fn forget_old_runs(&self) -> Result<()> {
        let (records, tenant) = (self.service.records.clone(), self.tenant.clone());
        let is_past_run = |command: &Command| command.service && command.run.finished_at.is_some();
        let runs = records
            .page(Some(&tenant.id), &self.id, Paging::new(None, None)?, is_past_run)
            .await?
            .0;
        blocking(move || {
            for run in runs.into_iter().skip(KEPT_RUNS) {
                records.write_now(Durability::DaemonCrash, |tables| tables.delete(&run))?;
                for path in Log::all_paths(&tenant.paths.logs_of(&run.sandbox).join(&run.command)) {
                    tenant.discount_bytes(bytes_below(&path));
                    remove_path(&path)?;
                }
            }
            Ok(())
        })
        .await
    }
}

fn describe_end(run: &Run) -> String {
    match (run.outcome, run.exit_code.unwrap_or_default(), &run.error) {
        (_, _, Some(error)) => error.message.clone(),
        (Some(Outcome::Exited), code, _) => format!("it has exited with {code}"),
        (Some(Outcome::Signaled), code, _) => format!("it was killed by signal {}", code & 127),
        (outcome, ..) => format!("it has ended: {}", word(outcome).replace('_', " ")),
    }
}
