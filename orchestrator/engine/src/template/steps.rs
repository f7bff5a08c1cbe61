//! Runs a build's steps. Each runs in its own VM and yields a layer, which is cached under a hash
//! of all its inputs.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use hotcell_api::{
    BuildEvent, Code, CopyStep, Error, Profile, Result, Start, Step, TemplateSettings, to_base64,
};
use hotcell_guests::{
    GRACE, Lease, SettingsExt, Template, TemplateRecord, archive, ask, expect_done, layer_file,
};
use hotcell_home::config::{MIN_DISK, Tasks};
use hotcell_home::create_dir;
use hotcell_protocol::files::{FileOperation, FileRequest};
use hotcell_protocol::{Access, Command, Reply, Request, escape_start};
use hotcell_runtime::assets::ROOT_FILE;
use hotcell_runtime::{
    Attachment, Cell, Vm, escape_for_message, fingerprint, remove_path, run_to_end,
};
use tokio::time::timeout;

use super::build::Build;

impl Build {
    pub async fn run_steps(&mut self, steps: &[Step], no_cache: bool) -> Result<()> {
        let mut is_unpacked = true;
        for (step, number) in steps.iter().zip(1..) {
            let (manifest, title) = (&self.manifest, step_title(step, number));
            let inputs = (
                &manifest.root,
                &manifest.layers,
                &manifest.settings.env,
                &manifest.settings.directory,
                &step.run,
                &step.copy,
                &step.user,
            );
            let key = fingerprint(&[&serde_json::to_vec(&inputs)?]);
            let cached = self.cached(&key).filter(|_| !no_cache);
            self.announce(title.clone(), cached.is_some()).await?;
            let (path, layer) = match cached {
                Some(cached) => cached,
                None => {
                    if !is_unpacked {
                        self.unpack_steps().await?;
                    }
                    self.run_step(step, &title, &key).await?
                }
            };
            let name = self.draft().join(layer_file(&layer));
            remove_path(&name)?;
            fs::hard_link(&path, name)?;
            File::open(path)?.set_modified(SystemTime::now())?;
            self.manifest.layers.push(layer);
            is_unpacked = false;
        }
        if is_unpacked { Ok(()) } else { self.unpack_steps().await }
    }

    /// Finds a step's cached layer. Its file's name is the key followed by the layer's digest.
    fn cached(&self, key: &str) -> Option<(PathBuf, hotcell_image::Digest)> {
        fs::read_dir(self.tenant.paths.cached_steps()).ok()?.flatten().find_map(|entry| {
            Some((entry.path(), entry.file_name().to_str()?.strip_prefix(key)?.parse().ok()?))
        })
    }

    async fn run_step(
        &self,
        step: &Step,
        title: &str,
        key: &str,
    ) -> Result<(PathBuf, hotcell_image::Digest)> {
        let service = &self.service;
        let needs_a_vm =
            |lack: Error| lack.code.because(format!("{title} needs a microVM, but {lack}"));
        service.profiles.require(Profile::Microvm).map_err(needs_a_vm)?;
        let so_far = Template::new(
            TemplateRecord::new(&self.tenant.id, self.manifest.clone(), String::new(), 0)?,
            self.draft().join(ROOT_FILE),
        );
        let mut machine = service.catalog.machine(&so_far, self.size)?;
        machine.service.start = None;
        let mut vm = Lease::of(
            Cell::Vm(Vm::boot(&service.runtime, &machine).await?.into()),
            Start::Boot,
            &service.lifecycle.background,
        );
        let command = step_command(step, &self.manifest.settings, &service.config.tasks)?;
        let limit = command.timeout.unwrap_or_default() + GRACE + service.config.tasks.diff_timeout;
        let work = async {
            machine.service.start(vm.link()).await?;
            match &step.copy {
                Some(copy) => self.copy(&mut vm, copy, command.user, title).await?,
                None => {
                    let events = self.events.clone();
                    let show = move |bytes: Vec<u8>| {
                        let events = events.clone();
                        async move {
                            drop(
                                events
                                    .send(BuildEvent::Output { data_base64: to_base64(&bytes) })
                                    .await,
                            )
                        }
                    };
                    run_to_end(vm.link(), title, command, show).await?;
                }
            }
            expect_done(ask(vm.link(), Request::Finish { sync: false }).await?)?;
            let (layer, room) =
                (self.work.path().join("layer"), self.room().min(2 * self.size.root_disk_bytes));
            let what = format!("what {title} wrote");
            archive::receive(
                &vm.link().call(Request::ExportRoot),
                &layer,
                room,
                &what,
                &Default::default(),
            )
            .await
        };
        let hung = |_| Code::BuildFailed.because(format!("{title} did not end, as its guest hung"));
        let layer =
            self.unless_given_up(async { timeout(limit, work).await.map_err(hung)? }).await?;
        create_dir(&self.tenant.paths.cached_steps(), 0o700)?;
        self.cached(key).into_iter().try_for_each(|(earlier, _)| remove_path(&earlier))?;
        let path = self.tenant.paths.cached_steps().join(format!("{key}{layer}"));
        fs::rename(self.work.path().join("layer"), &path)?;
        self.tenant.count_bytes(fs::metadata(&path)?.len());
        Ok((path, layer))
    }

