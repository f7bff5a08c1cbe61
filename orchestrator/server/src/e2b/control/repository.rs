//! What a sandbox's metadata says about its repository and its profile.

use std::collections::BTreeMap;

use hotcell_api::{Code, Error, GitImport, SandboxSpec, SecretValue};
use hotcell_engine::fetch_repository;
use hotcell_store::Digest;
use hotcell_tenant::Caller;

use super::isolation;
use crate::App;

const REPOSITORY: &str = "hotcell.repository";
const REVISION: &str = "hotcell.revision";
const TOKEN: &str = "hotcell.token";
const USERNAME: &str = "hotcell.username";
const GIT_DIR: &str = "hotcell.git_dir";
const PROFILE: &str = "hotcell.profile";

/// Returns those parts of a spec. The token is taken out of `metadata`, since the rest is stored.
pub async fn spec_of(
    app: &App,
    caller: &Caller,
    metadata: &mut BTreeMap<String, String>,
) -> Result<SandboxSpec, Error> {
    let token =
        metadata.remove(TOKEN).map(|value| SecretValue { value: Some(value), value_base64: None });
    let invalid =
        |name: &str, advice: &str| Code::InvalidRequest.because(format!("{name} takes {advice}"));
    let (trust, profile) = match metadata.get(PROFILE) {
        Some(name) => {
            let profile = serde_json::from_value(name.as_str().into());
            (
                caller.trust,
                profile.map_err(|_| invalid(PROFILE, "microvm, gvisor, container or auto"))?,
            )
        }
        None => isolation(app, caller),
    };
    let git_dir = metadata
        .get(GIT_DIR)
        .map(|digest| digest.parse().map_err(|_| invalid(GIT_DIR, "a digest")));
    let spec =
        SandboxSpec { trust, profile, git_dir: git_dir.transpose()?, ..SandboxSpec::default() };
    match metadata.get(REPOSITORY) {
        None => Ok(spec),
        Some(url) if url.contains("://") => {
            let (revision, username) =
                (metadata.get(REVISION).cloned(), metadata.get(USERNAME).cloned());
            let request = GitImport {
                url: url.clone(),
                revision,
                token,
                username,
                with_git: true,
                depth: None,
                trust,
                profile,
            };
            let fetched =
                fetch_repository(&app.engine.guests.planner, &caller.tenant, request).await?;
            Ok(SandboxSpec {
                base: Some(fetched.base),
                git_dir: fetched.git_dir,
                origin: fetched.origin,
                ..spec
            })
        }
        Some(name) => Ok(SandboxSpec { base: Some(tree_of(app, caller, name).await?), ..spec }),
    }
}

/// Resolves a digest, a task's id or a sandbox's id to a tree: the task's result, or the sandbox's
/// last diff.
async fn tree_of(app: &App, caller: &Caller, name: &str) -> Result<Digest, Error> {
    let result = match name.parse() {
        Ok(digest) => return Ok(digest),
        Err(_) if name.starts_with('s') => {
            app.engine.sandboxes.sandbox(&caller.tenant, name).await.map(|sandbox| sandbox.result)
        }
        Err(_) => {
            app.engine.tasks.task(&caller.tenant, name).await.map(|task| task.record().result)
        }
    };
    result.ok().flatten().ok_or_else(|| {
        Code::InvalidRequest.because(format!(
            "{REPOSITORY} takes a git URL, the digest that `hotcell upload` prints, or the id of a \
             task or a sandbox that has a diff"
        ))
    })
}
