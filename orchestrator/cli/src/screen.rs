//! Sanitises a guest's output, so that it can only draw on the user's terminal.
//!
//! The output is parsed, and the allowed sequences are encoded again. So the terminal never gets a
//! partial sequence, or a byte that it could interpret differently from the parser.

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::io::{self, IsTerminal, Write};

use vte::{Params, Parser, Perform};

/// How much of the terminal a guest gets.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Access {
    /// Text, colours, and what a progress display needs.
    Lines,
    /// Every sequence that draws.
    Screen,
    /// Also mouse reports and cursor queries, which the terminal answers as input. Use this only if
    /// the input goes to the guest, and not to the user's shell.
    ScreenAndInput,
}

/// The private modes of each level of access. In a shell, all but `USUALLY_ON` are off.
const PROGRESS_MODES: [u16; 3] = [7, 25, 2026];
const SCREEN_MODES: [u16; 8] = [1, 6, 12, 47, 66, 69, 1047, 1049];
const INPUT_MODES: [u16; 8] = [1000, 1002, 1003, 1004, 1005, 1006, 1015, 2004];
const USUALLY_ON: [u16; 2] = [7, 25];

/// Filters the output if the target is a terminal, and otherwise passes it through unchanged.
/// Dropping it resets the colours and modes that the guest has left on.
pub struct TerminalFilter<W: Write> {
    target: W,
    filter: Option<Box<Filter>>,
}

impl<W: Write + IsTerminal> TerminalFilter<W> {
    pub fn new(target: W, access: Access) -> Self {
        Self { filter: target.is_terminal().then(|| Filter::new(access).into()), target }
    }
}

impl<W: Write> Write for TerminalFilter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.filter {
            None => self.target.write(bytes),
            Some(filter) => {
                self.target.write_all(filter.push(bytes).as_bytes()).map(|()| bytes.len())
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.target.flush()
    }
}

impl<W: Write> Drop for TerminalFilter<W> {
    fn drop(&mut self) {
        if let Some(filter) = self.filter.take() {
            let _ = self.target.write_all(filter.finish().as_bytes()).and_then(|()| self.flush());
        }
    }
}

struct Filter {
    parser: Parser,
    /// An incomplete UTF-8 character. It is held back, because the parser can lose the bytes after
    /// a character that arrives in two pieces.
    partial: Vec<u8>,
    allowed: Allowed,
}

struct Allowed {
    access: Access,
    text: String,
    /// The private modes that differ from their state in a shell.
    changed_modes: BTreeSet<u16>,
    /// The sequences that reset the other state that the guest has changed.
    resets: BTreeSet<&'static str>,
}

impl Filter {
    fn new(access: Access) -> Self {
        let (text, changed_modes, resets) = Default::default();
        let allowed = Allowed { access, text, changed_modes, resets };
        Self { parser: Parser::new(), partial: Vec::new(), allowed }
    }

    fn push(&mut self, bytes: &[u8]) -> String {
        self.partial.extend(bytes);
        let held = self.partial.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        let complete = self.partial.len() - held;
        let text = String::from_utf8_lossy(&self.partial[..complete]);
        self.parser.advance(&mut self.allowed, text.as_bytes());
        self.partial.drain(..complete);
        std::mem::take(&mut self.allowed.text)
    }

    fn finish(self) -> String {
        let Allowed { changed_modes, resets, .. } = self.allowed;
        let modes = changed_modes.iter().map(|mode| {
            format!("\x1b[?{mode}{}", if USUALLY_ON.contains(mode) { 'h' } else { 'l' })
        });
        modes.chain(resets.into_iter().map(String::from)).collect()
    }
}

impl Allowed {
    fn set_modes(&mut self, params: &Params, action: char) {
        for &mode in params.iter().filter_map(<[u16]>::first) {
            if PROGRESS_MODES.contains(&mode)
                || (self.access >= Access::Screen && SCREEN_MODES.contains(&mode))
                || (self.access == Access::ScreenAndInput && INPUT_MODES.contains(&mode))
            {
                let _ = write!(self.text, "\x1b[?{mode}{action}");
                match (action == 'h') == USUALLY_ON.contains(&mode) {
                    true => self.changed_modes.remove(&mode),
                    false => self.changed_modes.insert(mode),
                };
            }
        }
    }
}

