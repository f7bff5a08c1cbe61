//! Controls the user's terminal while a command in a guest uses it.

use std::io::{stdin, stdout};

use hotcell_api::TerminalSize;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

/// Returns the terminal's size, or 80 by 24 if there is no terminal.
pub fn size() -> TerminalSize {
    match tcgetwinsize(stdin()).or_else(|_| tcgetwinsize(stdout())) {
        Ok(size) if size.ws_col > 0 => TerminalSize { columns: size.ws_col, rows: size.ws_row },
        _ => TerminalSize { columns: 80, rows: 24 },
    }
}

/// Keeps the terminal in raw mode until it is dropped, so each key goes straight to the guest.
pub struct RawMode(Termios);

impl RawMode {
    /// Enters raw mode, or returns `None` if stdin is not a terminal.
    pub fn enter() -> Option<Self> {
        let before = tcgetattr(stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // Unread input is discarded. It may be the terminal's reply to a query from the guest,
        // which must not reach the user's shell.
        let _ = tcsetattr(stdin(), OptionalActions::Flush, &self.0);
    }
}
