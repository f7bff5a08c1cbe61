//! The state that all guests of a daemon share, and the description of one kind of guest.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use hotcell_api::TemplateSettings;

use crate::assets::{self, Asset, Assets, LAYER_PREFIX, ROOT_FILE, SETTINGS_FILE, STEPS_FILE};
use crate::container::Images;
use crate::drive::Blanks;
use crate::initramfs::Archive;
use crate::jail::{Binaries, Jails};
use crate::seal::Sealed;
use crate::shared_memory::SharedMemories;
use crate::warden::hard_link;
use crate::{Service, WorkingSet, fingerprint, host, rehearsal, remove_path};

/// One kind of guest: its images, its size, and the service that it runs.
#[derive(Debug, Clone)]
pub struct Machine {
    pub vcpus: u8,
    pub memory_mib: u32,
    /// The size of the drive that takes writes outside the workspace.
    pub scratch_bytes: u64,
    pub root_image: Sealed,
    /// The overlay layer that the template's build steps left on top of the root image.
    pub steps_image: Option<Sealed>,
    pub service: Service,
    pub working_set: WorkingSet,
    /// Machines of different owners share no snapshot.
    pub owner: String,
    pub drive_rate: DriveRate,
    /// A build's guest takes other requests, and in a container its root may install packages.
    pub is_for_build: bool,
}

/// The rate limit of each drive, per second. Zero means no limit.
#[derive(Debug, Clone, Copy)]
pub struct DriveRate {
    pub bytes: u64,
    pub operations: u64,
}

impl Machine {
    pub fn verify_images(&self) -> Result<()> {
        [&self.root_image].into_iter().chain(&self.steps_image).try_for_each(Sealed::verify)
    }

    pub fn memory_bytes(&self) -> u64 {
        u64::from(self.memory_mib) << 20
    }
}

pub struct Runtime {
    pub jails: Arc<Jails>,
    pub blanks: Blanks,
    pub images: Images,
    microvm: Option<MicroVmParts>,
    /// The agent's binary, which is bind-mounted into containers.
    pub(crate) agent: PathBuf,
    pub(crate) rehearsal: rehearsal::Repository,
    pub(crate) snapshots: PathBuf,
    pub(crate) shared_memories: SharedMemories,
    /// A hash of everything that a snapshot depends on, apart from its [`Machine`].
    pub(crate) fingerprint: String,
    /// A hash of the CPU and the host's kernel. A snapshot may not work where this differs.
    pub host_fingerprint: String,
    pub assets: Assets,
    pub(crate) emulated: bool,
    templates: Vec<BuiltIn>,
}

/// A template that `hotcell setup` built. All of its files are in one directory.
pub struct BuiltIn {
    pub name: String,
    pub root: Sealed,
    /// The digest of the steps image, if there is one.
    pub steps: Option<String>,
    /// The file names of the layers that the steps image was made from.
    pub layers: Vec<String>,
    pub settings: TemplateSettings,
}

impl BuiltIn {
    /// Puts a template's files below `images`. Templates with the same root image share one file,
    /// in case importing means copying.
    fn import(name: String, asset: &Asset, images: &Path, others: &[Self]) -> Result<Self> {
        let digest = asset.stamp.digests.get(ROOT_FILE).cloned();
        let digest = digest
            .with_context(|| format!("the template {name} has no digest; run `hotcell setup`"))?;
        // If this link fails, the import below makes the file.
        if let Some(same_root) = others.iter().find(|it| it.root.digest == digest) {
            let dir = images.join(&asset.stamp.id);
            let _ = fs::create_dir_all(&dir)
                .and_then(|()| hard_link(&same_root.root.path, dir.join(ROOT_FILE)));
        }
        let root = Sealed { path: asset.import(ROOT_FILE, images)?, digest };
        let steps = asset.stamp.digests.get(STEPS_FILE).cloned();
        let files = fs::read_dir(&asset.dir)?.flatten().flat_map(|it| it.file_name().into_string());
        let layers: Vec<_> = files.filter(|file| file.starts_with(LAYER_PREFIX)).collect();
        for file in layers.iter().map(String::as_str).chain(steps.as_ref().map(|_| STEPS_FILE)) {
            asset.import(file, images)?;
        }
        let settings =
            Some(asset.dir.join(SETTINGS_FILE)).filter(|file| file.exists()).map(fs::read);
        let settings = serde_json::from_slice(&settings.unwrap_or(Ok(b"{}".into()))?)?;
        Ok(Self { name, root, steps, layers, settings })
    }
}

pub(crate) struct MicroVmParts {
    pub binaries: Binaries,
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    version: String,
    /// The build ids of Firecracker and of the guest kernel.
    ids: String,
}

