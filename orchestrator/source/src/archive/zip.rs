use std::fs::File;
use std::io::{self, BufReader, Read};

use hotcell_protocol::limits::MAX_PATH_BYTES;
use zip::{System, ZipArchive};

use super::{Member, Unpacker, damaged};
use crate::error::Result;

pub(super) fn read(file: File, unpacker: &mut Unpacker<'_>) -> Result<()> {
    let archive_name = unpacker.archive;
    let failed = |cause: io::Error| damaged(archive_name, cause);
    let mut archive = ZipArchive::new(BufReader::new(file)).map_err(|it| failed(it.into()))?;
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).map_err(|it| failed(it.into()))?;
        let mut name = entry.name_raw().to_vec();
        // Some tools of Windows separate names with backslashes.
        if entry.system() == System::Dos {
            name.iter_mut().filter(|byte| **byte == b'\\').for_each(|byte| *byte = b'/');
        }
        if name.ends_with(b"/") {
            unpacker.add(&name, Member::Directory)?;
        } else if entry.is_symlink() {
            let mut target = Vec::new();
            (&mut entry)
                .take(MAX_PATH_BYTES as u64 + 1)
                .read_to_end(&mut target)
                .map_err(failed)?;
            unpacker.add(&name, Member::Symlink(&target))?;
        } else {
            let (executable, size) =
                (entry.unix_mode().is_some_and(|it| it & 0o100 != 0), entry.size());
            unpacker.add(&name, Member::File { executable, size, content: &mut entry })?;
        }
        // The checksum is checked at the end of the content.
        io::copy(&mut entry, &mut io::sink()).map_err(failed)?;
    }
    Ok(())
}
