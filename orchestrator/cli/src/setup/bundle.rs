//! Carries assets to another machine, as a tar archive in zstd. Its first entry is a manifest with the
//! BLAKE3 of every file, and the files follow in that order.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hotcell_api::{DEFAULT_TEMPLATE, OPTIONAL_TEMPLATES};
use hotcell_runtime::assets::{self, Assets, FIRECRACKER, GUEST_KERNEL, STAMP_FILE, Stamp};
use hotcell_runtime::fingerprint;
use hotcell_runtime::seal::Sealed;
use serde::{Deserialize, Serialize};

use super::asset_builder::{AssetBuilder, AssetSpec};
use super::{firecracker, kernel, template};
use crate::terminal::{note, step};

pub const OF_MICROVMS: [&str; 3] = [FIRECRACKER, GUEST_KERNEL, kernel::EMULATOR_KERNEL];
const MANIFEST: &str = "manifest.json";
const MAX_MANIFEST_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Manifest {
    /// A Hotcell with other recipes would build the assets again.
    recipes: String,
    assets: BTreeMap<String, Listed>,
}

#[derive(Serialize, Deserialize)]
struct Listed {
    stamp: Stamp,
    files: BTreeMap<String, String>,
}

fn recipes() -> String {
    let all = template::recipes().chain(kernel::RECIPES).chain([firecracker::RELEASE_SHA256]);
    fingerprint(&Vec::from_iter(all.map(str::as_bytes)))
}

/// The template `e2b` is left out, since any machine makes it from `base` in a moment.
fn templates() -> impl Iterator<Item = String> {
    [DEFAULT_TEMPLATE].into_iter().chain(OPTIONAL_TEMPLATES).map(assets::template)
}

fn digest_of(path: &Path) -> io::Result<String> {
    Ok(blake3::Hasher::new().update_reader(File::open(path)?)?.finalize().to_string())
}

/// Writes the templates and the assets `names` to `target`, which appears only once it is whole.
pub fn export(assets: &Assets, names: &[&str], target: &Path) -> Result<()> {
    let write = || -> Result<()> {
        crate::output_file::check(target)?;
        // The rename at the end would replace a device such as `/dev/stdout`.
        ensure!(
            target.symlink_metadata().ok().is_none_or(|it| it.is_file()),
            "it is no regular file; name one"
        );
        let directory = std::path::absolute(target)?.with_file_name("");
        let file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o644))
            .tempfile_in(directory)?;
        let manifest = list(assets, names.iter().map(|&name| name.to_owned()).chain(templates()))?;
        let mut archive = tar::Builder::new(zstd::Encoder::new(file, 1)?);
        let mut add = |name: &str, bytes: u64, content: &mut dyn Read| {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes);
            header.set_mode(0o444);
            archive.append_data(&mut header, name, content)
        };
        let text = serde_json::to_vec(&manifest)?;
        add(MANIFEST, text.len() as u64, &mut &text[..])?;
        for (name, listed) in &manifest.assets {
            for path in listed.files.keys().map(|file| format!("{name}/{file}")) {
                let mut content = File::open(assets.0.join(&path))?;
                add(&path, content.metadata()?.len(), &mut content)?;
            }
        }
        let file = archive.into_inner()?.finish()?;
        file.as_file().sync_all()?;
        Ok(file.persist(target).map(drop)?)
    };
    step("exporting the assets", |_| write())
        .with_context(|| format!("cannot write {}", target.display()))
}

fn list(assets: &Assets, names: impl Iterator<Item = String>) -> Result<Manifest> {
    let mut manifest = Manifest { recipes: recipes(), assets: BTreeMap::new() };
    for name in names {
        let Some(asset) = assets.find(&name)? else { continue };
        for (file, digest) in &asset.stamp.digests {
            let is_whole = Sealed::of(asset.dir.join(file))?.digest == *digest;
            ensure!(is_whole, "{name}/{file} is damaged; run `hotcell setup --refresh`");
        }
        let mut files = BTreeMap::new();
        for entry in fs::read_dir(&asset.dir)? {
            let entry = entry?;
            if entry.file_name() != STAMP_FILE {
                files.insert(entry.file_name().display().to_string(), digest_of(&entry.path())?);
            }
        }
        manifest.assets.insert(name, Listed { stamp: asset.stamp, files });
    }
    Ok(manifest)
}