/// Strings (OSC, DCS, APC, PM and SOS) have no method here, and so are dropped. They carry the
/// clipboard, titles, links, notifications, file transfers and key bindings.
impl Perform for Allowed {
    fn print(&mut self, character: char) {
        if !character.is_control() {
            self.text.push(character);
        }
    }

    fn execute(&mut self, byte: u8) {
        match byte {
            b'\x08' | b'\t' | b'\n' | b'\r' => {}
            b'\x07' | b'\x0b' | b'\x0c' | b'\x0f' if self.access >= Access::Screen => {}
            b'\x0e' if self.access >= Access::Screen => drop(self.resets.insert("\x0f")),
            _ => return,
        }
        self.text.push(byte.into());
    }

    fn csi_dispatch(
        &mut self,
        params: &Params,
        intermediates: &[u8],
        overflowed: bool,
        action: char,
    ) {
        let numbers: Vec<u16> = params.iter().flatten().copied().collect();
        let (screen, input) =
            (self.access >= Access::Screen, self.access == Access::ScreenAndInput);
        let reset = match (intermediates, action, &numbers[..]) {
            _ if overflowed => return,
            (b"?", 'h' | 'l', _) => return self.set_modes(params, action),
            (b"", 'm', _) => Some("\x1b[m"),
            (b"", 'A'..='G' | 'K', _) | (b"", 'J' | 's' | 'u', [0]) => None,
            // `CSI 3 J` is not allowed, because it erases the scrollback.
            (b"", 'J', [1 | 2]) if screen => None,
            (b"", '@' | 'H' | 'I' | 'L' | 'M' | 'P' | 'X' | 'Z' | '`', _) if screen => None,
            (b"", 'a' | 'b' | 'd' | 'e' | 'f' | 's', _) | (b"", 'S' | 'T', [_]) if screen => None,
            (b"", 'r', _) if screen => Some("\x1b7\x1b[r\x1b8"),
            (b"", 'h' | 'l', [4]) if screen => Some("\x1b[4l"),
            (b" ", 'q', [_]) if screen => Some("\x1b[0 q"),
            // These queries are safe because their replies are only numbers, and shells and editors
            // wait for them.
            (b"", 'n', [5 | 6]) | (b"", 'c', [0]) if input => None,
            _ => return,
        };
        self.resets.extend(reset);
        let groups = params
            .iter()
            .filter(|_| numbers != [0])
            .map(|group| group.iter().map(u16::to_string).collect::<Vec<_>>().join(":"));
        let (groups, intermediates) =
            (groups.collect::<Vec<_>>().join(";"), intermediates.escape_ascii());
        let _ = write!(self.text, "\x1b[{groups}{intermediates}{action}");
    }

    fn esc_dispatch(&mut self, intermediates: &[u8], overflowed: bool, byte: u8) {
        let screen = self.access >= Access::Screen;
        let reset = match (intermediates, byte) {
            _ if overflowed => return,
            (b"", b'7' | b'8') => None,
            (b"", b'D' | b'E' | b'M' | b'>') | (b"(" | b")", b'B') if screen => None,
            (b"", b'=') if screen => Some("\x1b>"),
            (b"(" | b")", b'0') if screen => Some("\x1b(B"),
            // A full reset would also erase the scrollback, so it becomes a soft reset and a clear.
            (b"", b'c') if screen => return self.text.push_str("\x1b[!p\x1b[H\x1b[2J"),
            _ => return,
        };
        self.resets.extend(reset);
        let _ = write!(self.text, "\x1b{}{}", intermediates.escape_ascii(), char::from(byte));
    }
}

#[cfg(test)]
mod tests {
    use super::Access::*;
    use super::*;