    async fn copy(&self, vm: &mut Cell, copy: &CopyStep, user: String, title: &str) -> Result<()> {
        let layers = self.service.drives.layers_to_copy(&self.tenant, copy.tree).await?;
        vm.prepare_workspace(MIN_DISK.0).await?;
        let attachment = Attachment {
            delta: layers.delta.clone(),
            ..Attachment::of(layers.repository.clone(), Access::ReadOnly)
        };
        expect_done(vm.claim(&attachment).await?.reply().await?)?;
        let request = FileRequest {
            is_privileged: false,
            user,
            path: copy.path.clone().into(),
            operation: FileOperation::Copy { to: copy.to.clone().into() },
        };
        match vm.link().call(Request::File(request)).reply().await? {
            Reply::FileFailed(_, cause) | Reply::Refused(cause) => Err(Code::BuildFailed
                .because(format!("{title} failed: {}", escape_for_message(&cause)))),
            _ => Ok(()),
        }
    }
}

pub fn check_step(step: &Step, settings: &TemplateSettings, limits: &Tasks) -> Result<()> {
    let is_path = |path: &str| (1..4096).contains(&path.len()) && !path.contains('\0');
    match (&step.run, &step.copy) {
        (Some(_), None) => step_command(step, settings, limits).map(drop),
        (None, Some(copy))
            if is_path(&copy.path) && is_path(&copy.to) && copy.to.starts_with('/') =>
        {
            let hidden = ["/workspace", "/artifacts", "/run", "/dev", "/proc", "/sys"]
                .into_iter()
                .find(|top| Path::new(&copy.to).starts_with(top));
            hidden.map_or_else(
                || step_command(step, settings, limits).map(drop),
                |top| {
                    Err(Code::InvalidRequest.because(format!(
                        "a template keeps nothing in {top}; copy to a place such as /opt"
                    )))
                },
            )
        }
        (None, Some(_)) => Err(Code::InvalidRequest.because("copy to an absolute path")),
        _ => Err(Code::InvalidRequest.because("give it either run or copy")),
    }
}

fn step_command(step: &Step, settings: &TemplateSettings, limits: &Tasks) -> Result<Command> {
    let settings = TemplateSettings {
        user: Some(step.user.clone().unwrap_or_else(|| "root".into())),
        ..settings.clone()
    };
    let timeout = step.timeout_ms.map_or(limits.timeout, Duration::from_millis);
    settings.own_command(step.run.as_deref().unwrap_or(&["copy".into()]), Some(timeout), limits)
}

fn step_title(step: &Step, number: usize) -> String {
    let what = match (step.run.as_deref().unwrap_or_default(), &step.copy) {
        (_, Some(copy)) => format!("copy to {}", copy.to),
        ([_, flag, script], _) if flag.starts_with('-') && flag.ends_with('c') => {
            script.trim().replace('\n', "; ")
        }
        (argv, _) => argv.join(" "),
    };
    format!("step {number} ({})", escape_start(what.as_bytes(), 100))
}
