//! The user's terminal, while a command in a guest has it.

use std::io::{stdin, stdout};

use hotcell_api::TerminalSize;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

/// The classic size, where there is no terminal to ask.
pub fn size() -> TerminalSize {
    match tcgetwinsize(stdin()).or_else(|_| tcgetwinsize(stdout())) {
        Ok(size) if size.ws_col > 0 => TerminalSize { columns: size.ws_col, rows: size.ws_row },
        _ => TerminalSize { columns: 80, rows: 24 },
    }
}

/// While it lives, every key goes to the guest as it is typed.
pub struct RawMode(Termios);

impl RawMode {
    /// `None` if stdin is no terminal.
    pub fn enter() -> Option<Self> {
        let before = tcgetattr(stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // Unread input may be the terminal's answer to the guest, and must not reach the shell.
        let _ = tcsetattr(stdin(), OptionalActions::Flush, &self.0);
    }
}
