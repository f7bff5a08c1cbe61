use std::fs::File;
use std::io::{self, Read};

use hotcell_tar::{EntryKind, Reader};

use super::{Member, Unpacker, damaged};
use crate::error::Result;

const MAX_HEADER_BYTES: u64 = 16 << 20;
const GNU_DUMPED_DIRECTORY: u8 = b'D';

pub(super) fn read(file: File, unpacker: &mut Unpacker<'_>) -> Result<()> {
    let name = unpacker.archive;
    let (failed, unreadable) = (|cause| damaged(name, cause), |cause| damaged(name, cause));
    let bytes = hotcell_image::decompress(file).map_err(unreadable)?;
    let mut archive = Reader::new(bytes, MAX_HEADER_BYTES);
    while let Some(entry) = archive.next_entry().map_err(failed)? {
        let mut stored = (&mut archive).take(entry.stored_size().map_err(failed)?);
        let mut add = |member: Member<'_>| unpacker.add(&entry.path, member);
        match &entry.kind {
            EntryKind::File if !entry.path.ends_with(b"/") => {
                let executable = entry.mode().map_err(failed)? & 0o100 != 0;
                let (size, mut content) = entry.content(&mut stored).map_err(failed)?;
                add(Member::File { executable, size, content: &mut content })
            }
            EntryKind::File | EntryKind::Directory | EntryKind::Other(GNU_DUMPED_DIRECTORY) => {
                add(Member::Directory)
            }
            EntryKind::Symlink(target) => add(Member::Symlink(target)),
            EntryKind::HardLink(target) => add(Member::HardLink(target)),
            EntryKind::Fifo => add(Member::Special("FIFO")),
            EntryKind::CharacterDevice | EntryKind::BlockDevice => add(Member::Special("device")),
            EntryKind::Other(_) => add(Member::Unknown),
        }?;
        io::copy(&mut stored, &mut io::sink()).map_err(unreadable)?;
    }
    if !archive.has_end_marker() {
        return Err(failed(hotcell_tar::Error::Truncated));
    }
    // A decompressor checks its checksum only at the end of the input.
    io::copy(&mut archive, &mut io::sink()).map(drop).map_err(unreadable)
}
