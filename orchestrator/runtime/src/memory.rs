//! A guest's memory as files: a whole image, and on it layers of the pages that were written later.
//! A layer is as long as the image, and has holes where it has no page.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::drive::{copy_run, copy_sparse, data_runs};
use crate::seal::make_immutable;
use crate::snapshot::MEMORY_FILE;
use crate::{random_hex, remove_path};

pub const PAGE_BYTES: u64 = 4096;
/// The list of layers. A jail has this file only while the VM's dirty pages are relative to exactly
/// those layers, so that a diff snapshot on top of them is valid.
pub const CHAIN_FILE: &str = "memory.json";
/// Beyond this many layers, all are merged into one.
const MAX_LAYERS: usize = 4;

#[derive(Default, Serialize, Deserialize)]
pub struct MemoryChain {
    /// Whether the base image is a full snapshot of this guest, rather than the template's.
    pub has_own_image: bool,
    /// Oldest first.
    pub layers: Vec<Layer>,
}

#[derive(Serialize, Deserialize)]
pub struct Layer {
    pub file: String,
    /// The byte ranges that the layer holds. They are recorded because a copy or a backup may not
    /// keep the file's holes exactly.
    pub runs: Vec<Range<u64>>,
}

impl MemoryChain {
    pub fn load(dir: &Path) -> Result<Self> {
        Ok(serde_json::from_slice(&fs::read(dir.join(CHAIN_FILE))?)?)
    }

    /// Replaces the file by a rename, because checkpoints may have hard links to the old one.
    pub fn save(&self, dir: &Path) -> Result<()> {
        let partial = dir.join(CHAIN_FILE).with_extension("partial");
        fs::write(&partial, serde_json::to_vec(self)?)?;
        Ok(fs::rename(partial, dir.join(CHAIN_FILE))?)
    }

    /// The image, then the layers.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        [MEMORY_FILE].into_iter().chain(self.layers.iter().map(|layer| layer.file.as_str()))
    }

    /// Adds a diff snapshot that Firecracker has just written as the top layer.
    pub fn add(&mut self, dir: &Path, file: String) -> Result<()> {
        let layer = make_immutable(&dir.join(&file))?;
        let length = fs::metadata(dir.join(MEMORY_FILE))?.len();
        ensure!(layer.metadata()?.len() == length, "Firecracker wrote a snapshot of another size");
        self.layers.push(Layer { runs: data_runs(&layer)?, file });
        if self.layers.len() > MAX_LAYERS {
            self.merge(dir, length).context("cannot merge the layers of memory")?;
        }
        Ok(())
    }

    fn merge(&mut self, dir: &Path, length: u64) -> Result<()> {
        let file = new_layer_name()?;
        let merged = File::create_new(dir.join(&file))?;
        merged.set_len(length)?;
        for layer in self.layers.drain(..) {
            layer.copy_to(dir, &merged)?;
            remove_path(&dir.join(layer.file))?;
        }
        self.layers.push(Layer { runs: data_runs(&make_immutable(&dir.join(&file))?)?, file });
        Ok(())
    }

    /// Writes the image with its layers on top into the empty file `whole`.
    pub fn write_whole(&self, dir: &Path, whole: &File) -> Result<()> {
        copy_sparse(&File::open(dir.join(MEMORY_FILE))?, whole)?;
        self.layers.iter().try_for_each(|layer| layer.copy_to(dir, whole))
    }

    /// For each page, the index in [`MemoryChain::files`] of its newest content.
    pub fn page_sources(&self, pages: usize) -> Result<Vec<u8>> {
        let mut page_sources = vec![0; pages];
        for (layer, index) in self.layers.iter().zip(1..) {
            for run in &layer.runs {
                let run = (run.start / PAGE_BYTES) as usize..run.end.div_ceil(PAGE_BYTES) as usize;
                page_sources.get_mut(run).context("a layer is longer than the memory")?.fill(index);
            }
        }
        Ok(page_sources)
    }
}

impl Layer {
    fn copy_to(&self, dir: &Path, target: &File) -> Result<()> {
        let source = File::open(dir.join(&self.file))?;
        self.runs.iter().try_for_each(|run| copy_run(&source, target, run.clone()))
    }
}

pub fn new_layer_name() -> Result<String> {
    Ok(format!("{MEMORY_FILE}-{}", random_hex::<6>()?))
}

/// Whether this filesystem reports holes page by page, and keeps a page of zeros as data. Diff
/// snapshots rely on that. Filesystems with large or compressed records do not.
pub fn keeps_exact_holes(dir: &Path) -> bool {
    let probe = || -> Result<bool> {
        let (file, page) = (tempfile::tempfile_in(dir)?, 257 * PAGE_BYTES..258 * PAGE_BYTES);
        file.set_len(4 << 20)?;
        file.write_all_at(&[0; PAGE_BYTES as usize], page.start)?;
        // Firecracker may or may not have synced a snapshot.
        let unsynced = data_runs(&file)?;
        file.sync_data()?;
        Ok(unsynced == data_runs(&file)? && unsynced == [page])
    };
    probe().unwrap_or(false)
}
