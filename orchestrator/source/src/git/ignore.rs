//! The ignore rules in force in one directory of a repository.

use std::env;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gix::bstr::ByteSlice;
use gix::glob::pattern::Case;
use gix::glob::search::Pattern;
use gix::glob::search::pattern::List;
use gix::ignore::search::{Ignore, pattern_matching_relative_path};
use hotcell_protocol::{IgnoreFile, OuterIgnoreRules};

use super::repository::GitContext;
use crate::error::{Error, Result, show};
use crate::notices::Notices;

pub(crate) const FILE_NAME: &str = ".gitignore";
const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(Clone)]
pub(crate) struct Rules {
    /// The file with the lowest precedence comes first.
    files: Vec<Arc<RuleFile>>,
    case: Case,
}

struct RuleFile {
    list: List<Ignore>,
    text: Vec<u8>,
    /// Set to the file's path if its text must stay on this machine.
    private: Option<PathBuf>,
}

impl Rules {
    /// The global excludes and `info/exclude`. A relative `core.excludesFile` starts at `top`.
    pub fn of_repository(repository: &gix::Repository, top: &Path) -> Result<Self> {
        let config = repository.config_snapshot();
        let fold = config.boolean("core.ignoreCase").unwrap_or(false);
        let global = match config.string("core.excludesFile") {
            Some(_) => {
                config.trusted_path("core.excludesFile").reading(repository, "core.excludesFile")?
            }
            None => default_global_file("ignore"),
        };
        let local = repository.common_dir().join("info/exclude");
        let mut rules =
            Self { files: Vec::new(), case: if fold { Case::Fold } else { Case::Sensitive } };
        for path in global.map(|path| top.join(path)).into_iter().chain([local]) {
            let text = read(&path)?;
            rules.push_file(b"", text, (!is_named_like_rules(&path)).then_some(path));
        }
        Ok(rules)
    }

    pub fn ignores_case(&self) -> bool {
        self.case == Case::Fold
    }

    /// Adds the `.gitignore` of the directory `prefix`, which is empty or ends with a slash.
    pub fn push(&mut self, prefix: &[u8], text: Vec<u8>) {
        self.push_file(prefix, text, None);
    }

    /// Whether the strongest rule that matches `path` itself ignores it.
    pub fn ignore(&self, path: &[u8], is_directory: bool) -> bool {
        let name_start = path.rfind_byte(b'/').map(|slash| slash + 1);
        let mut matches = self.files.iter().rev().filter_map(|file| {
            let (path, is_directory) = (path.as_bstr(), Some(is_directory));
            pattern_matching_relative_path(&file.list, path, name_start, is_directory, self.case)
        });
        matches.next().is_some_and(|found| !found.pattern.is_negative())
    }

    /// These rules, for a tree that lies at `prefix` in the repository.
    pub fn to_outer(&self, prefix: &[u8], notices: &mut Notices) -> OuterIgnoreRules {
        let directory = |prefix: &[u8]| prefix.to_str_lossy().trim_end_matches('/').to_owned();
        let mut files = Vec::new();
        for file in &self.files {
            match &file.private {
                Some(path) => notices.push(format!(
                    "the ignore rules in \"{}\" apply to the input but not to the diff; to have \
                     them sent, put \"ignore\" or \"exclude\" in the file's name",
                    show(path)
                )),
                None => files.push(IgnoreFile {
                    directory: file.list.base.as_ref().map(|b| directory(b)).unwrap_or_default(),
                    patterns: file.text.to_str_lossy().into_owned(),
                }),
            }
        }
        OuterIgnoreRules { subdirectory: directory(prefix), files }
    }

    fn push_file(&mut self, prefix: &[u8], text: Vec<u8>, private: Option<PathBuf>) {
        let patterns = Ignore::default().bytes_to_patterns(&text, Path::new(FILE_NAME));
        if !patterns.is_empty() {
            let base = (!prefix.is_empty()).then(|| prefix.into());
            let list = List { patterns, source: None, base };
            self.files.push(Arc::new(RuleFile { list, text, private }));
        }
    }
}

/// Whether a file's name suggests ignore rules. Rules from outside the tree are sent to the daemon,
/// and a repository's configuration could name any file as its rules, even a private key.
fn is_named_like_rules(path: &Path) -> bool {
    let real = path.canonicalize().unwrap_or_default();
    let name = real.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.contains("ignore") || name.contains("exclude")
}

pub(super) fn default_global_file(name: &str) -> Option<PathBuf> {
    let xdg = env::var_os("XDG_CONFIG_HOME").filter(|value| !value.is_empty()).map(PathBuf::from);
    Some(xdg.or_else(|| Some(env::home_dir()?.join(".config")))?.join("git").join(name))
}

/// Reads a file of rules. One that is missing or not a regular file, such as `/dev/null`, counts as
/// empty.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    if !path.is_file() {
        return Ok(Vec::new());
    }
    read_open(File::open(path).map_err(|cause| Error::unreadable(path, cause))?, path)
}

pub(crate) fn read_open(file: File, path: &Path) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    let mut limited = file.take(MAX_FILE_BYTES + 1);
    limited.read_to_end(&mut text).map_err(|cause| Error::unreadable(path, cause))?;
    if limited.limit() == 0 {
        return Err(Error::Limit(format!(
            "\"{}\" passes the limit of {MAX_FILE_BYTES} bytes of rules",
            show(path)
        )));
    }
    Ok(text)
}
