//! The start and the end of each stream of output, in its colours.

use std::sync::LazyLock;

use bytesize::ByteSize;
use hotcell_api::Run;
use maud::{Markup, html};
use regex::Regex;

use crate::text::{after_partial_token, sanitise, without_partial_token};
use crate::{command_line, describe_outcome};

pub const START_BYTES: u64 = 16 << 10;
/// A failure is usually at the end.
pub const END_BYTES: u64 = 48 << 10;

/// The sequences that set colours, move the cursor or erase. All others are shown escaped.
static CONTROL_SEQUENCE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\x1b\[([0-9;:?]{0,40})([A-Za-z])").expect("a test compiles it"));

pub struct CommandOutput {
    pub run: Run,
    /// For stdout and stderr, their first bytes and then their last ones.
    pub streams: [[Vec<u8>; 2]; 2],
}

pub fn streams(commands: &[CommandOutput]) -> Markup {
    html! {
        @if commands.iter().flat_map(|it| it.streams.as_flattened()).all(Vec::is_empty) { p.dim { "Nothing." } }
        @for CommandOutput { run, streams: [stdout, stderr] } in commands {
            @if commands.len() > 1 { h3 { code { (sanitise(&command_line(&run.argv))) } " " small { (describe_outcome(run)) } } }
            (stream("stdout", stdout, run.stdout_bytes))
            (stream("stderr", stderr, run.stderr_bytes))
        }
    }
}

fn stream(name: &str, ends: &[Vec<u8>; 2], length: u64) -> Markup {
    let (whole, skipped) =
        (ends.concat(), length.saturating_sub(ends.iter().map(|it| it.len() as u64).sum()));
    let [start, end] = ends.each_ref().map(|bytes| String::from_utf8_lossy(bytes));
    html! {
        @if length > 0 {
            p.dim { (name) }
            @if skipped == 0 { pre { (coloured(&String::from_utf8_lossy(&whole))) } } @else {
                pre { (coloured(without_partial_token(&start))) }
                p.bad { (ByteSize(skipped).to_string()) " are left out here." }
                pre { (coloured(after_partial_token(&end))) }
            }
        }
    }
}

/// Only colours and bold are kept, so no text can be made invisible.
fn coloured(text: &str) -> Markup {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let (mut runs, mut style, mut from) = (Vec::<(Style, String)>::new(), Style::default(), 0);
    let mut add = |style, piece: &str| match runs.last_mut() {
        Some((last, text)) if *last == style => text.push_str(piece),
        _ => runs.extend((!piece.is_empty()).then(|| (style, piece.into()))),
    };
    for (whole, (_, [parameters, command])) in
        CONTROL_SEQUENCE.captures_iter(&text).map(|it| (it.get_match(), it.extract()))
    {
        add(style, &text[from..whole.start()]);
        from = whole.end();
        if command == "m" {
            style = style.with(parameters);
        }
    }
    add(style, &text[from..]);
    html! {
        @for (style, text) in runs {
            @if style == Style::default() { (sanitise(&text)) } @else { span class=(style.class()) { (sanitise(&text)) } }
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Style {
    /// One of the eight usual colours.
    colour: Option<u8>,
    is_bold: bool,
}

impl Style {
    fn with(mut self, parameters: &str) -> Self {
        let mut codes = parameters.split([';', ':']).map(|code| code.parse::<u8>().unwrap_or(0));
        while let Some(code) = codes.next() {
            match code {
                0 => self = Self::default(),
                1 | 22 => self.is_bold = code == 1,
                30..=37 | 90..=97 => self.colour = Some(code % 10),
                39 => self.colour = None,
                38 | 48 => {
                    let colour =
                        if codes.next() == Some(5) { codes.next() } else { codes.nth(2).and(None) };
                    self.colour = if code == 38 {
                        colour.filter(|it| *it < 16).map(|it| it % 8)
                    } else {
                        self.colour
                    };
                }
                _ => {}
            }
        }
        self
    }

    fn class(self) -> String {
        let colour = self.colour.map(|colour| format!("c{colour}"));
        Vec::from_iter(colour.into_iter().chain(self.is_bold.then(|| "bold".into()))).join(" ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn colours_become_classes_and_no_sequence_hides_text() {
        let page =
            coloured("\x1b[1;31m<a>\x1b[0m\x1b[2K\x1b[8mb\r\x1b[38;5;10;48;2;1;1;1mc\x1b]0;d\x07");
        assert_eq!(
            page.0,
            "<span class=\"c1 bold\">&lt;a&gt;</span>b\n<span class=\"c2\">c\\x1b]0;d\\x07</span>"
        );
    }

    #[test]
    fn one_long_line_shows_its_start_and_its_end() {
        let page = stream("stdout", &[vec![b'a'; 5000], vec![b'z'; 5000]], 109_000).0;
        assert!(page.contains(&"a".repeat(4000)) && page.contains(&"z".repeat(4000)), "{page}");
    }
}
