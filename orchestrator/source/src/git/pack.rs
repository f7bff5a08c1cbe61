//! Writes a git pack and its index, both of version 2. Without deltas and in the order of their
//! ids, the same objects give the same bytes however the source repository stores them.

use std::collections::BTreeSet;
use std::io::Write;

use flate2::write::ZlibEncoder;
use flate2::{Compression, Crc};
use gix::ObjectId;
use gix::objs::Kind as ObjectKind;
use gix::odb::pack::data::entry::Header;
use hotcell_store::{Item, Kind};

use super::repository::GitContext;
use crate::error::{Error, Result};
use crate::objects::Objects;
use crate::spool::SpoolWriter;

const VERSION: u32 = 2;
/// In the index, offsets from here on are in a second table.
const LARGE_OFFSET: u32 = 1 << 31;

pub(super) struct Pack {
    pub checksum: ObjectId,
    pub data: Item,
    pub index: Vec<u8>,
}

struct PackEntry {
    id: ObjectId,
    offset: u64,
    crc: u32,
}

pub(super) fn write(
    repository: &gix::Repository,
    ids: &BTreeSet<ObjectId>,
    objects: &mut Objects,
) -> Result<Pack> {
    let mut spool = SpoolWriter::new()?;
    let mut hasher = gix::hash::hasher(repository.object_hash());
    let start = [*b"PACK", VERSION.to_be_bytes(), (ids.len() as u32).to_be_bytes()];
    hasher.update(start.as_flattened());
    spool.write(start.as_flattened())?;

    let mut entries = Vec::with_capacity(ids.len());
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    for &id in ids {
        let object = repository.find_object(id).reading(repository, "an object")?;
        let header = match object.kind {
            ObjectKind::Commit => Header::Commit,
            ObjectKind::Tree => Header::Tree,
            ObjectKind::Blob => Header::Blob,
            ObjectKind::Tag => Header::Tag,
        };
        let entry = header
            .write_to(object.data.len() as u64, encoder.get_mut())
            .and_then(|_| encoder.write_all(&object.data))
            .and_then(|()| encoder.reset(Vec::new()))
            .map_err(Error::Temporary)?;
        let mut crc = Crc::new();
        crc.update(&entry);
        entries.push(PackEntry { id, offset: spool.written(), crc: crc.sum() });
        hasher.update(&entry);
        spool.write(&entry)?;
    }
    let checksum = hasher.try_finalize().reading(repository, "an object")?;
    spool.write(checksum.as_bytes())?;

    let mut index = index_of(&entries, checksum);
    let mut hasher = gix::hash::hasher(repository.object_hash());
    hasher.update(&index);
    index.extend(hasher.try_finalize().reading(repository, "an object")?.as_bytes());
    Ok(Pack { checksum, data: spool.finish_blob(Kind::File, objects)?, index })
}

/// Encodes the pack's index, without its own trailing checksum.
fn index_of(entries: &[PackEntry], pack_checksum: ObjectId) -> Vec<u8> {
    let mut index = [*b"\xfftOc", VERSION.to_be_bytes()].concat();
    for first_byte in 0..=u8::MAX {
        let count = entries.partition_point(|object| object.id.first_byte() <= first_byte);
        index.extend((count as u32).to_be_bytes());
    }
    index.extend(entries.iter().flat_map(|object| object.id.as_bytes()));
    index.extend(entries.iter().flat_map(|object| object.crc.to_be_bytes()));
    let mut large = Vec::new();
    for object in entries {
        let small = u32::try_from(object.offset).ok().filter(|&offset| offset < LARGE_OFFSET);
        index.extend(small.unwrap_or(LARGE_OFFSET | large.len() as u32).to_be_bytes());
        if small.is_none() {
            large.push(object.offset.to_be_bytes());
        }
    }
    index.extend(large.as_flattened());
    index.extend(pack_checksum.as_bytes());
    index
}
