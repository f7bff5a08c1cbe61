//! A template's snapshot: a VM that was booted once and saved. Its files never change. Each clone
//! maps the memory privately, and gets its own copy of the scratch drive.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use hotcell_protocol::Slot;

use crate::seal::{Sealed, make_immutable};
use crate::vm::{boot_arguments, drive_file};
use crate::{Machine, Runtime, Vm, blocking, fingerprint, remove_path};

pub(crate) const STATE_FILE: &str = "state";
pub(crate) const MEMORY_FILE: &str = "memory";
const DIGESTS_FILE: &str = "digests.json";
/// Increase this when a VM's devices or the file names in its jail change.
const LAYOUT_VERSION: u8 = 4;

#[derive(Debug, Clone)]
pub struct Snapshot {
    pub(crate) dir: PathBuf,
    pub(crate) machine: Machine,
}

/// The directory is named by a hash of all inputs, so a changed input leads to a new snapshot.
pub(crate) fn directory(runtime: &Runtime, machine: &Machine) -> PathBuf {
    runtime.snapshots.join(fingerprint(&[
        &[LAYOUT_VERSION, machine.vcpus],
        runtime.fingerprint.as_bytes(),
        boot_arguments(runtime, machine).as_bytes(),
        &machine.memory_mib.to_le_bytes(),
        &machine.scratch_bytes.to_le_bytes(),
        &machine.drive_rate.bytes.to_le_bytes(),
        &machine.drive_rate.operations.to_le_bytes(),
        machine.root_image.digest.as_bytes(),
        machine.steps_image.as_ref().map_or(&[], |image| image.digest.as_bytes()),
        &serde_json::to_vec(&(&machine.service, &machine.working_set)).unwrap_or_default(),
        machine.owner.as_bytes(),
    ]))
}

impl Snapshot {
    /// Finds the machine's snapshot and verifies its files, or builds a new one. It must not be
    /// called concurrently for the same machine.
    pub async fn ensure(runtime: &Arc<Runtime>, machine: &Machine) -> Result<Self> {
        let snapshot = Self { dir: directory(runtime, machine), machine: machine.clone() };
        let found = snapshot.clone();
        blocking(move || {
            found.machine.verify_images()?;
            if found.dir.exists()
                && let Err(error) = found.verify()
            {
                tracing::warn!("building a snapshot again: {error:#}");
                found.discard()?;
            }
            Ok(())
        })
        .await?;
        if !snapshot.dir.exists() {
            let mut vm = Vm::boot(runtime, machine).await?;
            let built = snapshot.take(&mut vm).await;
            vm.destroy().await;
            built?;
        }
        Ok(snapshot)
    }

    /// The name of the snapshot's directory.
    pub fn name(&self) -> Option<String> {
        Some(self.dir.file_name()?.to_str()?.to_owned())
    }

    /// The disk space that the snapshot takes.
    pub fn bytes(&self) -> u64 {
        let files = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        files.flat_map(|file| file.metadata()).map(|file| file.blocks() * 512).sum()
    }

    fn verify(&self) -> Result<()> {
        let digests: BTreeMap<String, String> =
            serde_json::from_slice(&fs::read(self.dir.join(DIGESTS_FILE))?)?;
        digests
            .into_iter()
            .try_for_each(|(name, digest)| Sealed { path: self.dir.join(name), digest }.verify())
    }

    /// Throws the files away, so that the next [`Snapshot::ensure`] builds them again. Running
    /// clones keep their own links.
    pub fn discard(&self) -> Result<()> {
        discard(&self.dir)
    }

    async fn take(&self, vm: &mut Vm) -> Result<()> {
        vm.learn_working_set(&self.machine.working_set).await?;
        // Whatever the rehearsal loads from the root image ends up in the pages that all clones
        // share.
        vm.rehearse_for_snapshot().await?;
        self.machine.service.start_for_snapshot(vm.link()).await?;
        let jail = vm.pause_and_snapshot().await?;
        let (dir, partial) = (self.dir.clone(), self.dir.with_extension("partial"));
        blocking(move || {
            // The VM must never run again, or its scratch drive would no longer match the saved
            // memory.
            jail.stop()?;
            remove_path(&partial)?;
            fs::create_dir(&partial)?;
            let mut digests = BTreeMap::new();
            for name in [STATE_FILE, MEMORY_FILE, &drive_file(Slot::Scratch)] {
                fs::rename(jail.dir().join(name), partial.join(name))?;
                digests.insert(name.to_owned(), Sealed::without_zeros(partial.join(name))?.digest);
                make_immutable(&partial.join(name))?.sync_all()?;
            }
            fs::write(partial.join(DIGESTS_FILE), serde_json::to_vec(&digests)?)?;
            File::open(&partial)?.sync_all()?;
            Ok(fs::rename(&partial, &dir)?)
        })
        .await
        .context("cannot store the snapshot")
    }
}

pub(crate) fn discard(dir: &Path) -> Result<()> {
    let trash = dir.with_extension("partial");
    remove_path(&trash)?;
    if dir.exists() {
        fs::rename(dir, &trash)?;
    }
    remove_path(&trash)
}
