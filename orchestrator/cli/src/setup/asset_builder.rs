//! Builds one asset at a time. An asset is published atomically, and its slow downloads are kept
//! until then, so an interrupted `setup` resumes where it stopped.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use hotcell_home::create_dir;
use hotcell_runtime::assets::{Asset, Assets, STAMP_FILE, STAMP_FORMAT, Stamp};
use hotcell_runtime::host::{find_tool, last_lines};
use hotcell_runtime::seal::Sealed;
use hotcell_runtime::{random_hex, remove_path};
use indicatif::ProgressBar;

use crate::terminal::{note, step};

pub struct AssetBuilder<'a> {
    pub assets: &'a Assets,
    /// Whether to rebuild assets that are up to date.
    pub refresh: bool,
}

pub struct AssetSpec<'a> {
    pub name: &'a str,
    pub title: &'a str,
    /// A fingerprint of all the asset's inputs.
    pub recipe: String,
    pub emulated_only: bool,
}

pub struct BuildContext<'a> {
    /// The directory that becomes the asset.
    pub output: PathBuf,
    /// A directory that is kept if the build is interrupted.
    pub downloads: PathBuf,
    /// A directory that is empty at the start of each build.
    pub scratch: PathBuf,
    progress: &'a ProgressBar,
}

impl AssetBuilder<'_> {
    /// Returns the asset, building it if it is missing or out of date. `build` fills the context's
    /// `output` directory, and returns a version to show to the user.
    pub fn ensure(
        &self,
        spec: AssetSpec<'_>,
        build: impl FnOnce(&BuildContext<'_>) -> Result<String>,
    ) -> Result<Asset> {
        let current = || -> Result<_> {
            let fits = |asset: &Asset| asset.stamp.recipe == spec.recipe && !self.refresh;
            Ok(self.assets.find(spec.name)?.filter(fits))
        };
        if let Some(asset) = current()? {
            return Ok(asset);
        }
        let _lock = self.lock()?;
        if let Some(asset) = current()? {
            return Ok(asset);
        }
        let work = self.assets.0.join("work").join(&spec.recipe);
        step(spec.title, |progress| {
            let [output, downloads, scratch] =
                ["output", "downloads", "scratch"].map(|name| work.join(name));
            remove_path(&output)?;
            remove_path(&scratch)?;
            [&output, &downloads, &scratch]
                .into_iter()
                .try_for_each(|dir| create_dir(dir, 0o755))?;
            let build_context = BuildContext { output, downloads, scratch, progress };
            let version = build(&build_context)?;
            self.publish(&spec, version, &build_context.output)
        })
        .with_context(|| format!("{} failed", spec.title))?;
        remove_path(&work)?;
        self.assets.require(spec.name)
    }

    fn lock(&self) -> Result<File> {
        let open = || -> Result<File> {
            create_dir(&self.assets.0, 0o755)?;
            Ok(File::create(self.assets.0.join("lock"))?)
        };
        let file = open().context("use sudo, or set HOTCELL_ASSETS to a directory of your own")?;
        if file.try_lock().is_err() {
            note("waiting for another `hotcell setup`");
            file.lock()?;
        }
        Ok(file)
    }

    fn publish(&self, spec: &AssetSpec<'_>, version: String, output: &Path) -> Result<()> {
        let mut digests = BTreeMap::new();
        for entry in fs::read_dir(output)? {
            let entry = entry?;
            if entry.path().extension().is_some_and(|extension| extension == "ext4") {
                digests.insert(
                    entry.file_name().to_string_lossy().into_owned(),
                    Sealed::of(entry.path())?.digest,
                );
            }
            let file = File::open(entry.path())?;
            file.set_permissions(Permissions::from_mode(0o555))?;
            file.sync_all()?;
        }
        let id = random_hex::<12>()?;
        let (recipe, emulated_only) = (spec.recipe.clone(), spec.emulated_only);
        let stamp = Stamp { format: STAMP_FORMAT, recipe, id, version, emulated_only, digests };
        fs::write(output.join(STAMP_FILE), serde_json::to_vec(&stamp)?)?;
        let target = self.assets.0.join(spec.name);
        create_dir(&target.with_file_name(""), 0o755)?;
        remove_path(&target.join(STAMP_FILE))?;
        remove_path(&target)?;
        Ok(fs::rename(output, target)?)
    }
}

impl BuildContext<'_> {
    /// Runs a slow tool, and shows its last line as progress.
    pub fn run(&self, command: &mut Command) -> Result<()> {
        let name = command.get_program().to_string_lossy().into_owned();
        let (reader, writer) = std::io::pipe()?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        let mut child = command.spawn().with_context(|| format!("cannot run {name}"))?;
        // This closes our copies of the pipe's write end, or the read would never end.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let mut output = Vec::new();
        for line in BufReader::new(reader).split(b'\n') {
            let line = line?;
            self.progress.set_message(last_lines(&line, 1));
            output.extend(line.iter().chain(b"\n"));
        }
        let status = child.wait()?;
        ensure!(status.success(), "{name} ended with {status}:\n{}", last_lines(&output, 15));
        Ok(())
    }

    /// Returns the path of the download `name`. If it is not there yet, `fetch` is called with a
    /// path to write it to.
    pub fn download(&self, name: &str, fetch: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let (path, partial) =
            (self.downloads.join(name), self.downloads.join(format!("partial-{name}")));
        if !path.exists() {
            fetch(&partial)?;
            fs::rename(partial, &path)?;
        }
        Ok(path)
    }
}

pub fn tool(name: &str) -> Result<Command> {
    find_tool(name).map(Command::new)
}
