//! Follows an index to a manifest, and the manifest to its configuration and layers.

use std::collections::BTreeSet;

use oci_spec::image::{Arch, Descriptor, ImageConfiguration, ImageIndex, ImageManifest, Os};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::blobs::{BlobKind, Blobs, Expected, check_layer_sizes};
use super::scratch::{Scratch, Wanted};
use super::{Config, FetchError, Image};
use crate::{Digest, escaped};

const MAX_NESTED_INDEXES: usize = 4;
const CONFIG_TYPES: [&str; 2] =
    ["application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json"];
const LAYER_TYPE_ENDINGS: [&str; 5] = [".tar", ".tar+gzip", ".tar.gzip", ".tar+zstd", ".tar.zstd"];

/// Fetches the image whose manifest or index `descriptor` names.
pub fn image_at(
    blobs: &mut impl Blobs,
    descriptor: &Descriptor,
    scratch: &mut Scratch<'_>,
) -> Result<Image, FetchError> {
    let (digest, bytes) = document(blobs, BlobKind::Manifest, "the manifest", descriptor)?;
    image(blobs, digest, bytes, scratch)
}

/// Fetches an image, given the `bytes` of its manifest or index and their `digest`.
pub fn image(
    blobs: &mut impl Blobs,
    mut digest: Digest,
    mut bytes: Vec<u8>,
    scratch: &mut Scratch<'_>,
) -> Result<Image, FetchError> {
    for _ in 0..=MAX_NESTED_INDEXES {
        // Tell an index from a manifest by its fields. The media type in the document is optional,
        // and no digest covers the one in the HTTP header.
        let fields: Value = parse("the manifest", &bytes)?;
        let has = |field| fields.get(field).is_some();
        if has("fsLayers") {
            return Err(FetchError::Unsupported(
                "the image has Docker's obsolete schema 1; convert it with `skopeo copy`".into(),
            ));
        } else if !has("manifests") {
            return copy(blobs, digest, &parse("the manifest", &bytes)?, scratch);
        } else if has("layers") {
            return Err(FetchError::malformed("the manifest", "it is an index too"));
        }
        let index: ImageIndex = parse("the index", &bytes)?;
        let chosen = choose_platform(index.manifests().iter().collect())?;
        (digest, bytes) = document(blobs, BlobKind::Manifest, "the manifest", chosen)?;
    }
    Err(FetchError::malformed("the index", "it is nested too deeply"))
}

/// Chooses the manifest for the most basic variant of linux/amd64. Failing that, it takes one
/// without a platform, whose configuration is checked later.
pub fn choose_platform(manifests: Vec<&Descriptor>) -> Result<&Descriptor, FetchError> {
    let platforms = manifests.iter().filter_map(|&found| Some((found.platform().as_ref()?, found)));
    let ours = platforms
        .clone()
        .filter(|(platform, _)| is_ours(platform.os(), platform.architecture()))
        .min_by_key(|(platform, _)| platform.variant());
    let unmarked = || manifests.iter().copied().find(|found| found.platform().is_none());
    ours.map(|(_, found)| found).or_else(unmarked).ok_or_else(|| {
        let mut names: BTreeSet<_> = platforms
            .map(|(platform, _)| format!("{}/{}", platform.os(), platform.architecture()))
            .collect();
        names.remove("unknown/unknown"); // Attestations.
        if names.is_empty() {
            return FetchError::malformed("the index", "it lists no image");
        }
        FetchError::WrongPlatform(escaped(Vec::from_iter(names).join(", ")))
    })
}

