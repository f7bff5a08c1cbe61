//! `hotcell setup`: fetches and builds what the daemon needs, then proves it with a real task.

mod firecracker;
pub mod kernel;
mod template;
pub mod workshop;

use anyhow::{Result, ensure};
use hotcell_engine::home::Home;
use hotcell_engine::model::{CommandSpec, TaskRequest};
use hotcell_runtime::assets::{self, Assets};
use hotcell_runtime::{fingerprint, host, remove_path};
use serde_json::json;

use self::workshop::{Order, Workshop};
use crate::arguments::{Down, Setup};
use crate::client::Client;
use crate::commands::daemon;
use crate::terminal::{note, print_json};
use crate::{emulator, places};

pub const TOOLS: [&str; 9] =
    ["curl", "depmod", "fakeroot", "mke2fs", "mmdebstrap", "modprobe", "tar", "xz", "zstd"];

pub fn run(options: &Setup, json: bool) -> Result<u8> {
    let assets = places::assets()?;
    let workshop = Workshop { assets: &assets, refresh: options.refresh };
    let obstacle = host::daemon_findings(&assets.0).into_iter().find_map(|it| it.require().err());
    let emulate = options.emulated_only.is_some() || obstacle.is_some();
    if let Some(obstacle) = obstacle.filter(|_| host::virtualisation().require().is_ok()) {
        note(format_args!("setting up for emulation only, because {obstacle}"));
    }
    // A missing tool should stop it now, not minutes from now.
    if options.refresh || assets.find(&assets::template("base"))?.is_none() {
        let tools = TOOLS.into_iter().chain(emulate.then_some(emulator::QEMU));
        tools.map(host::tool).try_for_each(host::Finding::require)?;
    }

    let firecracker = firecracker::ensure(
        &workshop,
        options.firecracker.as_deref(),
        options.emulated_only.as_deref(),
    )?;
    let emulate = emulate || (firecracker.stamp.emulated_only && !host::is_emulated());
    assets::judge_firecracker(&firecracker.stamp, emulate).require()?;
    let (kernel, template) = (kernel::ensure_guest(&workshop)?, template::ensure_base(&workshop)?);
    if emulate {
        kernel::ensure_emulated_host(&workshop)?;
        emulator::prepare(&assets)?;
    }

    let ids = [&firecracker, &kernel, &template].map(|asset| asset.stamp.id.as_bytes());
    let title = "running a first task, as a self-test";
    let order =
        Order { name: "self-test", title, recipe: fingerprint(&ids), emulated_only: emulate };
    workshop
        .ensure(order, |bench| self_test(&Home(bench.downloads.join("home")), &assets, emulate))?;

    let (firecracker, kernel) = (firecracker.stamp.version, kernel.stamp.version);
    if json {
        print_json(&json!({
            "assets": assets.0.to_string_lossy(),
            "firecracker": firecracker,
            "guest_kernel": kernel,
            "emulated": emulate,
        }))?;
    }
    let next = if emulate { "hotcell up --emulate" } else { "hotcell up" };
    note(format_args!("ready, with Firecracker {firecracker} and Linux {kernel}; next: `{next}`"));
    Ok(0)
}

fn self_test(home: &Home, assets: &Assets, emulate: bool) -> Result<String> {
    // An interrupted self-test has left its daemon here.
    daemon::stop(home, &Down::default())?;
    remove_path(&home.0)?;
    std::fs::create_dir(&home.0)?;
    std::fs::write(home.config_file(), "[templates.base]\npool = 1\n")?;
    let task = daemon::start(home, assets, emulate).and_then(|_| {
        let argv = ["sh", "-c", "git --version > version"].map(Into::into).to_vec();
        let request = TaskRequest {
            command: CommandSpec { argv, ..Default::default() },
            ..Default::default()
        };
        Client::of_home(home)?.run_task(&request, |_| Ok(()))
    });
    daemon::stop(home, &Down::default())?;
    let task = task?;
    task.run.error.map_or(Ok(()), Err)?;
    let wrote_the_file = matches!(task.changes.as_deref(), Some([change]) if change.entry.size > 0);
    ensure!(
        task.run.exit_code == Some(0) && wrote_the_file,
        "the task did not do its work; use --refresh"
    );
    Ok("passed".into())
}
