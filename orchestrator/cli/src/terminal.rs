//! Prints Hotcell's own messages. A closed pipe is returned as an error, and never panics.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
pub use hotcell_api::word;
use hotcell_protocol::escape;
pub use hotcell_report::count;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

/// Prints a message on stderr, with control characters escaped.
pub fn note(message: impl Display) {
    let lines: Vec<_> =
        message.to_string().split('\n').map(|line| escape(line.as_bytes())).collect();
    let _ = writeln!(io::stderr(), "hotcell: {}", defuse(&lines.join("\n")));
}

/// The runners of GitHub and Azure act on `##[` and `##vso[` anywhere in a line of a job's log.
pub fn defuse(text: &str) -> String {
    text.replace("##[", r"##\x5b").replace("##vso[", r"##vso\x5b")
}

/// Prints one line on stdout, with control characters escaped.
pub fn print_line(line: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", escape(line.to_string().as_bytes()))?)
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    // As in `defuse`. These can only be inside a string.
    let mut text =
        serde_json::to_string(value)?.replace("##[", r"##\u005b").replace("##vso[", r"##vso\u005b");
    // JSON allows DEL and the C1 controls unescaped, but some terminals act on them.
    let is_risky = |character| matches!(character, '\u{7f}'..='\u{9f}');
    if text.contains(is_risky) {
        let escaped = |character: char| match is_risky(character) {
            true => format!("\\u{:04x}", u32::from(character)),
            false => character.to_string(),
        };
        text = text.chars().map(escaped).collect();
    }
    Ok(writeln!(io::stdout(), "{text}")?)
}

pub fn wants_colour() -> bool {
    io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// Prints items as JSON, or as a table whose columns fit their cells.
pub fn print_list<T: Serialize, const N: usize>(
    items: &[T],
    json: bool,
    titles: [&str; N],
    row: impl Fn(&T) -> [String; N],
) -> Result<u8> {
    if json {
        return print_json(&items).map(|()| 0);
    }
    let cells = items.iter().map(|item| row(item).map(|cell| escape(cell.as_bytes())));
    let rows: Vec<_> = [titles.map(String::from)].into_iter().chain(cells).collect();
    let widths: [_; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    for row in rows {
        let padded: Vec<_> = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:<width$}", width = width.min(200)))
            .collect();
        writeln!(io::stdout(), "{}", padded.join("  ").trim_end())?;
    }
    Ok(0)
}

pub fn labels_text(labels: &hotcell_api::Labels) -> String {
    Vec::from_iter(labels.iter().map(|(name, value)| format!("{name}={value}"))).join(",")
}

/// Shortens one of the API's timestamps to whole seconds.
pub fn short_time(timestamp: &str) -> String {
    timestamp.replace('T', " ").chars().take(19).collect()
}

/// Shows that a slow step is under way: a spinner on a terminal, and two lines elsewhere.
pub fn step<T>(title: &str, work: impl FnOnce(&ProgressBar) -> Result<T>) -> Result<T> {
    let spinner = ProgressBar::new_spinner().with_prefix(title.to_owned());
    spinner.set_style(ProgressStyle::with_template("{spinner} {prefix} ({elapsed}) {wide_msg}")?);
    spinner.enable_steady_tick(Duration::from_millis(120));
    if spinner.is_hidden() {
        note(format_args!("{title}..."));
    }
    let started = Instant::now();
    let result = work(&spinner);
    spinner.finish_and_clear();
    if result.is_ok() {
        note(format_args!("{title}: done in {:.0?}", started.elapsed()));
    }
    result
}
