//! Unified hunks of two texts, laid out as git does.

use std::io::{self, Write};
use std::ops::Range;

use gix_imara_diff::{Algorithm, Diff, Hunk, InternedInput, Token};

const CONTEXT_LINES: u32 = 3;
const MAX_HEADING_BYTES: usize = 80;

type Lines<'a> = InternedInput<&'a [u8]>;

/// The numbers of lines added and removed.
pub(super) fn count(old: &[u8], new: &[u8]) -> (u64, u64) {
    let (_, diff) = compare(old, new);
    (diff.count_additions().into(), diff.count_removals().into())
}

/// The runs of lines that differ, placed as git would place them.
pub(crate) fn changed_lines(old: &[u8], new: &[u8]) -> Vec<Hunk> {
    let (lines, mut diff) = compare(old, new);
    diff.postprocess_no_heuristic(&lines);
    diff.hunks().collect()
}

pub(super) fn write(old: &[u8], new: &[u8], out: &mut impl Write) -> io::Result<()> {
    let (lines, mut diff) = compare(old, new);
    diff.postprocess_lines(&lines);
    let edits: Vec<Hunk> = diff.hunks().collect();
    let old_lines = |range: Range<u32>| &lines.before[range.start as usize..range.end as usize];
    let new_lines = |range: Range<u32>| &lines.after[range.start as usize..range.end as usize];

    let (mut heading, mut searched_up_to) = (None, 0);
    for group in edits.chunk_by(|a, b| b.before.start - a.before.end <= 2 * CONTEXT_LINES) {
        let (first, last) = (&group[0], &group[group.len() - 1]);
        let leading = first.before.start.min(CONTEXT_LINES);
        let trailing = (lines.before.len() as u32 - last.before.end).min(CONTEXT_LINES);
        let before = first.before.start - leading..last.before.end + trailing;
        let after = first.after.start - leading..last.after.end + trailing;

        let above = old_lines(searched_up_to..before.start).iter().rev();
        heading = above.map(|&token| lines.interner[token]).find_map(as_heading).or(heading);
        searched_up_to = before.start;
        write!(out, "@@ -{} +{} @@", span(&before), span(&after))?;
        match heading {
            Some(heading) => writeln!(out, " {heading}")?,
            None => writeln!(out)?,
        }

        let mut position = before.start;
        for edit in group {
            write_lines(b' ', old_lines(position..edit.before.start), &lines, out)?;
            write_lines(b'-', old_lines(edit.before.clone()), &lines, out)?;
            write_lines(b'+', new_lines(edit.after.clone()), &lines, out)?;
            position = edit.before.end;
        }
        write_lines(b' ', old_lines(position..before.end), &lines, out)?;
    }
    Ok(())
}

fn compare<'a>(old: &'a [u8], new: &'a [u8]) -> (Lines<'a>, Diff) {
    let mut lines = Lines::default();
    lines.update_before(old.split_inclusive(|&byte| byte == b'\n'));
    lines.update_after(new.split_inclusive(|&byte| byte == b'\n'));
    let diff = Diff::compute(Algorithm::Myers, &lines);
    (lines, diff)
}

fn write_lines(sign: u8, tokens: &[Token], lines: &Lines, out: &mut impl Write) -> io::Result<()> {
    for &token in tokens {
        let line = lines.interner[token];
        out.write_all(&[sign])?;
        out.write_all(line)?;
        if !line.ends_with(b"\n") {
            out.write_all(b"\n\\ No newline at end of file\n")?;
        }
    }
    Ok(())
}

fn span(lines: &Range<u32>) -> String {
    match lines.len() {
        0 => format!("{},0", lines.start),
        1 => format!("{}", lines.start + 1),
        length => format!("{},{length}", lines.start + 1),
    }
}

/// Git's default guess at the line that starts a function.
fn as_heading(line: &[u8]) -> Option<&str> {
    line.first().filter(|&&byte| byte.is_ascii_alphabetic() || byte == b'_' || byte == b'$')?;
    let shown = line[..line.len().min(MAX_HEADING_BYTES)].trim_ascii_end();
    shown.utf8_chunks().next().map(|chunk| chunk.valid())
}
