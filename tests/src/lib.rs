//! What the end-to-end tests share. `scripts/test` runs them as root, on a KVM host or in the
//! emulated one, with the `hotcell` under test on the `PATH`. Where they cannot run, they fail.

mod api;
pub mod conformance;
mod directory;
mod disk;
pub mod fleet;
mod instance;
pub mod internet;
pub mod neighbour;
pub mod operations;
mod outcome;
pub mod privileges;
pub mod profile;
pub mod released;
pub mod routes;
pub mod service;
pub mod workloads;

use std::time::{Duration, Instant};

pub use api::{Answer, Api, Events, output, text};
pub use directory::{Directory, Leaf, Snapshot, git};
pub use disk::SmallDisk;
pub use instance::{Instance, Running, Stopped, Vm, signal};
pub use outcome::{Outcome, Run, changes, denials, find};

/// Waits for something that must happen. The limit only turns a hang into a failure.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_mins(5);
    loop {
        let started = Instant::now();
        if let Some(value) = check() {
            return value;
        }
        assert!(Instant::now() < deadline, "it never happened that {what}");
        // In an emulated host a check is slow, and takes the only CPU from what it waits for.
        let pause = started.elapsed() * 4;
        std::thread::sleep(pause.clamp(Duration::from_millis(250), Duration::from_secs(2)));
    }
}

pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    format!("blake3:{}", blake3::hash(bytes.as_ref()))
}

/// Seeded bytes that do not compress.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}
