//! Inflates the objects in an export of a `.git`, because a secret cannot be found in compressed
//! bytes. The daemon has a confined process do this, since a guest wrote them.

use std::error::Error;
use std::io::{self, Read, Write};

use flate2::read::ZlibDecoder;
use gix::hash::Kind;
use gix::odb::pack::data::decode::entry::ResolvedBase;
use gix::odb::pack::{cache, data, index};
use hotcell_protocol::export::{Entry, Inflated, read_record, write_record};

const DELTA_CACHE_BYTES: usize = 64 << 20;
/// Memory is taken for the size that an entry claims, so this limits it to a multiple of the pack's.
/// Deflate shrinks by at most 1,032 to 1, and a delta needs room for its base and its result.
const MAX_EXPANSION: usize = 4096;
const MIN_MEMORY_LIMIT: usize = 16 << 20;

/// Writes [`Inflated`] records for each file below `objects`.
pub fn inflate_objects(mut export: impl Read, out: impl Write) -> io::Result<()> {
    let (mut files, mut out, mut last_index) = (Vec::new(), Records(out), Vec::new());
    while let Some((entry, _)) = read_record(&mut export)?.filter(|(it, _)| *it != Entry::End) {
        if let Entry::File { path, size, .. } = entry {
            files.push((path, size));
        }
    }
    for (path, size) in files {
        let mut content = (&mut export).take(size);
        let is_whole = match path.names().collect::<Vec<_>>()[..] {
            [b"objects", [_, _], _] => {
                io::copy(&mut ZlibDecoder::new(&mut content), &mut out).is_ok()
            }
            // A pack's index comes before it, as the names are sorted.
            [b"objects", b"pack", name] if name.ends_with(b".idx") => {
                last_index.clear();
                content.read_to_end(&mut last_index).is_ok()
            }
            [b"objects", b"pack", name] if name.ends_with(b".pack") => {
                // The name is `pack-CHECKSUM.pack`.
                let hash = if name.len() > 64 { Kind::Sha256 } else { Kind::Sha1 };
                inflate_pack(&mut content, &last_index, hash, &mut out).is_ok()
            }
            // The other files of packs hold no content, and temporary files are not wanted.
            _ => false,
        };
        io::copy(&mut content, &mut io::sink())?;
        write_record(&mut out.0, &Inflated::End(is_whole.then_some(path)))?;
    }
    out.flush()
}

fn inflate_pack(
    mut content: impl Read,
    index: &[u8],
    hash: Kind,
    out: &mut impl Write,
) -> Result<(), Box<dyn Error>> {
    let (mut bytes, mut object) = (Vec::new(), Vec::new());
    content.read_to_end(&mut bytes)?;
    let limit = bytes.len().saturating_mul(MAX_EXPANSION).max(MIN_MEMORY_LIMIT);
    let pack =
        data::File::from_data(bytes, Default::default(), hash)?.with_alloc_limit_bytes(Some(limit));
    let index = index::File::from_data(index, Default::default(), hash)?;
    if index.pack_checksum() != pack.checksum() {
        return Err("the index is another pack's".into());
    }
    let (mut inflate, mut deltas) =
        (Default::default(), cache::lru::StaticLinkedList::<64>::new(DELTA_CACHE_BYTES));
    let find_base = |id: &gix::oid, _: &mut Vec<u8>| {
        let entry = index.lookup(id).map(|at| pack.entry(index.pack_offset_at_index(at)));
        Ok(entry.transpose()?.map(ResolvedBase::InPack))
    };
    for offset in index.sorted_offsets() {
        pack.decode_entry(pack.entry(offset)?, &mut object, &mut inflate, &find_base, &mut deltas)?;
        out.write_all(&object)?;
    }
    Ok(())
}

/// Wraps the bytes that are written in records.
struct Records<W>(W);

impl<W: Write> Write for Records<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(Inflated::MAX_BYTES)];
        write_record(&mut self.0, &Inflated::Bytes(piece.to_vec())).map(|()| piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
