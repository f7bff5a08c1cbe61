//! Empty, sparse, writable drives. `mke2fs` runs once for each size; the rest are copies of the
//! hundred-odd kilobytes that it wrote.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use hotcell_protocol::DriveIdentity;

use super::{Drive, copy_sparse};
use crate::host::{find_tool, run_tool};

/// The journal keeps a drive readable after its guest or the host has crashed.
const FEATURES: &str = "none,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,\
    sparse_super2,large_file,huge_file,dir_nlink,extra_isize,uninit_bg";
const MAX_PROTOTYPES: usize = 16;

type Prototypes = VecDeque<(DriveIdentity, Arc<File>)>;

pub struct Blanks {
    dir: PathBuf,
    /// An unlinked, freshly formatted drive for each size. The most recently used is last.
    prototypes: Mutex<Prototypes>,
}

impl Blanks {
    pub(crate) fn new(dir: PathBuf) -> Self {
        Self { dir, prototypes: Mutex::default() }
    }

    /// Makes the empty file `target` a blank drive.
    pub fn format(&self, target: &File, bytes: u64) -> Result<DriveIdentity> {
        let is_it = |prototype: &(DriveIdentity, _)| prototype.0.bytes == bytes;
        let known = self.prototypes().iter().find(|it| is_it(it)).cloned();
        // The lock is not held meanwhile, so two callers may both format a new size.
        let (identity, prototype) = match known {
            Some(prototype) => prototype,
            None => self.make_prototype(bytes).context("cannot format a drive")?,
        };
        copy_sparse(&prototype, target).context("cannot copy a blank drive")?;
        let mut prototypes = self.prototypes();
        prototypes.retain(|it| !is_it(it));
        if prototypes.len() >= MAX_PROTOTYPES {
            prototypes.pop_front();
        }
        prototypes.push_back((identity, prototype));
        Ok(identity)
    }

    fn prototypes(&self) -> MutexGuard<'_, Prototypes> {
        self.prototypes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn make_prototype(&self, bytes: u64) -> Result<(DriveIdentity, Arc<File>)> {
        let file = tempfile::NamedTempFile::new_in(&self.dir)?;
        file.as_file().set_len(bytes)?;
        let mut mke2fs = Command::new(find_tool("mke2fs")?);
        mke2fs.args(["-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-i", "8192", "-m", "0"]);
        // A sparse file reads as zeros, so nothing needs clearing. Backup superblocks would only
        // take space.
        mke2fs.args(["-E", "lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0,nodiscard"]);
        let journal_mib = (bytes >> 28).clamp(4, 64);
        mke2fs.args(["-O", FEATURES, "-J", &format!("size={journal_mib}")]);
        if let Err(error) = run_tool(mke2fs.arg(file.path())) {
            // Its exit status does not tell a full disk from other failures, but a write does.
            tempfile::tempfile_in(&self.dir)?.write_all(&[0; 1 << 16])?;
            return Err(error);
        }
        Ok((Drive::open(file.path())?.identity, file.into_file().into()))
    }
}
