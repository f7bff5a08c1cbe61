use serde::{Deserialize, Serialize};

/// Ignore rules that apply to a tree but lie outside it: the user's global excludes, the
/// repository's `info/exclude`, and `.gitignore` files above a subdirectory.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OuterIgnoreRules {
    /// Where the tree lies in its repository, such as `services/api`; empty for the whole of it.
    pub subdirectory: String,
    /// Weakest first. The tree's own `.gitignore` files outrank them all.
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

    /// The same rules without comments and blank lines, of which git's own `info/exclude` consists.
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
