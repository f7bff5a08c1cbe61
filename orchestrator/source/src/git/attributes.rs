//! How git converts each file of a working tree on its way to a commit, as its attributes say.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gix::bstr::{BString, ByteSlice};
use gix::glob::pattern::Case;
use gix_attributes::search::{MetadataCollection, Outcome};
use gix_attributes::{Search, StateRef};

use super::ignore;
use super::repository::GitContext;
use crate::error::{Error, Result};

const FILE_NAME: &str = ".gitattributes";
/// The attributes that convert a file's bytes.
const CONVERTING: [&str; 6] = ["text", "crlf", "eol", "ident", "filter", "working-tree-encoding"];

pub(super) struct Attributes<'a> {
    repository: &'a gix::Repository,
    top: &'a Path,
    case: Case,
    names: MetadataCollection,
    /// The system's and the user's attribute files, which have the lowest precedence.
    global: Search,
    /// The `.gitattributes` of each directory, read when it is first needed.
    in_tree: HashMap<Vec<u8>, Search>,
    /// `info/attributes`, which has the highest precedence.
    local: Search,
    outcome: Outcome,
    /// Whether any of those files has content. Most repositories have none.
    has_any: bool,
}

#[derive(Default)]
pub(super) struct Conversion {
    /// The name of a filter for which the user's git has a program.
    pub filter: Option<BString>,
    pub expands_ident: bool,
    pub has_encoding: bool,
    /// The file's converting attributes that are set outside the tree, in git's syntax.
    pub outer: Vec<String>,
}

impl<'a> Attributes<'a> {
    pub fn new(repository: &'a gix::Repository, top: &'a Path) -> Result<Self> {
        let config = repository.config_snapshot();
        let users = match config.string("core.attributesFile") {
            Some(_) => config
                .trusted_path("core.attributesFile")
                .reading(repository, "core.attributesFile")?,
            None => ignore::default_global_file("attributes"),
        };
        let mut names = MetadataCollection::default();
        let mut global = Search::new_globals(None::<PathBuf>, &mut Vec::new(), &mut names)
            .map_err(|cause| Error::unreadable(top, cause))?;
        let mut has_any = false;
        for file in ["/etc/gitattributes".into()].into_iter().chain(users) {
            has_any |= add_file(&mut global, &top.join(file), None, &mut names)?;
        }
        let (mut root, mut local) = (Search::default(), Search::default());
        has_any |= add_file(&mut root, &top.join(FILE_NAME), Some(top), &mut names)?;
        has_any |= add_file(
            &mut local,
            &repository.common_dir().join("info/attributes"),
            None,
            &mut names,
        )?;
        let fold = config.boolean("core.ignoreCase").unwrap_or(false);
        let case = if fold { Case::Fold } else { Case::Sensitive };
        let (in_tree, outcome) = (HashMap::from([(Vec::new(), root)]), Outcome::default());
        Ok(Self { repository, top, case, names, global, in_tree, local, outcome, has_any })
    }

    /// `path` starts at the top of the working tree.
    pub fn of(&mut self, path: &[u8]) -> Result<Conversion> {
        let directories: Vec<&[u8]> =
            path.rfind_iter("/").chain([0]).map(|end| &path[..end]).collect();
        for &directory in &directories {
            if !self.in_tree.contains_key(directory) {
                let file = self.top.join(OsStr::from_bytes(directory)).join(FILE_NAME);
                let search = self.in_tree.entry(directory.to_vec()).or_default();
                self.has_any |= add_file(search, &file, Some(self.top), &mut self.names)?;
            }
        }
        if !self.has_any {
            return Ok(Conversion::default());
        }
        self.outcome.initialize(&self.names);
        self.outcome.reset();
        let in_tree = directories.iter().map(|&directory| &self.in_tree[directory]);
        for search in [&self.local].into_iter().chain(in_tree).chain([&self.global]) {
            if !self.outcome.is_done() {
                search.pattern_matching_relative_path(
                    path.into(),
                    self.case,
                    Some(false),
                    &mut self.outcome,
                );
            }
        }
        let mut conversion = Conversion::default();
        for found in self.outcome.iter() {
            let (name, state) = (found.assignment.name.as_str(), found.assignment.state);
            match (name, state) {
                ("filter", StateRef::Value(value))
                    if has_filter(self.repository, value.as_bstr()) =>
                {
                    conversion.filter = Some(value.as_bstr().into());
                }
                ("ident", StateRef::Set) => conversion.expands_ident = true,
                ("working-tree-encoding", StateRef::Value(_)) => conversion.has_encoding = true,
                _ => {}
            }
            let is_in_tree = |file: &Path| file.starts_with(self.top) && file.ends_with(FILE_NAME);
            if CONVERTING.contains(&name) && !found.location.source.is_some_and(is_in_tree) {
                conversion.outer.push(match state {
                    StateRef::Set => name.into(),
                    StateRef::Unset => format!("-{name}"),
                    StateRef::Unspecified => format!("!{name}"),
                    StateRef::Value(value) => format!("{name}={}", value.as_bstr()),
                });
            }
        }
        Ok(conversion)
    }
}

fn has_filter(repository: &gix::Repository, name: &gix::bstr::BStr) -> bool {
    let config = repository.config_snapshot();
    ["clean", "smudge", "process"].iter().any(|key| {
        config.string(format!("filter.{name}.{key}").as_str()).is_some_and(|it| !it.is_empty())
    })
}

/// `top` is given for a file of the tree. As in git, such a file does not count if it is a symlink,
/// and defines macros only at the top. Returns whether it has content.
fn add_file(
    search: &mut Search,
    file: &Path,
    top: Option<&Path>,
    names: &mut MetadataCollection,
) -> Result<bool> {
    if top.is_some() && file.is_symlink() {
        return Ok(false);
    }
    let has_macros = top.is_none() || file.parent() == top;
    let text = ignore::read(file)?;
    search
        .add_patterns_buffer(&text, file.into(), top, names, has_macros)
        .map_err(|cause| Error::unreadable(file, cause))?;
    Ok(!text.is_empty())
}
