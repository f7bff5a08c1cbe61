//! Dispatches the host's requests in the order in which they arrive.

use std::collections::VecDeque;
use std::fs;
use std::io::BufWriter;
use std::path::Path;
use std::rc::Rc;
use std::sync::RwLockWriteGuard;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hotcell_protocol::guest::Responder;
use hotcell_protocol::{
    Channel, Claim, Command, Decoys, ExportPart, Provisions, Renewal, Reply, Request, RequestId,
    SECRETS_DIR, ServiceRequest,
};
use rustix::mount::mount_bind;
use rustix::time::{ClockId, clock_settime};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;
use tokio::task::{spawn_blocking, spawn_local, yield_now};

use crate::artifacts::Artifacts;
use crate::blocking::BlockingStream;
use crate::boot::PRIVATE_DIR;
use crate::caches::BadCachePath;
use crate::clock::Clock;
use crate::control::{Control, Controls};
use crate::drive_errors::DriveErrors;
use crate::observer::Observer;
use crate::provisioning::Provisioned;
use crate::reaper::Reaper;
use crate::service::{self, reseed};
use crate::user::User;
use crate::working_set::{Recording, WorkingSet};
use crate::workspace::{Mounts, Workspace};
use crate::{
    Platform, artifacts, build, cgroup, decoys, exec, files, flushes, layer, ports, seccomp, sys,
    usage, workspace,
};

const CORK_TIMEOUT: Duration = Duration::from_millis(200);
/// How many recent commands `Request::Pid` can ask about. A host starts fewer at one time.
const MAX_RECENT_PIDS: usize = 256;

pub struct Agent {
    platform: Platform,
    reaper: Reaper,
    artifacts: Artifacts,
    observer: Observer,
    /// This is `None` before a claim, and always in a container, whose workspace the host manages.
    workspace: Option<Workspace>,
    /// The mounts that a pooled guest has made before its claim.
    premounted: Mounts,
    recording: Option<Recording>,
    working_set: WorkingSet,
    provisioned: Provisioned,
    has_failed_claim: bool,
    drive_errors: Rc<DriveErrors>,
    clock: Clock,
    controls: Controls,
    service: Option<service::Run>,
    pids: VecDeque<(RequestId, Option<u32>)>,
    frozen: Option<cgroup::Frozen>,
    file_changes_blocked: Option<RwLockWriteGuard<'static, ()>>,
}

impl Agent {
    pub fn start(platform: Platform) -> Result<Self> {
        let (artifacts, observer, drive_errors) = if platform == Platform::MicroVm {
            // Every clone of a snapshot has the same kernel boot id, so a file that `renew`
            // rewrites is mounted over it.
            fs::write(boot_id_path(), "")?;
            mount_bind(boot_id_path(), "/proc/sys/kernel/random/boot_id")?;
            (Artifacts::for_microvm()?, Observer::for_microvm()?, DriveErrors::watch()?)
        } else {
            // The filter must be installed before any other thread starts, so that all inherit it.
            let listener = seccomp::install(platform == Platform::Runc)
                .context("cannot install the seccomp filter")?;
            (Artifacts::for_container()?, Observer::for_container(listener), DriveErrors::default())
        };
        Ok(Self {
            platform,
            reaper: Reaper::start()?,
            artifacts,
            observer,
            workspace: None,
            premounted: Mounts::default(),
            recording: None,
            working_set: WorkingSet::default(),
            provisioned: Provisioned::default(),
            has_failed_claim: false,
            drive_errors: drive_errors.into(),
            clock: Clock::start(),
            controls: Controls::default(),
            service: None,
            pids: VecDeque::new(),
            frozen: None,
            file_changes_blocked: None,
        })
    }

    pub async fn dispatch_requests(mut self, mut queue: UnboundedReceiver<(Request, Responder)>) {
        let mut batch = None;
        while let Some((request, responder)) = queue.recv().await {
            if matches!(request, Request::Finish { .. }) {
                batch = Some(batch_replies(&responder));
            }
            self.handle(request, responder).await;
            batch.take_if(|_| queue.is_empty());
        }
    }

