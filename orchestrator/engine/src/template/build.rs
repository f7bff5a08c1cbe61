//! Builds a template. It is recorded only once it has booted and its service is ready. It gets no
//! name here, so a failed build changes nothing.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use hotcell_api::{
    BuildEvent, Code, DEFAULT_TEMPLATE, Error, ImageLayer, Result, TemplateRequest, TemplateStatus,
};
use hotcell_guests::{
    MANIFEST_VERSION, Manifest, SettingsExt, Size, Template, TemplateRecord, UnpackJob, layer_file,
};
use hotcell_home::create_dir;
use hotcell_image::{Compression, Limits};
use hotcell_records::Durability;
use hotcell_runtime::assets::{ROOT_FILE, STEPS_FILE};
use hotcell_runtime::remove_path;
use hotcell_runtime::seal::Sealed;
use hotcell_sync::{blocking, lock};
use hotcell_tenant::{Caller, GcPin, Tenant};
use tokio::sync::mpsc;

use super::Templates;
use super::steps::check_step;

const MAX_STEPS: usize = 128;
const MAX_TEMPLATES: usize = 256;
const MAX_SOURCE_CHARACTERS: usize = 500;

pub(super) struct Build {
    pub service: Arc<Templates>,
    pub tenant: Arc<Tenant>,
    pub events: mpsc::Sender<BuildEvent>,
    /// The manifest, which is filled in as the build goes on.
    pub manifest: Manifest,
    pub size: Size,
    /// The scratch directory. Its `draft` becomes the template's directory.
    pub work: tempfile::TempDir,
}

impl Templates {
    /// Validates the request and starts the build. Dropping the receiver cancels the build.
    pub async fn build_template(
        self: &Arc<Self>,
        caller: &Caller,
        mut request: TemplateRequest,
    ) -> Result<mpsc::Receiver<BuildEvent>> {
        let tenant = &caller.tenant;
        tenant.require_open()?;
        let parent = match (request.layers.is_empty(), request.parent.as_deref()) {
            (true, name) => {
                Some(self.catalog.find_template(tenant, name.unwrap_or(DEFAULT_TEMPLATE))?)
            }
            (false, None) => None,
            (false, Some(_)) => {
                return Err(Code::InvalidRequest.because("give layers or a parent, and not both"));
            }
        };
        parent.iter().try_for_each(|parent| self.catalog.require_trust(parent))?;
        if let Some(parent) = &parent {
            request.settings = request.settings.over(&parent.manifest.settings);
        }
        let trees = self.check_request(tenant, &request).await?;
        let manifest = Manifest {
            version: MANIFEST_VERSION,
            root: String::new(),
            steps: None,
            layers: Vec::new(),
            settings: request.settings.clone(),
        };
        let size = self.catalog.size_of(
            &Template::new(
                TemplateRecord::new(&tenant.id, manifest.clone(), String::new(), 0)?,
                "".into(),
            ),
            None,
            None,
        );
        let mut ticket = self.admission.ticket_within_quota(tenant, size.load()).await?;
        let (events, receiver) = mpsc::channel(16);
        let work = tempfile::tempdir_in(self.runtime.scratch())?;
        let (mut build, caller) = (
            Build { service: self.clone(), tenant: tenant.clone(), events, manifest, size, work },
            caller.clone(),
        );
        tenant.spawn(async move {
            let built = async {
                build
                    .unless_given_up(async {
                        ticket.admitted().await;
                        Ok(())
                    })
                    .await?;
                build.make_images(parent.as_ref(), &request).await?;
                build.publish(&caller, request.source).await
            };
            let last = built.await.map_or_else(
                |error| BuildEvent::Failed { error },
                |result| BuildEvent::Finished { result: result.into() },
            );
            let events = build.events.clone();
            drop((build, ticket, trees));
            tokio::spawn(async move { events.send(last).await });
        });
        Ok(receiver)
    }

