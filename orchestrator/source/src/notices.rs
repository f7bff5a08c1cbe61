const MAX_NOTICES: usize = 20;

/// What the user should know about an input. Past a bound, notices are only counted.
#[derive(Default)]
pub(crate) struct Notices {
    lines: Vec<String>,
    omitted: u64,
}

impl Notices {
    /// Untrusted text in `line` must be escaped already.
    pub fn push(&mut self, line: String) {
        if self.lines.len() < MAX_NOTICES {
            self.lines.push(line);
        } else {
            self.omitted += 1;
        }
    }

    pub fn append(&mut self, later: Self) {
        later.lines.into_iter().for_each(|line| self.push(line));
        self.omitted += later.omitted;
    }

    pub fn into_lines(mut self) -> Vec<String> {
        if self.omitted > 0 {
            self.lines.push(format!("{} more notices are not shown", self.omitted));
        }
        self.lines
    }
}