impl Runtime {
    /// `cache` is a directory beside the jails, for what can be made again.
    pub fn open(
        jails: Arc<Jails>,
        assets: &Assets,
        cache: &Path,
        agent: &[u8],
        has_microvms: bool,
        emulated: bool,
    ) -> Result<Self> {
        let (images, scratch) = (cache.join("images"), cache.join("scratch"));
        let snapshots = cache.join("snapshots");
        remove_path(&scratch)?;
        [&images, &scratch, &snapshots].into_iter().try_for_each(fs::create_dir_all)?;
        let mut in_use = HashSet::new();
        let mut import = |asset: &Asset, file: &str| {
            in_use.insert(images.join(&asset.stamp.id));
            asset.import(file, &images)
        };
        let microvm = has_microvms
            .then(|| MicroVmParts::import_assets(assets, &scratch, agent, emulated, &mut import))
            .transpose()?;
        let agent_file = scratch.join("agent");
        fs::write(&agent_file, agent).context("cannot write the guests' agent")?;
        fs::set_permissions(&agent_file, fs::Permissions::from_mode(0o555))?;
        let mut templates = Vec::<BuiltIn>::new();
        for name in assets.templates()? {
            let asset = assets.require(&assets::template(&name))?;
            in_use.insert(images.join(&asset.stamp.id));
            templates.push(BuiltIn::import(name, &asset, &images, &templates)?);
        }
        remove_all_but(&images, &in_use)?;

        let cpu =
            ["vendor_id", "model name", "stepping", "microcode", "flags"].map(host::cpu_field);
        let host_kernel = rustix::system::uname();
        let host_fingerprint = fingerprint(&[
            cpu.join("\n").as_bytes(),
            host_kernel.release().to_bytes(),
            host_kernel.version().to_bytes(),
        ]);
        let ids = microvm.as_ref().map_or("", |parts| &parts.ids);
        Ok(Self {
            jails,
            rehearsal: rehearsal::Repository::at(scratch.join("rehearsal")),
            blanks: Blanks::new(scratch),
            images: Images::default(),
            fingerprint: fingerprint(&[ids.as_bytes(), agent, host_fingerprint.as_bytes()]),
            microvm,
            agent: agent_file,
            snapshots,
            shared_memories: SharedMemories::default(),
            host_fingerprint,
            assets: assets.clone(),
            emulated,
            templates,
        })
    }

    /// Empty if this daemon runs no microVMs.
    pub fn firecracker_version(&self) -> &str {
        self.microvm.as_ref().map_or("", |parts| &parts.version)
    }

    pub(crate) fn microvm(&self) -> Result<&MicroVmParts> {
        self.microvm.as_ref().context("this needs a microVM; start the daemon with that profile")
    }

    /// A directory for temporary files on the filesystem of the jails. It is emptied when the
    /// daemon starts.
    pub fn scratch(&self) -> PathBuf {
        self.snapshots.with_file_name("scratch")
    }

    /// The templates that there were when the daemon started.
    pub fn templates(&self) -> &[BuiltIn] {
        &self.templates
    }

    /// Opens a template that `hotcell setup` has made since.
    pub fn import_template(&self, name: &str) -> Result<BuiltIn> {
        let asset = self.assets.require(&assets::template(name))?;
        BuiltIn::import(name.into(), &asset, &self.snapshots.with_file_name("images"), &[])
    }

    /// Running VMs are not affected, because they have their own hard links to the files.
    pub fn discard_snapshot(&self, machine: &Machine) -> Result<()> {
        crate::snapshot::discard(&crate::snapshot::directory(self, machine))
    }

    /// Removes the snapshots that none of `machines` would use.
    pub fn keep_snapshots<'a>(&self, machines: impl Iterator<Item = &'a Machine>) -> Result<()> {
        let in_use = machines.map(|machine| crate::snapshot::directory(self, machine)).collect();
        remove_all_but(&self.snapshots, &in_use)
    }
}

impl MicroVmParts {
    fn import_assets(
        assets: &Assets,
        scratch: &Path,
        agent: &[u8],
        emulated: bool,
        mut import: impl FnMut(&Asset, &str) -> Result<PathBuf>,
    ) -> Result<Self> {
        let firecracker = assets.require(assets::FIRECRACKER)?;
        assets::check_firecracker(&firecracker.stamp, emulated).require()?;
        let binaries = Binaries {
            firecracker: import(&firecracker, "firecracker")?,
            jailer: import(&firecracker, "jailer")?,
        };
        let (guest, initramfs) = (assets.require(assets::GUEST_KERNEL)?, scratch.join("initramfs"));
        write_initramfs(&import(&guest, "modules.cpio")?, agent, &initramfs)
            .context("cannot write the guest's initramfs")?;
        let ids = format!("{} {}", firecracker.stamp.id, guest.stamp.id);
        Ok(Self {
            binaries,
            kernel: import(&guest, "vmlinux")?,
            initramfs,
            version: firecracker.stamp.version,
            ids,
        })
    }
}

fn write_initramfs(modules: &Path, agent: &[u8], target: &Path) -> Result<()> {
    let mut archive = Archive::default();
    archive.file("init", agent)?;
    fs::write(target, [fs::read(modules)?, archive.finish()?].concat())?;
    Ok(fs::set_permissions(target, fs::Permissions::from_mode(0o444))?)
}

fn remove_all_but(directory: &Path, kept: &HashSet<PathBuf>) -> Result<()> {
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if !kept.contains(&path) {
            remove_path(&path)?;
        }
    }
    Ok(())
}
