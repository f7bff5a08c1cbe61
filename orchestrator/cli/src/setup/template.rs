//! The built-in templates: Debian as ext4 images, and a layer on `base` for the users of E2B.

use std::fs::{self, File};
use std::process::Command;

use anyhow::{Result, bail};
use hotcell_api::{
    DEFAULT_TEMPLATE, DOCKER_TEMPLATE, E2B_TEMPLATE, INTERPRETER_TEMPLATE, OPTIONAL_TEMPLATES,
    TemplateSettings,
};
use hotcell_image::{Compression, Digest, Limits};
use hotcell_runtime::assets::{self, Asset, ROOT_FILE, SETTINGS_FILE, STEPS_FILE};
use hotcell_runtime::fingerprint;
use hotcell_runtime::host::find_tool;
use serde::Deserialize;
use tempfile::TempDir;

use super::asset_builder::{AssetBuilder, AssetSpec, BuildContext, tool};

const BASE_RECIPE: &str = include_str!("../../../../rootfs/templates/base.toml");
const E2B_RECIPE: &str = include_str!("../../../../rootfs/templates/e2b.toml");
const DOCKER_RECIPE: &str = include_str!("../../../../rootfs/templates/docker.toml");
const INTERPRETER_RECIPE: &str = include_str!("../../../../rootfs/templates/code-interpreter.toml");
const INTERPRETER_FILES: [(&str, &str); 4] = [
    ("server.py", include_str!("../../../../rootfs/code-interpreter/server.py")),
    ("contexts.py", include_str!("../../../../rootfs/code-interpreter/contexts.py")),
    ("in_kernel.py", include_str!("../../../../rootfs/code-interpreter/in_kernel.py")),
    ("charts.py", include_str!("../../../../rootfs/code-interpreter/charts.py")),
];
const LAYER_FILE: &str = "e2b.tar";
/// Installs the layer's packages, archives what has changed, and purges them again, so that one
/// bootstrap serves both templates. The parents of each change are archived too, for their owners
/// and modes.
const MAKE_LAYER: &str = r#"
    touch "$1/tmp/before" && sleep 1
    APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get --yes install --no-install-recommends \
        -oDPkg::Chroot-Directory="$1" $LAYER_PACKAGES
    chroot "$1" sh -ec "$LAYER_SCRIPT"
    cd "$1"
    find etc usr var -xdev \( -path var/cache -o -path var/log -o -path var/lib/apt/lists \) -prune \
        -o -cnewer tmp/before -print | sed -n ':up; p; s|/[^/]*$||; t up' | sort -u > tmp/changed
    tar --create --numeric-owner --no-recursion --files-from tmp/changed --file tmp/layer.tar
    chroot . sh -ec "$LAYER_UNDO; SUDO_FORCE_REMOVE=yes apt-get purge --yes --autoremove $LAYER_PACKAGES"
"#;
/// Turns the bootstrap's archive into an ext4 image, a tenth larger than its files. It runs under
/// `fakeroot`, so files keep their owners whoever builds it. /dev is left out, since the guest
/// mounts its own. The size is not that of `du`, which is too small on a filesystem that compresses.
const MAKE_IMAGE: &str = r#"
    tar --extract --numeric-owner --exclude='./dev/*' --file "$1" --directory "$2"
    kibibytes=$(find "$2" -printf '%i %s\n' | sort -u | awk '{ sum += int($2 / 4096) + 1 } END { print sum * 4 }')
    inodes=$(find "$2" | wc -l)
    "$4" -q -t ext4 -b 4096 -m 0 -O ^has_journal,^resize_inode -N $((inodes + 1024)) -d "$2" \
        "$3" $((kibibytes * 11 / 10 + 65536))k
"#;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Recipe {
    suite: String,
    packages: Vec<String>,
    exclude: Vec<String>,
    include: Vec<String>,
    script: String,
    #[serde(default)]
    settings: TemplateSettings,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LayerRecipe {
    packages: Vec<String>,
    script: String,
    undo: String,
}

/// Everything that the templates are made from.
pub fn recipes() -> impl Iterator<Item = &'static str> {
    [BASE_RECIPE, E2B_RECIPE, DOCKER_RECIPE, INTERPRETER_RECIPE, MAKE_LAYER, MAKE_IMAGE]
        .into_iter()
        .chain(INTERPRETER_FILES.map(|(_, content)| content))
}

/// Builds the templates that every host has, and brings the optional ones that it has up to date.
/// Returns `base`.
pub fn ensure_all(asset_builder: &AssetBuilder<'_>) -> Result<Asset> {
    let base = ensure_base(asset_builder)?;
    ensure_e2b(asset_builder, &base)?;
    for name in OPTIONAL_TEMPLATES {
        if asset_builder.assets.find(&assets::template(name))?.is_some() {
            ensure_optional(asset_builder, name)?;
        }
    }
    Ok(base)
}

