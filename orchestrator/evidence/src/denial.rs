//! Records what a guest was denied, and why.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The limit applies to each kind separately, so that a flood of one kind cannot hide another.
const MAX_LISTED: usize = 50;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum DenialKind {
    Connection,
    Path,
    Mount,
    Limit,
    Syscall,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Denial {
    pub kind: DenialKind,
    /// What was refused.
    pub subject: String,
    /// What refused it.
    pub rule: String,
    /// The flag, command or setting that would allow it, if there is one.
    pub allow_with: Option<String>,
    pub count: u64,
}

impl Denial {
    pub fn new(
        kind: DenialKind,
        subject: impl Into<String>,
        rule: impl Into<String>,
        allow_with: Option<String>,
    ) -> Self {
        Self { kind, subject: subject.into(), rule: rule.into(), allow_with, count: 1 }
    }
}

impl std::fmt::Display for Denial {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.subject, self.rule)?;
        self.allow_with.iter().try_for_each(|flag| write!(f, "; to allow it: {flag}"))
    }
}

/// The first distinct denials of each kind, with how often each occurred.
#[derive(Debug, Clone, Default)]
pub struct Denials(pub Vec<Denial>);

impl Denials {
    pub fn add(&mut self, new: &Denial) {
        let listed = self.0.iter().filter(|old| old.kind == new.kind).count();
        match self.0.iter_mut().find(|old| old.subject == new.subject && old.rule == new.rule) {
            Some(old) => old.count += 1,
            None if listed < MAX_LISTED => self.0.push(Denial { count: 1, ..new.clone() }),
            None => {}
        }
    }
}
