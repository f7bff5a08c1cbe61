//! Runs one step of a build in its guest, with the step's mounts.

use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use hotcell_api::{
    BuildEvent, Code, Extract, Mount, MountSource, Result, Step, StepFiles, to_base64,
};
use hotcell_guests::Builder;
use hotcell_image::Digest;
use hotcell_protocol::build::{BuildRequest, Cover, Ownership, Selection};
use hotcell_protocol::escape_start;
use hotcell_runtime::{fingerprint, remove_path};
use hotcell_sync::blocking;

use super::build::Build;
use super::cache::{StepCache, link};
use super::request::command_of;
use super::tree_archive;

/// The archives of the files that steps take from earlier stages.
pub type Packed = Vec<(StepFiles, Digest)>;

pub struct StepRun<'a> {
    pub build: &'a Build,
    pub guest: &'a Builder,
    pub packed: &'a Packed,
}

impl StepRun<'_> {
    pub async fn run(&self, step: &Step) -> Result<()> {
        if let Some(Extract { files, from, to, chown, chmod }) = step.extract.clone() {
            return self.extract(&files, BuildRequest::Extract { from, to, chown, chmod }).await;
        }
        let path = step.mkdir.clone().or(step.directory.clone()).unwrap_or_default();
        let user = step.user.clone().unwrap_or_default();
        self.guest.request(BuildRequest::MakeDirectory { path, user }).await?;
        if step.run.is_some() { self.run_command(step).await } else { Ok(()) }
    }

    async fn run_command(&self, step: &Step) -> Result<()> {
        let mut command = command_of(step, &self.build.service.config.tasks)?;
        let mut mounts = Vec::from_iter(step.mounts.iter().flatten());
        mounts.sort_by_key(|mount| Path::new(&mount.target).components().count());
        for &mount in &mounts {
            match &mount.source {
                MountSource::SecretVariable(name) => {
                    command.env.push((mount.target.clone().into(), self.secret(name)));
                }
                _ => self.mount(mount).await?,
            }
        }
        let show = |bytes: Vec<u8>| self.show(bytes);
        self.guest.run(command, step.offline, show).await?;
        for Mount { source, target, .. } in mounts {
            // A cache only saves time, so the build goes on without it.
            if let MountSource::Cache(id) = source
                && let Err(error) = self.save_cache(id, target).await
            {
                let target = escape_start(target.as_bytes(), 200);
                self.show(format!("hotcell: the cache at {target} is not kept: {error}\n").into())
                    .await;
            }
        }
        Ok(())
    }

    async fn mount(&self, Mount { source, target, chown, mode }: &Mount) -> Result<()> {
        let (uid, gid) = self.guest.ids_of(chown.as_deref().unwrap_or("0:0")).await?;
        let ownership = |usual| Ownership { uid, gid, mode: mode.unwrap_or(usual) & 0o7777 };
        let with = match source {
            MountSource::Secret(name) => Cover::Secret(self.secret(name), ownership(0o400)),
            MountSource::Files(_) => Cover::Nothing,
            _ => Cover::Directory(ownership(0o755)),
        };
        self.guest.request(BuildRequest::Cover { path: target.clone(), with }).await?;
        let extract = |chown| BuildRequest::Extract {
            from: String::new(),
            to: target.clone(),
            chown,
            chmod: None,
        };
        match source {
            MountSource::Files(files) => self.extract(files, extract(chown.clone())).await,
            MountSource::Cache(id) if !self.build.no_cache => {
                let cached = StepCache(&self.build.tenant).find::<Digest>(&self.cache_key(id)?);
                let own = self.build.new_path()?;
                if cached.is_some_and(|(path, _)| link(&path, &own).is_ok()) {
                    self.guest.extract(extract(None), &own).await?;
                }
                Ok(remove_path(&own)?)
            }
            _ => Ok(()),
        }
    }

    async fn save_cache(&self, id: &str, target: &str) -> Result<()> {
        let selection = Selection { paths: vec![target.into()], ..Selection::default() };
        let file = self.build.new_path()?;
        let archive =
            self.guest.pack(BuildRequest::Pack(selection), &file, self.build.room()).await?;
        StepCache(&self.build.tenant).insert(&self.cache_key(id)?, archive, &file)
    }

    fn cache_key(&self, id: &str) -> Result<String> {
        Ok(fingerprint(&[b"mount", &serde_json::to_vec(&(&self.build.scope, id))?]))
    }

    /// For a brokered secret, this is its placeholder.
    fn secret(&self, name: &str) -> Vec<u8> {
        let mut secrets = self.build.recorder.provisions().secrets.into_iter();
        secrets.find(|(own, _)| own == name).map(|(_, value)| value).unwrap_or_default()
    }

    async fn extract(&self, files: &StepFiles, request: BuildRequest) -> Result<()> {
        self.guest.extract(request, &self.archive_of(files).await?).await
    }

    async fn archive_of(&self, files: &StepFiles) -> Result<PathBuf> {
        match files.clone() {
            StepFiles::Archive(blob) => self.build.copy_blob(blob).await,
            StepFiles::Stage { .. } => {
                let packed = self.packed.iter().find(|(packed, _)| packed == files);
                let unpacked = || Code::Internal.because("a stage's files were not packed");
                packed.map(|(_, archive)| self.build.path_of(archive)).ok_or_else(unpacked)
            }
            StepFiles::Tree { tree, path } => {
                let (tenant, file) = (self.build.tenant.clone(), self.build.new_path()?);
                blocking(move || {
                    let totals = tenant.store.totals(tree)?;
                    if totals.bytes.saturating_add(totals.entries << 10) > tenant.room_for_layers()
                    {
                        let too_large =
                            "its files pass the tenant's quota, or the room on the host";
                        return Err(Code::LimitExceeded.because(too_large));
                    }
                    tree_archive::write(
                        &tenant.store,
                        tree,
                        &path,
                        BufWriter::new(File::create(&file)?),
                    )?;
                    Ok(file)
                })
                .await
            }
        }
    }

    async fn show(&self, bytes: Vec<u8>) {
        let _ = self.build.events.send(BuildEvent::Output { data_base64: to_base64(&bytes) }).await;
    }
}