/// Installs the assets of `source`. Each replaces the one that is there only once all its files match.
pub fn import(assets: &Assets, source: &Path) -> Result<()> {
    let read = || -> Result<()> {
        let mut archive = tar::Archive::new(zstd::Decoder::new(File::open(source)?)?);
        let mut entries = archive.entries()?;
        let first = entries.next().and_then(Result::ok);
        let manifest: Manifest = first
            .and_then(|entry| serde_json::from_reader(entry.take(MAX_MANIFEST_BYTES)).ok())
            .filter(Manifest::has_only_plain_names)
            .context("it is no file of `hotcell setup --export`")?;
        ensure!(
            manifest.recipes == recipes(),
            "another version of Hotcell wrote it; export it again with this one"
        );
        for (name, Listed { stamp, files }) in manifest.assets {
            if name == FIRECRACKER
                && assets.find(&name)?.is_some_and(|it| firecracker::outranks(&it.stamp, &stamp))
            {
                note("this machine keeps its Firecracker");
                entries.by_ref().take(files.len()).for_each(drop);
                continue;
            }
            let (title, Stamp { recipe, version, emulated_only, .. }) =
                (&format!("installing {name}"), stamp);
            let spec = AssetSpec { name: &name, title, recipe, emulated_only };
            AssetBuilder { assets, refresh: true }.ensure(spec, |build_context| {
                for (file, digest) in files {
                    let path = build_context.output.join(&file);
                    let mut entry = entries.next().context("it is cut short; copy it again")??;
                    io::copy(&mut entry, &mut File::create_new(&path)?)
                        .with_context(|| format!("cannot unpack {file}"))?;
                    ensure!(
                        digest_of(&path)? == digest,
                        "{file} is damaged; copy the export again"
                    );
                }
                Ok(version)
            })?;
        }
        Ok(())
    };
    read().with_context(|| format!("cannot use {}", source.display()))
}

impl Manifest {
    /// These names become paths.
    fn has_only_plain_names(&self) -> bool {
        let is_plain = |name: &String| {
            name.starts_with(|it: char| it.is_ascii_alphanumeric()) && !name.contains(['/', '\0'])
        };
        self.assets.iter().all(|(name, Listed { stamp, files })| {
            (OF_MICROVMS.contains(&name.as_str()) || templates().any(|it| it == *name))
                && files.keys().chain([&stamp.recipe]).all(is_plain)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_asset_arrives_whole_or_the_one_that_is_there_stays() {
        let directory = tempfile::tempdir().unwrap();
        let [source, target] = ["source", "target"].map(|name| Assets(directory.path().join(name)));
        for (assets, content) in [(&source, "new kernel"), (&target, "old kernel")] {
            let spec = AssetSpec {
                name: GUEST_KERNEL,
                title: "",
                recipe: "r".into(),
                emulated_only: false,
            };
            let build = |it: &super::super::asset_builder::BuildContext<'_>| {
                Ok(fs::write(it.output.join("vmlinux"), content).map(|()| content.into())?)
            };
            AssetBuilder { assets, refresh: false }.ensure(spec, build).unwrap();
        }
        let file = directory.path().join("bundle");
        let link = directory.path().join("link");
        std::os::unix::fs::symlink("/dev/null", &link).unwrap();
        assert!(export(&source, &OF_MICROVMS, &link).is_err() && link.is_symlink());
        export(&source, &OF_MICROVMS, &file).unwrap();
        let whole =
            String::from_utf8(zstd::decode_all(File::open(&file).unwrap()).unwrap()).unwrap();
        let installed = |text: &str| {
            fs::write(&file, zstd::encode_all(text.as_bytes(), 1).unwrap()).unwrap();
            let imported = import(&target, &file).map_err(|error| format!("{error:#}"));
            (imported, fs::read_to_string(target.0.join("guest-kernel/vmlinux")).unwrap())
        };
        for (text, words) in [
            (whole.replace("new kernel\0", "bad kernel\0"), "vmlinux is damaged"),
            (whole[..whole.find("guest-kernel/vmlinux").unwrap()].into(), "cut short"),
            (whole.replace("\"vmlinux\"", "\"../../x\""), "no file of"),
            (whole.replace(&recipes(), &"0".repeat(recipes().len())), "another version"),
            (String::new(), "no file of"),
        ] {
            let (imported, content) = installed(&text);
            assert!(imported.as_ref().is_err_and(|it| it.contains(words)), "{imported:?}");
            assert_eq!(content, "old kernel");
        }
        assert_eq!(installed(&whole), (Ok(()), "new kernel".into()));
    }

    #[test]
    fn a_firecracker_that_the_user_chose_or_that_may_run_on_hardware_stays() {
        let directory = tempfile::tempdir().unwrap();
        let (official, own, fallback) = (("official", false), ("own-1", false), ("own-2", true));
        let cases = [
            (official, fallback, official),
            (own, official, own),
            (fallback, official, official),
            (official, own, own),
        ];
        for (number, (here, incoming, wanted)) in cases.into_iter().enumerate() {
            let at = |name| directory.path().join(format!("{name}{number}"));
            let [source, target] = ["source", "target"].map(|name| Assets(at(name)));
            for (assets, (recipe, emulated_only)) in [(&source, incoming), (&target, here)] {
                for name in [FIRECRACKER, GUEST_KERNEL] {
                    let spec = AssetSpec { name, title: "", recipe: recipe.into(), emulated_only };
                    let built = AssetBuilder { assets, refresh: false }.ensure(spec, |it| {
                        Ok(fs::write(it.output.join("file"), name).map(|()| "1".into())?)
                    });
                    built.unwrap();
                }
            }
            export(&source, &OF_MICROVMS, &at("bundle")).unwrap();
            import(&target, &at("bundle")).unwrap();
            let recipes =
                [FIRECRACKER, GUEST_KERNEL].map(|name| target.require(name).unwrap().stamp.recipe);
            assert_eq!(recipes, [wanted.0, incoming.0]);
        }
    }
}
