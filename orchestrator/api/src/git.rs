//! Repositories on their way in, and commits on their way out.

use hotcell_store::Digest;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::changes::JsonPath;
use crate::containment::{SecretValue, Trust};
use crate::origin::Origin;
use crate::routing::ProfileChoice;
use crate::sandbox::Sandbox;

/// The header in which the answer with a bundle names the first changed files that it lacks.
pub const LEFT_OUT_HEADER: &str = "hotcell-left-out";

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct GitImport {
    /// An `https` or `http` URL without credentials, which the tenant's ceiling allows.
    pub url: String,
    /// A branch, a tag or a full commit id. By default the remote's `HEAD`.
    #[serde(default)]
    pub revision: Option<String>,
    /// The password for an `https` URL. It is brokered, so the guest that fetches never has it.
    #[serde(default)]
    pub token: Option<SecretValue>,
    /// The user that goes with the token. By default `x-access-token`.
    #[serde(default)]
    pub username: Option<String>,
    /// Also make a `git_dir`.
    #[serde(default)]
    pub with_git: bool,
    /// The commits in that `git_dir`. By default 1,000, and 2,147,483,647 means all.
    #[serde(default)]
    #[schema(minimum = 1, maximum = 2_147_483_647)]
    pub depth: Option<u32>,
    /// How far the repository is trusted. With `profile`, it decides which kind of guest fetches.
    #[serde(default)]
    pub trust: Trust,
    #[serde(default)]
    pub profile: ProfileChoice,
}

/// A repository that is now stored. Pass `base`, `git_dir` and `origin` to a task or a sandbox within
/// an hour.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Imported {
    #[schema(value_type = String)]
    pub base: Digest,
    #[schema(value_type = Option<String>)]
    pub git_dir: Option<Digest>,
    /// The id of the commit that was fetched.
    pub commit: Option<String>,
    pub origin: Origin,
    /// What was left out.
    pub notices: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BundleRequest {
    /// The name of the bundle's one branch. By default `hotcell`.
    pub branch: Option<String>,
    /// The message of the commit that takes what was left uncommitted.
    pub message: Option<String>,
    /// Leave the guest's commits out, and put all changes in that one commit.
    pub squash: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SyncRequest {
    /// The newer tree, from which later diffs count.
    #[schema(value_type = String)]
    pub base: Digest,
    /// Its `.git`, whose commit is merged into the sandbox's.
    #[serde(default)]
    #[schema(value_type = Option<String>)]
    pub git_dir: Option<Digest>,
    /// Go on in spite of conflicts: text gets markers, and other paths stay as the sandbox has them.
    #[serde(default)]
    pub markers: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Synced {
    pub sandbox: Sandbox,
    /// The first thousand paths that are left to resolve.
    pub conflicts: Vec<JsonPath>,
    pub notices: Vec<String>,
}
