//! Cuts the power of an emulated host while its user works. This runs outside that host.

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
    std::thread::scope(|scope| {
        let faults = scope.spawn(|| {
            for _ in 0..losses {
                // Long enough for most steps, and shorter than a story.
                sleep(Duration::from_secs(random.u64(5..60)));
                instance.kill_daemon();
                instance.hotcell(&["up", "--emulate"]).ok();
            }
        });
        while !faults.is_finished() {
            stories.tell_next()?;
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
