//! Cuts the power of an emulated host while its user works. This runs outside that host.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use hotcell_e2e::Instance;
use serde_json::json;

use crate::stories::Stories;

pub fn run(losses: usize, seed: u64) -> Result<()> {
    let instance = Instance::new("soak", &Instance::offline_config(1, ""));
    let (mut random, mut stories) = (fastrand::Rng::with_seed(seed), Stories::new(&instance));
    instance.hotcell(&["up", "--emulate"]).ok();
    let (steps, has_failed) = (stories.steps.clone(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let faults = scope.spawn(|| {
            for _ in 0..losses {
                // A step that takes longer than the time between two losses could never end.
                let before = steps.load(SeqCst);
                while steps.load(SeqCst) == before {
                    if has_failed.load(SeqCst) {
                        return;
                    }
                    sleep(Duration::from_millis(100));
                }
                sleep(Duration::from_millis(random.u64(..20_000)));
                instance.kill_daemon();
                instance.hotcell(&["up", "--emulate"]).ok();
            }
        });
        while !faults.is_finished() {
            stories.tell_next().inspect_err(|_| has_failed.store(true, SeqCst))?;
        }
        stories.tidy_up()
    })?;
    instance.hotcell(&["fsck"]).ok();
    println!(
        "{}",
        json!({ "emulated": true, "seed": seed, "losses": losses, "stories": stories.counts })
    );
    Ok(())
}
