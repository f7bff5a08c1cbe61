//! What all VMs of a daemon share, and what makes one kind of VM.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::assets::{self, Asset, Assets};
use crate::drive::Blanks;
use crate::initramfs::Archive;
use crate::jail::{Binaries, Jails};
use crate::seal::Sealed;
use crate::{Service, fingerprint, host, rehearsal, remove_path};

/// Images, a size, and what runs before the snapshot.
#[derive(Debug, Clone)]
pub struct Machine {
    pub vcpus: u8,
    pub memory_mib: u32,
    /// The size of the drive that takes writes outside the workspace.
    pub scratch_bytes: u64,
    pub root_image: Sealed,
    /// What lies on the root image.
    pub steps_image: Option<Sealed>,
    pub service: Service,
    /// Machines of different owners share no snapshot.
    pub owner: String,
    pub drive_rate: DriveRate,
}

/// What Firecracker lets each drive do in a second. Zero is no limit.
#[derive(Debug, Clone, Copy)]
pub struct DriveRate {
    pub bytes: u64,
    pub operations: u64,
}

impl Machine {
    pub fn memory_bytes(&self) -> u64 {
        u64::from(self.memory_mib) << 20
    }
}

pub struct Runtime {
    pub jails: Arc<Jails>,
    pub blanks: Blanks,
    pub firecracker_version: String,
    pub(crate) binaries: Binaries,
    pub(crate) kernel: PathBuf,
    pub(crate) initramfs: PathBuf,
    pub(crate) rehearsal: rehearsal::Repository,
    pub(crate) snapshots: PathBuf,
    /// Covers all that a snapshot depends on, except its machine.
    pub(crate) fingerprint: String,
    /// Covers the CPU and the host's kernel, outside which no snapshot is sure to work.
    pub(crate) host_fingerprint: String,
    templates: Vec<(String, Sealed)>,
}

impl Runtime {
    /// `cache` is a directory beside the jails, for what can be made again.
    pub fn open(jails: Arc<Jails>, assets: &Assets, cache: &Path, agent: &[u8]) -> Result<Self> {
        let (images, scratch) = (cache.join("images"), cache.join("scratch"));
        let snapshots = cache.join("snapshots");
        remove_path(&scratch)?;
        [&images, &scratch, &snapshots].into_iter().try_for_each(fs::create_dir_all)?;
        let mut in_use = HashSet::new();
        let mut import = |asset: &Asset, file: &str| {
            in_use.insert(images.join(&asset.stamp.id));
            asset.import(file, &images)
        };

        let firecracker = assets.require(assets::FIRECRACKER)?;
        assets::judge_firecracker(&firecracker.stamp, false).require()?;
        let binaries = Binaries {
            firecracker: import(&firecracker, "firecracker")?,
            jailer: import(&firecracker, "jailer")?,
        };
        let guest = assets.require(assets::GUEST_KERNEL)?;
        let kernel = import(&guest, "vmlinux")?;
        let initramfs = scratch.join("initramfs");
        write_initramfs(&import(&guest, "modules.cpio")?, agent, &initramfs)
            .context("cannot write the guest's initramfs")?;
        let mut templates = Vec::new();
        for name in assets.templates()? {
            let asset = assets.require(&assets::template(&name))?;
            let digest = asset.stamp.digests.get("root.ext4").cloned();
            let digest = digest.with_context(|| {
                format!("the template {name} has no digest; run `hotcell setup`")
            })?;
            templates.push((name, Sealed { path: import(&asset, "root.ext4")?, digest }));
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
        let fingerprint = fingerprint(&[
            firecracker.stamp.id.as_bytes(),
            guest.stamp.id.as_bytes(),
            agent,
            host_fingerprint.as_bytes(),
        ]);
        Ok(Self {
            jails,
            rehearsal: rehearsal::Repository::at(scratch.join("rehearsal")),
            blanks: Blanks::new(scratch),
            firecracker_version: firecracker.stamp.version,
            binaries,
            kernel,
            initramfs,
            snapshots,
            fingerprint,
            host_fingerprint,
            templates,
        })
    }

    /// For temporary files on the filesystem of the jails. Each start empties it.
    pub fn scratch(&self) -> PathBuf {
        self.snapshots.with_file_name("scratch")
    }

    /// The name and root image of each template.
    pub fn templates(&self) -> &[(String, Sealed)] {
        &self.templates
    }

    /// Clones that run keep their own links.
    pub fn discard_snapshot(&self, machine: &Machine) -> Result<()> {
        crate::snapshot::discard(&crate::snapshot::directory(self, machine))
    }

    /// Removes the snapshots that none of `machines` would use.
    pub fn keep_snapshots<'a>(&self, machines: impl Iterator<Item = &'a Machine>) -> Result<()> {
        let in_use = machines.map(|machine| crate::snapshot::directory(self, machine)).collect();
        remove_all_but(&self.snapshots, &in_use)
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
