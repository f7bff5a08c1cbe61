//! Debian's kernels, for guests and for the emulated host. The packages are unpacked, never installed.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use hotcell_runtime::assets::{Asset, GUEST_KERNEL};
use hotcell_runtime::fingerprint;
use hotcell_runtime::host::run_tool;
use hotcell_runtime::initramfs::Archive;
use serde::Deserialize;

use super::asset_builder::{AssetBuilder, AssetSpec, BuildContext, tool};

const GUEST_RECIPE: &str = include_str!("../../../../rootfs/guest-kernel.toml");
const EMULATED_HOST_RECIPE: &str = include_str!("../../../../rootfs/emulated-host/kernel.toml");
pub const RECIPES: [&str; 2] = [GUEST_RECIPE, EMULATED_HOST_RECIPE];
pub const EMULATOR_KERNEL: &str = "emulator-kernel";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Recipe {
    suite: String,
    packages: Vec<String>,
    modules: Vec<String>,
    #[serde(default)]
    optional_modules: Vec<String>,
}

pub fn ensure_guest(asset_builder: &AssetBuilder<'_>) -> Result<Asset> {
    asset_builder.ensure(
        spec(GUEST_KERNEL, "fetching the guest kernel", GUEST_RECIPE),
        |build_context| {
            let kernel = Unpacked::fetch(build_context, GUEST_RECIPE)?;
            let compressed = build_context.scratch.join("vmlinux.zst");
            fs::write(
                &compressed,
                payload(&fs::read(kernel.image())?).context("the kernel is no bzImage")?,
            )?;
            // Firecracker before 1.17 boots only the ELF file.
            build_context.run(
                tool("zstd")?
                    .arg("-qd")
                    .arg(compressed)
                    .arg("-o")
                    .arg(build_context.output.join("vmlinux")),
            )?;
            let mut modules = kernel.modules()?;
            kernel.add_optional_modules(&mut modules)?;
            fs::write(build_context.output.join("modules.cpio"), modules.finish()?)?;
            Ok(kernel.version)
        },
    )
}

pub fn ensure_emulated_host(asset_builder: &AssetBuilder<'_>) -> Result<Asset> {
    let title = "fetching the emulated host's kernel";
    asset_builder.ensure(spec(EMULATOR_KERNEL, title, EMULATED_HOST_RECIPE), |build_context| {
        let kernel = Unpacked::fetch(build_context, EMULATED_HOST_RECIPE)?;
        fs::copy(kernel.image(), build_context.output.join("vmlinuz"))?;
        let mut archive = kernel.modules()?;
        archive.file("busybox", &fs::read(kernel.root.join("bin/busybox"))?)?;
        fs::write(build_context.output.join("base.cpio"), archive.finish()?)?;
        Ok(kernel.version)
    })
}

fn spec<'a>(name: &'a str, title: &'a str, recipe: &str) -> AssetSpec<'a> {
    AssetSpec { name, title, recipe: fingerprint(&[recipe.as_bytes()]), emulated_only: false }
}

struct Unpacked {
    root: PathBuf,
    version: String,
    recipe: Recipe,
}

impl Unpacked {
    fn fetch(build_context: &BuildContext<'_>, recipe: &str) -> Result<Self> {
        let recipe: Recipe = toml::from_str(recipe)?;
        let Recipe { suite, packages, .. } = &recipe;
        let root = build_context.scratch.join("root");
        // The variant `extract` runs no script of any package, so it needs no chroot and no root.
        let (mut mmdebstrap, _keys) = super::debian::mmdebstrap()?;
        mmdebstrap.args(["--mode=chrootless", "--skip=check/chrootless", "--variant=extract"]);
        build_context.run(
            mmdebstrap.arg(format!("--include={}", packages.join(","))).arg(suite).arg(&root),
        )?;
        let installed =
            fs::read_dir(root.join("lib/modules"))?.next().context("no kernel came")??;
        let version = installed.file_name().to_string_lossy().into_owned();
        build_context.run(tool("depmod")?.arg("--basedir").arg(&root).arg(&version))?;
        Ok(Self { root, version, recipe })
    }

    fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.version))
    }

    /// Returns the files of these modules and of their dependencies, in the order to load them.
    fn files_of(&self, modules: &[impl AsRef<OsStr>]) -> Result<Vec<PathBuf>> {
        let mut modprobe = tool("modprobe")?;
        modprobe.args(["--config", "/dev/null", "--show-depends", "--set-version", &self.version]);
        let listing =
            run_tool(modprobe.arg("--dirname").arg(&self.root).arg("--all").args(modules))?;
        let mut paths = Vec::new();
        for path in
            String::from_utf8(listing)?.lines().filter_map(|line| line.strip_prefix("insmod "))
        {
            let path = PathBuf::from(path.trim());
            ensure!(
                path.extension().is_some_and(|it| it == "xz"),
                "{} is not in xz",
                path.display()
            );
            if !paths.contains(&path) {
                paths.push(path);
            }
        }
        Ok(paths)
    }

    /// Adds the optional modules, still compressed, with an index of the names that the kernel may
    /// ask for.
    fn add_optional_modules(&self, archive: &mut Archive) -> Result<()> {
        let file_name = |path: &PathBuf| path.file_name().unwrap_or_default().display().to_string();
        let aliases = self.root.join("lib/modules").join(&self.version).join("modules.alias");
        let (aliases, mut index) = (fs::read_to_string(aliases)?.replace('-', "_"), String::new());
        archive.directory("optional-modules")?;
        for path in self.files_of(&self.recipe.optional_modules)? {
            archive.file(&format!("optional-modules/{}", file_name(&path)), &fs::read(&path)?)?;
            let module = path.file_prefix().unwrap_or_default().to_string_lossy().replace('-', "_");
            let files = Vec::from_iter(self.files_of(&[&module])?.iter().map(file_name)).join(" ");
            let names = aliases.lines().filter_map(|line| {
                line.strip_prefix("alias ")?.strip_suffix(&module)?.strip_suffix(' ')
            });
            index.extend(names.chain([&*module]).map(|name| format!("{name} {files}\n")));
        }
        Ok(archive.file("optional-modules/index", index.as_bytes())?)
    }

    /// Returns an archive of the uncompressed modules, named so that they sort in load order.
    fn modules(&self) -> Result<Archive> {
        let mut archive = Archive::default();
        archive.directory("modules")?;
        for (index, path) in self.files_of(&self.recipe.modules)?.iter().enumerate() {
            let module = run_tool(tool("xz")?.arg("--decompress").stdin(File::open(path)?))?;
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            archive.file(&format!("modules/{index:03}-{name}"), &module)?;
        }
        Ok(archive)
    }
}

/// Returns the compressed kernel inside a bzImage, at the offset that the x86 boot protocol gives.
fn payload(image: &[u8]) -> Option<&[u8]> {
    let field =
        |offset: usize| Some(u32::from_le_bytes(*image.get(offset..)?.first_chunk()?) as usize);
    let start = (usize::from(*image.get(0x1f1)?) + 1) * 512 + field(0x248)?;
    // The payload's last four bytes are the uncompressed size, and not part of the stream.
    image.get(start..)?.get(..field(0x24c)?.checked_sub(4)?)
}
