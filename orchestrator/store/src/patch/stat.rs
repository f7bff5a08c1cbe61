//! How much each file changed, and the table that `git diff --stat` makes of that.

use std::collections::HashMap;
use std::io::{self, Write};

use hotcell_protocol::{TreePath, escape};

use super::content::Content;
use super::hunks;
use super::pairs::{Pair, pair_up};
use super::terminal::{GREEN, RED, RESET};
use crate::{Change, IoContext, Result, Store};

const TABLE_COLUMNS: usize = 80;
/// The columns for the spaces and the bar between name, count and graph, plus a free last column.
const PADDING_COLUMNS: usize = 6;
/// The columns that count, graph and padding keep when names are long.
const RESERVED_COLUMNS: usize = 30;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FileStat {
    pub path: TreePath,
    pub renamed_from: Option<TreePath>,
    pub delta: Delta,
}

/// The size of one file's change. A pure rename or mode change counts as zero lines, even for a
/// binary file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delta {
    Lines { added: u64, removed: u64 },
    Binary { size_before: u64, size_after: u64 },
}

/// One entry for each file or symlink, in the patch's order.
pub fn stat(store: &Store, changes: &[Change]) -> Result<Vec<FileStat>> {
    // Results are cached, because a tree can refer to the same text thousands of times.
    let mut known = HashMap::new();
    let file_stat = |pair: Pair<'_>| {
        let contents = [pair.before, pair.after].map(|side| side.map(|item| item.digest));
        let delta = known.get(&contents).copied().map_or_else(|| measure(store, &pair), Ok)?;
        known.insert(contents, delta);
        Ok(FileStat {
            path: pair.path.clone(),
            renamed_from: pair.is_rename().then(|| pair.old_path.clone()),
            delta,
        })
    };
    pair_up(changes).into_iter().map(file_stat).collect()
}

fn measure(store: &Store, pair: &Pair<'_>) -> Result<Delta> {
    if pair.keeps_content() {
        return Ok(Delta::Lines { added: 0, removed: 0 });
    }
    let (old, new) = (Content::load(store, pair.before)?, Content::load(store, pair.after)?);
    Ok(match old.text().zip(new.text()).map(|(old, new)| hunks::count(old, new)) {
        Some((added, removed)) => Delta::Lines { added, removed },
        None => Delta::Binary { size_before: old.size(), size_after: new.size() },
    })
}

/// Writes a table of 80 columns and a line of totals, or nothing if `stats` is empty.
pub fn write_stat(stats: &[FileStat], out: &mut impl Write, colour: bool) -> Result<()> {
    write_table(stats, out, colour).cannot(|| "write the summary of the diff")
}

fn write_table(stats: &[FileStat], out: &mut impl Write, colour: bool) -> io::Result<()> {
    if stats.is_empty() {
        return Ok(());
    }
    let paint = |style: &str, text: String| {
        if colour && !text.is_empty() { format!("{style}{text}{RESET}") } else { text }
    };
    let layout = Layout::new(stats);
    let Layout { name_width, count_width, .. } = layout;
    // The sums use `u128`, because untrusted counts from the network could overflow a `u64`.
    let (mut insertions, mut deletions) = (0_u128, 0_u128);
    for stat in stats {
        write!(out, " {:<name_width$} | ", shorten(label(stat), name_width))?;
        match stat.delta {
            Delta::Binary { size_before, size_after } => {
                let before = paint(RED, size_before.to_string());
                let after = paint(GREEN, size_after.to_string());
                writeln!(out, "{:>count_width$} {before} -> {after} bytes", "Bin")?;
            }
            Delta::Lines { added, removed } => {
                let (added, removed) = (u128::from(added), u128::from(removed));
                let (pluses, minuses) = layout.graph(added, removed);
                let graph = paint(GREEN, "+".repeat(pluses)) + &paint(RED, "-".repeat(minuses));
                let gap = if graph.is_empty() { "" } else { " " };
                writeln!(out, "{:>count_width$}{gap}{graph}", added + removed)?;
                insertions += added;
                deletions += removed;
            }
        }
    }
    let counted = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    write!(out, " {} changed", counted(stats.len() as u128, "file"))?;
    if insertions > 0 || deletions == 0 {
        write!(out, ", {}(+)", counted(insertions, "insertion"))?;
    }
    if deletions > 0 || insertions == 0 {
        write!(out, ", {}(-)", counted(deletions, "deletion"))?;
    }
    writeln!(out)
}

struct Layout {
    name_width: usize,
    count_width: usize,
    graph_width: usize,
    most_lines: u128,
}

impl Layout {
    fn new(stats: &[FileStat]) -> Self {
        let (mut longest_name, mut count_width, mut most_lines) = (0, 1, 0);
        for stat in stats {
            longest_name = longest_name.max(label(stat).chars().count());
            match stat.delta {
                Delta::Binary { .. } => count_width = "Bin".len(),
                Delta::Lines { added, removed } => {
                    most_lines = most_lines.max(u128::from(added) + u128::from(removed));
                }
            }
        }
        let count_width = count_width.max(most_lines.to_string().len());
        let fixed = PADDING_COLUMNS + count_width;
        let least_graph = most_lines.min((RESERVED_COLUMNS - fixed) as u128) as usize;
        let name_width = longest_name.min(TABLE_COLUMNS - fixed - least_graph);
        Self {
            name_width,
            count_width,
            graph_width: TABLE_COLUMNS - fixed - name_width,
            most_lines,
        }
    }

    /// The numbers of plus and minus signs. A side with any lines gets at least one.
    fn graph(&self, added: u128, removed: u128) -> (usize, usize) {
        let width = self.graph_width as u128;
        let scale = |lines: u128| match lines {
            0 => 0,
            _ if self.most_lines <= width => lines as usize,
            _ => (1 + lines * (width - 1) / self.most_lines) as usize,
        };
        let smaller = scale(added.min(removed));
        let larger = (scale(added + removed) - smaller).max(smaller.min(1));
        if added < removed { (smaller, larger) } else { (larger, smaller) }
    }
}

/// Returns a file's name for the table. A rename shows shared directories once, as in `src/{old =>
/// new}/file`.
fn label(stat: &FileStat) -> String {
    let Some(from) = &stat.renamed_from else { return stat.path.to_string() };
    let old: Vec<String> = from.names().map(escape).collect();
    let new: Vec<String> = stat.path.names().map(escape).collect();
    let shareable = old.len().min(new.len()) - 1;
    let head = old.iter().zip(&new).take(shareable).take_while(|(a, b)| a == b).count();
    let from_the_end = old.iter().rev().zip(new.iter().rev());
    let tail = from_the_end.take(shareable.min(shareable + 1 - head));
    let tail = tail.take_while(|(a, b)| a == b).count();
    let middle = |names: &[String]| names[head..names.len() - tail].join("/");
    let moved = format!("{} => {}", middle(&old), middle(&new));
    if head + tail == 0 {
        return moved;
    }
    [&old[..head], &[format!("{{{moved}}}")], &old[old.len() - tail..]].concat().join("/")
}

/// Keeps the end of a long name, from a slash if there is one.
fn shorten(name: String, width: usize) -> String {
    let length = name.chars().count();
    if length <= width {
        return name;
    }
    let end: String = name.chars().skip(length - width + "...".len()).collect();
    format!("...{}", &end[end.find('/').unwrap_or(0)..])
}
