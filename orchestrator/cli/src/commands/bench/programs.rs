//! Measures real programs: whole tasks against a live sandbox, and a build against a booted guest.

use anyhow::{Result, ensure};
use hotcell_api::{SandboxSpec, Start, TaskRequest};

use super::live::LiveSandbox;
use super::rotation::Rotation;
use super::samples::{Measure, Pair};
use super::workload::{Workload, command, run_task};

const GCC: &[&str] = &["gcc", "hello.c", "-o", "/tmp/hello"];
const PROGRAMS: [&[&str]; 4] = [
    &["python3", "-c", "print(6 * 7)"],
    &["node", "-e", "console.log(6 * 7)"],
    &["git", "status"],
    GCC,
];
/// The compiler needs about 150 MiB for this array.
const LARGE_SOURCE: &str = "{ echo 'int a[] = {'; seq -s , 1000000; echo '};'; } > /tmp/large.c
    echo 'int a[] = {1};' > /tmp/small.c; gcc -c /tmp/small.c -o /tmp/small.o";

/// Returns the pair of each program. The tasks' repositories are not mounted ahead.
pub fn measure(
    workload: &Workload,
    rotation: &Rotation,
    template: &str,
    runs: u16,
) -> Result<Vec<(String, Pair)>> {
    let client = &workload.client;
    let next = |argv: &[&str]| {
        let spec = rotation.next_with_git();
        let git_dir = spec.git_dir.filter(|_| argv[0] == "git");
        SandboxSpec { template: Some(template.into()), git_dir, ..spec }
    };
    let live = LiveSandbox::create(client, next(&["git"]))?;
    let measure = |argv: &[&str]| {
        // Git settles its index only at the second run.
        (0..2).try_for_each(|_| live.run(argv).map(drop))?;
        let (mut tasks, mut again) = (Vec::new(), Vec::new());
        for _ in 0..runs.div_ceil(3) {
            let mut request = TaskRequest {
                command: command(&["true"]),
                sandbox: next(argv),
                ..Default::default()
            };
            // Another template needs drives with other file times, which this has the daemon build.
            if template != workload.template() {
                request.sandbox.start = Start::Restore;
                run_task(client, &request)?;
            }
            (request.command, request.sandbox.start) = (command(argv), Start::Pool);
            workload.await_quiet()?;
            again.push(live.run(argv)?);
            let (task, sample) = run_task(client, &request)?;
            ensure!(task.start == Some(Start::Pool), "the template {template} has no warm VM");
            tasks.push(sample);
        }
        let pair = Pair { measured: Measure::of_tasks(&tasks), baseline: Measure::of(&again) };
        Ok((format!("{}_on_{template}", argv[0]), pair))
    };
    PROGRAMS.into_iter().map(measure).collect()
}

/// Both guests have run the compiler before, and neither has touched much memory.
pub fn measure_build(workload: &Workload, runs: u16) -> Result<Pair> {
    let build = |start| {
        let spec = SandboxSpec { start, ..workload.request.sandbox.clone() };
        let live = LiveSandbox::create(&workload.client, spec)?;
        live.run(&["sh", "-ec", LARGE_SOURCE])?;
        workload.await_quiet()?;
        live.run(&["gcc", "-c", "/tmp/large.c", "-o", "/tmp/large.o"])
    };
    let (mut restored, mut booted) = (Vec::new(), Vec::new());
    for _ in 0..runs.div_ceil(10) {
        restored.push(build(Start::Pool)?);
        booted.push(build(Start::Boot)?);
    }
    Ok(Pair { measured: Measure::of(&restored), baseline: Measure::of(&booted) })
}
