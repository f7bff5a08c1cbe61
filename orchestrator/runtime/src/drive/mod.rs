//! ext4 drives. The host writes them, and never mounts or parses one that a guest could write.

mod blank;
mod image;

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use hotcell_protocol::DriveIdentity;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

pub use self::blank::Blanks;
pub use self::image::{Image, ImageEntries, ImageEntry, ImageSource, MeasuredImage};

/// An ext4 image that the host wrote and no guest can change.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Drive {
    pub path: PathBuf,
    pub identity: DriveIdentity,
}

impl Drive {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let mut uuid = [0; 16];
        file.read_exact_at(&mut uuid, DriveIdentity::UUID_OFFSET)?;
        let identity = DriveIdentity { bytes: file.metadata()?.len(), uuid };
        Ok(Self { path: path.to_owned(), identity })
    }
}

/// Copies `source` into the empty `target`: by reflink where the filesystem can, and otherwise with
/// its holes left as holes.
pub(crate) fn copy_sparse(source: &File, target: &File) -> Result<()> {
    if rustix::fs::ioctl_ficlone(target, source).is_ok() {
        return Ok(());
    }
    target.set_len(source.metadata()?.len())?;
    data_runs(source)?.into_iter().try_for_each(|run| copy_run(source, target, run))
}

/// The byte ranges of a file that are not holes.
pub(crate) fn data_runs(file: &File) -> Result<Vec<Range<u64>>> {
    let (mut runs, mut offset) = (Vec::new(), 0);
    loop {
        let start = match seek(file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => return Ok(runs),
            found => found?,
        };
        offset = seek(file, SeekFrom::Hole(start))?;
        runs.push(start..offset);
    }
}

pub(crate) fn copy_run(source: &File, target: &File, run: Range<u64>) -> Result<()> {
    const BUFFER_BYTES: u64 = 128 << 10;
    let mut buffer = vec![0; (run.end - run.start).min(BUFFER_BYTES) as usize];
    for offset in run.clone().step_by(BUFFER_BYTES as usize) {
        let piece = &mut buffer[..(run.end - offset).min(BUFFER_BYTES) as usize];
        source.read_exact_at(piece, offset)?;
        target.write_all_at(piece, offset)?;
    }
    Ok(())
}
