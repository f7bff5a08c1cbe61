//! Starts the build of a template. The template gets no name here, so a failed build changes
//! nothing.

use std::sync::Arc;

use hotcell_api::{
    BuildEvent, Code, CommandSpec, Error, Profile, Result, SandboxSpec, Stage, StageBase, Step,
    StepFiles, TemplateRequest, TemplateStatus, Trust,
};
use hotcell_guests::{
    LedgerRecorder, MANIFEST_VERSION, Manifest, Plan, SettingsExt, Size, Template, TemplateRecord,
    may_be_root,
};
use hotcell_records::{Durability, new_id};
use hotcell_runtime::Machine;
use hotcell_sync::{blocking, lock};
use hotcell_tenant::{Caller, GcPin, Tenant};
use tokio::sync::mpsc;

use super::Templates;
use super::cache::link;
use super::history::Progress;
use super::request::{complete_steps, origin, take_stages};
use super::stages::Stages;

pub(super) const MAX_TEMPLATES: usize = 4096;

/// What a sandbox has changed outside its workspace.
pub struct SavedRoot {
    pub template: Arc<Template>,
    pub layer: tempfile::TempPath,
    pub digest: hotcell_image::Digest,
}

pub(super) struct Build {
    pub service: Arc<Templates>,
    pub tenant: Arc<Tenant>,
    pub events: mpsc::Sender<BuildEvent>,
    pub recorder: Arc<LedgerRecorder>,
    pub size: Size,
    /// The guest of the steps, apart from its images.
    pub machine: Machine,
    pub profile: Profile,
    /// The trust and the project. A build uses only what builds of the same two have cached.
    pub scope: (Trust, String),
    pub no_cache: bool,
    pub work: tempfile::TempDir,
    progress: Arc<Progress>,
}

impl Templates {
    /// Validates the request and starts the build. Dropping the receiver cancels the build.
    pub async fn build_template(
        self: &Arc<Self>,
        caller: &Caller,
        request: TemplateRequest,
    ) -> Result<mpsc::Receiver<BuildEvent>> {
        self.start_build(caller, request, None).await
    }

    /// Builds a template of a sandbox's own template and its changes.
    pub async fn save_template(
        self: &Arc<Self>,
        caller: &Caller,
        sandbox: &str,
        saved: SavedRoot,
    ) -> Result<mpsc::Receiver<BuildEvent>> {
        let (parent, source) =
            (Some(saved.template.digest.to_string()), format!("the sandbox {sandbox}"));
        self.start_build(
            caller,
            TemplateRequest { parent, source, ..Default::default() },
            Some(saved),
        )
        .await
    }

    pub(super) fn parent(&self, tenant: &Tenant, name: &str) -> Result<Arc<Template>> {
        let parent = self.catalog.find_template(tenant, name)?;
        self.catalog.require_trust(&parent).map(|()| parent)
    }

    async fn start_build(
        self: &Arc<Self>,
        caller: &Caller,
        mut request: TemplateRequest,
        saved: Option<SavedRoot>,
    ) -> Result<mpsc::Receiver<BuildEvent>> {
        let tenant = &caller.tenant;
        tenant.require_open()?;
        caller.may_claim(request.trust)?;
        let named = request.stages.iter().filter_map(|stage| match &stage.from {
            StageBase::Template(name) => Some(name),
            _ => None,
        });
        for name in Vec::from_iter(named.chain(&request.parent)) {
            self.planner.make_template_on_first_use(tenant, name).await?;
        }
        let stages = self.check_request(tenant, &mut request)?;
        let steps = || stages.iter().flat_map(|stage| &stage.steps);
        let plan = self.plan_steps(tenant, &request, steps()).await?;
        let recorder = self.guests.new_recorder(tenant, &new_id('b')?, &plan);
        let commands = steps().map(|step| (step.run.clone(), step.env.clone()));
        for (argv, env) in commands.chain([(None, Some(request.settings.env.clone()))]) {
            let (argv, env) = (argv.unwrap_or_default(), env.unwrap_or_default());
            recorder.require_no_secret_in(&CommandSpec { argv, env, ..Default::default() })?;
        }
        let inputs = pin_inputs(tenant, &stages).await?;
        let (size, machine) = self.guest_for_steps(tenant, &request)?;
        let mut ticket = self.admission.ticket_within_quota(tenant, size.load()).await?;
        let ((events, receiver), policy) = (mpsc::channel(16), plan.containment.policy);
        let work = tempfile::tempdir_in(self.runtime.scratch())?;
        let build = Build {
            progress: self.note_build_start(tenant, &recorder.id, &request.source),
            service: self.clone(),
            tenant: tenant.clone(),
            events: events.clone(),
            recorder,
            size,
            machine,
            profile: plan.routing.profile,
            scope: (policy.trust, policy.project),
            no_cache: request.no_cache,
            work,
        };
        let caller = caller.clone();
        tenant.spawn(async move {
            let built = async {
                build
                    .unless_given_up(async {
                        ticket.admitted().await;
                        Ok(())
                    })
                    .await?;
                build.run(&caller, &stages, request, saved).await
            };
            let mask =
                |error: Error| error.code.because(build.recorder.masker.mask_text(&error.message));
            let built = built.await.map_err(mask);
            build.service.note_build_end(&build.tenant, &build.progress, &built).await;
            let last = built.map_or_else(
                |error| BuildEvent::Failed { error },
                |result| BuildEvent::Finished { result: result.into() },
            );
            drop((build, ticket, inputs));
            tokio::spawn(async move { events.send(last).await });
        });
        Ok(receiver)
    }

