//! A project for the matrix to try. `examples/matrix-project.toml` shows the file format.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hotcell_api::{Trust, check_name};
use hotcell_home::config::read_toml;
use serde::Deserialize;

use crate::commands::containment::read_small;

const FORMAT_VERSION: u32 = 1;
const LONGEST_TIMEOUT: Duration = Duration::from_hours(1);

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Project {
    pub version: Option<u32>,
    pub name: String,
    pub directory: PathBuf,
    /// A directory whose files are served at `$REGISTRY`.
    pub registry: Option<PathBuf>,
    /// The trust level affects only the choice of `auto`. Every profile is tried regardless.
    #[serde(default)]
    pub trust: Trust,
    pub install: Option<String>,
    #[serde(default)]
    pub caches: Vec<String>,
    pub test: String,
    pub patch: String,
    #[serde(default, with = "humantime_serde")]
    pub timeout: Option<Duration>,
}

impl Project {
    pub fn read(file: &Path) -> Result<Self> {
        let text = read_small(file)?;
        Self::parse(text, file.parent().unwrap_or(file))
            .with_context(|| format!("correct {}", file.display()))
    }

    fn parse(text: Vec<u8>, beside: &Path) -> Result<Self> {
        let mut project: Self = read_toml(text)?;
        ensure!(
            project.version.is_none_or(|it| it == FORMAT_VERSION),
            "this Hotcell reads only version = {FORMAT_VERSION}"
        );
        check_name("name", &project.name)?;
        let scripts = [
            ("test", Some(&project.test)),
            ("patch", Some(&project.patch)),
            ("install", project.install.as_ref()),
        ];
        for (key, script) in scripts {
            ensure!(
                script.is_none_or(|script| !script.trim().is_empty()),
                "{key} is empty; write a shell command"
            );
        }
        ensure!(
            project
                .timeout
                .is_none_or(|it| (Duration::from_secs(1)..=LONGEST_TIMEOUT).contains(&it)),
            "timeout must be from 1s to 1h"
        );
        for (key, path) in
            [("directory", Some(&mut project.directory)), ("registry", project.registry.as_mut())]
        {
            if let Some(path) = path {
                let found = Path::new(".")
                    .join(beside)
                    .join(&path)
                    .canonicalize()
                    .ok()
                    .filter(|path| path.is_dir());
                *path = found.with_context(|| {
                    format!(
                        "{key}: {} is no directory; name one, relative to this file",
                        path.display()
                    )
                })?;
            }
        }
        Ok(project)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_example_parses_and_a_mistake_is_named() {
        let example = include_str!("../../../../../examples/matrix-project.toml");
        let parse = |text: String| Project::parse(text.into(), Path::new(""));
        assert_eq!(parse(example.into()).unwrap().trust, Trust::Semi);
        for (old, new, expected) in [
            ("caches =", "cache =", "unknown field `cache`"),
            ("directory = \".\"", "directory = 'absent'", "directory: absent is no directory"),
            ("\"10m\"", "'2h'", "timeout must be from 1s to 1h"),
            ("version = 1", "version = 2", "reads only version = 1"),
        ] {
            let message = parse(example.replace(old, new)).err().unwrap().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
