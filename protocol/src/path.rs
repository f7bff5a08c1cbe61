//! Paths inside a tree, and the escaping of untrusted bytes for display.

use std::ffi::OsStr;
use std::fmt::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::limits::{MAX_DEPTH, MAX_NAME_BYTES, MAX_PATH_BYTES};

/// A relative path that cannot leave its tree or enter a `.git`. Every constructor checks that,
/// deserialisation included. The root has no `TreePath`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "ByteBuf")]
pub struct TreePath(#[serde(with = "serde_bytes")] Vec<u8>);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the path \"{path}\" {problem}")]
pub struct PathError {
    path: String,
    problem: String,
}

impl PathError {
    fn new(path: &[u8], problem: impl Into<String>) -> Self {
        const SHOWN_BYTES: usize = 200;
        let mut shown = escape_start(path, SHOWN_BYTES);
        if path.len() > SHOWN_BYTES {
            shown.push('…');
        }
        Self { path: shown, problem: problem.into() }
    }
}

impl TreePath {
    pub fn new(bytes: impl Into<Vec<u8>>) -> Result<Self, PathError> {
        let bytes = bytes.into();
        let refuse = |problem: String| Err(PathError::new(&bytes, problem));
        if bytes.len() > MAX_PATH_BYTES {
            return refuse(format!("is longer than the limit of {MAX_PATH_BYTES} bytes"));
        }
        for (depth, name) in bytes.split(|&byte| byte == b'/').enumerate() {
            if depth >= MAX_DEPTH {
                return refuse(format!("is deeper than the limit of {MAX_DEPTH} levels"));
            }
            if let Some(problem) = name_problem(name) {
                return refuse(problem);
            }
        }
        Ok(Self(bytes))
    }

    /// Returns the path of `name` inside `parent`, where `None` is the root.
    pub fn child(parent: Option<&Self>, name: &[u8]) -> Result<Self, PathError> {
        if name.contains(&b'/') {
            check_name(name)?;
        }
        match parent {
            Some(parent) => Self::new([&parent.0, b"/".as_slice(), name].concat()),
            None => Self::new(name),
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    pub fn names(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.0.split(|&byte| byte == b'/')
    }

    /// Returns every name but the last.
    pub fn parent_names(&self) -> impl Iterator<Item = &[u8]> {
        let mut names = self.names();
        names.next_back();
        names
    }

    /// Returns the last name.
    pub fn name(&self) -> &[u8] {
        self.names().next_back().unwrap_or_default()
    }

    /// Returns the parent directory, or `None` for a top-level entry.
    pub fn parent(&self) -> Option<Self> {
        let slash = self.0.iter().rposition(|&byte| byte == b'/')?;
        Some(Self(self.0[..slash].to_vec()))
    }

    /// Returns the first name, as a path.
    pub fn top(&self) -> Self {
        Self(self.names().next().unwrap_or_default().to_vec())
    }
}

impl TryFrom<ByteBuf> for TreePath {
    type Error = PathError;

    fn try_from(bytes: ByteBuf) -> Result<Self, PathError> {
        Self::new(bytes.into_vec())
    }
}

/// The output is safe to print on a terminal: see [`escape`].
impl fmt::Display for TreePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&escape(&self.0))
    }
}

impl fmt::Debug for TreePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}

pub fn is_git_dir(name: &[u8]) -> bool {
    name.eq_ignore_ascii_case(b".git")
}

/// Lets a tree hold a `.git`, as a volume's must: each name that is `.git`, with any number of `%`
/// after it, gets one more.
pub fn escape_git_names(path: &[u8]) -> Vec<u8> {
    map_git_names(path, |name| [name, b"%"].concat())
}

pub fn unescape_git_names(path: &[u8]) -> Vec<u8> {
    map_git_names(path, |name| name.strip_suffix(b"%").unwrap_or(name).to_vec())
}

