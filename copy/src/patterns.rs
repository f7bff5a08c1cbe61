//! The patterns of `.dockerignore` and `COPY --exclude`. Unlike git's, each starts at the root, and
//! `!` can bring back a file of an excluded directory.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gix_ignore::glob::wildmatch;

#[derive(Debug, Clone, Default)]
pub struct Patterns {
    /// Each pattern, and whether it excludes. The last one that matches decides.
    rules: Vec<(String, bool)>,
}

/// Whether `text` matches a shell pattern. In a path, only `**` matches a slash.
pub fn matches(pattern: &str, text: &[u8], is_path: bool) -> bool {
    let mode =
        if is_path { wildmatch::Mode::NO_MATCH_SLASH_LITERAL } else { wildmatch::Mode::empty() };
    wildmatch(pattern.into(), text.into(), mode)
}

impl Patterns {
    pub fn new<'a>(lines: impl IntoIterator<Item = &'a str>) -> Self {
        let rule = |line: &str| {
            let exception = line.trim().strip_prefix('!');
            let mut names = Vec::new();
            for name in exception.unwrap_or(line).trim().split('/') {
                match (name, name.strip_prefix("**")) {
                    ("" | ".", _) => {}
                    ("..", _) => drop(names.pop()),
                    // To Docker, `**.go` is `**/*.go`.
                    (_, Some(rest)) if !rest.is_empty() => names.push(format!("**/*{rest}")),
                    _ => names.push(name.to_owned()),
                }
            }
            (!line.starts_with('#') && !names.is_empty())
                .then(|| (names.join("/"), exception.is_none()))
        };
        Self { rules: lines.into_iter().filter_map(rule).collect() }
    }

    pub fn excludes(&self, path: &Path) -> bool {
        let covers = |pattern: &str| {
            let mut paths = path.ancestors().map(|path| path.as_os_str().as_bytes());
            paths.any(|path| !path.is_empty() && matches(pattern, path, true))
        };
        self.rules.iter().rev().find(|(pattern, _)| covers(pattern)).is_some_and(|rule| rule.1)
    }

    /// Whether an exception could bring back something below `directory`.
    pub fn may_include_below(&self, directory: &Path) -> bool {
        self.rules.iter().filter(|(_, excludes)| !excludes).any(|(pattern, _)| {
            let levels = pattern.split('/').zip(directory);
            let mut levels = levels.take_while(|(pattern, _)| *pattern != "**");
            levels.all(|(pattern, name)| matches(pattern, name.as_bytes(), true))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_start_at_the_root_and_the_last_one_decides() {
        let text =
            "# a comment\n*.md\n!README.md\n /build/ \n!build/keep\n**/*.pyc\n**.log\n./a/../b";
        let patterns = Patterns::new(text.lines());
        for path in ["x.md", "build", "build/x/y", "x.pyc", "a/b/x.pyc", "a/x.log", "b/c"] {
            assert!(patterns.excludes(path.as_ref()), "{path}");
        }
        for path in ["", "README.md", "a/x.md", "a/build", "build/keep/x", "# a comment"] {
            assert!(!patterns.excludes(path.as_ref()), "{path}");
        }
        assert!(patterns.may_include_below("build".as_ref()));
        assert!(!patterns.may_include_below("b".as_ref()));
    }
}