    async fn check_request(
        &self,
        tenant: &Arc<Tenant>,
        request: &TemplateRequest,
    ) -> Result<GcPin> {
        request.settings.check(&self.config.tasks)?;
        let too_many = |limit: usize, what: &str| {
            Err(Code::LimitExceeded.because(format!("at most {limit} {what}")))
        };
        if request.steps.len() > MAX_STEPS || request.layers.len() > Limits::default().layers {
            return too_many(MAX_STEPS, "steps, and 256 layers, can make a template");
        } else if request.source.chars().count() > MAX_SOURCE_CHARACTERS {
            return too_many(MAX_SOURCE_CHARACTERS, "characters can describe its source");
        } else if self.catalog.of(&tenant.id).len() >= MAX_TEMPLATES {
            return too_many(MAX_TEMPLATES, "templates can be a tenant's; remove one");
        }
        for (step, number) in request.steps.iter().zip(1..) {
            check_step(step, &request.settings, &self.config.tasks)
                .map_err(|error| error.code.because(format!("step {number}: {error}")))?;
        }
        let trees: Vec<_> =
            request.steps.iter().flat_map(|step| &step.copy).map(|copy| copy.tree).collect();
        let blobs: Vec<_> = request.layers.iter().map(|layer| layer.blob).collect();
        let (hold, tenant) = (tenant.fetch_and_pin(&trees, &blobs).await?, tenant.clone());
        blocking(move || {
            trees.into_iter().try_for_each(|tree| tenant.require_sound_tree("copy", tree))?;
            let missing = tenant.store.missing(&blobs)?;
            missing.first().map_or(Ok(hold), |blob| {
                Err(Code::ObjectsMissing
                    .because(format!("layers: no blob {blob} is stored; upload it first")))
            })
        })
        .await
    }
}

impl Build {
    pub fn draft(&self) -> std::path::PathBuf {
        self.work.path().join("draft")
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
        self.unless_given_up(async {
            let _ = self.events.send(BuildEvent::Stage { title, cached }).await;
            Ok(())
        })
        .await
    }

    pub fn room(&self) -> u64 {
        self.tenant.room_for_layers()
    }

    /// Makes the image of the steps so far.
    pub async fn unpack_steps(&mut self) -> Result<()> {
        let layers =
            self.manifest.layers.iter().map(|layer| {
                (self.draft().join(layer_file(layer)), Compression::None, layer.clone())
            });
        self.manifest.steps = Some(self.unpack(layers.collect(), STEPS_FILE).await?.digest);
        Ok(())
    }

    async fn make_images(
        &mut self,
        parent: Option<&Arc<Template>>,
        request: &TemplateRequest,
    ) -> Result<()> {
        create_dir(&self.draft(), 0o700)?;
        match parent {
            Some(parent) => self.inherit(parent).await?,
            None => self.manifest.root = self.import(&request.layers).await?.digest,
        }
        self.run_steps(&request.steps, request.no_cache).await
    }

    async fn inherit(&mut self, parent: &Arc<Template>) -> Result<()> {
        self.unless_given_up(self.service.pools.fetch_template(&self.tenant, parent)).await?;
        let names = parent
            .manifest
            .layers
            .iter()
            .map(layer_file)
            .chain(parent.steps().map(|_| STEPS_FILE.into()));
        for name in names.chain([ROOT_FILE.into()]).collect::<std::collections::BTreeSet<_>>() {
            fs::hard_link(parent.directory().join(&name), self.draft().join(name))?;
        }
        self.manifest =
            Manifest { settings: self.manifest.settings.clone(), ..parent.manifest.clone() };
        let images = [Some(parent.root()), parent.steps()];
        blocking(move || Ok(images.iter().flatten().try_for_each(Sealed::verify)?)).await
    }

    async fn import(&self, layers: &[ImageLayer]) -> Result<Sealed> {
        self.announce("unpacking the layers".into(), false).await?;
        let mut files = Vec::new();
        for ImageLayer { blob, compression, diff_id } in layers.iter().cloned() {
            let (service, tenant, path) =
                (self.service.clone(), self.tenant.clone(), self.work.path().join(blob.hex()));
            files.push((path.clone(), compression, diff_id));
            blocking(move || {
                service.disk.require_room(tenant.store.blob(blob)?.0)?;
                Ok(tenant.store.copy_blob(blob, &mut File::create(path)?)?)
            })
            .await?;
        }
        self.unpack(files, ROOT_FILE).await
    }