    /// Gives the request its parent's settings, and returns its stages.
    fn check_request(&self, tenant: &Tenant, request: &mut TemplateRequest) -> Result<Vec<Stage>> {
        if self.catalog.of(&tenant.id).len() >= MAX_TEMPLATES {
            let limit = format!("at most {MAX_TEMPLATES} templates can be a tenant's; remove one");
            return Err(Code::LimitExceeded.because(limit));
        }
        let mut stages = take_stages(request)?;
        for stage in &mut stages {
            // A digest, unlike a name, stays the same template while the build waits.
            if let StageBase::Template(name) = &mut stage.from {
                *name = self.parent(tenant, name)?.digest.to_string();
            }
        }
        if let Some(StageBase::Template(name)) = origin(&stages) {
            let settings = std::mem::take(&mut request.settings);
            request.settings = settings.over(&self.parent(tenant, name)?.manifest.settings);
        }
        request.settings.check(&self.config.tasks)?;
        complete_steps(&mut stages, request, &self.config.tasks).map(|()| stages)
    }

    /// Checks the steps' network and secrets as a task's, and chooses their profile.
    async fn plan_steps(
        &self,
        tenant: &Arc<Tenant>,
        request: &TemplateRequest,
        steps: impl Iterator<Item = &Step>,
    ) -> Result<Plan> {
        let spec = SandboxSpec {
            network: request.network.clone(),
            secrets: request.secrets.clone(),
            trust: request.trust,
            project: request.project.clone(),
            ..SandboxSpec::default()
        };
        let (mut plan, commands) =
            (self.planner.unrouted(tenant, &spec)?, steps.filter(|it| it.run.is_some()));
        match commands.map(|step| may_be_root(step.user.as_deref())).max() {
            Some(root) => {
                plan.routing = self.planner.route(tenant, &plan, request.profile, root).await?
            }
            // Only the agent will run, as in the first boot of the result.
            None => plan.routing.profile = self.profiles.strictest(),
        }
        tenant.require_within_floor(plan.routing.profile).map(|()| plan)
    }

    fn guest_for_steps(
        &self,
        tenant: &Tenant,
        request: &TemplateRequest,
    ) -> Result<(Size, Machine)> {
        let (root, layers, settings) = (String::new(), Vec::new(), request.settings.clone());
        let manifest = Manifest { version: MANIFEST_VERSION, root, steps: None, layers, settings };
        let template =
            Template::new(TemplateRecord::new(&tenant.id, manifest, String::new(), 0)?, "".into());
        let size = self.catalog.size_of(&template, None, None);
        Ok((size, self.catalog.machine(&template, size)?))
    }
}

/// Keeps the stored objects that the stages name from garbage collection.
async fn pin_inputs(tenant: &Arc<Tenant>, stages: &[Stage]) -> Result<GcPin> {
    let (mut trees, mut blobs) = (Vec::new(), Vec::new());
    for stage in stages {
        if let StageBase::Image(layers) = &stage.from {
            blobs.extend(layers.iter().map(|layer| layer.blob));
        }
        for files in stage.steps.iter().flat_map(Step::files) {
            match *files {
                StepFiles::Archive(blob) => blobs.push(blob),
                StepFiles::Tree { tree, .. } => trees.push(tree),
                StepFiles::Stage { .. } => {}
            }
        }
    }
    let (pin, tenant) = (tenant.fetch_and_pin(&trees, &blobs).await?, tenant.clone());
    blocking(move || {
        trees.into_iter().try_for_each(|tree| tenant.require_sound_tree("copy", tree))?;
        tenant.store.missing(&blobs)?.first().map_or(Ok(pin), |blob| {
            Err(Code::ObjectsMissing.because(format!("no blob {blob} is stored; upload it first")))
        })
    })
    .await
}

impl Build {
    async fn run(
        &self,
        caller: &Caller,
        stages: &[Stage],
        TemplateRequest { mut settings, source, .. }: TemplateRequest,
        saved: Option<SavedRoot>,
    ) -> Result<TemplateStatus> {
        if stages.iter().flat_map(|stage| &stage.steps).any(|step| step.run.is_some()) {
            self.recorder.note_build();
            let _ = self.events.send(BuildEvent::Started { build: self.recorder.id.clone() }).await;
        } else {
            self.recorder.discard_events();
        }
        let built = async {
            let mut runner = Stages::new(self);
            let mut image = runner.run(stages).await?;
            if let Some(SavedRoot { layer, digest, .. }) = saved {
                link(&layer, &self.path_of(&digest))?;
                image.add_layer(digest);
            }
            settings.owner = runner.owner(&mut image, settings.user.as_deref()).await?;
            Ok::<_, Error>(image)
        };
        let (built, closed) = (built.await, self.recorder.close(Durability::DaemonCrash).await);
        let mut image = built.and_then(|image| closed.map(|_| image))?;
        self.unpack_steps(&mut image).await?;
        self.publish(caller, image, settings, source).await
    }

    /// Runs `work` until the client leaves, the daemon stops or the tenant is deleted. `work` must
    /// be safe to cancel.
    pub async fn unless_given_up<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.events.closed() => Err(Code::Interrupted.because("the client has left")),
            () = self.service.lifecycle.stopping.cancelled() => Err(Error::stopping()),
            () = self.tenant.deleted.cancelled() => Err(Code::Interrupted.because("the tenant was deleted")),
            done = work => done,
        }
    }

    pub async fn announce(&self, title: String, cached: bool) -> Result<()> {
        {
            let mut progress = lock(&self.progress);
            progress.step = Some(self.recorder.masker.mask_text(&title));
            progress.steps += 1;
            progress.cached_steps += u32::from(cached);
        }
        self.unless_given_up(async {
            let _ = self.events.send(BuildEvent::Stage { title, cached }).await;
            Ok(())
        })
        .await
    }

    pub fn room(&self) -> u64 {
        self.tenant.room_for_layers()
    }
}
