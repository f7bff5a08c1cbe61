//! Runs a build's stages. Each step yields a layer, which is cached under a hash of all its inputs.
//! Steps in a row that are not cached share one guest.

use std::fs;
use std::time::Duration;

use hotcell_api::{Code, Error, Result, Stage, StageBase, Step, StepFiles};
use hotcell_guests::{Builder, GRACE};
use hotcell_image::Digest;
use hotcell_protocol::DEFAULT_UID;
use hotcell_protocol::build::{BuildRequest, Selection};
use hotcell_runtime::{Machine, fingerprint};
use hotcell_tar::EMPTY_ARCHIVE_BYTES;
use hotcell_tenant::bytes_below;
use serde::Serialize;
use tokio::time::timeout;

use super::build::Build;
use super::cache::{StepCache, link};
use super::images::Image;
use super::step::{Packed, StepRun};

pub struct Stages<'a> {
    build: &'a Build,
    running: Option<Running>,
    packed: Packed,
}

struct Running {
    guest: Builder,
    /// The root image and the layers that the guest's filesystem now equals.
    state: (String, Vec<Digest>),
    /// The size of the layers that it has given, all of which are still on its drive.
    written: u64,
}

impl<'a> Stages<'a> {
    pub fn new(build: &'a Build) -> Self {
        Self { build, running: None, packed: Packed::new() }
    }

    /// Returns the image of the last stage.
    pub async fn run(&mut self, stages: &[Stage]) -> Result<Image> {
        let (build, mut images) = (self.build, Vec::<Image>::new());
        for (stage, index) in stages.iter().zip(0..) {
            let mut image = match &stage.from {
                StageBase::Image(layers) => {
                    build.import(layers, stages.len() == 1 && stage.steps.is_empty()).await?
                }
                StageBase::Template(name) => {
                    build.inherit(&build.service.parent(&build.tenant, name)?).await?
                }
                StageBase::Stage(base) => images[usize::from(*base)].clone(),
            };
            for step in &stage.steps {
                self.take_step(&mut image, step).await?;
            }
            // Later stages' files are packed now, so that only one guest ever runs.
            for step in stages.iter().flat_map(|later| &later.steps) {
                for files in step.files() {
                    self.pack(&mut image, index, files)
                        .await
                        .map_err(|error| blame(step, error))?;
                }
            }
            images.push(image);
        }
        images.pop().ok_or_else(|| Code::InvalidRequest.because("a build needs a stage"))
    }

    /// Finds who must own the workspace. Returns `None` for the default user.
    pub async fn owner(
        &mut self,
        image: &mut Image,
        user: Option<&str>,
    ) -> Result<Option<[u32; 2]>> {
        let parse = |text: &str| {
            let (uid, gid) = text.split_once(':')?;
            Some([uid.parse().ok()?, gid.parse().ok()?])
        };
        let ids = match user {
            None => return Ok(None),
            Some("root" | "0") => [0, 0],
            Some(user) if let Some(ids) = parse(user) => ids,
            Some(user) => {
                let (build, key) = (self.build, self.key(image, &("owner", user))?);
                match StepCache(&build.tenant).find::<String>(&key).and_then(|it| parse(&it.1)) {
                    Some(ids) => ids,
                    None => {
                        let ((uid, gid), empty) =
                            (self.guest(image).await?.guest.ids_of(user).await?, build.new_path()?);
                        fs::write(&empty, "")?;
                        StepCache(&build.tenant).insert(&key, format!("{uid}:{gid}"), &empty)?;
                        [uid, gid]
                    }
                }
            }
        };
        Ok(Some(ids).filter(|ids| *ids != [DEFAULT_UID; 2]))
    }

    async fn take_step(&mut self, image: &mut Image, step: &Step) -> Result<()> {
        let of_stages =
            step.files().map(|files| self.packed.iter().find(|(packed, _)| packed == files));
        let of_stages: Vec<_> = of_stages.flatten().map(|(_, archive)| archive).collect();
        let key = self.key(
            image,
            &(Step { title: None, timeout_ms: None, no_cache: false, ..step.clone() }, of_stages),
        )?;
        let cached = (!step.no_cache).then(|| self.cached(&key)).flatten();
        self.build.announce(step.title.clone().unwrap_or_default(), cached.is_some()).await?;
        let layer = match cached {
            Some(layer) => layer,
            None => self.run_step(image, step, &key).await.map_err(|error| blame(step, error))?,
        };
        image.key = key;
        if bytes_below(&self.build.path_of(&layer)) > EMPTY_ARCHIVE_BYTES {
            image.add_layer(layer);
        }
        Ok(())
    }

