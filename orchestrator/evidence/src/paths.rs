//! Classifies written paths for a reviewer: credentials, caches or ordinary edits.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Each pattern matches whole path components, anywhere in a path.
const CREDENTIALS: &[&str] = &[
    ".ssh",
    ".aws",
    ".azure",
    ".gnupg",
    ".kube",
    ".docker/config.json",
    ".config/gcloud",
    ".config/gh",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".pgpass",
    ".git-credentials",
    ".gitconfig",
    ".env",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".m2/settings.xml",
    "etc/passwd",
    "etc/shadow",
    "etc/sudoers",
    "etc/sudoers.d",
    "etc/ssh",
    "etc/pam.d",
    "run/secrets",
];
const CACHES: &[&str] = &[
    ".cache",
    ".npm",
    ".yarn",
    ".pnpm-store",
    "node_modules",
    "__pycache__",
    ".pytest_cache",
    ".mypy_cache",
    ".ruff_cache",
    ".venv",
    "site-packages",
    ".cargo/registry",
    ".cargo/git",
    ".gradle",
    ".m2",
    "go/pkg",
    "var/cache",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum PathClass {
    /// Any other write, in the workspace or outside it.
    Edit,
    Cache,
    Credential,
}

impl PathClass {
    /// Classifies `path`. `caches` are the absolute paths of the task's own caches.
    pub fn of(path: &str, caches: &[String]) -> Self {
        let path = format!("{path}/");
        let has = |names: &[&str]| {
            let is_whole = |(at, name): (usize, &str)| {
                path[..at].ends_with('/') && path[at + name.len()..].starts_with('/')
            };
            names.iter().any(|name| path.match_indices(name).any(is_whole))
        };
        if has(CREDENTIALS) {
            Self::Credential
        } else if has(CACHES) || caches.iter().any(|cache| path.starts_with(&format!("{cache}/"))) {
            Self::Cache
        } else {
            Self::Edit
        }
    }
}

#[cfg(test)]
mod tests {
    use super::PathClass::{self, *};

    #[test]
    fn only_whole_names_count() {
        for (path, class) in [
            ("/home/user/.ssh/authorized_keys", Credential),
            ("/workspace/node_modules/.npmrc", Credential),
            ("/workspace/.envoy/x.ssh", Edit),
            ("/home/user/.npm/_logs/1", Cache),
            ("/opt/own/file", Cache),
            ("/opt/owner", Edit),
        ] {
            assert_eq!(PathClass::of(path, &["/opt/own".into()]), class, "{path}");
        }
    }
}
