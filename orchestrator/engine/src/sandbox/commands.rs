//! The commands of a sandbox. Each runs on, whether or not a client is attached.

use std::collections::BTreeMap;
use std::sync::Arc;

use hotcell_api::{Code, Command, CommandPage, CommandSpec, Error, Result, Run, RunState};
use hotcell_guests::{
    Ending, Execution, ExitContext, Follower, ProblemLog, RunExt, ask, plan_command, unexpected,
    wire_command,
};
use hotcell_protocol::host::{Call, Link};
use hotcell_protocol::{Reply, Request};
use hotcell_records::{Durability, Paging, Table, new_id};
use hotcell_sync::lock;
use hotcell_tenant::Tenant;
use serde::{Deserialize, Serialize};
use tokio::sync::RwLockReadGuard;
use tokio_util::sync::CancellationToken;

use super::driver::HAS_ENDED;
use super::live::LiveSandbox;
use super::{Sandboxes, end};

const MAX_RUNNING_COMMANDS: usize = 128;

/// What a later daemon needs to go on with a command.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CommandJob {
    timeout_ms: Option<u64>,
    /// Its own, without the sandbox's and the template's.
    pub env: BTreeMap<String, String>,
    pub directory: Option<String>,
}

#[derive(Clone)]
pub struct RunningCommand {
    pub execution: Arc<Execution<Command>>,
    pub job: Arc<CommandJob>,
}

impl Sandboxes {
    /// Returns once the command has started. With `attach`, its follower misses no output.
    pub async fn start_command(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        sandbox: &str,
        mut spec: CommandSpec,
        attach: bool,
    ) -> Result<(Command, Option<Follower<Command>>)> {
        let live = self.live_sandbox(tenant, sandbox).await?;
        let CommandSpec { timeout_ms, env, directory, .. } = spec.clone();
        spec.env = lock(&live.job).env.clone().into_iter().chain(spec.env).collect();
        let spec = plan_command(live.plan.settings.complete(spec), &self.config.tasks, None)?;
        live.recorder.require_no_secret_in(&spec)?;
        live.admit_user(spec.user.as_deref()).await?;
        tenant.require_open()?;
        let job = CommandJob { timeout_ms, env, directory };
        tenant.run_detached(live.start_command(spec, job.into(), attach)).await
    }

    /// Leaves out the template's service.
    pub async fn running_commands(
        &self,
        tenant: &Tenant,
        sandbox: &str,
    ) -> Result<Vec<RunningCommand>> {
        let live = self.live_sandbox(tenant, sandbox).await?;
        Ok(lock(&live.commands)
            .values()
            .filter(|it| !it.execution.record().service)
            .cloned()
            .collect())
    }

    pub async fn command(
        &self,
        tenant: &Tenant,
        sandbox: &str,
        id: &str,
    ) -> Result<Arc<Execution<Command>>> {
        let live = self.live.get(tenant, sandbox);
        if let Some(running) = live.and_then(|live| lock(&live.commands).get(id).cloned()) {
            return Ok(running.execution);
        }
        let sandbox = self.sandbox(tenant, sandbox).await?.sandbox;
        let command = self
            .records
            .find::<Command>(&tenant.id, id)
            .await?
            .filter(|found| found.sandbox == sandbox);
        let command = command.ok_or_else(|| {
            Error::absent("command", id, &format!("hotcell sandbox ps {sandbox}"))
        })?;
        let stem = tenant.paths.logs_of(&sandbox).join(&command.command);
        tenant.fetch_files(Table::Command, id, &tenant.paths.logs()).await?;
        Ok(Execution::past(command, stem))
    }

    /// For input or a signal, which need the guest.
    pub async fn wake_sandbox(&self, tenant: &Tenant, sandbox: &str) -> Result<()> {
        self.live_sandbox(tenant, sandbox).await?.wake().await.map(drop)
    }

    pub async fn commands(
        &self,
        tenant: &Tenant,
        sandbox: &str,
        state: Option<RunState>,
        paging: Paging,
    ) -> Result<CommandPage> {
        self.sandbox(tenant, sandbox).await?;
        let wanted = move |command: &Command| state.is_none_or(|state| state == command.run.state);
        let (commands, next_cursor) =
            self.records.page(Some(&tenant.id), sandbox, paging, wanted).await?;
        Ok(CommandPage { commands, next_cursor })
    }
}

impl LiveSandbox {
    async fn start_command(
        self: Arc<Self>,
        spec: CommandSpec,
        job: Arc<CommandJob>,
        attach: bool,
    ) -> Result<(Command, Option<Follower<Command>>)> {
        let request = Request::Exec(wire_command(&spec, &self.service.config.tasks, true)?);
        let (was_paused, _in_use) = (self.is_paused(), self.wake().await?);
        let starting = self.workspace.read().await;
        let mut record = self.new_command(&spec)?;
        if was_paused {
            record.run.notices = self.record().notices;
        }
        self.record_and_send(starting, (record, job), request, attach).await
    }

    pub(super) fn new_command(&self, spec: &CommandSpec) -> Result<Command> {
        let (command, run) = (new_id('c')?, Run::new(RunState::Running, spec));
        Ok(Command { pid: None, service: false, command, sandbox: self.id.clone(), run })
    }