    async fn run_step(&mut self, image: &mut Image, step: &Step, key: &str) -> Result<Digest> {
        let (build, packed) = (self.build, self.packed.clone());
        let (running, limits) = (self.guest(image).await?, &build.service.config.tasks);
        let work = async {
            StepRun { build, guest: &running.guest, packed: &packed }.run(step).await?;
            let room = build.room().min(2 * build.size.root_disk_bytes);
            running.guest.finish_step(build.work.path(), room).await
        };
        let limit = step.timeout_ms.map_or(limits.timeout, Duration::from_millis)
            + 2 * GRACE
            + limits.diff_timeout;
        let hung = |_| Code::BuildFailed.because("it did not end, as its guest hung");
        let (file, layer) =
            build.unless_given_up(async { timeout(limit, work).await.map_err(hung)? }).await?;
        let bytes = bytes_below(&file);
        running.written += bytes;
        running.state.1.extend((bytes > EMPTY_ARCHIVE_BYTES).then(|| layer.clone()));
        link(&file, &build.path_of(&layer))?;
        StepCache(&build.tenant).insert(key, &layer, &file).map(|()| layer)
    }

    /// Packs `files`, if they are of this stage.
    async fn pack(&mut self, image: &mut Image, index: u16, files: &StepFiles) -> Result<()> {
        let StepFiles::Stage { stage, paths, exclude, parents } = files.clone() else {
            return Ok(());
        };
        if stage != index || self.packed.iter().any(|(packed, _)| packed == files) {
            return Ok(());
        }
        let (build, selection) = (self.build, Selection { paths, exclude, parents });
        let key = self.key(image, &selection)?;
        let archive = match self.cached(&key) {
            Some(archive) => archive,
            None => {
                let (guest, file) = (&self.guest(image).await?.guest, build.new_path()?);
                let packed = guest.pack(BuildRequest::Pack(selection), &file, build.room());
                let archive = build.unless_given_up(packed).await?;
                link(&file, &build.path_of(&archive))?;
                StepCache(&build.tenant).insert(&key, &archive, &file).map(|()| archive)?
            }
        };
        self.packed.push((files.clone(), archive));
        Ok(())
    }

    fn key(&self, image: &Image, what: &impl Serialize) -> Result<String> {
        let inputs = (&self.build.scope, &image.key, &image.root.digest, &image.layers, what);
        Ok(fingerprint(&[&serde_json::to_vec(&inputs)?]))
    }

    /// Links a cached archive into the build's directory.
    fn cached(&self, key: &str) -> Option<Digest> {
        let build = Some(self.build).filter(|build| !build.no_cache)?;
        let (path, digest) = StepCache(&build.tenant).find(key)?;
        link(&path, &build.path_of(&digest)).ok().map(|()| digest)
    }

    /// Returns a guest whose filesystem is `image`.
    async fn guest(&mut self, image: &mut Image) -> Result<&mut Running> {
        let (build, state) = (self.build, (image.root.digest.clone(), image.layers.clone()));
        let is_fit =
            |it: &Running| it.state == state && it.written < build.size.root_disk_bytes / 4;
        let running = match self.running.take().filter(is_fit) {
            Some(running) => running,
            None => {
                build.unpack_steps(image).await?;
                let (root_image, steps_image) = (image.root.clone(), image.steps.clone());
                let machine = Machine { root_image, steps_image, ..build.machine.clone() };
                let guest =
                    Builder::start(&build.service.guests, &build.recorder, machine, build.profile);
                Running { guest: guest.await?, state, written: 0 }
            }
        };
        Ok(self.running.insert(running))
    }
}

fn blame(step: &Step, error: Error) -> Error {
    error.code.because(format!("{}: {error}", step.title.as_deref().unwrap_or_default()))
}
