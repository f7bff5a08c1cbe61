//! Packs one small commit without git, whose start would take longer than the work. That is the usual
//! case: a run after one new commit. Such a pack has no deltas, since it has one version of each file.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io::Write;
use std::path::Path;

use flate2::write::ZlibEncoder;
use flate2::{Compression, Crc};
use gix::ObjectId;
use gix::objs::Kind;

use super::packer::{INDEX_FILE, PACK_FILE};
use super::repository;

const MAX_OBJECTS: usize = 100;
const MAX_BYTES: u64 = 1 << 20;

struct Collector<'a> {
    repository: &'a gix::Repository,
    objects: BTreeMap<ObjectId, gix::Object<'a>>,
    room: u64,
}

/// Writes [`PACK_FILE`] and [`INDEX_FILE`] with `commit`, and what it changes in the tree `without`.
/// Returns the pack's checksum, or `None` if this is a job for git, which also explains any failure.
pub(super) fn write(
    repository: &gix::Repository,
    (commit, without): (ObjectId, ObjectId),
    target: &Path,
) -> Option<String> {
    let mut collector = Collector { repository, objects: BTreeMap::new(), room: MAX_BYTES };
    collector.add(commit)?;
    collector.add_tree(repository::tree_of(repository, commit).ok()?, Some(without))?;

    let words = |words: &[u32]| Vec::from_iter(words.iter().flat_map(|word| word.to_be_bytes()));
    let mut pack = [b"PACK", &words(&[2, collector.objects.len() as u32])[..]].concat();
    let (mut checks, mut offsets) = (Vec::new(), Vec::new());
    for object in collector.objects.values() {
        let (entry, mut check) = (entry_of(object)?, Crc::new());
        check.update(&entry);
        checks.push(check.sum());
        offsets.push(pack.len() as u32);
        pack.extend(entry);
    }
    let ids = collector.objects.keys();
    let fan_out =
        (0..=u8::MAX).map(|byte| ids.clone().filter(|id| id.first_byte() <= byte).count() as u32);
    let mut index = [b"\xfftOc", &words(&[2])[..], &words(&Vec::from_iter(fan_out))].concat();
    index.extend(ids.flat_map(|id| id.as_slice()));
    index.extend(words(&[checks, offsets].concat()));

    let seal = |bytes: &mut Vec<u8>| {
        let mut hasher = gix::hash::hasher(repository.object_hash());
        hasher.update(bytes);
        hasher.try_finalize().ok().inspect(|checksum| bytes.extend(checksum.as_slice()))
    };
    let checksum = seal(&mut pack)?;
    index.extend(checksum.as_slice());
    seal(&mut index)?;
    fs::write(target.join(PACK_FILE), pack)
        .and_then(|()| fs::write(target.join(INDEX_FILE), index))
        .ok()?;
    Some(checksum.to_string())
}

impl Collector<'_> {
    fn add(&mut self, id: ObjectId) -> Option<()> {
        self.room = self.room.checked_sub(self.repository.find_header(id).ok()?.size())?;
        let object = self.repository.find_object(id).ok()?;
        let real = gix::objs::compute_hash(id.kind(), object.kind, &object.data).ok()?;
        self.objects.insert(id, object);
        (real == id && self.objects.len() <= MAX_OBJECTS).then_some(())
    }

    fn add_tree(&mut self, id: ObjectId, before: Option<ObjectId>) -> Option<()> {
        if Some(id) == before || self.objects.contains_key(&id) {
            return Some(());
        }
        self.add(id)?;
        let entries = |id| {
            let tree = self.repository.find_tree(id).ok()?;
            let entries = tree.decode().ok()?.entries.into_iter();
            Some(HashMap::<_, _>::from_iter(
                entries.map(|it| (it.filename.to_owned(), (it.mode, it.oid.to_owned()))),
            ))
        };
        let (old, new) = (before.map_or(Some(HashMap::new()), entries)?, entries(id)?);
        for (name, (mode, id)) in new {
            let before =
                old.get(&name).filter(|(old, _)| old.is_tree() == mode.is_tree()).map(|it| it.1);
            if mode.is_tree() {
                self.add_tree(id, before)?;
            } else if !mode.is_commit() && Some(id) != before {
                self.add(id)?;
            }
        }
        Some(())
    }
}

/// An entry starts with the object's kind and size, in 7 bits to a byte.
fn entry_of(object: &gix::Object<'_>) -> Option<Vec<u8>> {
    let kind = match object.kind {
        Kind::Commit => 1,
        Kind::Tree => 2,
        Kind::Blob => 3,
        Kind::Tag => 4,
    };
    let (mut entry, mut byte, mut rest) =
        (Vec::new(), kind << 4 | (object.data.len() & 15) as u8, object.data.len() >> 4);
    while rest > 0 {
        entry.push(byte | 0x80);
        (byte, rest) = ((rest & 0x7f) as u8, rest >> 7);
    }
    entry.push(byte);
    let mut encoder = ZlibEncoder::new(entry, Compression::default());
    encoder.write_all(&object.data).and_then(|()| encoder.finish()).ok()
}