    async fn handle(&mut self, request: Request, responder: Responder) {
        match request {
            Request::Freeze => self.clock.stop(),
            Request::Thaw(_) => self.clock.resume(),
            _ => {}
        }
        match request {
            Request::Ping => responder.reply(Reply::Done),
            Request::Claim(claim) => {
                let claimed = match self.claim(&claim) {
                    Err(error) if error.is::<BadCachePath>() => {
                        Reply::Refused(format!("{error:#}"))
                    }
                    claimed => to_reply(claimed),
                };
                // The host's disk may have been full while this guest waited in the pool.
                let claimed = self.check_drive_errors(claimed);
                self.has_failed_claim = claimed != Reply::Done;
                responder.reply(claimed);
                // Yielding lets the reply be sent before the next request blocks this thread.
                yield_now().await;
            }
            Request::Enter(provisions) => {
                let entered = self.enter(&provisions);
                self.has_failed_claim = entered.is_err();
                responder.reply(to_reply(entered));
            }
            // The host freezes a container itself. The agent only waits for file changes in
            // progress, and blocks new ones.
            Request::Freeze if self.is_container() => {
                self.file_changes_blocked.get_or_insert_with(files::block_changes);
                responder.reply(to_reply(flushes::sync_drives(self.platform)));
            }
            Request::Thaw(_) if self.is_container() => {
                self.file_changes_blocked = None;
                responder.reply(Reply::Done);
            }
            // An absolute directory needs no workspace, because a service is checked before there is
            // one.
            Request::Exec(command)
                if self.has_failed_claim
                    || (self.workspace.is_none()
                        && !self.is_container()
                        && !command.directory.starts_with(b"/")) =>
            {
                responder.reply(no_workspace())
            }
            Request::Exec(command) => {
                let output =
                    Channel::BOTH.map(|it| Box::new(responder.stream(it)) as Box<dyn exec::Output>);
                let command = (responder.id(), self.complete(command));
                let (id, reply) = (responder.id(), move |reply| responder.reply(reply));
                let started = exec::start(self.exec_context(), command, output, reply);
                self.register_command(id, &started.control);
            }
            Request::Service(request) => self.handle_service(request, responder).await,
            Request::Pid { exec } => {
                let pid = self.pids.iter().find(|(id, _)| *id == exec).and_then(|(_, pid)| *pid);
                responder.reply(pid.map_or(Reply::Done, Reply::Pid));
            }
            Request::Home(name) => responder.reply(
                User::find_on(self.platform, &name)
                    .map_or_else(Reply::Refused, |user| Reply::Home(user.home)),
            ),
            Request::Usage => responder.reply(
                usage::measure().map_or_else(|error| to_reply(Err(error.into())), Reply::Usage),
            ),
            Request::KillAll => {
                self.reaper.kill_all().await;
                responder.reply(Reply::Done);
            }
            Request::MakeDurable => responder.reply(to_reply(flushes::set_durable(true))),
            Request::File(request) => {
                match files::start(self.platform, request, &responder, self.observer.clone()) {
                    Ok(control) => self.controls.insert(responder.id(), &control),
                    Err(error) => responder.reply(Reply::Failed(error.to_string())),
                }
            }
            Request::Build(request) => match build::start(self.platform, request, &responder) {
                Ok(control) => self.controls.insert(responder.id(), &control),
                Err(error) => responder.reply(Reply::Failed(error.to_string())),
            },
            Request::PlaceWorkspace(path) => responder.reply(
                workspace::place(path, &mut self.premounted)
                    .map_or_else(|error| Reply::Refused(format!("{error:#}")), |()| Reply::Done),
            ),
            Request::Input { exec, offset, bytes, end } => {
                let Some(control) = self.controls.get(exec) else {
                    return responder.reply(Reply::Done);
                };
                spawn_local(async move {
                    tokio::select! {
                        biased;
                        reply = control.feed(offset, &bytes, end) => responder.reply(reply),
                        () = responder.released() => {}
                    }
                });
            }
            Request::Signal { exec, signal } => {
                self.controls.get(exec).inspect(|control| control.signal(signal));
                responder.reply(Reply::Done);
            }
            Request::Resize { exec, size } => {
                self.controls.get(exec).inspect(|control| control.resize(size));
                responder.reply(Reply::Done);
            }
            Request::WatchArtifacts { max_bytes } => {
                self.artifacts
                    .send_to(BlockingStream::buffered(responder.stream(Channel::Main)), max_bytes);
            }
            Request::Finish { sync } => {
                let finished = to_reply(self.finish(sync).await);
                responder.reply(self.check_drive_errors(finished));
            }
            Request::Export(options) => {
                let part = ExportPart::Workspace { options, synced: Vec::new(), with_git: false };
                self.send_export(part, responder).await;
            }
            Request::ExportPart(part) => self.send_export(part, responder).await,
            Request::Freeze => {
                let frozen = to_reply(self.freeze().await);
                responder.reply(self.check_drive_errors(frozen));
            }
            Request::Thaw(renewal) => {
                responder.reply(to_reply(renew(&renewal)));
                self.frozen = None;
            }
            Request::ExportRoot => {
                let frozen = cgroup::freeze_commands().await;
                self.send_archive(responder, move |stream| {
                    let _held =
                        (frozen.context("cannot freeze the commands")?, files::block_changes());
                    layer::export(&mut Default::default(), stream)
                })
                .await;
            }
            Request::ExportCache { index } => {
                let cache = self.provisioned.caches.get(usize::from(index)).cloned();
                let frozen = match self.is_container() {
                    true => Ok(None),
                    false => cgroup::freeze_commands().await,
                };
                self.send_archive(responder, |stream| {
                    let _frozen = frozen.context("cannot freeze the commands")?;
                    cache.context("there is no such cache")?.export(stream)
                })
                .await;
            }
            Request::Observe => self.observe(None, responder),
            Request::ObserveWithDecoys(decoys) => self.observe(Some(&decoys), responder),
            Request::ExportArtifacts { max_bytes } => {
                let artifacts = self.artifacts.clone();
                self.send_archive(responder, move |stream| {
                    artifacts.export(stream, max_bytes);
                    Ok(())
                })
                .await;
            }
            // A connection can wait for a full backlog, which only later requests can empty.
            Request::Connect { port } => {
                spawn_local(ports::connect(port, responder, self.controls.clone()));
            }
            Request::Reset => responder.reply(to_reply(self.reset().await)),
            Request::Unmount => responder.reply(to_reply(self.unclaim(Mounts::unmount).await)),
            Request::StandBy => responder.reply(to_reply(self.unclaim(Mounts::stand_by).await)),
            Request::Premount(repository) => {
                responder.reply(to_reply(self.premounted.premount(repository)))
            }
            Request::RecordWorkingSet => {
                responder.reply(to_reply(Recording::start().map(|it| self.recording = Some(it))))
            }
            Request::KeepWorkingSet { max_bytes } => {
                let recording = self.recording.take().context("nothing is being recorded");
                let kept = recording.and_then(|it| it.finish(max_bytes));
                responder.reply(to_reply(kept.map(|it| self.working_set = it)));
            }
            Request::TouchWorkingSet => {
                self.working_set.interrupt(self.workspace.is_some());
                let working_set = self.working_set.clone();
                let touched = spawn_blocking(move || Ok(working_set.touch()?));
                spawn_local(async move {
                    responder.reply(to_reply(touched.await.map_err(Into::into).flatten()));
                });
            }
        }
    }

