use hotcell_store::Digest;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::containment::Trust;

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeRequest {
    pub name: String,
    /// Only a sandbox of this trust may write it, and no more trusted work may read it.
    #[serde(default)]
    pub trust: Trust,
    /// The stored tree that it starts as. By default it is empty.
    #[serde(default)]
    #[schema(value_type = Option<String>)]
    pub tree: Option<Digest>,
}

/// Files that outlive the sandboxes that write them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Volume {
    pub name: String,
    pub trust: Trust,
    /// Its files as they were last saved. A `.git` among them is named `.git%`.
    #[schema(value_type = String)]
    pub tree: Digest,
    pub created_at: String,
    pub saved_at: String,
    /// The sandbox that writes it now.
    pub writer: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct VolumePage {
    /// Newest first.
    pub volumes: Vec<Volume>,
    pub next_cursor: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeMount {
    pub name: String,
    /// An absolute path outside the workspace.
    pub path: String,
    /// Any number of guests may read a volume. Only one sandbox may write it, and no task.
    #[serde(default)]
    pub read_only: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct MountedVolume {
    pub name: String,
    pub path: String,
    pub read_only: bool,
    /// The volume's files when it was mounted.
    #[schema(value_type = String)]
    pub tree: Digest,
}

impl From<MountedVolume> for VolumeMount {
    fn from(MountedVolume { name, path, read_only, .. }: MountedVolume) -> Self {
        Self { name, path, read_only }
    }
}
