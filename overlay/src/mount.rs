use std::ffi::CString;
use std::io;
use std::path::Path;

use rustix::mount::{MountFlags, mount};

/// Without redirects, renaming a directory of the base fails with EXDEV. With `metacopy` or `index`,
/// an upper file could lack its content.
pub const WORKSPACE_OPTIONS: [(&str, &str); 3] =
    [("redirect_dir", "on"), ("metacopy", "off"), ("index", "off")];

/// Mounts a read-only view of `layers`, topmost first.
pub fn mount_layers(layers: &[&Path], target: &Path) -> io::Result<()> {
    mount_overlay(target, MountFlags::RDONLY, format!("lowerdir={}", joined(layers)))
}

/// Mounts `layers`, topmost first, below the writable `upper`. `work` is overlayfs's work
/// directory.
pub fn mount_workspace(
    layers: &[&Path],
    upper: &Path,
    work: &Path,
    target: &Path,
    read_only: bool,
) -> io::Result<()> {
    let options = format!(
        "lowerdir={},upperdir={},workdir={},{}",
        joined(layers),
        upper.display(),
        work.display(),
        WORKSPACE_OPTIONS.map(|(key, value)| format!("{key}={value}")).join(",")
    );
    mount_overlay(target, if read_only { MountFlags::RDONLY } else { MountFlags::empty() }, options)
}

/// Mounts a view of `layers` in which changing a file's times does not copy its content. The view
/// is used only as a lower layer of a workspace.
pub fn mount_times(layers: &[&Path], upper: &Path, work: &Path, target: &Path) -> io::Result<()> {
    let options = format!(
        "lowerdir={},upperdir={},workdir={},redirect_dir=on,metacopy=on,index=off",
        joined(layers),
        upper.display(),
        work.display()
    );
    mount_overlay(target, MountFlags::empty(), options)
}

fn joined(layers: &[&Path]) -> String {
    layers.iter().map(|layer| layer.to_string_lossy()).collect::<Vec<_>>().join(":")
}

fn mount_overlay(target: &Path, flags: MountFlags, options: String) -> io::Result<()> {
    let flags = flags | MountFlags::NOATIME | MountFlags::NODEV;
    Ok(mount("overlay", target, "overlay", flags, CString::new(options)?.as_c_str())?)
}