    async fn handle_service(&mut self, request: ServiceRequest, responder: Responder) {
        match (request, &self.service) {
            (ServiceRequest::Start(command), _) => {
                let started = self.start_service(responder.id(), command).await;
                responder.reply(to_reply(started));
            }
            (ServiceRequest::Reseed, _) => {
                spawn_local(async move { responder.reply(reseed::reseed().await) });
            }
            (ServiceRequest::Follow { is_recorded }, Some(run)) => {
                let (id, control) = (responder.id(), run.started.control.clone());
                run.follow(responder, is_recorded);
                self.register_command(id, &control);
            }
            (ServiceRequest::Find, Some(run)) if run.is_news() => {
                responder.reply(Reply::Pid(run.started.control.leader().unwrap_or_default()));
            }
            (ServiceRequest::Find, _) => responder.reply(Reply::Done),
            (ServiceRequest::Follow { .. }, None) => {
                responder.reply(Reply::Refused("the service has not been started".into()));
            }
        }
    }

    async fn start_service(&mut self, id: RequestId, command: Command) -> Result<()> {
        if let Some(processes) = self.service.take().and_then(|run| run.started.processes) {
            processes.kill_all().await.context("cannot end the service's last run")?;
        }
        let mut command = self.complete(command);
        if !self.is_container() {
            reseed::add_hooks(&mut command).context("cannot write the hooks that reseed clones")?;
        }
        let context = self.exec_context();
        let run =
            service::Run::start(|output, reply| exec::start(context, (id, command), output, reply));
        self.service = Some(run);
        Ok(())
    }

