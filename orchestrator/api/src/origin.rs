use hotcell_protocol::TreePath;
use hotcell_store::patch::{ObjectFormat, Repository};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::changes::JsonPath;
use crate::error::{Code, Result};

/// What a patch needs to know about the git repository that a tree was read from.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Origin {
    /// The tree's directory within the repository. By default it is the repository's root.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub directory: Option<JsonPath>,
    /// The hash that the repository names its objects with: `sha1`, the default, or `sha256`.
    #[schema(value_type = String, pattern = "^sha(1|256)$")]
    pub object_format: ObjectFormat,
}

impl Origin {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub fn parse(&self) -> Result<Repository> {
        let directory: Option<TreePath> =
            self.directory.as_ref().map(JsonPath::parse).transpose()?;
        Ok(Repository { directory, object_format: self.object_format })
    }
}

impl From<&Repository> for Origin {
    fn from(repository: &Repository) -> Self {
        let directory = repository.directory.as_ref().map(JsonPath::from);
        Self { directory, object_format: repository.object_format }
    }
}

/// Where a tree came from, as the client states it. Hotcell only records this.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Revision {
    /// Its URL without credentials or, if it has none, the name of its directory.
    #[schema(max_length = 2048)]
    pub repository: String,
    /// The commit's id. A working tree has none.
    #[schema(max_length = 64)]
    pub commit: Option<String>,
}

impl Revision {
    pub fn check(&self) -> Result<()> {
        let is_id = |id: &String| id.len() <= 64 && id.bytes().all(|it| it.is_ascii_hexdigit());
        (self.repository.len() <= 2048 && self.commit.as_ref().is_none_or(is_id))
            .then_some(())
            .ok_or_else(|| {
                Code::InvalidRequest.because(
                    "revision: give a repository of at most 2,048 bytes, and a commit's id in hex",
                )
            })
    }
}
