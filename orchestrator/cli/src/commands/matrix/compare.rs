//! Finds regressions against an earlier run.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use hotcell_runtime::host;

use super::results::{Cell, FORMAT_VERSION, Results, Time};
use crate::commands::containment::read_up_to;

const MAX_FILE_BYTES: u64 = 64 << 20;
/// A regression must grow by this factor. A time must also grow by `DEVIATIONS` standard
/// deviations.
const FACTOR: f64 = 1.25;
const DEVIATIONS: f64 = 3.0;

pub fn read(file: &Path) -> Result<Results> {
    let (bytes, name) = (read_up_to(file, MAX_FILE_BYTES)?, file.display());
    let earlier: Results = serde_json::from_slice(&bytes)
        .with_context(|| format!("{name} is no matrix.json; name that of an earlier run"))?;
    ensure!(
        earlier.version == FORMAT_VERSION,
        "{name} is of another version than {FORMAT_VERSION}; use the Hotcell that wrote it"
    );
    ensure!(
        earlier.emulated == host::is_emulated(),
        "only one of {name} and this run is emulated; compare runs of one host"
    );
    Ok(earlier)
}

/// Lists the regressions. A cell or profile that only one of the runs has is skipped.
pub fn regressions(earlier: &Results, now: &Results) -> Vec<String> {
    let mut found = Vec::new();
    for cell in &now.cells {
        if let Some(before) = earlier.cells.iter().find(|before| before.title() == cell.title()) {
            found.extend(
                of_cell(before, cell).into_iter().map(|what| format!("{}: {what}", cell.title())),
            );
        }
    }
    for cost in &now.profiles {
        if let Some(before) = earlier.profiles.iter().find(|before| before.profile == cost.profile)
        {
            let (profile, [was, is]) =
                (cost.profile, [before, cost].map(|it| ByteSize(it.sandbox_bytes)));
            found.extend(
                slower(&before.task, &cost.task)
                    .map(|what| format!("{profile}: a small task {what}")),
            );
            found.extend(
                (is.0 as f64 > was.0 as f64 * FACTOR)
                    .then(|| format!("{profile}: a sandbox takes {is}, and took {was}")),
            );
        }
    }
    for choice in now.projects.iter().filter(|choice| !choice.works) {
        let worked =
            earlier.projects.iter().any(|before| before.project == choice.project && before.works);
        found.extend(
            worked.then(|| format!("{}: it no longer works where auto puts it", choice.project)),
        );
    }
    found
}

fn of_cell(before: &Cell, now: &Cell) -> Vec<String> {
    let worse = [
        (before.failures.is_empty() && !now.failures.is_empty(), "it fails, and did not"),
        (before.escapes() == 0 && now.escapes() > 0, "something escapes, and nothing did"),
        (now.clean_reset_rate < before.clean_reset_rate, "fewer resets are clean"),
    ];
    let worse = worse.into_iter().filter(|(is_so, _)| *is_so).map(|(_, what)| what.into());
    worse.chain(slower(&before.time, &now.time).map(|what| format!("it {what}"))).collect()
}

fn slower(before: &Time, now: &Time) -> Option<String> {
    let noise = DEVIATIONS * before.deviation_ms().max(now.deviation_ms());
    let (was, is) = (before.p50_ms, now.p50_ms);
    (is > was * FACTOR && is - was > noise)
        .then(|| format!("takes {is:.0} ms, and took {was:.0} ms"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_regresses_only_past_both_the_factor_and_the_noise() {
        let before = Time::of(&[98.0, 100.0, 102.0]);
        assert_eq!((before.mean_ms, before.variance_ms2), (100.0, 4.0));
        let verdicts = [[119.0, 120.0, 121.0], [100.0, 130.0, 160.0], [129.0, 130.0, 131.0]]
            .map(|now| slower(&before, &Time::of(&now)));
        assert_eq!(verdicts, [None, None, Some("takes 130 ms, and took 100 ms".into())]);
    }
}
