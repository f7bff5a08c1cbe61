//! What `docker save` writes: since Docker 25 an OCI layout in a tar archive, and before that a
//! `manifest.json` that names its members. Members are read in place, never extracted.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;

use hotcell_tar::{EntryKind, Reader};
use oci_spec::image::ImageIndex;
use serde::Deserialize;

use super::blobs::{self, BlobKind, Blobs, Expected};
use super::scratch::{Scratch, Wanted};
use super::{FetchError, Image, layout, manifest};
use crate::file_range::FileRange;
use crate::{Compression, Digest, Limits, MAX_TAR_HEADER_BYTES, escaped};

const MAX_MEMBERS: u64 = 100_000;
const MAX_FOLLOWED_LINKS: usize = 8;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

enum Member {
    File {
        offset: u64,
        size: u64,
    },
    /// A link to another member. A layer that occurs twice is stored only once.
    Link(String),
}

struct Archive {
    file: File,
    members: HashMap<String, Member>,
}

pub fn fetch(
    path: &Path,
    tag: Option<&str>,
    scratch: &mut Scratch<'_>,
) -> Result<Image, FetchError> {
    let mut archive = Archive::new(decompressed(layout::open_file(path)?, scratch.dir)?)?;
    let has_old_form = archive.members.contains_key("manifest.json");
    if archive.members.contains_key("index.json") {
        // Some versions of Docker leave an image without a tag out of the index.
        match manifest::parse::<ImageIndex>("index.json", &archive.document("index.json")?) {
            Ok(index) if !index.manifests().is_empty() => {
                return layout::image(&mut archive, &index, tag, scratch);
            }
            Err(error) if !has_old_form => return Err(error),
            _ => {}
        }
    }
    if !has_old_form {
        return Err(FetchError::NotFound(
            "the archive holds no image; make it with `docker save`, not `docker export`".into(),
        ));
    }
    old_form(&archive, tag, scratch)
}

fn old_form(
    archive: &Archive,
    tag: Option<&str>,
    scratch: &mut Scratch<'_>,
) -> Result<Image, FetchError> {
    fn names(image: &SavedImage) -> Vec<&str> {
        image.repo_tags.iter().flatten().map(String::as_str).collect()
    }
    let images: Vec<SavedImage> =
        manifest::parse("manifest.json", &archive.document("manifest.json")?)?;
    let [image] = layout::select(&images, tag, names)?[..] else {
        return Err(layout::ambiguous(&images, names));
    };
    let (config, size) = archive.member(&image.config)?;
    let expected = Expected { digest: digest_in(&image.config), size };
    let config = expected.document("the configuration", config)?;
    let paths = image.layers.as_deref().unwrap_or_default();
    let members = paths.iter().map(|path| archive.member(path)).collect::<Result<Vec<_>, _>>()?;
    blobs::check_layer_sizes(members.iter().map(|&(_, size)| size))?;
    let digest = Digest::sha256(&config);
    let (config, diff_ids) = manifest::configuration(&config, paths.len())?;
    let mut layers = Vec::new();
    for (index, (blob, size)) in members.into_iter().enumerate() {
        let expected = Expected { digest: digest_in(&paths[index]), size };
        let layer = scratch.layer(blob, &Wanted { expected, index, diff_ids: &diff_ids })?;
        if layer.compression == Compression::None {
            blobs::check_digest(&format!("layer {}", index + 1), &layer.diff_id, &layer.digest)?;
        }
        layers.push(layer);
    }
    Ok(Image { digest, config, layers })
}

impl Archive {
    fn new(file: File) -> Result<Self, FetchError> {
        let damaged = |error| FetchError::malformed("the archive", error);
        let mut members = HashMap::new();
        let mut archive = Reader::new(&file, MAX_TAR_HEADER_BYTES);
        for count in 1.. {
            let Some(entry) = archive.next_entry().map_err(damaged)? else { break };
            blobs::check_limit("the archive", count, MAX_MEMBERS, "members")?;
            let (offset, size) = (archive.position(), entry.stored_size().map_err(damaged)?);
            archive.seek_past(size).map_err(damaged)?;
            let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
            let path = text(&entry.path);
            let member = match &entry.kind {
                EntryKind::File if !entry.is_sparse() => Member::File { offset, size },
                EntryKind::HardLink(target) => Member::Link(clean(&text(target))),
                EntryKind::Symlink(target) => {
                    Member::Link(clean(&format!("{path}/../{}", text(target))))
                }
                _ => continue,
            };
            members.insert(clean(&path), member);
        }
        Ok(Self { file, members })
    }

    fn member(&self, path: &str) -> Result<(FileRange<'_>, u64), FetchError> {
        let mut name = &clean(path);
        for _ in 0..=MAX_FOLLOWED_LINKS {
            match self.members.get(name) {
                Some(&Member::File { offset, size }) => {
                    return Ok((FileRange::new(&self.file, offset, size), size));
                }
                Some(Member::Link(target)) => name = target,
                None => break,
            }
        }
        Err(FetchError::NotFound(format!(
            "the archive lacks `{}`; pull the image for linux/amd64, and save it again",
            escaped(path)
        )))
    }

    fn document(&self, path: &str) -> Result<Vec<u8>, FetchError> {
        blobs::document(path, self.member(path)?.0)
    }
}

impl Blobs for Archive {
    fn open(&mut self, _: BlobKind, digest: &Digest) -> Result<Box<dyn Read + '_>, FetchError> {
        Ok(Box::new(self.member(&layout::blob_path(digest))?.0))
    }
}

/// Decompresses the archive into a temporary file if needed, because members are read out of order.
fn decompressed(file: File, scratch_dir: &Path) -> Result<File, FetchError> {
    let unreadable = |error| FetchError::read("the archive", &error);
    let compression = Compression::of(&file).map_err(unreadable)?;
    if compression == Compression::None {
        return Ok(file);
    }
    let limit = Limits::default().bytes;
    let mut plain = tempfile::tempfile_in(scratch_dir).map_err(FetchError::Scratch)?;
    let mut archive = compression.decode(&file).map_err(unreadable)?.take(limit + 1);
    let size = io::copy(&mut archive, &mut plain).map_err(unreadable)?;
    blobs::check_limit("the archive", size, limit, "bytes")?;
    plain.rewind().map_err(FetchError::Scratch)?;
    Ok(plain)
}

/// Most tools name a member by its digest: `HEX.json`, `HEX.tar`, `sha256:HEX`.
fn digest_in(path: &str) -> Option<Digest> {
    let stem = path.rsplit(['/', ':']).next()?.split('.').next()?;
    format!("sha256:{stem}").parse().ok()
}

fn clean(path: &str) -> String {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    names.join("/")
}