    /// Returns the filtered input, and asserts that it is the same wherever the input is split.
    #[track_caller]
    fn shown(access: Access, input: &[u8]) -> String {
        let whole = Filter::new(access).push(input);
        for cut in 0..input.len() {
            let mut filter = Filter::new(access);
            assert_eq!(filter.push(&input[..cut]) + &filter.push(&input[cut..]), whole, "at {cut}");
        }
        whole
    }

    #[test]
    fn text_colours_and_progress_pass() {
        let text =
            "é 日本\t\x1b[1;31mred\x1b[38:5:9m\x1b[m\r\x1b[2K\x1b[3A\x1b[?25l50%\x08\x1b[J\n";
        assert_eq!(shown(Lines, text.as_bytes()), text);
    }

    #[test]
    fn what_does_more_than_draw_never_passes() {
        for sequence in [
            "\x1b]52;c;aGk=\x07",
            "\x1b]52;c;?\x1b\\",
            "\x1b]0;title\x07\x1b[21t",
            "\x1b]8;;file:///etc\x1b\\",
            "\x1b]1337;File=:aGk=\x07",
            "\x1bPtmux;\x1b\x1b]52;c;aGk=\x07\x1b\\",
            "\x1bP$qm\x1b\\",
            "\x1b_Gt=f;L2V0Yw==\x1b\\",
            "\x1b[8;1;1t\x1b[5i\x1b[3J\x1b[?3h\x1b[>q\x1b[>1u\x1b[>4;2m\x1b[1;1;1;1;9;9*y",
            "\x05\x1bZ\x1b%@\x1b G\u{9b}\u{9d}\u{90}\x7f",
        ] {
            for access in [Lines, Screen, ScreenAndInput] {
                assert_eq!(shown(access, format!("a{sequence}b").as_bytes()), "ab", "{sequence:?}");
            }
        }
        assert_eq!(shown(Screen, b"\x9d52\xc2\x1b[m\xc2"), "\u{fffd}52\u{fffd}\x1b[m");
    }

    #[test]
    fn the_screen_and_the_answers_need_their_access() {
        let (drawing, asking) = ("\x1b[?1049h\x1b[2J\x1b[5;7H\x1b(0", "\x1b[6n\x1b[c\x1b[?1000h");
        let both = [drawing, asking].concat();
        let got = [Lines, Screen, ScreenAndInput].map(|access| shown(access, both.as_bytes()));
        assert_eq!(got, ["", drawing, &both]);
    }

    #[test]
    fn what_is_left_on_is_turned_off() {
        let mut filter = Filter::new(ScreenAndInput);
        filter.push(b"\x1b[8m\x1b[?25l\x1b[?1049;1000;2004h\x1b[?2004l\x1b]unfinished");
        assert_eq!(filter.finish(), "\x1b[?25h\x1b[?1000l\x1b[?1049l\x1b[m");
    }

    #[test]
    fn no_noise_makes_a_string_or_a_control_character() {
        const PIECES: &[u8] = b"\x1b\x1b\x1b[[]P_^X\\?;:52mhJt \x07\x18\n\xc2\x9b\x9d";
        let mut noise = vec![0; 200_000];
        blake3::Hasher::new().finalize_xof().fill(&mut noise);
        let input: Vec<u8> =
            noise.iter().map(|&it| PIECES[usize::from(it) % PIECES.len()]).collect();
        let mut filter = Filter::new(Lines);
        let output: String = input.chunks(7).map(|chunk| filter.push(chunk)).collect();
        assert!(!output.contains(|it: char| it.is_control() && !"\x1b\n".contains(it)));
        let sequences: Vec<_> = output.split('\x1b').skip(1).collect();
        assert!(sequences.len() > 50);
        for rest in sequences {
            let end =
                rest.strip_prefix('[').unwrap().trim_start_matches(|it| matches!(it, '0'..='?'));
            assert!(end.starts_with(['m', 'J', 'h']), "{rest:?}");
        }
    }
}
