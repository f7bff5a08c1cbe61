//! What each fuzzer does with an input. `fuzz/run` starts them, and the test below repeats every input
//! that has once found a fault.

mod archives;
mod drives;
mod guest;
mod network;
mod objects;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;

pub struct Target {
    name: &'static str,
    /// Panics at a fault. Returns whether the input was accepted.
    pub run: fn(&[u8]) -> bool,
    /// Inputs that are accepted, for the fuzzer to start from.
    seeds: fn() -> Vec<Vec<u8>>,
}

const TARGETS: [Target; 11] = [
    Target { name: "protocol", run: guest::protocol, seeds: guest::protocol_seeds },
    Target { name: "export", run: guest::export, seeds: guest::export_seeds },
    Target { name: "pack", run: objects::pack, seeds: objects::pack_seeds },
    Target { name: "git", run: objects::git, seeds: objects::git_seeds },
    Target { name: "layer", run: archives::layer, seeds: archives::tar_seeds },
    Target { name: "archive", run: archives::upload, seeds: archives::upload_seeds },
    Target { name: "ext4", run: drives::ext4, seeds: drives::seeds },
    Target { name: "dns", run: hotcell_egress::proxy::fuzzing::dns, seeds: network::dns_seeds },
    Target { name: "greeting", run: network::greeting, seeds: network::greeting_seeds },
    Target { name: "http", run: network::http, seeds: network::http_seeds },
    Target { name: "frames", run: network::frames, seeds: network::frames_seeds },
];

impl Target {
    pub fn named(name: &str) -> &'static Self {
        TARGETS.iter().find(|it| it.name == name).unwrap()
    }

    pub fn write_seeds(&self, corpus: Option<OsString>) {
        let Some(corpus) = corpus else { return };
        for (number, seed) in (self.seeds)().into_iter().enumerate() {
            fs::write(Path::new(&corpus).join(format!("seed-{number}")), seed).unwrap();
        }
    }
}

fn file_with(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).and_then(|()| file.rewind()).unwrap();
    file
}

/// Runs a script in a new directory, and returns the files that it leaves in `out`, by name.
fn made_by(script: &str) -> Vec<Vec<u8>> {
    let directory = tempfile::tempdir().unwrap();
    let mut shell = Command::new("sh");
    let output = shell
        .args(["-ec", &format!("mkdir out; {script}")])
        .current_dir(&directory)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let mut paths = Vec::from_iter(
        fs::read_dir(directory.path().join("out")).unwrap().map(|it| it.unwrap().path()),
    );
    paths.sort();
    paths.into_iter().map(|path| fs::read(path).unwrap()).collect()
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    thread_local!(static RUNTIME: tokio::runtime::Runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap());
    RUNTIME.with(|runtime| runtime.block_on(work))
}

#[test]
fn seeds_are_accepted_and_no_fault_that_was_found_is_back() {
    for Target { name, run, seeds } in TARGETS {
        for (number, seed) in seeds().iter().enumerate() {
            assert!(run(seed), "{name} refuses its seed {number}");
        }
        let inputs = Path::new(env!("CARGO_MANIFEST_DIR")).join("inputs").join(name);
        for input in fs::read_dir(inputs).into_iter().flatten().map(|it| it.unwrap().path()) {
            eprintln!("{}", input.display());
            run(&fs::read(input).unwrap());
        }
    }
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find_map(|it| it.strip_prefix("VmHWM:")?.strip_suffix("kB")).unwrap();
    assert!(peak.trim().parse::<u32>().unwrap() < 256 << 10, "a small input took {peak} KiB");
}
