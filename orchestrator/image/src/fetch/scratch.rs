//! Gives each layer a checked local file: a temporary one, or one in the cache.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::path::Path;

use super::blobs::{BlobKind, Blobs, Expected};
use super::cache::LayerCache;
use super::{FetchError, Layer, Progress};
use crate::{Compression, Digest};

pub struct Scratch<'a> {
    pub dir: &'a Path,
    pub known: &'a HashSet<Digest>,
    pub cache: Option<LayerCache>,
    pub progress: &'a mut dyn FnMut(Progress),
}

/// One of an image's layers, as the image describes it.
pub struct Wanted<'a> {
    pub expected: Expected,
    /// The layer's position in `diff_ids`.
    pub index: usize,
    pub diff_ids: &'a [Digest],
}

impl Scratch<'_> {
    /// Copies a layer to a temporary file.
    pub fn layer(&mut self, blob: impl Read, wanted: &Wanted<'_>) -> Result<Layer, FetchError> {
        let file = tempfile::tempfile_in(self.dir).map_err(FetchError::Scratch)?;
        let digest = wanted.copy(blob, &file, self.progress)?;
        wanted.in_file(file, digest)
    }

    /// Takes a layer from the cache, or else downloads it into the cache. A damaged copy is
    /// replaced.
    pub fn cached_layer(
        &mut self,
        blobs: &mut impl Blobs,
        digest: Digest,
        wanted: &Wanted<'_>,
    ) -> Result<Layer, FetchError> {
        if self.known.contains(&digest) {
            return wanted
                .in_file(tempfile::tempfile_in(self.dir).map_err(FetchError::Scratch)?, digest);
        }
        let Some(cache) = &self.cache else {
            return self.layer(blobs.open(BlobKind::Other, &digest)?, wanted);
        };
        if let Some(file) = cache.get(&digest)
            && wanted.copy(&file, io::sink(), self.progress).is_ok()
        {
            return wanted.in_file(file, digest);
        }
        let file = cache.new_file().map_err(FetchError::Scratch)?;
        wanted.copy(blobs.open(BlobKind::Other, &digest)?, &file, self.progress)?;
        wanted.in_file(cache.insert(&digest, file), digest)
    }
}

impl Wanted<'_> {
    /// Copies and checks the layer, and returns its digest.
    fn copy(
        &self,
        blob: impl Read,
        mut target: impl Write,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Digest, FetchError> {
        let (layer, layers, size) = (self.index + 1, self.diff_ids.len(), self.expected.size);
        let what = &format!("layer {layer}");
        let (mut blob, mut hasher) = (self.expected.bound(blob), self.expected.hasher());
        let mut buffer = vec![0; 128 << 10];
        let mut bytes = 0;
        loop {
            progress(Progress { layer, layers, bytes: size.min(bytes), size });
            let chunk = match blob.read(&mut buffer) {
                Ok(0) => break,
                Ok(read) => &buffer[..read],
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => return Err(FetchError::read(what, &error)),
            };
            hasher.update(chunk);
            target.write_all(chunk).map_err(FetchError::Scratch)?;
            bytes += chunk.len() as u64;
        }
        let digest = hasher.finish();
        self.expected.check(what, &digest, bytes)?;
        Ok(digest)
    }

    fn in_file(&self, mut file: File, digest: Digest) -> Result<Layer, FetchError> {
        file.rewind().map_err(FetchError::Scratch)?;
        let compression = Compression::of(&file).map_err(FetchError::Scratch)?;
        let (size, diff_id) = (self.expected.size, self.diff_ids[self.index].clone());
        Ok(Layer { file, size, compression, digest, diff_id })
    }
}
