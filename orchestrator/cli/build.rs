//! Builds the statically linked guest agent, which the `hotcell` binary embeds. This needs a nested
//! build, because one build has one set of flags, and `cargo install --git` ignores
//! `.cargo/config.toml`.

use std::error::Error;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() -> Result<(), Box<dyn Error>> {
    let workspace = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?).join("../..");
    let crates = ["guest-agent", "copy", "overlay", "protocol", "orchestrator/tar"];
    for input in crates.into_iter().chain(["Cargo.toml", "Cargo.lock"]) {
        println!("cargo::rerun-if-changed={}", workspace.join(input).display());
    }
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    // The agent's target directory is next to the outer build's profiles, so that debug, release
    // and clippy builds share one agent.
    let shared = out_dir.ancestors().find(|dir| dir.join("CACHEDIR.TAG").exists());
    let target_dir = shared.unwrap_or(&out_dir).join("guest");
    let status = Command::new(env::var("CARGO")?)
        .current_dir(&workspace)
        .args(["build", "--locked", "--package", "hotcell-agent", "--profile", "agent"])
        .args(["--target", TARGET, "--target-dir"])
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env_remove("CARGO_BUILD_BUILD_DIR")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("the guest agent did not build".into());
    }
    fs::copy(target_dir.join(TARGET).join("agent/hotcell-agent"), out_dir.join("agent"))?;
    Ok(())
}
