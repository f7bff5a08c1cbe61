//! Measures a profile's fixed costs: a small task against the bare runtime, and memory per sandbox.

use std::fs;
use std::time::Instant;

use anyhow::{Result, ensure};
use hotcell_api::{Profile, Sandbox, SandboxRequest, milliseconds};
use hotcell_runtime::{assets, host};

use super::results::{Cost, Time};
use super::testbed::Testbed;
use crate::commands::bench::bare::Bare;
use crate::commands::input::Input;
use crate::places;

/// The script writes a new text each time, so that no task's result is already in the store.
const SCRIPT: &str = "echo $$ $(date +%N) >> file";
const SAMPLES_PER_RUN: u32 = 4;
const SANDBOXES: u32 = 2;

pub fn measure(testbed: &Testbed, profile: Profile, runs: u16) -> Result<Cost> {
    let (client, scratch) = (&testbed.client, testbed.scratch()?);
    let tree = scratch.path().join("tree");
    fs::create_dir(&tree).and_then(|()| fs::write(tree.join("file"), "start\n"))?;
    let input = Input::of_directory(&tree)?;
    let request = testbed.request(&input, profile.into(), SCRIPT);
    let image = places::assets()?.require(&assets::template("base"))?.dir.join("root.ext4");
    let bare = hotcell_runtime::OciRuntime::of(profile).map(|it| {
        Bare::new(it, scratch.path().join("bundle"), &image, &tree, &request.command.argv)
    });
    let bare = bare.transpose()?;
    let run_task = || {
        let task = input.with_upload(client, || client.run_task(&request, |_| Ok(())))?;
        task.run.error.map_or(Ok(()), Err)?;
        ensure!(
            task.changes.is_some_and(|changes| changes.len() == 1),
            "a small task as {profile} did not make its edit"
        );
        Ok(())
    };
    let timed = |work: &dyn Fn() -> Result<()>| {
        testbed.await_quiet()?;
        let started = Instant::now();
        work().map(|()| milliseconds(started.elapsed()))
    };
    let (mut tasks, mut bare_runs) = (Vec::new(), Vec::new());
    // The samples alternate, and the first of each is a warm-up.
    for _ in 0..=u32::from(runs) * SAMPLES_PER_RUN {
        tasks.push(timed(&run_task)?);
        bare_runs.extend(bare.as_ref().map(|bare| timed(&|| bare.run())).transpose()?);
    }
    let (task, bare) = (Time::of(&tasks[1..]), bare_runs.get(1..).map(Time::of));

    let memory = || {
        testbed.await_quiet()?;
        anyhow::Ok(
            testbed
                .jails
                .processes()
                .concat()
                .into_iter()
                .filter_map(|pid| host::memory_of(pid, "Pss:"))
                .sum::<u64>(),
        )
    };
    let (before, wanted) =
        (memory()?, SandboxRequest { sandbox: request.sandbox.clone(), ..Default::default() });
    let sandboxes: Vec<Sandbox> =
        (0..SANDBOXES).map(|_| client.post(&["sandboxes"], &wanted)).collect::<Result<_>>()?;
    let sandbox_bytes = memory()?.saturating_sub(before) / u64::from(SANDBOXES);
    sandboxes.iter().try_for_each(|it| client.delete(&["sandboxes", &it.sandbox]))?;
    Ok(Cost {
        profile,
        task_to_bare: bare.as_ref().map(|bare| task.p50_ms / bare.p50_ms),
        task,
        bare,
        sandbox_bytes,
    })
}