fn map_git_names(path: &[u8], map: impl Fn(&[u8]) -> Vec<u8>) -> Vec<u8> {
    let is_git = |name: &[u8]| {
        name.split_at_checked(4)
            .is_some_and(|(start, rest)| is_git_dir(start) && rest.iter().all(|it| *it == b'%'))
    };
    let names = path.split(|&byte| byte == b'/');
    Vec::from_iter(names.map(|name| if is_git(name) { map(name) } else { name.to_vec() }))
        .join(&b'/')
}

/// Checks one name of a path.
pub fn check_name(name: &[u8]) -> Result<(), PathError> {
    name_problem(name).map_or(Ok(()), |problem| Err(PathError::new(name, problem)))
}

fn name_problem(name: &[u8]) -> Option<String> {
    if matches!(name, b"" | b"." | b"..") {
        Some("must be relative, with no empty, \".\" or \"..\" part".into())
    } else if name.contains(&0) || name.contains(&b'/') {
        Some("has a NUL or a slash inside a name".into())
    } else if is_git_dir(name) {
        Some("enters a .git directory".into())
    } else if name.len() > MAX_NAME_BYTES {
        Some(format!("has a name longer than the limit of {MAX_NAME_BYTES} bytes"))
    } else {
        None
    }
}

/// Renders untrusted bytes as one line that is safe to print on a terminal. Control characters,
/// direction overrides and invalid UTF-8 become `\n`, `\x1b`, `\u{202e}` and the like.
pub fn escape(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            // Writing to a String cannot fail.
            let _ = match character {
                '\n' | '\r' | '\t' => write!(text, "{}", character.escape_default()),
                '\0'..='\x1f' | '\x7f' => write!(text, "\\x{:02x}", u32::from(character)),
                '\u{80}'..='\u{9f}'
                | '\u{61c}'
                | '\u{200e}'..='\u{200f}'
                | '\u{2028}'..='\u{202e}'
                | '\u{2066}'..='\u{2069}' => write!(text, "{}", character.escape_unicode()),
                _ => text.write_char(character),
            };
        }
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

/// Applies [`escape`] to at most the first `limit` bytes.
pub fn escape_start(bytes: &[u8], limit: usize) -> String {
    escape(&bytes[..bytes.len().min(limit)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_that_leave_the_tree_or_enter_git_are_refused() {
        for path in ["", "/a", "a/", "a//b", "../a", "a/./b", "a/.GiT/b", ".git", "a\0b"] {
            assert!(TreePath::new(path).is_err(), "{path:?}");
        }
        for path in [".gitignore", "-rf", ".wh.x", "a\nb", "..."] {
            assert!(TreePath::new(path).is_ok(), "{path:?}");
        }
        assert!(TreePath::child(None, b"a/b").is_err());
    }

    #[test]
    fn limits_are_exact_and_named() {
        let nested = |depth| vec!["d"; depth].join("/");
        assert!(TreePath::new(nested(MAX_DEPTH)).is_ok());
        let error = TreePath::new(nested(MAX_DEPTH + 1)).unwrap_err();
        assert!(error.to_string().contains("limit of 256 levels"), "{error}");
        assert!(TreePath::new("n".repeat(MAX_NAME_BYTES)).is_ok());
        assert!(TreePath::new("n".repeat(MAX_NAME_BYTES + 1)).is_err());
    }

    #[test]
    fn deserialising_checks_the_path() {
        let wire = |path: &str| postcard::to_stdvec(&ByteBuf::from(path)).unwrap();
        assert!(postcard::from_bytes::<TreePath>(&wire("../x")).is_err());
        let path = TreePath::new("a/b").unwrap();
        assert_eq!(postcard::to_stdvec(&path).unwrap(), wire("a/b"));
    }

    #[test]
    fn escaping_leaves_nothing_for_a_terminal_to_obey() {
        let hostile = ["naïve\x1b[2J\n\u{9b}\u{202e}".as_bytes(), b"\xff"].concat();
        assert_eq!(escape(&hostile), r"naïve\x1b[2J\n\u{9b}\u{202e}\xff");
    }
}
