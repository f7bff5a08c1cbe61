//! Firecracker and its jailer: the official release, or the user's own.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hotcell_runtime::assets::{Asset, FIRECRACKER, Stamp};
use hotcell_runtime::confine::NOBODY;
use hotcell_runtime::host::run_tool;
use hotcell_runtime::{fingerprint, remove_path};

use super::asset_builder::{AssetBuilder, AssetSpec, BuildContext, tool};
use crate::places;

const RELEASE: &str = "v1.18.0";
pub const RELEASE_SHA256: &str = "1ac8eec866dd5eea14efecf6323e22b23eea24054545338a5b34bc5bca6623cd";
const RELEASES_URL: &str = "https://github.com/firecracker-microvm/firecracker/releases/download";
/// The value of `--firecracker` that selects the official release.
const OFFICIAL: &str = "official";
const OWN_RECIPE: &str = "own-";
const PROGRAMS: [&str; 2] = ["firecracker", "jailer"];

/// Installs Firecracker if needed. The user's own binaries are kept until `own` names others or the
/// official release. Binaries with an `untrusted_version` are never run on this machine.
pub fn ensure(
    asset_builder: &AssetBuilder<'_>,
    own: Option<&Path>,
    untrusted_version: Option<&str>,
) -> Result<Asset> {
    let emulated_only = untrusted_version.is_some();
    let asset_builder = AssetBuilder { assets: asset_builder.assets, refresh: false };
    if let Some(directory) = own.filter(|own| own.as_os_str() != OFFICIAL) {
        let sources = PROGRAMS.into_iter().map(|name| find_program(directory, name));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        let contents = sources.iter().map(fs::read).collect::<Result<Vec<_>, _>>()?;
        let recipe = fingerprint(&[
            &contents[0],
            &contents[1],
            untrusted_version.unwrap_or_default().as_bytes(),
        ]);
        let recipe = format!("{OWN_RECIPE}{recipe}");
        let spec =
            AssetSpec { name: FIRECRACKER, title: "installing Firecracker", recipe, emulated_only };
        return asset_builder
            .ensure(spec, |build_context| install(build_context, &sources, untrusted_version));
    }
    let stays = |asset: &Asset| own.is_none() && asset.stamp.recipe.starts_with(OWN_RECIPE);
    if let Some(asset) = asset_builder.assets.find(FIRECRACKER)?.filter(stays) {
        return Ok(asset);
    }
    let recipe = fingerprint(&[RELEASE_SHA256.as_bytes()]);
    let spec = AssetSpec {
        name: FIRECRACKER,
        title: "downloading Firecracker",
        recipe,
        emulated_only: false,
    };
    asset_builder.ensure(spec, download).map_err(|error| {
        anyhow!(
            "{error:#}\nif the release cannot be reached, use `hotcell setup --firecracker DIR`"
        )
    })
}

/// Whether an installed Firecracker stays when another one is imported.
pub fn outranks(installed: &Stamp, imported: &Stamp) -> bool {
    !installed.emulated_only && (imported.emulated_only || installed.recipe.starts_with(OWN_RECIPE))
}

fn download(build_context: &BuildContext<'_>) -> Result<String> {
    let archive = build_context.download("release.tgz", |partial| {
        let url = format!("{RELEASES_URL}/{RELEASE}/firecracker-{RELEASE}-x86_64.tgz");
        fetch(&url, partial)
    })?;
    check_sha256(&archive, RELEASE_SHA256)?;
    build_context.run(
        tool("tar")?
            .args(["--strip-components=1", "-xzf"])
            .arg(archive)
            .arg("-C")
            .arg(&build_context.scratch),
    )?;
    let sources = PROGRAMS.into_iter().map(|name| find_program(&build_context.scratch, name));
    install(build_context, &sources.collect::<Result<Vec<_>>>()?, None)
}

/// Continues a download. Root leaves that to `nobody`, since curl parses what the network sends.
fn fetch(url: &str, partial: &Path) -> Result<()> {
    let (mut curl, file) =
        (tool("curl")?, File::options().create(true).append(true).open(partial)?);
    curl.args(["--fail", "--silent", "--show-error", "--location", "--proto", "=https"]);
    curl.args(["--connect-timeout", "15", "--continue-at", &file.metadata()?.len().to_string()]);
    if places::is_root() {
        curl.uid(NOBODY).gid(NOBODY);
    }
    run_tool(curl.arg(url).stdout(file)).map(drop)
}

/// Verifies a download. A bad file is removed, so that the next attempt downloads it again.
fn check_sha256(path: &Path, expected: &str) -> Result<()> {
    let printed = run_tool(tool("sha256sum")?.stdin(File::open(path)?))?;
    if !printed.starts_with(expected.as_bytes()) {
        remove_path(path)?;
        bail!("the download does not have the SHA-256 {expected}, so it was removed; try again");
    }
    Ok(())
}

/// Finds `NAME`, or `NAME-v1.2.3-x86_64` as a release calls it.
fn find_program(directory: &Path, name: &str) -> Result<PathBuf> {
    let is_program = |path: &PathBuf| {
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        file == name || (file.starts_with(&format!("{name}-v")) && file.ends_with("-x86_64"))
    };
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(is_program).min().with_context(|| {
        format!(
            "{} has no {name}; name the directory of a Firecracker release",
            directory.display()
        )
    })
}

fn install(
    build_context: &BuildContext<'_>,
    sources: &[PathBuf],
    known_version: Option<&str>,
) -> Result<String> {
    let mut versions = Vec::new();
    for (name, source) in PROGRAMS.into_iter().zip(sources) {
        let target = build_context.output.join(name);
        fs::copy(source, &target)?;
        fs::set_permissions(&target, fs::Permissions::from_mode(0o555))?;
        if let Some(version) = known_version {
            versions.push(version.to_owned());
            continue;
        }
        let printed = String::from_utf8(run_tool(Command::new(target).arg("--version"))?)?;
        let version = printed.split_whitespace().nth(1).and_then(|word| word.strip_prefix('v'));
        versions.push(
            version.with_context(|| format!("{} tells no version", source.display()))?.to_owned(),
        );
    }
    ensure!(
        versions[0] == versions[1],
        "firecracker and jailer are {versions:?}; take both from one release"
    );
    Ok(versions.swap_remove(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_download_with_another_checksum_is_removed() {
        const SHA256_OF_ABC: &str =
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("download");
        fs::write(&path, "abc").unwrap();
        check_sha256(&path, SHA256_OF_ABC).unwrap();
        assert!(check_sha256(&path, RELEASE_SHA256).is_err());
        assert!(!path.exists());
    }

    #[test]
    fn programs_are_found_under_the_names_of_a_release() {
        let dir = tempfile::tempdir().unwrap();
        for name in
            ["firecracker-v1.18.0-x86_64.debug", "firecracker-v1.18.0-x86_64", "firecracker_spec"]
        {
            fs::write(dir.path().join(name), "").unwrap();
        }
        assert!(
            find_program(dir.path(), "firecracker")
                .unwrap()
                .ends_with("firecracker-v1.18.0-x86_64")
        );
        assert!(find_program(dir.path(), "jailer").is_err());
    }
}
