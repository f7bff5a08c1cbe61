use hotcell_protocol::TreePath;
use hotcell_store::patch::{Delta, FileStat};
use hotcell_store::{self as store, Digest, Item, Kind};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::encoding::{from_base64, text_and_base64};
use crate::error::{Code, Result};
use crate::names::MAX_NOTES;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JsonPath {
    pub path: String,
    /// The path's exact bytes, if they are not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path_base64: Option<String>,
}

impl From<&TreePath> for JsonPath {
    fn from(path: &TreePath) -> Self {
        Self::of_bytes(path.as_bytes())
    }
}

impl JsonPath {
    pub fn of_bytes(bytes: &[u8]) -> Self {
        let (path, path_base64) = text_and_base64(bytes);
        Self { path, path_base64 }
    }

    pub fn masked(path: &TreePath, masker: &hotcell_evidence::Masker) -> Self {
        Self::of_bytes(&masker.mask(path.as_bytes()))
    }

    pub fn bytes(&self) -> Result<Vec<u8>> {
        match &self.path_base64 {
            Some(exact) => from_base64("path_base64", exact),
            None => Ok(self.path.clone().into()),
        }
    }

    pub fn parse(&self) -> Result<TreePath> {
        TreePath::new(self.bytes()?)
            .map_err(|error| Code::InvalidRequest.because(error.to_string()))
    }
}

