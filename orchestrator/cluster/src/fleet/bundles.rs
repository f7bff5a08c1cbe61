//! Packs a small result's new objects, output and ledger into one S3 file, called a bundle.
//!
//! That saves a request for each object and a round trip for each level of the tree. The record
//! lists the byte range of each part, so every host can find it.

use std::collections::HashSet;
use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use hotcell_api::Result;
use hotcell_store::{Digest, Nodes};
use hotcell_sync::blocking;
use hotcell_tenant::{Object, Tenant};
use serde::{Deserialize, Serialize};

use super::Fleet;
use super::files::{StoredFile, StoredFiles, file_key};
use super::objects::{Candidate, look_below};
use super::outbox::Dependencies;

const MAX_BYTES: usize = 512 << 10;
const MAX_OBJECTS: usize = 32;

#[derive(Clone, Serialize, Deserialize)]
pub struct Bundle {
    /// The file's BLAKE3 hash, which is also its name in S3.
    pub digest: String,
    pub bytes: u64,
    pub objects: Vec<(Digest, Range<u32>)>,
}

#[derive(Default)]
struct Packing {
    content: Vec<u8>,
    objects: Vec<(Digest, Range<u32>)>,
    files: Vec<(String, Range<u32>)>,
}

impl Fleet {
    /// Uploads the result, blobs and logs of `needs` as one bundle. Returns `None` if there are
    /// none, or they are too many or too large.
    pub(super) async fn upload_bundle(
        &self,
        tenant: &Arc<Tenant>,
        needs: &Dependencies,
    ) -> Result<Option<(Bundle, StoredFiles)>> {
        let (owner, needs) = (tenant.clone(), needs.clone());
        let Some(Packing { content, objects, files }) =
            blocking(move || Ok(pack(&owner, &needs))).await?
        else {
            return Ok(None);
        };
        let parcel = Bundle {
            digest: Digest::of_blob(&content).hex(),
            bytes: content.len() as u64,
            objects,
        };
        self.bucket.put(&file_key(&tenant.id, &parcel.digest), content.into()).await?;
        let files = files
            .into_iter()
            .map(|(name, part)| (name, StoredFile::in_bundle(&parcel.digest, part)))
            .collect();
        Ok(Some((parcel, files)))
    }

    /// Reads an object from a bundle. Returns `None` if no intact bundle has it.
    pub(super) async fn object_from_bundle(
        &self,
        tenant: &Tenant,
        digest: Digest,
    ) -> Result<Option<Vec<u8>>> {
        for (parcel, start, end) in self.bundles_with(tenant, digest).await? {
            if let Some(part) = self.part_of_bundle(&tenant.id, &parcel, start..end).await? {
                return Ok(Some(part));
            }
        }
        Ok(None)
    }

    pub(super) async fn bundles_with(
        &self,
        tenant: &Tenant,
        digest: Digest,
    ) -> Result<Vec<(String, u32, u32)>> {
        let tenant = tenant.id.clone();
        self.read(move |tables| tables.bundles_with(&tenant, digest.0)).await
    }

    /// Reads a byte range of a bundle. Returns `None` if the bundle is missing or damaged.
    pub(super) async fn part_of_bundle(
        &self,
        tenant: &str,
        parcel: &str,
        part: Range<u32>,
    ) -> Result<Option<Vec<u8>>> {
        let download = self.bucket.get(&file_key(tenant, parcel)).await?;
        let Some(download) = download.filter(|it| it.bytes <= MAX_BYTES as u64) else {
            return Ok(None);
        };
        let content = download.whole().await?;
        let part = content.get(part.start as usize..part.end as usize);
        Ok(part.filter(|_| Digest::of_blob(&content).hex() == parcel).map(Vec::from))
    }
}

/// Returns `None` on a read error too, so that the ordinary upload runs and reports the cause.
fn pack(tenant: &Tenant, needs: &Dependencies) -> Option<Packing> {
    let (mut packing, mut seen) = (Packing::default(), HashSet::new());
    let result = needs.result.filter(|(result, base)| result != base);
    let result = result.map(|(result, base)| Candidate::new(Object::tree(result), Some(base)));
    let blobs = needs.blobs.iter().map(|blob| Candidate::new(Object::blob(*blob), None));
    let mut pending: Vec<_> = result.into_iter().chain(blobs).collect();
    while let Some(candidate) = pending.pop() {
        let Object { digest, is_tree } = candidate.object;
        if !seen.insert(digest) {
            continue;
        }
        look_below(&tenant.store, candidate, true, &mut pending).ok()?;
        let part = match is_tree {
            _ if seen.len() + pending.len() > MAX_OBJECTS || candidate.bytes > MAX_BYTES as u64 => {
                return None;
            }
            true => packing.add(tenant.store.node(digest).ok()?.encode().as_slice()),
            false => packing.add(tenant.store.blob(digest).ok()?.1),
        };
        packing.objects.push((digest, part?));
    }
    for path in needs.logs.iter().filter(|path| path.exists()) {
        let part = packing.add(std::fs::File::open(path).ok()?)?;
        packing.files.push((path.strip_prefix(&tenant.paths.0).ok()?.to_str()?.into(), part));
    }
    Some(packing).filter(|packing| !packing.content.is_empty())
}

impl Packing {
    fn add(&mut self, part: impl Read) -> Option<Range<u32>> {
        let start = self.content.len();
        part.take((MAX_BYTES + 1 - start) as u64).read_to_end(&mut self.content).ok()?;
        (self.content.len() <= MAX_BYTES).then_some(start as u32..self.content.len() as u32)
    }
}
