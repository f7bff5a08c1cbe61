//! Records a built template, but only once it has booted and its service is ready.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hotcell_api::{Result, TemplateSettings, TemplateStatus};
use hotcell_guests::{MANIFEST_VERSION, Manifest, Template, TemplateRecord, layer_file};
use hotcell_home::create_dir;
use hotcell_records::Durability;
use hotcell_runtime::assets::{ROOT_FILE, STEPS_FILE};
use hotcell_runtime::remove_path;
use hotcell_runtime::warden::hard_link;
use hotcell_sync::{blocking, lock};
use hotcell_tenant::Caller;

use super::build::Build;
use super::images::Image;

impl Build {
    pub async fn publish(
        &self,
        caller: &Caller,
        image: Image,
        settings: TemplateSettings,
        source: String,
    ) -> Result<TemplateStatus> {
        let (service, tenant) = (&self.service, &self.tenant);
        let _alone = self.unless_given_up(service.naming(tenant)).await?;
        let (draft, mut record) = self.draft(image, settings, source)?;
        let known =
            service.catalog.of(&tenant.id).into_iter().find(|known| known.digest == record.digest);
        let title = if record.manifest.settings.start.is_some() {
            "taking the snapshot, and starting the service"
        } else {
            "taking the snapshot"
        };
        self.announce(title.into(), known.is_some()).await?;
        let profile = service.profiles.strictest();
        tenant.require_within_floor(profile)?;
        let directory = tenant.paths.templates().join(record.digest.hex());
        let target = directory.clone();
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
        // The draft has linked the cached layers, so from now on they count as the template's.
        let owner = tenant.clone();
        blocking(move || owner.count_other_bytes()).await?;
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

    /// Links the template's files into a directory of their own, and makes its record.
    fn draft(
        &self,
        image: Image,
        settings: TemplateSettings,
        source: String,
    ) -> Result<(PathBuf, TemplateRecord)> {
        let draft = self.new_path()?;
        create_dir(&draft, 0o700)?;
        let layers = image.layers.iter().map(|layer| (self.path_of(layer), layer_file(layer)));
        let steps = image.steps.iter().map(|steps| (steps.path.clone(), STEPS_FILE.into()));
        let mut own_bytes = 0;
        for (path, name) in BTreeSet::from_iter(layers.chain(steps)) {
            own_bytes += disk_bytes(&path)?;
            hard_link(path, draft.join(name))?;
        }
        hard_link(&image.root.path, draft.join(ROOT_FILE))?;
        let has_root = |owner: &str| {
            self.service.catalog.of(owner).iter().any(|it| it.manifest.root == image.root.digest)
        };
        // A built-in root image is free.
        let root_bytes = if has_root("") { 0 } else { disk_bytes(&image.root.path)? };
        let borrowed_bytes = if has_root(&self.tenant.id) { root_bytes } else { 0 };
        let Image { root, root_layers, layers, steps, .. } = image;
        let steps = steps.map(|steps| steps.digest);
        let manifest =
            Manifest { version: MANIFEST_VERSION, root: root.digest, steps, layers, settings };
        let record = TemplateRecord::new(
            &self.tenant.id,
            manifest,
            source,
            own_bytes + root_bytes - borrowed_bytes,
        )?;
        Ok((draft, TemplateRecord { root_layers, borrowed_bytes, ..record }))
    }
}

fn disk_bytes(file: &Path) -> Result<u64> {
    Ok(fs::metadata(file)?.blocks() * 512)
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
