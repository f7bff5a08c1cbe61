//! `hotcell setup`: fetches and builds what the daemon needs, then tests it with a real task.

pub mod asset_builder;
mod bundle;
mod debian;
mod firecracker;
pub mod kernel;
mod template;

use anyhow::{Result, ensure};
use hotcell_api::{CommandSpec, Profile, SandboxSpec, TaskRequest, Trust};
use hotcell_home::Home;
use hotcell_runtime::assets::{self, Assets};
use hotcell_runtime::{fingerprint, host, remove_path};
use serde_json::json;

use self::asset_builder::{AssetBuilder, AssetSpec};
use crate::arguments::{Down, Profiles, Setup};
use crate::client::Client;
use crate::commands::daemon;
use crate::commands::status::profile_list;
use crate::terminal::{note, print_json};
use crate::{emulator, places};

pub const TOOLS: [&str; 9] =
    ["curl", "depmod", "fakeroot", "mke2fs", "mmdebstrap", "modprobe", "tar", "xz", "zstd"];

pub fn run(options: &Setup, json: bool) -> Result<u8> {
    let assets = places::assets()?;
    let asset_builder = AssetBuilder { assets: &assets, refresh: options.refresh };
    options.from.as_deref().map(|file| bundle::import(&assets, file)).transpose()?;
    let export = |names: &[&str]| {
        options.export.as_deref().map(|file| bundle::export(&assets, names, file)).transpose()
    };
    if let Some(name) = &options.template {
        TOOLS.map(host::tool).into_iter().try_for_each(host::Finding::require)?;
        template::ensure_optional(&asset_builder, name)?;
        return if json { print_json(&json!({ "template": name })) } else { Ok(()) }.map(|()| 0);
    }
    let named = options.profiles.profiles.as_deref();
    if let Some(named) = named.filter(|named| !named.contains(&Profile::Microvm)) {
        return without_microvms(&asset_builder, named, json)
            .and_then(|status| export(&[]).map(|_| status));
    }
    let obstacle = host::microvm_findings(&assets.0).into_iter().find_map(|it| it.require().err());
    let emulate = options.emulated_only.is_some() || obstacle.is_some();
    if let Some(obstacle) = obstacle.filter(|_| host::virtualisation().require().is_ok()) {
        note(format_args!("setting up for emulation only, because {obstacle}"));
    }
    // The tools are checked first, so that a missing one does not fail the setup minutes later.
    if options.refresh || assets.find(&assets::template("base"))?.is_none() {
        let tools = TOOLS.into_iter().chain(emulate.then_some(emulator::QEMU));
        tools.map(host::tool).try_for_each(host::Finding::require)?;
    }

    let firecracker = firecracker::ensure(
        &asset_builder,
        options.firecracker.as_deref(),
        options.emulated_only.as_deref(),
    )?;
    let emulate = emulate || (firecracker.stamp.emulated_only && !host::is_emulated());
    assets::check_firecracker(&firecracker.stamp, emulate || host::is_emulated()).require()?;
    let (kernel, template) =
        (kernel::ensure_guest(&asset_builder)?, template::ensure_all(&asset_builder)?);
    if emulate {
        kernel::ensure_emulated_host(&asset_builder)?;
        emulator::prepare(&assets)?;
    }

    let ids = [&firecracker, &kernel, &template].map(|asset| asset.stamp.id.as_bytes());
    let title = "running a first task, as a self-test";
    let spec =
        AssetSpec { name: "self-test", title, recipe: fingerprint(&ids), emulated_only: emulate };
    asset_builder.ensure(spec, |build_context| {
        self_test(&Home(build_context.downloads.join("home")), &assets, emulate, None)
    })?;

    if options.export.is_some() {
        // The other machine may have no hardware virtualisation.
        kernel::ensure_emulated_host(&AssetBuilder {
            assets: &assets,
            refresh: options.refresh && !emulate,
        })?;
    }
    export(&bundle::OF_MICROVMS)?;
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

/// Sets up for containers alone, which need only the templates.
fn without_microvms(
    asset_builder: &AssetBuilder<'_>,
    profiles: &[Profile],
    json: bool,
) -> Result<u8> {
    let assets = asset_builder.assets;
    profiles.iter().try_for_each(|&profile| host::require_for(profile, &assets.0))?;
    if asset_builder.refresh || assets.find(&assets::template("base"))?.is_none() {
        TOOLS.map(host::tool).into_iter().try_for_each(host::Finding::require)?;
    }
    let template = template::ensure_all(asset_builder)?;
    for &profile in profiles {
        let (name, title) =
            (format!("self-test-{profile}"), format!("running a first task as {profile}"));
        let recipe = fingerprint(&[template.stamp.id.as_bytes()]);
        let spec = AssetSpec { name: &name, title: &title, recipe, emulated_only: false };
        asset_builder.ensure(spec, |build_context| {
            self_test(&Home(build_context.downloads.join("home")), assets, false, Some(profile))
        })?;
    }
    if json {
        print_json(&json!({ "assets": assets.0.to_string_lossy(), "emulated": false }))?;
    }
    note(format_args!("ready; next: `hotcell up --profiles {}`", profile_list(profiles)));
    Ok(0)
}

fn self_test(
    home: &Home,
    assets: &Assets,
    emulate: bool,
    profile: Option<Profile>,
) -> Result<String> {
    // An interrupted self-test may have left its daemon running.
    daemon::stop(home, &Down::default())?;
    remove_path(&home.0)?;
    std::fs::create_dir(&home.0)?;
    std::fs::write(home.config_file(), "[templates.base]\npool = 1\nworking_set = 0\n")?;
    let task = daemon::start(
        home,
        assets,
        emulate,
        (&Profiles { profiles: profile.map(|it| vec![it]) }, &Default::default()),
    )
    .and_then(|_| {
        let argv = ["sh", "-c", "git --version > version"].map(Into::into).to_vec();
        let request = TaskRequest {
            command: CommandSpec { argv, ..Default::default() },
            sandbox: SandboxSpec {
                profile: profile.unwrap_or_default().into(),
                trust: Trust::Internal,
                ..Default::default()
            },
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
