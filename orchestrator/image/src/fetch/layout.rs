//! An OCI image layout: `index.json` and `blobs/`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use oci_spec::distribution::Reference;
use oci_spec::image::{ANNOTATION_REF_NAME, Descriptor, ImageIndex};

use super::blobs::{self, BlobKind, Blobs};
use super::scratch::Scratch;
use super::{FetchError, Image, manifest};
use crate::{Digest, escaped};

/// Docker puts the whole name here, and only the tag in the standard annotation.
const ANNOTATION_FULL_NAME: &str = "io.containerd.image.name";

struct Directory<'a>(&'a Path);

impl Blobs for Directory<'_> {
    fn open(&mut self, _: BlobKind, digest: &Digest) -> Result<Box<dyn Read + '_>, FetchError> {
        Ok(Box::new(open_file(&self.0.join(blob_path(digest)))?))
    }
}

pub fn fetch(
    dir: &Path,
    tag: Option<&str>,
    scratch: &mut Scratch<'_>,
) -> Result<Image, FetchError> {
    let index = blobs::document("index.json", open_file(&dir.join("index.json"))?)?;
    image(&mut Directory(dir), &manifest::parse("index.json", &index)?, tag, scratch)
}

pub fn image(
    blobs: &mut impl Blobs,
    index: &ImageIndex,
    tag: Option<&str>,
    scratch: &mut Scratch<'_>,
) -> Result<Image, FetchError> {
    let found = select(index.manifests(), tag, names)?;
    // One name may stand for several platforms, or several names for one image.
    let distinct = |key: fn(&Descriptor) -> String| {
        found.iter().map(|&descriptor| key(descriptor)).collect::<BTreeSet<_>>().len()
    };
    if distinct(|found| names(found).concat()) > 1
        && distinct(|found| found.digest().to_string()) > 1
    {
        return Err(ambiguous(index.manifests(), names));
    }
    manifest::image_at(blobs, manifest::choose_platform(found)?, scratch)
}

/// Returns the images that are named `tag`, or all of them if no tag is given. It fails if there
/// are none.
pub fn select<'a, T>(
    images: &'a [T],
    tag: Option<&str>,
    names: fn(&T) -> Vec<&str>,
) -> Result<Vec<&'a T>, FetchError> {
    let full = |name: &str| name.parse::<Reference>().ok();
    let is_wanted = |image: &&T| {
        tag.is_none_or(|tag| {
            names(image)
                .into_iter()
                .any(|name| name == tag || full(tag).is_some_and(|tag| full(name) == Some(tag)))
        })
    };
    let found: Vec<_> = images.iter().filter(is_wanted).collect();
    match tag {
        _ if !found.is_empty() => Ok(found),
        Some(tag) => Err(FetchError::NotFound(format!(
            "the source has no image `{}`; it has: {}",
            escaped(tag),
            listed(images, names)
        ))),
        None => Err(FetchError::NotFound("the source holds no image".into())),
    }
}

pub fn ambiguous<T>(images: &[T], names: fn(&T) -> Vec<&str>) -> FetchError {
    let names = listed(images, names);
    FetchError::NotFound(format!("the source holds several images; add `:` and one of: {names}"))
}

pub fn blob_path(digest: &Digest) -> String {
    format!("blobs/{}", digest.to_string().replace(':', "/"))
}

/// Opens a regular file and refuses anything else, because opening a FIFO would hang.
pub fn open_file(path: &Path) -> Result<File, FetchError> {
    let file = fs::metadata(path).and_then(|metadata| match metadata.is_file() {
        true => File::open(path),
        false => Err(io::Error::other("it is no regular file")),
    });
    file.map_err(|error| FetchError::read(&escaped(path.as_os_str().as_bytes()), &error))
}

fn listed<T>(images: &[T], names: fn(&T) -> Vec<&str>) -> String {
    let names: BTreeSet<_> = images.iter().flat_map(names).collect();
    if names.is_empty() { "no names".into() } else { escaped(Vec::from_iter(names).join(", ")) }
}

fn names(descriptor: &Descriptor) -> Vec<&str> {
    let annotation = |key| Some(descriptor.annotations().as_ref()?.get(key)?.as_str());
    [ANNOTATION_FULL_NAME, ANNOTATION_REF_NAME].into_iter().filter_map(annotation).collect()
}