    /// Gives a command that is about to start the variables of the claim.
    fn complete(&self, mut command: Command) -> Command {
        self.workspace.as_ref().inspect(|_| self.observer.drop_unused_probes());
        let variables = self.provisioned.variables.iter().cloned();
        command.env.splice(..0, variables.map(|(name, value)| (name.into(), value.into())));
        command
    }

    fn exec_context(&self) -> exec::Context<'_> {
        let Self { platform, reaper, observer, clock, drive_errors, .. } = self;
        exec::Context { platform: *platform, reaper, observer, clock, drive_errors }
    }

    async fn send_archive(
        &self,
        responder: Responder,
        write: impl FnOnce(BufWriter<BlockingStream>) -> Result<()> + Send + 'static,
    ) {
        let stream = BlockingStream::buffered(responder.stream(Channel::Main));
        let sent = spawn_blocking(move || write(stream)).await;
        responder.reply(self.check_drive_errors(to_reply(sent.map_err(Into::into).flatten())));
    }

    fn observe(&self, decoys: Option<&Decoys>, responder: Responder) {
        let stream = BlockingStream::buffered(responder.stream(Channel::Main));
        let planted = decoys.map(decoys::plant).transpose();
        let observing = planted.and_then(|planted| self.observer.send_to(stream, planted));
        responder.reply_lazily(to_reply(observing.and_then(|()| self.watch_files())));
    }

    fn is_container(&self) -> bool {
        self.platform != Platform::MicroVm
    }

    fn watch_files(&self) -> Result<()> {
        let secrets = self.provisioned.has_secrets.then_some(SECRETS_DIR);
        let read: Vec<_> =
            [workspace::directory()].into_iter().chain(secrets).map(Path::new).collect();
        let caches = self.provisioned.caches.iter().map(|cache| cache.path.as_path());
        let written: Vec<_> = ["/", "/dev/shm"].map(Path::new).into_iter().chain(caches).collect();
        self.observer.watch_files(&read, &written)
    }

    async fn unclaim(&mut self, unmount: fn(&mut Mounts) -> Result<()>) -> Result<()> {
        if let Some(workspace) = self.workspace.take() {
            // An unread fanotify event keeps its file open, which would make the unmount fail.
            let observer = self.observer.clone();
            spawn_blocking(move || observer.stop()).await??;
            self.premounted = workspace.mounts;
        }
        unmount(&mut self.premounted)
    }

    fn register_command(&mut self, id: RequestId, control: &Rc<Control>) {
        self.controls.insert(id, control);
        self.pids.truncate(MAX_RECENT_PIDS);
        self.pids.push_front((id, control.leader()));
    }

    fn check_drive_errors(&self, reply: Reply) -> Reply {
        if self.drive_errors.any() { Reply::DriveFailed } else { reply }
    }

    fn claim(&mut self, claim: &Claim) -> Result<()> {
        ensure!(self.workspace.is_none(), "the guest already has a workspace");
        self.working_set.interrupt(true);
        renew(&claim.renewal)?;
        self.workspace = Some(Workspace::mount(claim, std::mem::take(&mut self.premounted))?);
        if claim.provisions.is_some() {
            workspace::give_to_owner(Path::new(artifacts::DIR))?;
        }
        self.provisioned = claim
            .provisions
            .as_ref()
            .map(Provisioned::for_microvm)
            .transpose()?
            .unwrap_or_default();
        Ok(())
    }

    fn enter(&mut self, provisions: &Provisions) -> Result<()> {
        if !*build::IS_BUILD {
            workspace::give_to_owner(Path::new(artifacts::DIR))?;
        }
        self.provisioned = match self.is_container() {
            true => Provisioned::for_container(provisions)?,
            false => Provisioned::for_microvm(provisions)?,
        };
        Ok(())
    }

    async fn freeze(&mut self) -> Result<()> {
        if self.frozen.is_none() {
            self.frozen = cgroup::freeze_commands().await.context("cannot freeze the commands")?;
        }
        let observer = self.observer.clone();
        spawn_blocking(move || {
            observer.flush();
            flushes::sync_drives(Platform::MicroVm)
        })
        .await?
    }

    async fn finish(&self, sync: bool) -> Result<()> {
        self.reaper.kill_all().await;
        let (artifacts, platform) = (self.artifacts.clone(), self.platform);
        let provisioned = (!self.is_container()).then(|| self.provisioned.clone());
        let (observer, sides) =
            (self.observer.clone(), self.workspace.as_ref().map(Workspace::sides));
        spawn_blocking(move || {
            artifacts.finish();
            observer.finish(sides.as_ref().map(|(upper, _)| upper.as_path()));
            provisioned.inspect(Provisioned::tear_down);
            if sync { flushes::sync_drives(platform) } else { Ok(()) }
        })
        .await?
    }

    async fn send_export(&self, part: ExportPart, responder: Responder) {
        let exported = self.export(part, &responder).await;
        responder.reply(self.check_drive_errors(exported.unwrap_or_else(|it| to_reply(Err(it)))));
    }

    async fn export(&self, part: ExportPart, responder: &Responder) -> Result<Reply> {
        let mut stream = BlockingStream::buffered(responder.stream(Channel::Main));
        let sides = match part {
            ExportPart::Workspace { .. } => self.workspace.as_ref().map(Workspace::sides),
            ExportPart::Volume(index) => {
                self.provisioned.caches.get(usize::from(index)).and_then(|it| it.layers.clone())
            }
        };
        let Some((upper, base)) = sides else { return Ok(no_workspace()) };
        let _frozen = cgroup::freeze_commands().await.context("cannot freeze the commands")?;
        let export = spawn_blocking(move || {
            let _held = files::block_changes();
            hotcell_overlay::export_part(None, (&upper, &base), &part, &mut stream)
        });
        Ok(match export.await? {
            Ok(()) => Reply::Done,
            Err(hotcell_overlay::Error::Limit(reason)) => Reply::Refused(reason),
            Err(error) => Reply::Failed(error.to_string()),
        })
    }

    async fn reset(&self) -> Result<()> {
        let workspace = self.workspace.clone().context("the guest has no workspace")?;
        self.reaper.kill_all().await;
        let observer = self.observer.clone();
        let reset = spawn_blocking(move || {
            observer.flush();
            let _held = files::block_changes();
            workspace.reset()
        });
        reset.await?.and_then(|()| self.watch_files())
    }
}