    async fn unpack(
        &self,
        layers: Vec<(std::path::PathBuf, Compression, hotcell_image::Digest)>,
        name: &str,
    ) -> Result<Sealed> {
        let limits = Limits { bytes: self.room(), ..Limits::default() };
        let job = UnpackJob {
            layers,
            is_overlay: name == STEPS_FILE,
            limits,
            target: self.draft().join(name),
        };
        self.unless_given_up(job.run(self.work.path())).await
    }

    async fn publish(&self, caller: &Caller, source: String) -> Result<TemplateStatus> {
        let (service, tenant) = (&self.service, &self.tenant);
        let _alone = self.unless_given_up(service.naming(tenant)).await?;
        let mut record = TemplateRecord::new(
            &tenant.id,
            self.manifest.clone(),
            source,
            own_bytes(&self.draft(), service, &self.manifest)?,
        )?;
        let known =
            service.catalog.of(&tenant.id).into_iter().find(|known| known.digest == record.digest);
        let title = if self.manifest.settings.start.is_some() {
            "taking the snapshot, and starting the service"
        } else {
            "taking the snapshot"
        };
        self.announce(title.into(), known.is_some()).await?;
        let profile = service.profiles.strictest();
        tenant.require_within_floor(profile)?;
        let directory = tenant.paths.templates().join(record.digest.hex());
        let (draft, target) = (self.draft(), directory.clone());
        if let Some(known) = known {
            // Storing the identical files again repairs any that were damaged.
            blocking(move || store(&draft, &target)).await?;
            record =
                TemplateRecord { touched_at: record.touched_at, ..lock(&known.record).clone() };
            service.pools.pool(tenant, &known, self.size, profile)?.self_test().await?;
            service
                .save_templates(
                    caller,
                    "template.build",
                    known.digest.to_string(),
                    vec![(known.clone(), record)],
                )
                .await?;
            return Ok(service.describe(&known, known.digest.to_string()));
        }
        tenant.require_storage(tenant.stored_bytes() + record.stored_bytes)?;
        let (template, actor) =
            (Arc::new(Template::new(record.clone(), directory.join(ROOT_FILE))), caller.clone());
        let published = async {
            blocking(move || store(&draft, &target)).await?;
            service.pools.pool(tenant, &template, self.size, profile)?.self_test().await?;
            let saved = service.records.write(Durability::PowerLoss, move |tables| {
                actor.audit(
                    tables,
                    "template.build",
                    (&actor.tenant.id, &actor.tenant.name),
                    &record.digest.to_string(),
                )?;
                Ok(tables.insert(&actor.tenant.id, &record, &())? + record.stored_bytes)
            });
            saved.await
        };
        tenant.count_bytes(published.await.inspect_err(|_| {
            service.pools.forget_template(&template);
            let _ = remove_path(&directory);
        })?);
        service.catalog.insert(template.clone());
        if !tenant.objects().is_complete() {
            let _ = self.announce("uploading it for the other hosts".into(), false).await;
            service.publish_templates(tenant).await?;
        }
        Ok(service.describe(&template, template.digest.to_string()))
    }
}

/// Returns the bytes that count against the tenant, which exclude a built-in root image.
fn own_bytes(draft: &Path, service: &Templates, manifest: &Manifest) -> Result<u64> {
    let is_borrowed =
        service.catalog.of("").iter().any(|built_in| built_in.manifest.root == manifest.root);
    let files =
        fs::read_dir(draft)?.flatten().filter(|file| !is_borrowed || file.file_name() != ROOT_FILE);
    files.map(|file| Ok(file.metadata()?.blocks() * 512)).sum()
}

fn store(draft: &Path, directory: &Path) -> Result<()> {
    create_dir(directory, 0o700)?;
    for file in fs::read_dir(draft)? {
        let file = file?;
        File::open(file.path())?.sync_all()?;
        fs::rename(file.path(), directory.join(file.file_name()))?;
    }
    Ok(directory.ancestors().take(3).try_for_each(|directory| File::open(directory)?.sync_all())?)
}
