use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::changes::JsonPath;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    File,
    Directory,
    Symlink,
    /// A socket, a FIFO or a device.
    Other,
}

/// A file as the guest describes it. A hostile guest can forge any field, but `name` is always a
/// single path component.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct FileEntry {
    pub name: String,
    /// The name's exact bytes, if they are not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name_base64: Option<String>,
    pub kind: FileKind,
    pub size: u64,
    /// The permission bits, such as 420 for 0644.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// The owner's name, or the numeric id if it has none. `group` follows the same rule.
    #[serde(default)]
    pub owner: String,
    #[serde(default)]
    pub group: String,
    pub modified_at: String,
    /// Where a symlink leads.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<JsonPath>,
    /// The kind of file that a symlink leads to, if its target exists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target_kind: Option<FileKind>,
    /// The metadata that an E2B client has attached to the file.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct FilePage {
    /// The entries, sorted by the bytes of their names.
    pub entries: Vec<FileEntry>,
    pub next_cursor: Option<String>,
}

/// One event in the stream of a watched directory.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct FileChange {
    /// First `watching`; then `created`, `written`, `attributes_changed`, `moved_away`, `removed`,
    /// or `overflow` if events were lost. A move is `moved_away` and `created`.
    #[schema(value_type = String)]
    pub event: hotcell_protocol::files::FileEventKind,
    /// The changed path, relative to the watched directory.
    #[serde(flatten)]
    pub path: JsonPath,
}
