//! The read-only drive that shows a volume's files as they were last saved.

use std::io::Write;
use std::sync::Arc;

use hotcell_api::{Profile, Result};
use hotcell_protocol::unescape_git_names;
use hotcell_runtime::drive::{Drive, Image, ImageEntries, ImageEntry, ImageSource};
use hotcell_runtime::fingerprint;
use hotcell_store::Digest;
use hotcell_sync::blocking;
use hotcell_tenant::Tenant;

use super::cache::{DriveContent, Pin, Requester};
use super::mapped::MappedFiles;
use super::{DriveProvider, Layers, StoreSource, times};
use crate::plan::Plan;

impl DriveProvider {
    /// Adds the volumes' drives after those of the caches.
    pub(super) async fn add_volumes(
        self: &Arc<Self>,
        mut layers: Layers,
        (tenant, plan): (&Arc<Tenant>, &Plan),
        is_within_quota: bool,
    ) -> Result<Layers> {
        for volume in &plan.containment.policy.volumes {
            let (provider, tree, owner) = (self.clone(), volume.tree, plan.settings.owner());
            let is_vm = plan.routing.profile == Profile::Microvm;
            let requester = Requester { tenant: tenant.clone(), is_vm, is_within_quota };
            let turn = self.cache.locks.lock(&format!("{} volume {tree}", tenant.id)).await;
            let provided =
                blocking(move || (provider.volume_drive(&requester, tree, owner), turn).0);
            let (drive, pin, mapped_bytes) = provided.await?;
            layers.caches.drives.push(Some(drive));
            layers._pins.push(pin);
            layers.mapped_bytes += if volume.read_only { 0 } else { mapped_bytes };
        }
        Ok(layers)
    }

    /// Also returns the size of its memory-mapped files.
    fn volume_drive(
        &self,
        requester: &Requester,
        tree: Digest,
        owner: (u32, u32),
    ) -> Result<(Drive, Pin, u64)> {
        let store = &requester.tenant.store;
        let name = format!("{}.volume", fingerprint(&[&serde_json::to_vec(&(tree, owner))?]));
        let path = self.cache.new_base_path(&requester.tenant)?.with_file_name(name);
        let mapped = MappedFiles::of_tree(store, tree)?;
        if let Some(pin) = self.cache.pin(requester, &path)? {
            return Ok((Drive::open(&path)?, pin, mapped.bytes()));
        }
        let (mut image, source) =
            (Image::of(ImageEntry::StoredDirectory(tree)), Unescaped(StoreSource(store)));
        image.list_mapped_files(mapped.paths());
        let image = image.measure(&source)?;
        let room = self.cache.make_room(requester, image.bytes())?;
        let drive = image.write(&path, times::now(), owner)?;
        let pin = self.cache.insert(room, &drive, DriveContent::Volume(tree));
        Ok((drive, pin, mapped.bytes()))
    }
}

/// Gives each `.git` its name back.
struct Unescaped<'a>(StoreSource<'a>);

impl ImageSource<Digest> for Unescaped<'_> {
    type Error = anyhow::Error;

    fn list(&self, directory: &Digest) -> anyhow::Result<ImageEntries<Digest>> {
        let entries = self.0.list(directory)?.into_iter();
        Ok(entries.map(|(name, entry)| (unescape_git_names(&name), entry)).collect())
    }

    fn copy(&self, content: &Digest, target: &mut dyn Write) -> anyhow::Result<()> {
        self.0.copy(content, target)
    }
}