    /// Records a command, sends its request, and follows it from then on. `starting` keeps the guest
    /// from being frozen until the request is sent.
    pub(super) async fn record_and_send(
        self: &Arc<Self>,
        starting: RwLockReadGuard<'_, ()>,
        (mut record, job): (Command, Arc<CommandJob>),
        request: Request,
        attach: bool,
    ) -> Result<(Command, Option<Follower<Command>>)> {
        let (link, id) = (&self.guest()?.link().clone(), record.command.clone());
        let execution = self.enter_command(record.clone(), job.clone());
        let recorded = match lock(&self.commands).len() {
            running if running <= MAX_RUNNING_COMMANDS || record.service => {
                Ok((self.tenant.id.clone(), record.clone(), job.clone()))
            }
            _ => Err(Code::Busy.because(format!(
                "{MAX_RUNNING_COMMANDS} commands run in this sandbox; wait for one, or kill it"
            ))),
        };
        let recorded = self.service.records.write(Durability::DaemonCrash, move |tables| {
            recorded.and_then(|(tenant, record, job)| tables.insert(&tenant, &record, &*job))
        });
        self.tenant
            .count_bytes(recorded.await.inspect_err(|_| drop(lock(&self.commands).remove(&id)))?);

        let follower = attach.then(|| execution.follow([0, 0], true));
        let problems = self.recorder.new_problem_log();
        let (exec, running) = (link.call_named(&id, request), self.running.token());
        drop(starting);
        // The agent works in order: by this answer, it has started the command or refused it.
        if let Ok(Reply::Pid(pid)) = ask(link, Request::Pid { exec: exec.id() }).await {
            record.pid = Some(pid);
            execution.publish(record.clone());
            let saved = record.clone();
            // Without it, the command only goes by its id after a restart.
            let _ = self
                .service
                .records
                .write(Durability::DaemonCrash, move |it| it.update(&saved))
                .await;
        }
        let refusal =
            exec.try_reply().filter(|reply| matches!(reply, Reply::Refused(_))).map(unexpected);
        self.running.spawn(self.clone().supervise_to_end(
            execution,
            (job, problems),
            link.clone(),
            Ok(exec),
        ));
        drop(running);
        refusal.map_or(Ok((record, follower)), Err)
    }

    pub(super) fn enter_command(
        &self,
        record: Command,
        job: Arc<CommandJob>,
    ) -> Arc<Execution<Command>> {
        let (id, stem) =
            (record.command.clone(), self.tenant.paths.logs_of(&self.id).join(&record.command));
        let execution = Execution::new(record, stem, CancellationToken::new());
        lock(&self.commands).insert(id, RunningCommand { execution: execution.clone(), job });
        execution
    }

    /// The guest keeps the command's status until that is durable here.
    pub(super) async fn supervise_to_end(
        self: Arc<Self>,
        execution: Arc<Execution<Command>>,
        (job, problems): (Arc<CommandJob>, ProblemLog),
        link: Link,
        exec: Result<Call>,
    ) {
        let mut record = execution.record();
        let guest = || lock(&self.attached).guest.clone();
        let supervised = async {
            let exec = exec.as_ref().map_err(Error::clone)?;
            let ending = execution.supervise(&self.recorder, &link, (exec, [0, 0]), None).await?;
            let Ending::Replied(reply) = ending else {
                return Err(Code::GuestFailed.because("the guest hung"));
            };
            let context = ExitContext {
                cancelled: false,
                timeout_ms: job.timeout_ms,
                plan: &self.plan,
                size: lock(&self.job).placement.size,
                max_processes: self.service.config.tasks.max_processes,
            };
            let reply = match guest() {
                Some(guest) => {
                    let reply = guest.add_limit_hits(guest.check_for_drive_failure(reply));
                    guest.require_sound_drives().await.map(|()| reply)?
                }
                None => reply,
            };
            record.run.record_reply(reply, &context)
        };
        match supervised.await.and(execution.seal_output(&mut record, Durability::PowerLoss).await)
        {
            Err(_) if self.ending() >= Some(end::Ending::Removed) => {
                record.run.fail(Code::Interrupted.because("the sandbox was removed"));
            }
            Err(error) if error.code == Code::GuestFailed => {
                // The link only knows that it was closed.
                let cause = guest().and_then(|guest| guest.failure());
                record.run.fail(cause.or(self.record().error).unwrap_or(error));
            }
            Err(error) => record.run.fail(error),
            Ok(()) => {
                let has_ended = self.ending().map(|_| HAS_ENDED);
                record.run.notices.extend(has_ended.or(*lock(&self.kill_notice)).map(String::from));
            }
        }
        self.recorder.explain(&problems, &mut record.run).await;
        record.run.mark_finished();
        let saved = record.clone();
        let save = self
            .service
            .records
            .persist(Durability::PowerLoss, move |tables| tables.update(&saved));
        if let Err(error) = save.await {
            record.run.fail(error);
        }
        self.service.metrics.count_run(&self.tenant, "command", &record.run);
        lock(&self.commands).remove(&record.command);
        // Its clients find it again on its new host.
        if self.ending() != Some(end::Ending::Moved) {
            execution.publish(record);
        }
        execution.close();
    }
}
