//! Measures the cost of the ledger and of the proxy against their baselines.
//! `benches/on-own-daemon` starts it, and `docs/performance.md` gives the method.
//!
//! Usage: `containment [RUNS]`, as root, under `tests/run`.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use hotcell_e2e::internet::Internet;
use hotcell_e2e::{Directory, Instance, Run, text};
use serde_json::json;

const SOURCES: usize = 6;
const MAKEFILE: &str =
    "CFLAGS = -O1\nprogram: $(patsubst %.c,%.o,$(wildcard *.c))\n\tcc -o $@ $^\n";
const DOWNLOAD_BYTES: usize = 64 << 20;

fn main() -> Result<()> {
    let runs = std::env::args().nth(1).map_or(Ok(7), |runs| runs.parse());
    let runs = runs.context("usage: containment [RUNS]")?;
    proxy(runs)?;
    ledger(runs)
}

fn ledger(runs: usize) -> Result<()> {
    let repository = Directory::with(&[("Makefile", MAKEFILE), ("main.c", "int main() {}")]);
    for index in 0..SOURCES {
        repository.write(format!("{index}.h"), format!("#include <stdio.h>\nvoid f{index}(int);"));
        let source =
            format!("#include \"{index}.h\"\nvoid f{index}(int n) {{ printf(\"%d\", n); }}");
        repository.write(format!("{index}.c"), source);
    }
    let daemons = [true, false].map(|is_on| {
        Instance::start_small(&is_on.to_string(), 1, &format!("[ledger]\nguest_events = {is_on}"))
    });
    compare(["build_with_ledger", "build_without"], runs, &daemons[0], |side| {
        daemons.iter().for_each(Instance::await_quiet);
        let started = Instant::now();
        let result = daemons[side].result(&repository, &[], "make && ./program", 0);
        let took = started.elapsed().as_secs_f64() * 1000.0;
        let events = daemons[side].ledger(&text(&result["task"]));
        let execs = events.iter().filter(|event| event["kind"] == "exec").count();
        ensure!((execs > 3 * SOURCES) == (side == 0), "the ledger has {execs} programs");
        Ok(took)
    })
}

fn proxy(runs: usize) -> Result<()> {
    let (internet, instance) = (Internet::start(), Instance::small("proxy", 0, ""));
    internet.up(&instance);
    let repository = Directory::with(&[("ca.pem", &internet.authority())]);
    let sandbox = instance.sandbox(&repository, &["--allow", "web.test"]);
    let direct = internet.link_directly(instance.vms().first().context("there is no VM")?.pid);
    // The HTTPS download is smaller, because the guest decrypts slowly.
    for (scheme, bytes) in [("https", DOWNLOAD_BYTES / 4), ("http", DOWNLOAD_BYTES)] {
        let names = ["proxy", "direct"].map(|way| format!("{scheme}_{way}_mb_per_s"));
        compare([&names[0], &names[1]], runs, &instance, |side| {
            let script = format!(
                "curl -fsS --cacert ca.pem -o /dev/null -w %{{speed_download}} \
                 --connect-to ::{}: {scheme}://web.test/zeros/{bytes}",
                ["web.test", direct][side]
            );
            Ok(instance.exec(&sandbox, &[], &script).run().ok().out().parse::<f64>()? / 1e6)
        })?;
    }
    Ok(())
}

/// Measures the two sides alternately, after one warm-up round, and prints their medians.
fn compare(
    names: [&str; 2],
    runs: usize,
    daemon: &Instance,
    measure: impl Fn(usize) -> Result<f64>,
) -> Result<()> {
    let mut samples = [Vec::new(), Vec::new()];
    for round in 0..=runs {
        for side in [round % 2, 1 - round % 2] {
            samples[side].extend(Some(measure(side)?).filter(|_| round > 0));
        }
    }
    samples.iter_mut().for_each(|samples| samples.sort_by(f64::total_cmp));
    let [median, baseline] = samples.map(|samples| samples[samples.len() / 2]);
    let round = |figure: f64| (figure * 100.0).round() / 100.0;
    println!(
        "{}",
        json!({ "measure": names[0], "p50": round(median), "baseline": names[1], "baseline_p50": round(baseline), "ratio": round(median / baseline), "runs": runs, "emulated": daemon.status()["emulated"] })
    );
    Ok(())
}
