//! Renders a patch for a terminal, with control sequences escaped.

use std::io::{self, BufRead, Read, Write};

use hotcell_protocol::escape;

use crate::{IoContext, Result};

pub(super) const RED: &str = "\x1b[31m";
pub(super) const GREEN: &str = "\x1b[32m";
pub(super) const RESET: &str = "\x1b[m";
const CYAN: &str = "\x1b[36m";
const BOLD: &str = "\x1b[1m";
/// Longer lines are handled in pieces.
const PIECE_BYTES: u64 = 16 << 10;

enum Section {
    Header,
    Hunks,
    /// A binary patch, with the sizes from the `literal` lines read so far.
    Binary {
        after: Option<u64>,
        before: Option<u64>,
    },
}

/// Escapes every control character but tab, and folds each binary patch into one line.
pub fn write_for_terminal(
    mut patch: impl BufRead,
    out: &mut impl Write,
    colour: bool,
) -> Result<()> {
    show(&mut patch, out, colour).cannot(|| "show the patch")
}

fn show(patch: &mut impl BufRead, out: &mut impl Write, colour: bool) -> io::Result<()> {
    let mut section = Section::Header;
    let mut piece = Vec::new();
    while read_piece(patch, &mut piece)? > 0 {
        // Content lines start with a sign, so they cannot be mistaken for these markers.
        if piece.starts_with(b"diff --git ") {
            close(&section, out)?;
            section = Section::Header;
        } else if matches!(section, Section::Header) {
            if piece.starts_with(b"@@ ") {
                section = Section::Hunks;
            } else if piece == b"GIT binary patch\n" {
                section = Section::Binary { after: None, before: None };
            }
        }
        if let Section::Binary { after, before } = &mut section {
            if let Some(size) = literal_size(&piece) {
                *(if after.is_none() { after } else { before }) = Some(size);
            }
            if !piece.ends_with(b"\n") {
                patch.skip_until(b'\n')?;
            }
        } else {
            let style = style(&section, &piece).filter(|_| colour);
            out.write_all(style.unwrap_or_default().as_bytes())?;
            let copied = copy_line(patch, &mut piece, out);
            // The colour is reset even after a failed read, so that the terminal is not left
            // coloured.
            writeln!(out, "{}", style.map_or("", |_| RESET))?;
            copied?;
        }
        piece.clear();
    }
    close(&section, out)
}

fn style(section: &Section, line: &[u8]) -> Option<&'static str> {
    match (section, line.first()) {
        (Section::Header, _) => Some(BOLD),
        (_, Some(b'@')) => Some(CYAN),
        (_, Some(b'+')) => Some(GREEN),
        (_, Some(b'-')) => Some(RED),
        _ => None,
    }
}

fn close(section: &Section, out: &mut impl Write) -> io::Result<()> {
    match section {
        Section::Binary { after: Some(after), before: Some(before) } => {
            writeln!(out, "Binary file: {before} -> {after} bytes")
        }
        Section::Binary { .. } => writeln!(out, "Binary file"),
        _ => Ok(()),
    }
}

fn literal_size(line: &[u8]) -> Option<u64> {
    str::from_utf8(line.strip_prefix(b"literal ")?).ok()?.trim_end().parse().ok()
}

fn read_piece(patch: &mut impl BufRead, piece: &mut Vec<u8>) -> io::Result<usize> {
    patch.take(PIECE_BYTES).read_until(b'\n', piece)
}

/// Writes the line that `piece` starts, without its newline.
fn copy_line(
    patch: &mut impl BufRead,
    piece: &mut Vec<u8>,
    out: &mut impl Write,
) -> io::Result<()> {
    while !piece.ends_with(b"\n") {
        // The last bytes may be the start of a character that the next piece completes.
        let held = piece.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        let complete = piece.len() - held;
        write_escaped(&piece[..complete], out)?;
        piece.drain(..complete);
        if read_piece(patch, piece)? == 0 {
            break;
        }
    }
    write_escaped(piece.strip_suffix(b"\n").unwrap_or(piece), out)
}

fn write_escaped(bytes: &[u8], out: &mut impl Write) -> io::Result<()> {
    let parts: Vec<String> = bytes.split(|&byte| byte == b'\t').map(escape).collect();
    out.write_all(parts.join("\t").as_bytes())
}
