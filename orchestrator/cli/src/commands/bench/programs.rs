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
const LARGE_BUILD: &str = "gcc -c /tmp/large.c -o /tmp/large.o";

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

/// Times the build in tasks, and in sandboxes, whose VMs track the pages that they write. All guests
/// have run the compiler before, and none has touched much memory.
pub fn measure_build(workload: &Workload, runs: u16) -> Result<[Pair; 2]> {
    let spec = |start| SandboxSpec { start, ..workload.request.sandbox.clone() };
    let in_task = |start| {
        let script =
            format!("{LARGE_SOURCE}; s=$(date +%s%N); {LARGE_BUILD}; echo $(($(date +%s%N) - s))");
        let command = command(&["sh", "-ec", &script]);
        workload.await_quiet()?;
        let request = TaskRequest { command, sandbox: spec(start), ..Default::default() };
        let (task, _) = run_task(&workload.client, &request)?;
        let nanoseconds =
            workload.client.open(&["tasks", &task.task, "logs", "stdout"], &[])?.text()?;
        anyhow::Ok(nanoseconds.trim().parse::<f64>()? / 1e6)
    };
    let in_sandbox = |start| {
        let live = LiveSandbox::create(&workload.client, spec(start))?;
        live.run(&["sh", "-ec", LARGE_SOURCE])?;
        workload.await_quiet()?;
        live.run(&["sh", "-c", LARGE_BUILD])
    };
    let measure = |build: &dyn Fn(Start) -> Result<f64>| {
        let (mut restored, mut booted) = (Vec::new(), Vec::new());
        for _ in 0..runs.div_ceil(10) {
            restored.push(build(Start::Pool)?);
            booted.push(build(Start::Boot)?);
        }
        anyhow::Ok(Pair { measured: Measure::of(&restored), baseline: Measure::of(&booted) })
    };
    // The pool has the VMs of tasks only once it has seen enough of those.
    (0..16).try_for_each(|_| workload.attempt(Start::Pool).map(drop))?;
    Ok([measure(&in_task)?, measure(&in_sandbox)?])
}