/// Corks the link so that the next replies share a packet. The cork is removed when the returned
/// sender is dropped, or after `CORK_TIMEOUT`.
fn batch_replies(responder: &Responder) -> oneshot::Sender<()> {
    let (cork, (batch, batch_ended)) = (responder.cork(), oneshot::channel());
    spawn_local(async move {
        let _ = tokio::time::timeout(CORK_TIMEOUT, batch_ended).await;
        drop(cork);
    });
    batch
}

fn renew(renewal: &Renewal) -> Result<()> {
    // The entropy comes first, since the jump of the clock makes OpenSSL ask for some.
    sys::reseed(renewal.entropy).context("cannot reseed the random generator")?;
    clock_settime(ClockId::Realtime, renewal.unix_time.try_into()?)
        .context("cannot set the clock")?;
    Ok(renewal.boot_id.iter().try_for_each(|id| fs::write(boot_id_path(), format!("{id}\n")))?)
}

fn boot_id_path() -> String {
    format!("{PRIVATE_DIR}/boot_id")
}

fn to_reply(result: Result<()>) -> Reply {
    result.map_or_else(|error| Reply::Failed(format!("{error:#}")), |()| Reply::Done)
}

fn no_workspace() -> Reply {
    Reply::Failed("the guest has no workspace".into())
}
