//! Splits untrusted bytes into pages that fit a model's context.

use std::io::{self, Write};

use hotcell_api::to_base64;
use serde::Serialize;

/// The size limit of a page's text once it is encoded as JSON.
pub const PAGE_BYTES: usize = 16 << 10;
/// How much to fetch for a page. The extra bytes complete a character that starts at its end.
pub const WINDOW_BYTES: usize = PAGE_BYTES + 4;
const MAX_MESSAGE_BYTES: usize = 2000;
const MAX_NOTES: usize = 20;
const NOT_TEXT: &str =
    r"binary or not UTF-8: such bytes are shown as \xNN, and base64=true gives the exact ones";

#[derive(Default, Serialize)]
pub struct Page {
    pub text: Option<String>,
    base64: Option<String>,
    /// The offset of the next page, or `None` on the last one.
    pub next_offset: Option<u64>,
    pub warning: Option<&'static str>,
}

impl Page {
    /// Makes a page from `bytes`, which start at `offset`. They must be either the rest of the
    /// content or longer than `budget`, so that the last page can be recognised.
    pub fn of_text(bytes: &[u8], offset: u64, budget: usize) -> Self {
        let (page, length) = Self::of_units(fitting(units(bytes), budget));
        Self { next_offset: next_offset(bytes, offset, length), ..page }
    }

    pub fn of(bytes: &[u8], offset: u64, base64: bool) -> Self {
        if !base64 {
            return Self::of_text(bytes, offset, PAGE_BYTES);
        }
        let shown = &bytes[..bytes.len().min(PAGE_BYTES / 4 * 3)];
        let next_offset = next_offset(bytes, offset, shown.len());
        Self { base64: Some(to_base64(shown)), next_offset, ..Self::default() }
    }

    /// Makes a page from as much of the end of `bytes` as fits, and returns how many bytes it used.
    pub fn of_end(bytes: &[u8], budget: usize) -> (Self, usize) {
        let all: Vec<_> = units(bytes).collect();
        let count = fitting(all.iter().rev().copied(), budget).count();
        Self::of_units(all[all.len() - count..].iter().copied())
    }

    fn of_units(units: impl Iterator<Item = Unit>) -> (Self, usize) {
        let (mut text, mut length, mut warning) = (String::new(), 0, None);
        for unit in units {
            match unit {
                Unit::Character(character) => {
                    text.push(character);
                    length += character.len_utf8();
                }
                Unit::Byte(byte) => {
                    text.push_str(&format!("\\x{byte:02x}"));
                    (length, warning) = (length + 1, Some(NOT_TEXT));
                }
            }
        }
        (Self { text: Some(text), warning, ..Self::default() }, length)
    }
}

fn next_offset(bytes: &[u8], offset: u64, shown: usize) -> Option<u64> {
    (shown < bytes.len()).then(|| offset.saturating_add(shown as u64))
}

#[derive(Clone, Copy)]
enum Unit {
    Character(char),
    /// A NUL, or a byte that is not valid UTF-8.
    Byte(u8),
}

fn units(bytes: &[u8]) -> impl Iterator<Item = Unit> {
    let unit = |it| if it == '\0' { Unit::Byte(0) } else { Unit::Character(it) };
    bytes.utf8_chunks().flat_map(move |chunk| {
        chunk.valid().chars().map(unit).chain(chunk.invalid().iter().copied().map(Unit::Byte))
    })
}

fn fitting(units: impl Iterator<Item = Unit>, budget: usize) -> impl Iterator<Item = Unit> {
    units.scan(budget, |left, unit| {
        let in_json = match unit {
            Unit::Character('\n' | '\r' | '\t' | '"' | '\\') => 2,
            Unit::Character(..' ') => r"\u0000".len(),
            Unit::Character(other) => other.len_utf8(),
            Unit::Byte(_) => r"\\x00".len(),
        };
        *left = left.checked_sub(in_json)?;
        Some(unit)
    })
}

/// A writer that keeps one page's worth of bytes and then refuses more, which stops the producer.
pub struct Window<'a> {
    to_skip: u64,
    bytes: Vec<u8>,
    is_cancelled: &'a dyn Fn() -> bool,
}

