//! Measures what `--with-git` adds to a run after one new commit, on a long history.
//!
//! Usage: `history [COMMITS [FILES]]`, as root, under `tests/run`.

use std::fmt::Write;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hotcell_e2e::{Directory, Instance};
use serde_json::json;

const RUNS: usize = 21;
const VARIANTS: [&[&str]; 3] = [&[], &["--with-git"], &["--with-git", "--depth", "full"]];

fn main() -> Result<()> {
    let argument =
        |index, default| std::env::args().nth(index).map_or(Ok(default), |it| it.parse());
    let usage = "usage: history [COMMITS [FILES]]";
    let (commits, files) = (argument(1, 10_000).context(usage)?, argument(2, 2000).context(usage)?);
    let (daemon, repository) = (Instance::start("history", ""), write_history(commits, files)?);
    // The stat cache does not trust a file that was written a moment ago.
    sleep(Duration::from_secs(3));
    let mut edits = 0;
    let mut run = |options: &[&str]| {
        edits += 1;
        repository.write("d0/f0", edits.to_string());
        repository.git(&["-c", "gc.auto=0", "commit", "--all", "--message", "edit"]);
        daemon.await_quiet();
        let started = Instant::now();
        daemon.sh(&repository, options, "true").ok();
        started.elapsed().as_secs_f64() * 1000.0
    };
    let (first, mut samples) = (VARIANTS.map(&mut run), VARIANTS.map(|_| Vec::new()));
    for _ in 0..RUNS {
        samples.iter_mut().zip(VARIANTS).for_each(|(samples, options)| samples.push(run(options)));
    }
    samples.iter_mut().for_each(|samples| samples.sort_by(f64::total_cmp));
    let medians = samples.map(|samples| samples[RUNS / 2]);
    for ((options, first_ms), ms) in VARIANTS.into_iter().zip(first).zip(medians) {
        let ratio = ms / medians[0];
        println!(
            "{}",
            json!({ "options": options, "first_ms": first_ms, "ms": ms, "ratio": ratio })
        );
    }
    Ok(())
}

/// The first commit has all files, and each later one changes a line in three of them.
fn write_history(commits: usize, files: usize) -> Result<Directory> {
    let mut stream = String::new();
    for commit in 0..commits {
        let who = format!("B <b@example.invalid> {} +0000", 1_000_000_000 + commit);
        writeln!(stream, "commit refs/heads/main\ncommitter {who}\ndata <<E\n{commit}\nE")?;
        for index in 0..if commit == 0 { files } else { 3 } {
            let file = (commit * 7919 + index) % files;
            let text = format!("a line of file {file}\n").repeat(100);
            writeln!(stream, "M 644 inline d{}/f{file}\ndata <<E\n{text}{commit}\nE", file / 40)?;
        }
    }
    let repository = Directory::with(&[("stream", &stream)]);
    repository.sh("git init -q -b main && git fast-import --quiet < stream && rm stream");
    repository.git(&["reset", "--hard"]);
    Ok(repository)
}
