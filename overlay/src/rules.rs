//! Git's ignore rules, as a stack that follows a walk down and up the tree.

use gix_ignore::glob::Pattern;
use gix_ignore::glob::pattern::Case;
use gix_ignore::glob::wildmatch::Mode;
use hotcell_protocol::{OuterIgnoreRules, TreePath};

use crate::Error;

/// Limits the patterns that apply to one path, summed over all ignore files above it. The limit
/// protects the daemon, which parses a container's ignore files in its own memory.
const MAX_PATTERNS: usize = 100_000;
const MAX_PATTERN_BYTES: usize = 8 << 20;

struct File {
    /// The file's directory in the repository, ending in a slash unless it is the root.
    prefix: Vec<u8>,
    patterns: Vec<Pattern>,
    bytes: usize,
}

pub(crate) struct Rules {
    tree_prefix: Vec<u8>,
    files: Vec<File>,
}

impl Rules {
    pub fn new(outer: &OuterIgnoreRules) -> Self {
        let files = outer.files.iter().map(|file| File {
            prefix: with_slash(file.directory.as_bytes()),
            patterns: parse(file.patterns.as_bytes()),
            bytes: file.patterns.len(),
        });
        Self { tree_prefix: with_slash(outer.subdirectory.as_bytes()), files: files.collect() }
    }

    /// Adds the `.gitignore` of a directory, until [`Rules::leave`].
    pub fn enter(&mut self, directory: Option<&TreePath>, gitignore: &[u8]) -> Result<(), Error> {
        let directory = with_slash(directory.map_or(&[], TreePath::as_bytes));
        let prefix = [self.tree_prefix.as_slice(), &directory].concat();
        self.files.push(File { prefix, patterns: parse(gitignore), bytes: gitignore.len() });
        let sum = |part: fn(&File) -> usize| self.files.iter().map(part).sum::<usize>();
        if sum(|file| file.patterns.len()) > MAX_PATTERNS
            || sum(|file| file.bytes) > MAX_PATTERN_BYTES
        {
            return Err(Error::Limit(format!(
                "the ignore rules pass the limit of {MAX_PATTERNS} patterns or {MAX_PATTERN_BYTES} bytes at \"{}.gitignore\"",
                hotcell_protocol::escape_start(&directory, 200)
            )));
        }
        Ok(())
    }

    pub fn leave(&mut self) {
        self.files.pop();
    }

    /// Returns whether the last pattern that matches `path` ignores it. The caller checks whether a
    /// parent directory is ignored.
    pub fn ignores(&self, path: &TreePath, is_directory: bool) -> bool {
        let path = [&self.tree_prefix, path.as_bytes()].concat();
        let verdict = self.files.iter().rev().find_map(|file| {
            let relative = path.strip_prefix(file.prefix.as_slice())?;
            let name_start = relative.iter().rposition(|&byte| byte == b'/').map(|slash| slash + 1);
            file.patterns.iter().rev().find(|pattern| {
                pattern.matches_repo_relative_path(
                    relative.into(),
                    name_start,
                    Some(is_directory),
                    Case::Sensitive,
                    Mode::NO_MATCH_SLASH_LITERAL,
                )
            })
        });
        verdict.is_some_and(|pattern| !pattern.is_negative())
    }
}

fn parse(text: &[u8]) -> Vec<Pattern> {
    gix_ignore::parse(text, false).map(|(pattern, ..)| pattern).take(MAX_PATTERNS + 1).collect()
}

fn with_slash(directory: &[u8]) -> Vec<u8> {
    if directory.is_empty() { Vec::new() } else { [directory, b"/"].concat() }
}
