//! What `hotcell setup` fetches and builds. Each asset is a directory of files that never change,
//! with a stamp that is written last; any number of homes can share them.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::host::{Finding, version_numbers};
use crate::warden::{self, Request};

pub const FIRECRACKER: &str = "firecracker";
pub const GUEST_KERNEL: &str = "guest-kernel";
pub const TEMPLATES: &str = "templates";
pub const STAMP_FILE: &str = "asset.json";
/// The file names of a template's root image and of the image of its build steps. The layers that
/// the steps image was made from lie beside it, named by digest.
pub const ROOT_FILE: &str = "root.ext4";
pub const STEPS_FILE: &str = "steps.ext4";
/// The settings of a built-in template, if it has any.
pub const SETTINGS_FILE: &str = "settings.json";
pub const LAYER_PREFIX: &str = "sha256-";
pub const STAMP_FORMAT: u32 = 1;

/// Upstream fixes bugs in its two newest minor releases, and in each for at least six months.
const OLDEST_SUPPORTED: [u32; 2] = [1, 16];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub format: u32,
    /// A fingerprint of the asset's inputs. When it changes, `setup` builds the asset again.
    pub recipe: String,
    /// A random id, which is new for each build.
    pub id: String,
    pub version: String,
    /// Set for binaries of uncertain origin, which may run only inside the emulated host.
    #[serde(default)]
    pub emulated_only: bool,
    /// The BLAKE3 of each file, in hex.
    #[serde(default)]
    pub digests: BTreeMap<String, String>,
}

#[derive(Debug, Clone)]
pub struct Asset {
    pub dir: PathBuf,
    pub stamp: Stamp,
}

#[derive(Debug, Clone)]
pub struct Assets(pub PathBuf);

impl Assets {
    /// Returns `None` if the asset has not been built, or has a format that this version cannot
    /// read.
    pub fn find(&self, name: &str) -> Result<Option<Asset>> {
        let dir = self.0.join(name);
        let bytes = match fs::read(dir.join(STAMP_FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.with_context(|| format!("cannot read the asset {}", dir.display()))?,
        };
        let stamp = serde_json::from_slice::<Stamp>(&bytes).ok();
        Ok(stamp.filter(|stamp| stamp.format == STAMP_FORMAT).map(|stamp| Asset { dir, stamp }))
    }

    pub fn require(&self, name: &str) -> Result<Asset> {
        match self.find(name)? {
            Some(asset) => Ok(asset),
            None => bail!("{name} is missing from {}; run `hotcell setup`", self.0.display()),
        }
    }

    /// Opens the assets to the daemon's user, whatever the umask of `hotcell setup` was. They hold
    /// nothing secret. Where this fails, the daemon says what it cannot read.
    pub(crate) fn make_readable(&self) {
        let templates = self.templates().unwrap_or_default().into_iter().map(|it| template(&it));
        for name in ["", FIRECRACKER, GUEST_KERNEL, TEMPLATES]
            .map(String::from)
            .into_iter()
            .chain(templates)
        {
            let directory = self.0.join(name);
            for (path, bits) in [(directory.join(STAMP_FILE), 0o044), (directory, 0o055)] {
                if let Some(found) = fs::metadata(&path).ok().filter(|it| it.mode() & bits != bits)
                {
                    let _ = fs::set_permissions(path, Permissions::from_mode(found.mode() | bits));
                }
            }
        }
    }

    /// The names of the templates, in order.
    pub fn templates(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(self.0.join(TEMPLATES)).into_iter().flatten() {
            if let Ok(name) = entry?.file_name().into_string()
                && self.find(&template(&name))?.is_some()
            {
                names.push(name);
            }
        }
        names.sort();
        Ok(names)
    }
}

/// The name of the asset that holds a template.
pub fn template(name: &str) -> String {
    format!("{TEMPLATES}/{name}")
}

/// Checks whether this Firecracker may run on a real host or, with `in_emulator`, on an emulated one.
pub fn check_firecracker(stamp: &Stamp, in_emulator: bool) -> Finding {
    let (check, version) = ("firecracker", &stamp.version);
    let fix = "run `hotcell setup --firecracker official`, or name the directory of a newer one";
    let numbers = version_numbers(version);
    if stamp.emulated_only && !in_emulator {
        Finding::error(check, format!("Firecracker {version} was set up for emulation only"), fix)
    } else if numbers < vec![1, 12, 1] || numbers == [1, 16, 0] {
        Finding::error(check, format!("Firecracker {version} has faults that break Hotcell"), fix)
    } else if numbers < OLDEST_SUPPORTED.to_vec() {
        Finding::warning(check, format!("Firecracker {version} is past upstream support"), fix)
    } else {
        Finding::ok(check, format!("Firecracker {version}"))
    }
}

impl Asset {
    /// Puts one of the asset's files on the filesystem of the jails, so that a later `setup`
    /// changes nothing under a running VM. The result is a hard link if only root can alter the
    /// file, and otherwise a copy.
    pub(crate) fn import(&self, file: &str, images: &Path) -> Result<PathBuf> {
        let (source, dir) = (self.dir.join(file), images.join(&self.stamp.id));
        let target = dir.join(file);
        let import = || -> Result<()> {
            fs::create_dir_all(&dir)?;
            let link = Request::Link { source: source.clone(), target: target.clone() };
            if warden::ask(&link, &[]).is_err() {
                let copy = tempfile::NamedTempFile::new_in(&dir)?;
                crate::drive::copy_sparse(&fs::File::open(&source)?, copy.as_file())?;
                copy.as_file().set_permissions(Permissions::from_mode(0o555))?;
                copy.as_file().sync_all()?;
                copy.persist(&target)?;
            }
            Ok(())
        };
        if !target.exists() {
            import().with_context(|| format!("cannot import {}", source.display()))?;
        }
        Ok(target)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::Severity;

    #[test]
    fn firecracker_versions_are_judged() {
        for (version, expected) in [
            ("1.9.0", Severity::Error),
            ("1.12.0", Severity::Error),
            ("1.12.1", Severity::Warning),
            ("1.16.0", Severity::Error),
            ("1.16.1", Severity::Ok),
            ("1.18.0-dev", Severity::Ok),
        ] {
            let (recipe, id, version) = (String::new(), String::new(), version.to_owned());
            let stamp = Stamp {
                digests: BTreeMap::new(),
                format: STAMP_FORMAT,
                recipe,
                id,
                version,
                emulated_only: false,
            };
            assert_eq!(check_firecracker(&stamp, false).severity, expected, "{}", stamp.version);
        }
    }
}
