//! Brings a newer tree and its commits into a running sandbox. Both merges are made outside it, and
//! only their outcome is written there, so its processes run on and it needs no git.

use std::collections::BTreeSet;
use std::sync::Arc;

use hotcell_api::{Code, JsonPath, MAX_NOTES, Result, Sandbox, SyncRequest, Synced};
use hotcell_guests::{Plan, synced_paths};
use hotcell_protocol::TreePath;
use hotcell_store::merge::{Sides, merge_trees};
use hotcell_store::{Digest, diff};
use hotcell_tenant::{Tenant, WorkClass};
use serde::{Deserialize, Serialize};

use super::Sandboxes;
use super::files::Files;
use super::live::LiveSandbox;
use super::push::push;
use crate::git::merge_upstream;

const LISTED_CONFLICTS: usize = 20;

/// The tree that a sandbox's diffs count from, and the `.git` that came with it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Upstream {
    pub base: Digest,
    pub git_dir: Option<Digest>,
}

impl Upstream {
    pub fn of_plan(plan: &Plan) -> Self {
        Self { base: plan.base, git_dir: plan.git_dir }
    }

    pub fn put_in(self, record: &mut Sandbox) {
        (record.base, record.git_dir) = (self.base, self.git_dir);
    }

    pub fn trees(self) -> Vec<Digest> {
        [self.base].into_iter().chain(self.git_dir).collect()
    }
}

impl Sandboxes {
    pub async fn sync_sandbox(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        id: &str,
        request: SyncRequest,
    ) -> Result<Synced> {
        let live = self.live_sandbox(tenant, id).await?;
        let refusal = if live.plan.read_only {
            "its workspace is read-only"
        } else if !live.plan.agent_is_current {
            "an earlier release has started it"
        } else if request.git_dir.is_some() && live.plan.git_dir.is_none() {
            "it has no .git for the commits"
        } else {
            tenant.require_open()?;
            return tenant.run_detached(live.sync(request)).await;
        };
        Err(Code::Conflict
            .because(format!("the sandbox cannot be synced, as {refusal}; make a new one")))
    }
}

impl LiveSandbox {
    pub(super) fn upstream(&self) -> Upstream {
        let record = self.record.borrow();
        Upstream { base: record.base, git_dir: record.git_dir }
    }

    pub(super) async fn count_from(&self, upstream: Upstream) -> Result<Sandbox> {
        let edited = self.edit(|record, _| {
            upstream.put_in(record);
            Ok(())
        });
        edited.await
    }

    async fn sync(self: Arc<Self>, request: SyncRequest) -> Result<Synced> {
        let (tenant, original) = (&self.tenant, self.plan.base);
        // The newer tree is checked and routed as a new sandbox's would be.
        let job = hotcell_sync::lock(&self.job).clone();
        let newer = Plan { base: request.base, git_dir: request.git_dir, ..job.plan };
        let _inputs = newer.pin_inputs(tenant).await?;
        self.service.planner.require_fit(tenant, &newer, job.has_had_root).await?;
        tenant.objects().publish_trees(tenant, newer.trees()).await?;

        let files = Files::of_workspace(&self, self.wake().await?.into());
        let (_alone, _writes) = (self.workspace.write().await, tenant.pin_new_objects());
        let (guest, old) = (self.guest()?, self.upstream());
        let _old = tenant.fetch_and_pin(&old.trees(), &[]).await?;
        let seen = guest.export(old.base).await?;
        let git = match (request.git_dir, old.git_dir.zip(seen.git)) {
            (Some(theirs), Some((previous, ours))) => {
                let (planner, sides) = (&self.service.planner, Sides { ours, theirs });
                Some(merge_upstream(planner, tenant, &self.plan, previous, sides).await?)
            }
            _ => None,
        };
        let (has_commits, git, ours) = (git.is_some(), git.unwrap_or_default(), seen.tree);
        let (git, changes, conflicts) = tenant
            .compute(WorkClass::Long, move |Tenant { store, .. }| {
                synced_paths(store, original, request.base)?;
                let [base, theirs] = git.base_and_theirs(store, old.base, request.base)?;
                let labels = Sides { ours: "sandbox", theirs: "upstream" };
                let (merged, conflicts) = merge_trees(store, base, Sides { ours, theirs }, labels)?;
                let conflicts =
                    BTreeSet::from_iter(conflicts.into_iter().chain(git.conflicts.clone()));
                Ok((git, diff(store, ours, merged)?, Vec::from_iter(conflicts)))
            })
            .await?;
        if (git.is_unfinished || !conflicts.is_empty()) && !request.markers {
            return Err(conflict_error(&conflicts));
        }
        // The merge knows a withheld file only as it was, and would overwrite what it holds now.
        let is_changed =
            |file: &JsonPath| changes.iter().any(|it| JsonPath::from(&it.path) == *file);
        if let Some(file) = seen.notes.withheld.iter().find(|file| is_changed(&file.path)) {
            return Err(Code::Conflict.because(format!(
                "upstream has changed \"{}\", which holds a secret in the sandbox; move it away, and sync again",
                file.path
            )));
        }

        if has_commits {
            // Their merge has taken a guest's start, during which a command may have gone on.
            let (now, paths) = (
                guest.export(old.base).await?,
                Vec::from_iter(changes.iter().map(|it| it.path.clone())),
            );
            let is_as_seen = tenant.compute(WorkClass::Long, move |Tenant { store, .. }| {
                let mut moved = diff(store, seen.tree, now.tree)?.into_iter().map(|it| it.path);
                let paths = BTreeSet::from_iter(paths);
                Ok(seen.git == now.git && !moved.any(|path| paths.contains(&path)))
            });
            if !is_as_seen.await? {
                return Err(Code::Conflict.because(
                    "a command in the sandbox has just committed, or changed a file that upstream has changed; sync again",
                ));
            }
        }
        let pushed = async {
            push(tenant, &files, ".git/", &git.objects).await?;
            push(tenant, &files, "", &changes).await?;
            push(tenant, &files, ".git/", &git.references).await
        };
        pushed.await.map_err(|error| {
            error.code.because(format!(
                "the sync has stopped halfway, and syncing again finishes it: {error}"
            ))
        })?;
        let upstream = Upstream { base: request.base, git_dir: request.git_dir.or(old.git_dir) };
        let unfinished = "the commits conflict, so git's merge is unfinished; resolve it in the sandbox, and commit";
        Ok(Synced {
            sandbox: self.count_from(upstream).await?,
            conflicts: conflicts.iter().take(MAX_NOTES).map(JsonPath::from).collect(),
            notices: Vec::from_iter(git.is_unfinished.then(|| unfinished.into())),
        })
    }
}

fn conflict_error(conflicts: &[TreePath]) -> hotcell_api::Error {
    let listed =
        Vec::from_iter(conflicts.iter().take(LISTED_CONFLICTS).map(|path| format!("\"{path}\"")));
    let more = if conflicts.len() > listed.len() { " and more" } else { "" };
    Code::Conflict.because(format!(
        "the sandbox and upstream conflict in {}{more}, so nothing is changed; with --markers the sync goes on, and marks the lines to resolve",
        listed.join(", ")
    ))
}
