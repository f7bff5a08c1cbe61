//! The layers of a microVM's root, and their export.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use hotcell_overlay::{Baseline, RootOverlay};

/// Descriptors of the root's upper directory and of the earlier steps. Neither can be reached by a
/// path once the root has been switched.
static LAYERS: OnceLock<[File; 2]> = OnceLock::new();

pub fn save_layers(upper: &Path, steps: &Path) -> io::Result<()> {
    let layers = [File::open(upper)?, File::open(steps)?];
    LAYERS.get_or_init(|| layers);
    Ok(())
}

/// Returns paths to the root's upper directory and to the earlier steps.
pub fn root_layers() -> Result<[PathBuf; 2]> {
    let layers = LAYERS.get().context("the root has no layers")?.each_ref();
    Ok(layers.map(|layer| PathBuf::from(format!("/proc/self/fd/{}/", layer.as_raw_fd()))))
}

pub fn export(baseline: &mut Baseline, target: impl Write) -> Result<()> {
    let [upper, steps] = &root_layers()?;
    let root = RootOverlay { upper, merged: Path::new("/"), steps: Some(steps), first_id: 0 };
    Ok(root.export(baseline, target)?)
}

/// Exports a whole directory as a standalone layer.
pub fn export_directory(directory: &Path, target: impl Write) -> Result<()> {
    let root = RootOverlay { upper: directory, merged: directory, steps: None, first_id: 0 };
    Ok(root.export(&mut Baseline::default(), target)?)
}