/// Checks an image's configuration, and returns the settings that Hotcell uses and the diff ids.
/// `layers` is the number of layers in the manifest.
pub fn configuration(bytes: &[u8], layers: usize) -> Result<(Config, Vec<Digest>), FetchError> {
    let image: ImageConfiguration = parse("the configuration", bytes)?;
    if !is_ours(image.os(), image.architecture()) {
        let platform = format!("{}/{}", image.os(), image.architecture());
        return Err(FetchError::WrongPlatform(escaped(platform)));
    }
    let diff_ids = image.rootfs().diff_ids();
    if diff_ids.len() != layers {
        let cause = format!("it lists {} layers, and the manifest {layers}", diff_ids.len());
        return Err(FetchError::malformed("the configuration", cause));
    }
    let stated = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
    // Docker's format has these two lists, and OCI's does not.
    let document: serde_json::Value = parse("the configuration", bytes)?;
    let list = |key| serde_json::from_value(document["config"][key].clone()).unwrap_or_default();
    let config = image.config().as_ref().map(|config| Config {
        env: config.env().clone().unwrap_or_default(),
        user: stated(config.user()),
        working_dir: stated(config.working_dir()),
        labels: config.labels().clone().into_iter().flatten().collect(),
        shell: list("Shell"),
        on_build: list("OnBuild"),
        entrypoint: list("Entrypoint"),
        cmd: list("Cmd"),
        exposed_ports: config.exposed_ports().clone().unwrap_or_default(),
        healthcheck: serde_json::from_value(document["config"]["Healthcheck"].clone())
            .unwrap_or_default(),
    });
    let diff_ids = diff_ids.iter().map(|diff_id| diff_id.parse()).collect::<Result<_, _>>()?;
    Ok((config.unwrap_or_default(), diff_ids))
}

pub fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T, FetchError> {
    serde_json::from_slice(bytes).map_err(|error| FetchError::malformed(what, error))
}

fn copy(
    blobs: &mut impl Blobs,
    digest: Digest,
    manifest: &ImageManifest,
    scratch: &mut Scratch<'_>,
) -> Result<Image, FetchError> {
    check_type(manifest.config(), |found| CONFIG_TYPES.contains(&found))?;
    for layer in manifest.layers() {
        check_type(layer, |found| LAYER_TYPE_ENDINGS.iter().any(|end| found.ends_with(end)))?;
    }
    check_layer_sizes(manifest.layers().iter().map(Descriptor::size))?;
    let (_, config) = document(blobs, BlobKind::Other, "the configuration", manifest.config())?;
    let (config, diff_ids) = configuration(&config, manifest.layers().len())?;
    let mut layers = Vec::new();
    for (index, layer) in manifest.layers().iter().enumerate() {
        let (digest, expected) = expectation(layer)?;
        let wanted = Wanted { expected, index, diff_ids: &diff_ids };
        // `urls` are not followed: an image does not get to choose whom we contact. A registry takes
        // such a layer on trust, so its digest may be that of somebody's private layer in the cache.
        layers.push(match layer.urls() {
            Some(_) => scratch.layer(blobs.open(BlobKind::Other, &digest)?, &wanted)?,
            None => scratch.cached_layer(blobs, digest, &wanted)?,
        });
    }
    Ok(Image { digest, config, layers })
}

fn check_type(part: &Descriptor, is_known: impl Fn(&str) -> bool) -> Result<(), FetchError> {
    let media_type = part.media_type().to_string();
    if is_known(&media_type) {
        return Ok(());
    }
    Err(FetchError::Unsupported(format!(
        "the image has a part of type `{}`; name a container image that is not encrypted",
        escaped(media_type)
    )))
}

fn document(
    blobs: &mut impl Blobs,
    kind: BlobKind,
    what: &str,
    descriptor: &Descriptor,
) -> Result<(Digest, Vec<u8>), FetchError> {
    let (digest, expected) = expectation(descriptor)?;
    let bytes = expected.document(what, blobs.open(kind, &digest)?)?;
    Ok((digest, bytes))
}

fn expectation(descriptor: &Descriptor) -> Result<(Digest, Expected), FetchError> {
    let digest: Digest = descriptor.digest().to_string().parse()?;
    Ok((digest.clone(), Expected { digest: Some(digest), size: descriptor.size() }))
}

fn is_ours(os: &Os, architecture: &Arch) -> bool {
    *os == Os::Linux && *architecture == Arch::Amd64
}
