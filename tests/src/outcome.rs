use std::process::{Command, Output};

use serde_json::Value;

/// A finished process.
pub struct Outcome {
    pub status: i32,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

pub trait Run {
    fn run(&mut self) -> Outcome;
}

impl Run for Command {
    fn run(&mut self) -> Outcome {
        self.output().unwrap_or_else(|error| panic!("cannot run {self:?}: {error}")).into()
    }
}

impl From<Output> for Outcome {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        Self { status: status.code().unwrap_or(-1), stdout, stderr }
    }
}

impl Outcome {
    #[track_caller]
    pub fn exits(self, expected: i32) -> Self {
        assert_eq!(self.status, expected, "{}", self.both());
        self
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    /// Checks that stderr contains `words`.
    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(self.err().contains(words), "{words:?} is not on stderr\n{}", self.both());
        self
    }

    /// Checks that Hotcell exited with 125 and did not panic, and that stderr has all of `words`.
    #[track_caller]
    pub fn refuses(self, words: &[&str]) -> Self {
        assert!(!self.err().contains("panicked at"), "{}", self.both());
        words.iter().fold(self.exits(125), |outcome, words| outcome.says(words))
    }

    pub fn out(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    pub fn err(&self) -> String {
        String::from_utf8_lossy(&self.stderr).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.stdout)
            .unwrap_or_else(|error| panic!("{error}\n{}", self.both()))
    }

    /// Returns the task's id from the summary that `hotcell run` prints.
    #[track_caller]
    pub fn task(&self) -> String {
        let err = self.err();
        let summary = err.lines().rev().find_map(|line| line.split_once("hotcell: task "));
        summary.and_then(|(_, rest)| rest.split(':').next()).expect("a summary").to_owned()
    }

    fn both(&self) -> String {
        let end = |text: String| {
            text[text.floor_char_boundary(text.len().saturating_sub(3000))..].to_owned()
        };
        format!("stdout: {}\nstderr: {}", end(self.out()), end(self.err()))
    }
}

/// A result's changes, as "added a.txt".
pub fn changes(result: &Value) -> Vec<String> {
    let changes = result["changes"].as_array().unwrap_or_else(|| panic!("no changes in {result}"));
    let word = |change: &Value, field: &str| change[field].as_str().unwrap().to_owned();
    changes
        .iter()
        .map(|change| format!("{} {}", word(change, "change"), word(change, "path")))
        .collect()
}

/// A result's denials, as "SUBJECT: RULE; FLAG".
pub fn denials(result: &Value) -> Vec<String> {
    let describe = |denial: &Value| {
        let flag = denial["allow_with"].as_str().unwrap_or("-");
        format!("{}: {}; {flag}", crate::text(&denial["subject"]), crate::text(&denial["rule"]))
    };
    result["denials"].as_array().unwrap().iter().map(describe).collect()
}

/// The first event that has all the fields of `wanted`.
#[track_caller]
pub fn find(events: &[Value], wanted: Value) -> &Value {
    let fields = wanted.as_object().unwrap();
    let found =
        events.iter().find(|event| fields.iter().all(|(name, value)| event[name] == *value));
    found.unwrap_or_else(|| {
        let lines: Vec<_> = events.iter().take(200).map(Value::to_string).collect();
        panic!("no event has {wanted}:\n{}", lines.join("\n"))
    })
}
