//! The images that a build's stages start from. Templates of one tenant that have the same lower
//! layers share one root image, as hard links.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use hotcell_api::{ImageLayer, Result};
use hotcell_guests::{Product, Template, UnpackJob, layer_file};
use hotcell_home::create_dir;
use hotcell_image::{Compression, Digest, Hasher, Limits};
use hotcell_runtime::assets::ROOT_FILE;
use hotcell_runtime::seal::Sealed;
use hotcell_runtime::warden::hard_link;
use hotcell_runtime::{fingerprint, random_hex};
use hotcell_sync::{blocking, lock};

use super::build::Build;
use super::cache::{StepCache, link};

/// A stage's filesystem so far. All of its files are in the build's directory.
#[derive(Clone)]
pub struct Image {
    pub root: Sealed,
    /// The diff ids of the layers of `root`, if they are known.
    pub root_layers: Vec<Digest>,
    /// The layers on top of `root`.
    pub layers: Vec<Digest>,
    /// The image of `layers`, or `None` until it is needed.
    pub steps: Option<Sealed>,
    /// The cache key of the last step.
    pub key: String,
}

impl Image {
    pub fn add_layer(&mut self, layer: Digest) {
        self.layers.push(layer);
        self.steps = None;
    }
}

impl Build {
    pub fn path_of(&self, layer: &Digest) -> PathBuf {
        self.work.path().join(layer_file(layer))
    }

    /// A path in the build's directory that nothing has yet.
    pub fn new_path(&self) -> Result<PathBuf> {
        Ok(self.work.path().join(random_hex::<8>()?))
    }

    pub async fn inherit(&self, parent: &Arc<Template>) -> Result<Image> {
        self.unless_given_up(self.service.pools.fetch_template(&self.tenant, parent)).await?;
        let layers = parent.manifest.layers.clone();
        for layer in &layers {
            link(&parent.directory().join(layer_file(layer)), &self.path_of(layer))?;
        }
        let steps = match parent.steps() {
            Some(steps) => Some(self.take_over(steps).await?),
            None => None,
        };
        let (root, root_layers) =
            (self.take_over(parent.root()).await?, lock(&parent.record).root_layers.clone());
        Ok(Image { root, root_layers, layers, steps, key: String::new() })
    }

    /// Makes an image of `layers`. With `may_split`, its top layers can stay out of the root image.
    pub async fn import(&self, layers: &[ImageLayer], may_split: bool) -> Result<Image> {
        let diff_ids: Vec<_> = layers.iter().map(|layer| layer.diff_id.clone()).collect();
        let lower = if may_split {
            self.choose_root_layers(layers, &diff_ids).await?
        } else {
            layers.len()
        };
        let (root_layers, key) = (diff_ids[..lower].to_vec(), root_key(&diff_ids[..lower])?);
        let known = self.find_root(&root_layers, &key).await;
        let is_cached = known.is_some() && lower == layers.len();
        self.announce("unpacking the layers".into(), is_cached).await?;
        let files = if is_cached { Vec::new() } else { self.copy_layers(layers).await? };
        // The upper layers come first, so that a bad one leaves no root image in the cache.
        let mut upper = Vec::new();
        if lower < layers.len() {
            let layer = self.unpack(files.clone(), Product::UpperLayer { lower }).await?.path;
            let file = File::open(&layer)?;
            upper.push(blocking(move || Ok(Hasher::sha256().digest_of_reader(file)?)).await?);
            link(&layer, &self.path_of(&upper[0]))?;
        }
        let root = match known {
            Some(root) => root,
            None => {
                let root = self.unpack(files[..lower].to_vec(), Product::RootImage).await?;
                // The entry is a directory, since a new time on the image would mean hashing it
                // again.
                let (entry, image) = (self.new_path()?, File::open(&root.path)?);
                blocking(move || Ok(image.sync_all()?)).await?;
                create_dir(&entry, 0o700)?;
                hard_link(&root.path, entry.join(ROOT_FILE))?;
                StepCache(&self.tenant).insert(&key, &root.digest, &entry)?;
                root
            }
        };
        Ok(Image { root, root_layers, layers: upper, steps: None, key: String::new() })
    }

    /// Makes the image of the layers on top of the root, unless it exists.
    pub async fn unpack_steps(&self, image: &mut Image) -> Result<()> {
        if image.steps.is_none() && !image.layers.is_empty() {
            let layers =
                image.layers.iter().map(|it| (self.path_of(it), Compression::None, it.clone()));
            image.steps = Some(self.unpack(layers.collect(), Product::StepsImage).await?);
        }
        Ok(())
    }