pub fn ensure_optional(asset_builder: &AssetBuilder<'_>, name: &str) -> Result<Asset> {
    let (text, files): (_, &[_]) = match name {
        DOCKER_TEMPLATE => (DOCKER_RECIPE, &[]),
        INTERPRETER_TEMPLATE => (INTERPRETER_RECIPE, &INTERPRETER_FILES),
        _ => bail!("there is no built-in template {name}"),
    };
    let inputs = [text, MAKE_IMAGE].into_iter().chain(files.iter().map(|(_, content)| *content));
    let spec = AssetSpec {
        name: &assets::template(name),
        title: &format!("building the template {name}, which takes a few minutes"),
        recipe: fingerprint(&Vec::from_iter(inputs.map(str::as_bytes))),
        emulated_only: false,
    };
    asset_builder.ensure(spec, |build_context| {
        let recipe: Recipe = toml::from_str(text)?;
        let (mut mmdebstrap, _keys) = bootstrap(&recipe)?;
        for (file, content) in files {
            fs::write(build_context.downloads.join(file), content)?;
            mmdebstrap.arg(format!("--customize-hook=upload {file} /opt/{name}/{file}"));
        }
        fs::write(build_context.output.join(SETTINGS_FILE), serde_json::to_vec(&recipe.settings)?)?;
        make_root_image(build_context, &recipe, mmdebstrap)
    })
}

fn ensure_base(asset_builder: &AssetBuilder<'_>) -> Result<Asset> {
    let spec = AssetSpec {
        name: &assets::template(DEFAULT_TEMPLATE),
        title: "building the base template, which takes a few minutes",
        recipe: fingerprint(&[BASE_RECIPE, MAKE_IMAGE, E2B_RECIPE, MAKE_LAYER].map(str::as_bytes)),
        emulated_only: false,
    };
    asset_builder.ensure(spec, |build_context| {
        let recipe: Recipe = toml::from_str(BASE_RECIPE)?;
        let ((mut mmdebstrap, _keys), layer) =
            (bootstrap(&recipe)?, toml::from_str::<LayerRecipe>(E2B_RECIPE)?);
        mmdebstrap.arg(format!("--customize-hook=set -e; {MAKE_LAYER}"));
        mmdebstrap.arg(format!("--customize-hook=download /tmp/layer.tar {LAYER_FILE}"));
        mmdebstrap.envs([("LAYER_SCRIPT", layer.script), ("LAYER_UNDO", layer.undo)]);
        mmdebstrap.env("LAYER_PACKAGES", layer.packages.join(" "));
        let version = make_root_image(build_context, &recipe, mmdebstrap)?;
        fs::copy(build_context.downloads.join(LAYER_FILE), build_context.output.join(LAYER_FILE))?;
        Ok(version)
    })
}

fn ensure_e2b(asset_builder: &AssetBuilder<'_>, base: &Asset) -> Result<Asset> {
    let spec = AssetSpec {
        name: &assets::template(E2B_TEMPLATE),
        title: "building the template for E2B's SDKs",
        recipe: fingerprint(&[E2B_TEMPLATE, &base.stamp.id].map(str::as_bytes)),
        emulated_only: false,
    };
    asset_builder.ensure(spec, |build_context| {
        let layer = base.dir.join(LAYER_FILE);
        let digest = Digest::sha256(&fs::read(&layer)?);
        fs::hard_link(&layer, build_context.output.join(digest.to_string().replace(':', "-")))?;
        fs::hard_link(base.dir.join(ROOT_FILE), build_context.output.join(ROOT_FILE))?;
        hotcell_image::unpack_overlay(
            &[(File::open(layer)?, Compression::None, digest)],
            &Limits::default(),
            &tempfile::tempfile_in(&build_context.scratch)?,
            &File::create(build_context.output.join(STEPS_FILE))?,
        )?;
        Ok(base.stamp.version.clone())
    })
}

fn bootstrap(recipe: &Recipe) -> Result<(Command, TempDir)> {
    let (mut mmdebstrap, keys) = super::debian::mmdebstrap()?;
    // The build runs in its own namespace, so that an interruption leaves no mount behind.
    mmdebstrap.args(["--mode=unshare", "--variant=minbase", "--format=tar"]);
    mmdebstrap.arg(format!("--include={}", recipe.packages.join(",")));
    mmdebstrap.args(recipe.exclude.iter().map(|glob| format!("--dpkgopt=path-exclude={glob}")));
    mmdebstrap.args(recipe.include.iter().map(|glob| format!("--dpkgopt=path-include={glob}")));
    mmdebstrap.arg(r#"--customize-hook=chroot "$1" sh -ec "$RECIPE_SCRIPT""#);
    mmdebstrap.env("RECIPE_SCRIPT", &recipe.script);
    Ok((mmdebstrap, keys))
}

/// Runs the bootstrap in the directory of the downloads, and returns the template's version.
fn make_root_image(
    build_context: &BuildContext<'_>,
    recipe: &Recipe,
    mut mmdebstrap: Command,
) -> Result<String> {
    mmdebstrap.current_dir(&build_context.downloads).arg(&recipe.suite);
    let archive =
        build_context.download("root.tar", |partial| build_context.run(mmdebstrap.arg(partial)))?;
    let mut make_image = tool("fakeroot")?;
    make_image.args(["sh", "-ec", MAKE_IMAGE, "sh"]).arg(archive).arg(&build_context.scratch);
    build_context
        .run(make_image.arg(build_context.output.join(ROOT_FILE)).arg(find_tool("mke2fs")?))?;
    Ok(format!("Debian {}", recipe.suite))
}
