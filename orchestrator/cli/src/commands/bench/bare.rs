//! An OCI runtime by itself, with its default configuration: the baseline of a benchmark.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;
use hotcell_runtime::host::{find_tool, run_tool};
use hotcell_runtime::{OciRuntime, random_hex};
use rustix::mount::{UnmountFlags, unmount};
use serde_json::{Value, json};

pub struct Bare {
    runtime: OciRuntime,
    bundle: PathBuf,
}

impl Bare {
    /// Makes an OCI bundle in the new directory `bundle`, with `image` as its root. Each run starts
    /// `argv` directly in `workspace`, without an overlay.
    pub fn new(
        runtime: OciRuntime,
        bundle: PathBuf,
        image: &Path,
        workspace: &Path,
        argv: &[String],
    ) -> Result<Self> {
        let (root, file) = (bundle.join("rootfs"), bundle.join("config.json"));
        fs::create_dir_all(&root)?;
        run_tool(Command::new(find_tool(runtime.program())?).arg("spec").current_dir(&bundle))?;
        let mut spec: Value = serde_json::from_slice(&fs::read(&file)?)?;
        for (name, value) in
            [("terminal", json!(false)), ("args", json!(argv)), ("cwd", json!("/mnt"))]
        {
            spec["process"][name] = value;
        }
        let shown = json!({ "type": "bind", "source": workspace, "destination": "/mnt", "options": ["rbind"] });
        spec["mounts"].as_array_mut().into_iter().for_each(|mounts| mounts.push(shown.clone()));
        fs::write(file, spec.to_string())?;
        let mut mount = Command::new(find_tool("mount")?);
        run_tool(mount.args(["-o", "loop,ro,nodev,nosuid,noatime"]).args([image, &root]))?;
        Ok(Self { runtime, bundle })
    }

    pub fn run(&self) -> Result<()> {
        let mut command = Command::new(find_tool(self.runtime.program())?);
        command
            .current_dir(&self.bundle)
            .stdin(Stdio::null())
            .arg("--root")
            .arg(self.bundle.join("state"));
        command.args((self.runtime == OciRuntime::Runsc).then_some("--network=none"));
        run_tool(command.args(["run", &format!("hotcell-bare-{}", random_hex::<6>()?)])).map(drop)
    }
}

impl Drop for Bare {
    fn drop(&mut self) {
        let _ = unmount(self.bundle.join("rootfs"), UnmountFlags::DETACH);
    }
}
