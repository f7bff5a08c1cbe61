//! Merges texts line by line. As in git, changes conflict if they overlap or touch.

use std::ops::Range;

use gix_imara_diff::Hunk;

use crate::patch::changed_lines;

#[derive(Clone, Copy)]
pub struct Sides<T> {
    pub ours: T,
    pub theirs: T,
}

/// One side's text, and how far it has been merged.
struct Version<'a> {
    lines: Vec<&'a [u8]>,
    /// The changes that are still to come, the next one last.
    hunks: Vec<Hunk>,
    /// The ends of the last change, in the base and in this text.
    passed: (u32, u32),
}

impl<'a> Version<'a> {
    fn new(base: &[u8], text: &'a [u8]) -> Self {
        let mut hunks = changed_lines(base, text);
        hunks.reverse();
        Self { lines: lines_of(text), hunks, passed: (0, 0) }
    }

    /// This text's line for a line of the base that lies between two changes.
    fn line_at(&self, base_line: u32) -> usize {
        (base_line - self.passed.0 + self.passed.1) as usize
    }

    /// Passes the next change if it starts by `end`, and returns where it ends in the base.
    fn pass_change_up_to(&mut self, end: u32) -> Option<u32> {
        let Hunk { before, after } = self.hunks.pop_if(|hunk| hunk.before.start <= end)?;
        self.passed = (before.end, after.end);
        Some(before.end)
    }
}

/// Returns the merged text, and whether it has conflict markers.
pub(super) fn merge(base: &[u8], texts: Sides<&[u8]>, labels: Sides<&str>) -> (Vec<u8>, bool) {
    let mut versions = [texts.ours, texts.theirs].map(|text| Version::new(base, text));
    let (base, mut merged, mut done, mut has_markers) = (lines_of(base), Vec::new(), 0, false);
    let next = |version: &Version<'_>| version.hunks.last().map(|hunk| hunk.before.start);
    while let Some(start) = versions.iter().filter_map(next).min() {
        let (starts, mut end) = (versions.each_ref().map(|it| it.line_at(start)), start);
        while let Some(passed) = versions.iter_mut().find_map(|it| it.pass_change_up_to(end)) {
            end = end.max(passed);
        }
        let [ours, theirs] =
            [0, 1].map(|at| &versions[at].lines[starts[at]..versions[at].line_at(end)]);
        let region: Range<usize> = start as usize..end as usize;
        merged.extend(base[done..region.start].concat());
        done = region.end;
        if *ours == base[region.clone()] {
            merged.extend(theirs.concat());
        } else if *theirs == base[region] || ours == theirs {
            merged.extend(ours.concat());
        } else {
            has_markers = true;
            write_conflict(&mut merged, Sides { ours, theirs }, labels);
        }
    }
    merged.extend(base[done..].concat());
    (merged, has_markers)
}

fn write_conflict(merged: &mut Vec<u8>, lines: Sides<&[&[u8]]>, labels: Sides<&str>) {
    let is_crlf = lines.ours.iter().chain(lines.theirs).any(|line| line.ends_with(b"\r\n"));
    let newline = if is_crlf { "\r\n" } else { "\n" };
    let (first, last) = (format!("<<<<<<< {}", labels.ours), format!(">>>>>>> {}", labels.theirs));
    for (marker, lines) in [(&*first, lines.ours), ("=======", lines.theirs), (&*last, &[][..])] {
        merged.extend([marker, newline].concat().bytes().chain(lines.concat()));
        if !merged.ends_with(b"\n") {
            merged.extend(newline.bytes());
        }
    }
}

fn lines_of(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|&byte| byte == b'\n').collect()
}
