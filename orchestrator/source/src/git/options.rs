//! What the caller can choose about the guest's `.git`.

use std::num::NonZero;
use std::str::FromStr;

#[derive(Debug, Clone, Default)]
pub struct GitOptions {
    pub depth: Depth,
    /// Without one, the guest's own identity applies.
    pub author: Option<Author>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Depth {
    /// Enough for everyday work.
    #[default]
    Usual,
    /// This many commits along first parents, and the branches that they merge.
    Commits(NonZero<usize>),
    Full,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Author {
    name: String,
    email: String,
}

impl FromStr for Depth {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "full" => Ok(Self::Full),
            _ => text.parse().map(Self::Commits).map_err(|_| "give a number from 1, or full"),
        }
    }
}

impl FromStr for Author {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.trim().strip_suffix('>').and_then(|text| text.split_once('<'));
        let (name, email) = parts.map_or(("", ""), |(name, email)| (name.trim(), email.trim()));
        let is_sound = |part: &str| {
            !part.is_empty() && !part.contains(|it: char| it.is_control() || "<>".contains(it))
        };
        let author = Self { name: name.into(), email: email.into() };
        (is_sound(name) && is_sound(email)).then_some(author).ok_or("give it as 'NAME <EMAIL>'")
    }
}

impl Author {
    /// As a section of git's configuration.
    pub(super) fn config(&self) -> String {
        let [name, email] =
            [&self.name, &self.email].map(|it| it.replace('\\', r"\\").replace('"', "\\\""));
        format!("[user]\n\tname = \"{name}\"\n\temail = \"{email}\"\n")
    }
}
