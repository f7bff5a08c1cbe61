//! Builds the emulated host's disks. This runs outside the emulator, at native speed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hotcell_runtime::assets::{self, Asset, Assets};
use hotcell_runtime::fingerprint;
use hotcell_runtime::host::run_tool;
use hotcell_runtime::seal::Sealed;

use crate::setup::asset_builder::{AssetBuilder, AssetSpec, tool};

/// The size of each disk. The files are sparse, so they take only the space that is written.
const DISK_BYTES: u64 = 256 << 30;
const ROOT_FILE: &str = "root.ext4";
/// The directory in which root's `hotcell` looks for assets inside the emulated host.
const ASSETS_INSIDE: &str = "var/cache/hotcell";

pub struct Root {
    pub path: PathBuf,
    /// The digests of the images on this disk, one per line.
    pub verified_digests: String,
}

/// Builds the root disk if needed. It holds the assets, because jails need them on their own
/// filesystem. Every emulated host starts from this disk and discards its writes.
pub fn ensure_root(assets: &Assets) -> Result<Root> {
    let templates = assets.templates()?.into_iter().map(|name| assets::template(&name));
    let names =
        [assets::FIRECRACKER, assets::GUEST_KERNEL].map(String::from).into_iter().chain(templates);
    let held = names.map(|name| Ok((assets.require(&name)?, name))).collect::<Result<Vec<_>>>()?;
    let ids: Vec<_> = held.iter().map(|(asset, _)| asset.stamp.id.as_bytes()).collect();
    let title = "making the emulated host's disk";
    let spec =
        AssetSpec { name: "emulator-disk", title, recipe: fingerprint(&ids), emulated_only: false };
    let disk = AssetBuilder { assets, refresh: false }.ensure(spec, |build_context| {
        for (asset, name) in &held {
            link_files(asset, &build_context.scratch.join(ASSETS_INSIDE).join(name))?;
        }
        format(&build_context.output.join(ROOT_FILE), |mke2fs| {
            mke2fs.args(["-O", "^has_journal", "-d"]).arg(&build_context.scratch);
        })?;
        Ok(String::new())
    })?;
    let digest = disk.stamp.digests.get(ROOT_FILE).cloned().unwrap_or_default();
    let disk = Sealed { path: disk.dir.join(ROOT_FILE), digest };
    disk.verify().context("run `hotcell setup --refresh`")?;
    let digests = held.iter().flat_map(|(asset, _)| asset.stamp.digests.values());
    let verified_digests = digests.map(|digest| format!("{digest}\n")).collect();
    Ok(Root { path: disk.path, verified_digests })
}

/// Creates, if needed, the disk that keeps the home from one emulated host to the next.
pub fn ensure_data(path: &Path) -> Result<()> {
    if !path.exists() {
        let partial = path.with_extension("partial");
        format(&partial, |mke2fs| {
            mke2fs.args(["-J", "size=64"]);
        })?;
        File::open(&partial)?.sync_all()?;
        fs::rename(partial, path)?;
    }
    Ok(())
}

fn link_files(asset: &Asset, target: &Path) -> Result<()> {
    fs::create_dir_all(target)?;
    for entry in fs::read_dir(&asset.dir)? {
        let entry = entry?;
        fs::hard_link(entry.path(), target.join(entry.file_name()))?;
    }
    Ok(())
}

fn format(path: &Path, customise: impl FnOnce(&mut std::process::Command)) -> Result<()> {
    let file = File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
    file.set_len(DISK_BYTES)?;
    let mut mke2fs = tool("mke2fs")?;
    mke2fs.args([
        "-q",
        "-F",
        "-t",
        "ext4",
        "-m",
        "0",
        "-i",
        "65536",
        "-O",
        "sparse_super2,^resize_inode",
    ]);
    mke2fs.args(["-E", "lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0,root_owner=0:0"]);
    customise(&mut mke2fs);
    run_tool(mke2fs.arg(path)).map(drop)
}