impl<'a> Window<'a> {
    /// Runs `write`, and returns one page's worth of its output from `offset` on.
    pub fn at(
        offset: u64,
        is_cancelled: &'a dyn Fn() -> bool,
        write: impl FnOnce(&mut Self) -> anyhow::Result<()>,
    ) -> anyhow::Result<Vec<u8>> {
        let mut window = Self { to_skip: offset, bytes: Vec::new(), is_cancelled };
        match write(&mut window) {
            Err(error) if window.bytes.len() < WINDOW_BYTES => return Err(error),
            _ => {}
        }
        anyhow::ensure!(
            window.to_skip == 0,
            "the offset is past the end, which is at {}; give a smaller one",
            offset - window.to_skip
        );
        Ok(window.bytes)
    }
}

impl Write for Window<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if (self.is_cancelled)() {
            return Err(io::Error::other("the call was cancelled"));
        }
        let skipped = self.to_skip.min(bytes.len() as u64) as usize;
        let kept = (bytes.len() - skipped).min(WINDOW_BYTES - self.bytes.len());
        self.to_skip -= skipped as u64;
        self.bytes.extend(&bytes[skipped..skipped + kept]);
        Ok(skipped + kept)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Shortens a message, which may quote a guest or a model at any length. The middle is dropped,
/// because the advice is at the end.
pub fn clip(message: String) -> String {
    if message.len() <= MAX_MESSAGE_BYTES {
        return message;
    }
    let head = message.floor_char_boundary(MAX_MESSAGE_BYTES / 2);
    let tail = message.ceil_char_boundary(message.len() - MAX_MESSAGE_BYTES / 2);
    format!("{} [...] {}", &message[..head], &message[tail..])
}

/// Keeps the first notes, up to a quarter of a page, and adds a count of the rest.
pub fn abridge(notes: Vec<String>) -> Vec<String> {
    let (total, mut room) = (notes.len(), PAGE_BYTES / 4);
    let fits = |note: &String| room.checked_sub(note.len()).map(|left| room = left).is_some();
    let mut shown: Vec<_> = notes.into_iter().take(MAX_NOTES).map(clip).take_while(fits).collect();
    shown.extend((shown.len() < total).then(|| format!("and {} more", total - shown.len())));
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window(content: &[u8], offset: u64) -> anyhow::Result<Vec<u8>> {
        Window::at(offset, &|| false, |window| {
            Ok(content.chunks(1000).try_for_each(|chunk| window.write_all(chunk))?)
        })
    }

    #[test]
    fn pages_are_bounded_and_join_to_the_whole_wherever_a_character_falls() {
        for (shift, filler) in [(0, "a"), (1, "🦀"), (2, "🦀"), (3, "🦀"), (0, "\x1b\"\n")] {
            let content = "a".repeat(shift) + &filler.repeat(PAGE_BYTES * 2);
            let (mut joined, mut next) = (String::new(), Some(0));
            while let Some(offset) = next {
                let page = Page::of(&window(content.as_bytes(), offset).unwrap(), offset, false);
                let text = page.text.unwrap();
                assert!(!text.is_empty() && page.warning.is_none());
                assert!(serde_json::to_string(&text).unwrap().len() <= PAGE_BYTES + 2);
                (joined, next) = (joined + &text, page.next_offset);
            }
            assert_eq!(joined, content);
        }
    }

    #[test]
    fn bytes_that_are_no_text_are_escaped_and_said() {
        let page = Page::of(b"a\0\xffb", 0, false);
        assert_eq!((page.text.unwrap().as_str(), page.warning), (r"a\x00\xffb", Some(NOT_TEXT)));
        let (end, length) = Page::of_end(b"\xffabc\xc3\xa9", 4);
        assert_eq!((end.text.unwrap().as_str(), end.warning, length), ("bcé", None, 4));
    }

    #[test]
    fn an_offset_past_the_end_names_the_end() {
        assert_eq!(window(b"abc", 3).unwrap(), b"");
        assert!(window(b"abc", u64::MAX).unwrap_err().to_string().contains("which is at 3"));
    }

    #[test]
    fn long_notes_keep_their_ends_and_the_rest_are_counted() {
        let notes = abridge(vec![format!("cause {} step", "é".repeat(5000)); 30]);
        assert!(notes[0].starts_with("cause") && notes[0].ends_with("step"));
        assert_eq!(notes[2..], ["and 28 more"]);
    }
}