/// Escapes the path, so that it is safe to print on a terminal.
impl std::fmt::Display for JsonPath {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.parse() {
            Ok(path) => path.fmt(f),
            Err(_) => f.pad(&hotcell_protocol::escape(self.path.as_bytes())),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EntryKind {
    File,
    Symlink,
    Directory,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Entry {
    pub kind: EntryKind,
    pub executable: bool,
    pub size: u64,
    /// The digest of a file's bytes, a symlink's target, or a directory's tree.
    #[schema(value_type = String)]
    pub digest: Digest,
}

impl From<Item> for Entry {
    fn from(item: Item) -> Self {
        let kind = match item.kind {
            Kind::File | Kind::Executable => EntryKind::File,
            Kind::Symlink => EntryKind::Symlink,
            Kind::Directory => EntryKind::Directory,
        };
        Self {
            kind,
            executable: item.kind == Kind::Executable,
            size: item.size,
            digest: item.digest,
        }
    }
}

impl From<Entry> for Item {
    fn from(entry: Entry) -> Self {
        let kind = match entry.kind {
            EntryKind::File => Kind::file(entry.executable),
            EntryKind::Symlink => Kind::Symlink,
            EntryKind::Directory => Kind::Directory,
        };
        Self { kind, size: entry.size, digest: entry.digest }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Change {
    #[serde(flatten)]
    pub path: JsonPath,
    pub change: ChangeKind,
    /// The entry after the change or, for a deletion, the entry that was deleted.
    #[serde(flatten)]
    pub entry: Entry,
    /// The entry that a modification replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub before: Option<Entry>,
}

impl Change {
    pub fn new(change: &store::Change) -> Option<Self> {
        let (kind, entry, before) = match (change.before, change.after) {
            (Some(before), Some(after)) => (ChangeKind::Modified, after, Some(before.into())),
            (Some(before), None) => (ChangeKind::Deleted, before, None),
            (None, after) => (ChangeKind::Added, after?, None),
        };
        Some(Self { path: (&change.path).into(), change: kind, entry: entry.into(), before })
    }

    /// Lists the changes, except added or deleted directories that their contents already imply.
    pub fn summarise(changes: &[store::Change]) -> Vec<Self> {
        changes.iter().filter_map(Self::new).filter(|change| !change.is_implied()).collect()
    }

    fn is_implied(&self) -> bool {
        self.change != ChangeKind::Modified
            && self.entry.kind == EntryKind::Directory
            && self.entry.digest != store::Node::empty_digest()
    }

    pub fn parse(&self) -> Result<store::Change> {
        let (before, after) = match self.change {
            ChangeKind::Deleted => (Some(self.entry), None),
            _ => (self.before, Some(self.entry)),
        };
        let (before, after) = (before.map(Item::from), after.map(Item::from));
        Ok(store::Change { path: self.path.parse()?, before, after })
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ChangeList {
    /// Every path that differs, directories included, parents first.
    pub changes: Vec<Change>,
}

/// What a diff leaves out or warns of. Each list holds its first thousand entries.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct DiffNotes {
    /// New files that git would ignore, counted for each top-level entry of the workspace.
    pub ignored: Vec<IgnoredFiles>,
    /// Paths that are ignored only because of rules that the task wrote.
    pub hidden_by_task: Vec<JsonPath>,
    /// Sockets, FIFOs and devices, which a tree cannot hold.
    pub special: Vec<SpecialFile>,
    /// Symlinks among the changes that lead out of the tree or into a `.git`.
    pub escaping_symlinks: Vec<JsonPath>,
    /// Changes and artifacts that are left out, because they hold a secret.
    pub withheld: Vec<Withheld>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Withheld {
    #[serde(flatten)]
    pub path: JsonPath,
    pub artifact: bool,
}

impl DiffNotes {
    /// Returns the changes without implied directories, and records the symlinks that escape.
    pub fn describe(
        &mut self,
        store: &store::Store,
        base: Digest,
        result: Digest,
    ) -> Result<Vec<Change>> {
        let (mut changes, mut links) = (Vec::new(), Vec::new());
        store::list_changes(store, base, result, |change| {
            changes.extend(Change::new(&change).filter(|change| !change.is_implied()));
            links.extend(change.after.filter(|item| item.kind == Kind::Symlink).map(|_| change));
            store::supervision::before_step(size_of_val(changes.as_slice()) as u64)
        })?;
        let escaping = store::apply::escaping_symlinks(store, result, &links)?;
        self.escaping_symlinks = escaping.iter().take(MAX_NOTES).map(JsonPath::from).collect();
        Ok(changes)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct IgnoredFiles {
    #[serde(flatten)]
    pub path: JsonPath,
    pub files: u64,
    pub bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SpecialFile {
    #[serde(flatten)]
    pub path: JsonPath,
    /// `socket`, `fifo` or `device`.
    #[schema(value_type = String)]
    pub kind: hotcell_protocol::export::SpecialKind,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct DiffStat {
    pub files: Vec<StatLine>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct StatLine {
    #[serde(flatten)]
    pub path: JsonPath,
    pub renamed_from: Option<JsonPath>,
    pub binary: bool,
    /// The number of lines added or, for a binary file, its size after the change.
    pub added: u64,
    /// The number of lines removed or, for a binary file, its size before the change.
    pub removed: u64,
}

impl From<&FileStat> for StatLine {
    fn from(stat: &FileStat) -> Self {
        let (binary, added, removed) = match stat.delta {
            Delta::Lines { added, removed } => (false, added, removed),
            Delta::Binary { size_before, size_after } => (true, size_after, size_before),
        };
        let renamed_from = stat.renamed_from.as_ref().map(JsonPath::from);
        Self { path: (&stat.path).into(), renamed_from, binary, added, removed }
    }
}

impl StatLine {
    pub fn parse(&self) -> Result<FileStat> {
        let Self { added, removed, .. } = *self;
        Ok(FileStat {
            path: self.path.parse()?,
            renamed_from: self.renamed_from.as_ref().map(JsonPath::parse).transpose()?,
            delta: match self.binary {
                true => Delta::Binary { size_before: removed, size_after: added },
                false => Delta::Lines { added, removed },
            },
        })
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DigestList {
    #[schema(value_type = Vec<String>)]
    pub digests: Vec<Digest>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Uploaded {
    pub objects: u64,
}