    /// Links an image into the build's directory, and verifies it.
    async fn take_over(&self, image: Sealed) -> Result<Sealed> {
        let own = Sealed { path: self.new_path()?, digest: image.digest.clone() };
        blocking(move || {
            hard_link(&image.path, &own.path)?;
            Ok(image.verify().map(|()| own)?)
        })
        .await
    }

    /// Finds a sound root image of exactly these layers.
    async fn find_root(&self, layers: &[Digest], key: &str) -> Option<Sealed> {
        let cached = StepCache(&self.tenant).find(key);
        let cached = cached.map(|(entry, digest)| Sealed { path: entry.join(ROOT_FILE), digest });
        let templates = self.service.catalog.of(&self.tenant.id).into_iter();
        let mut templates = templates.filter(|it| {
            it.is_here() && !layers.is_empty() && lock(&it.record).root_layers == layers
        });
        for image in cached.into_iter().chain(templates.next().map(|it| it.root())) {
            if let Ok(own) = self.take_over(image).await {
                return Some(own);
            }
        }
        None
    }

    async fn choose_root_layers(
        &self,
        layers: &[ImageLayer],
        diff_ids: &[Digest],
    ) -> Result<usize> {
        let (tenant, blobs) =
            (self.tenant.clone(), Vec::from_iter(layers.iter().map(|it| it.blob)));
        let sizes =
            blocking(move || blobs.into_iter().map(|it| Ok(tenant.store.blob(it)?.0)).collect());
        let sizes: Vec<u64> = sizes.await?;
        let shared = self.service.catalog.of(&self.tenant.id).into_iter().map(|template| {
            let record = lock(&template.record);
            record.root_layers.iter().zip(diff_ids).take_while(|(one, other)| one == other).count()
        });
        Ok(root_layer_count(&sizes, shared.max().unwrap_or(0)))
    }

    async fn copy_layers(
        &self,
        layers: &[ImageLayer],
    ) -> Result<Vec<(PathBuf, Compression, Digest)>> {
        let mut files = Vec::new();
        for ImageLayer { blob, compression, diff_id } in layers.iter().cloned() {
            files.push((self.copy_blob(blob).await?, compression, diff_id));
        }
        Ok(files)
    }

    pub async fn copy_blob(&self, blob: hotcell_store::Digest) -> Result<PathBuf> {
        let (service, tenant, path) =
            (self.service.clone(), self.tenant.clone(), self.work.path().join(blob.hex()));
        blocking(move || {
            if !path.exists() {
                service.disk.require_room(tenant.store.blob(blob)?.0)?;
                tenant.store.copy_blob(blob, &mut File::create(&path)?)?;
            }
            Ok(path)
        })
        .await
    }

    async fn unpack(
        &self,
        layers: Vec<(PathBuf, Compression, Digest)>,
        product: Product,
    ) -> Result<Sealed> {
        // The steps' layers have been counted against the quota already.
        let counted = match product {
            Product::StepsImage => {
                layers.iter().map(|(path, ..)| hotcell_tenant::bytes_below(path)).sum()
            }
            _ => 0,
        };
        let limits = Limits { bytes: self.room() + counted, layers: 1024, ..Limits::default() };
        let job = UnpackJob { layers, product, limits, target: self.new_path()? };
        self.unless_given_up(job.run(self.work.path())).await
    }
}

fn root_key(layers: &[Digest]) -> Result<String> {
    Ok(fingerprint(&[b"root", &serde_json::to_vec(layers)?]))
}

/// Chooses how many layers go into the root image. `shared` of them are at the bottom of another
/// template's root too.
fn root_layer_count(sizes: &[u64], shared: usize) -> usize {
    let (total, above) =
        (sizes.iter().sum::<u64>(), |count: usize| sizes[count..].iter().sum::<u64>());
    if shared > 0 && above(shared) <= total / 2 {
        return shared;
    }
    // A little on top of a large base is most likely all that tells this image from the next.
    (1..sizes.len()).find(|&count| above(count) <= total / 50).unwrap_or(sizes.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_root_is_what_images_have_or_will_have_in_common() {
        for (sizes, shared, expected) in [
            (&[900, 90, 5, 5][..], 0, 2),
            (&[900, 90, 5, 5], 1, 1),
            (&[900, 90, 5, 5], 4, 4),
            (&[600, 400], 0, 2),
            (&[100, 900], 1, 2),
            (&[1], 0, 1),
            (&[], 0, 0),
        ] {
            assert_eq!(root_layer_count(sizes, shared), expected, "{sizes:?} {shared}");
        }
    }
}
