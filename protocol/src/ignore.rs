use serde::{Deserialize, Serialize};

/// Ignore rules that apply to a tree but lie outside it: the user's global excludes, the
/// repository's `info/exclude`, and `.gitignore` files above a subdirectory.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OuterIgnoreRules {
    /// The tree's path in its repository, such as `services/api`, or empty for the whole
    /// repository.
    pub subdirectory: String,
    /// The files in rising order of precedence. The tree's own `.gitignore` files override them
    /// all.
    pub files: Vec<IgnoreFile>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct IgnoreFile {
    /// The directory of the repository that the patterns are relative to; empty for its root.
    pub directory: String,
    /// Patterns in the syntax of `.gitignore`.
    pub patterns: String,
}

impl OuterIgnoreRules {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// Returns the rules without comments and blank lines. Git's default `info/exclude` has nothing
    /// else, so it is dropped.
    pub fn compacted(&self) -> Self {
        let is_pattern = |line: &&str| !line.starts_with('#') && !line.trim_ascii().is_empty();
        let compact = |file: &IgnoreFile| IgnoreFile {
            directory: file.directory.clone(),
            patterns: file.patterns.split_inclusive('\n').filter(is_pattern).collect(),
        };
        let files = self.files.iter().map(compact).filter(|file| !file.patterns.is_empty());
        Self { subdirectory: self.subdirectory.clone(), files: files.collect() }
    }
}
