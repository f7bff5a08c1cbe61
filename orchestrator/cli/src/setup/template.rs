//! The built-in template: Debian, as an ext4 image.

use std::path::Path;

use anyhow::Result;
use hotcell_runtime::assets::{self, Asset};
use hotcell_runtime::fingerprint;
use hotcell_runtime::host::find_tool;
use serde::Deserialize;

use super::workshop::{Bench, Order, Workshop, tool};

const BASE_RECIPE: &str = include_str!("../../../../rootfs/templates/base.toml");
/// Under `fakeroot`, files keep their owners in the image whoever builds it. The guest mounts its
/// own /dev. The image gets a tenth more room than its files take.
const MAKE_IMAGE: &str = r#"
    tar --extract --numeric-owner --exclude='./dev/*' --file "$1" --directory "$2"
    kibibytes=$(du -sk "$2" | cut -f1)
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
}

pub fn ensure_base(workshop: &Workshop<'_>) -> Result<Asset> {
    let order = Order {
        name: &assets::template("base"),
        title: "building the base template, which takes a few minutes",
        recipe: fingerprint(&[BASE_RECIPE.as_bytes(), MAKE_IMAGE.as_bytes(), b"with digests"]),
        emulated_only: false,
    };
    workshop.ensure(order, |bench| {
        let recipe: Recipe = toml::from_str(BASE_RECIPE)?;
        let archive = bench.download("root.tar", |partial| bootstrap(bench, &recipe, partial))?;
        let mut make_image = tool("fakeroot")?;
        make_image.args(["sh", "-ec", MAKE_IMAGE, "sh"]).arg(archive).arg(&bench.scratch);
        bench.run(make_image.arg(bench.output.join("root.ext4")).arg(find_tool("mke2fs")?))?;
        Ok(format!("Debian {}", recipe.suite))
    })
}

fn bootstrap(bench: &Bench<'_>, recipe: &Recipe, archive: &Path) -> Result<()> {
    let mut mmdebstrap = tool("mmdebstrap")?;
    // In a namespace of its own, an interrupted build leaves no mount behind.
    mmdebstrap.args(["--mode=unshare", "--variant=minbase", "--format=tar"]);
    mmdebstrap.arg(format!("--include={}", recipe.packages.join(",")));
    mmdebstrap.args(recipe.exclude.iter().map(|glob| format!("--dpkgopt=path-exclude={glob}")));
    mmdebstrap.args(recipe.include.iter().map(|glob| format!("--dpkgopt=path-include={glob}")));
    mmdebstrap.arg(r#"--customize-hook=chroot "$1" sh -ec "$RECIPE_SCRIPT""#);
    bench.run(mmdebstrap.env("RECIPE_SCRIPT", &recipe.script).arg(&recipe.suite).arg(archive))
}
