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

/// What a guest says of one of its files. A hostile guest can say anything, except a name that is
/// more than one name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct FileEntry {
    pub name: String,
    /// The exact bytes, if they are not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name_base64: Option<String>,
    pub kind: FileKind,
    pub size: u64,
    /// The permission bits, such as 420 for 0644.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Their names, or else their digits.
    #[serde(default)]
    pub owner: String,
    #[serde(default)]
    pub group: String,
    pub modified_at: String,
    /// Where a symlink leads.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<JsonPath>,
    /// What is there, if anything.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target_kind: Option<FileKind>,
    /// What an E2B client has noted on it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct FilePage {
    /// In the order of their names' bytes.
    pub entries: Vec<FileEntry>,
    pub next_cursor: Option<String>,
}

/// One line of a watch.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct FileChange {
    /// First `watching`; then `created`, `written`, `attributes_changed`, `moved_away`, `removed`,
    /// or `overflow` if events were lost. A move is `moved_away` and `created`.
    #[schema(value_type = String)]
    pub event: hotcell_protocol::files::FileEventKind,
    /// Relative to the watched directory.
    #[serde(flatten)]
    pub path: JsonPath,
}
