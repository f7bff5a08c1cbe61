//! The words of a search, and the text of a run that they are looked for in.

use hotcell_api::{Code, Outcome, Result, Run, word};
use hotcell_protocol::escape;

const MAX_SEARCH_CHARACTERS: usize = 200;
/// A page of a search ends early after scanning this many bytes.
pub const SCAN_BYTES: usize = 16 << 20;
/// A number after one of these belongs to it. Alone, it would be found in most ids.
const BEFORE_NUMBERS: [&str; 2] = ["exited", "signal"];

pub struct Terms(Vec<String>);

impl Terms {
    pub fn parse(text: &str) -> Result<Self> {
        if text.chars().count() > MAX_SEARCH_CHARACTERS {
            return Err(Code::InvalidRequest.because(format!(
                "search has more than {MAX_SEARCH_CHARACTERS} characters; use fewer words"
            )));
        }
        let mut terms = Vec::<String>::new();
        for word in text.to_lowercase().split_whitespace() {
            match terms.last_mut() {
                Some(last)
                    if BEFORE_NUMBERS.contains(&last.as_str()) && word.parse::<u8>().is_ok() =>
                {
                    *last = format!("{last} {word} ");
                }
                _ => terms.push(word.into()),
            }
        }
        Ok(Self(terms))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether each term occurs in one of `texts`, which are read only as far as that takes.
    pub fn are_in(&self, texts: impl IntoIterator<Item = String>) -> bool {
        let (mut missing, mut texts) = (Vec::from_iter(&self.0), texts.into_iter());
        while !missing.is_empty() {
            let Some(text) = texts.next() else { return false };
            let text = text.to_lowercase() + " ";
            missing.retain(|term| !text.contains(*term));
        }
        true
    }
}

/// What a run can be found by: its fields, and also its command and its outcome as lists show them.
pub fn texts_of(run: &Run) -> impl Iterator<Item = String> {
    let quoted = |word: &String| match word.is_empty()
        || word.contains(|it: char| it.is_whitespace() || it == '\'')
    {
        true => escape(format!("'{}'", word.replace('\'', r"'\''")).as_bytes()),
        false => escape(word.as_bytes()),
    };
    let code = run.exit_code.unwrap_or_default();
    let shown = match run.outcome {
        None => word(run.state),
        Some(Outcome::Exited) => format!("exited {code}"),
        Some(Outcome::Signaled) => format!("killed by signal {}", code & 127),
        Some(outcome) => word(outcome).replace('_', " "),
    };
    let denials = (!run.denials.is_empty()).then(|| format!("{} denials", run.denials.len()));
    (run.argv.iter().cloned())
        .chain(run.argv.iter().map(quoted))
        .chain([shown])
        .chain(run.outcome.map(word))
        .chain(denials)
        .chain(run.error.iter().map(|error| error.message.clone()))
        .chain(run.denials.iter().map(|denial| denial.subject.clone()))
}

#[cfg(test)]
mod tests {
    use hotcell_api::{CommandSpec, RunState};

    use super::*;

    #[test]
    fn a_run_is_found_by_what_a_list_shows_of_it() {
        let finds = |outcome, code, search: &str| {
            let argv = ["sh", "-c", "echo it's\n7"].map(String::from).to_vec();
            let mut run = Run::new(RunState::Finished, &CommandSpec { argv, ..Default::default() });
            run.command_exit_code = Some(code);
            run.end_as(outcome);
            Terms::parse(search).unwrap().are_in(texts_of(&run))
        };
        assert!(finds(Outcome::Exited, 7, "Exited 7"));
        assert!(!finds(Outcome::Exited, 0, "exited 7") && !finds(Outcome::Exited, 77, "exited 7"));
        assert!(
            finds(Outcome::Signaled, 137, "killed by signal 9")
                && !finds(Outcome::Exited, 137, "killed")
        );
        assert!(
            finds(Outcome::TimedOut, 0, "timed out") && finds(Outcome::TimedOut, 0, "timed_out")
        );
        assert!(finds(Outcome::Exited, 0, r"sh -c 'echo it'\''s\n7'"));
    }
}
