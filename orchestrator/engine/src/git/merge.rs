use std::sync::Arc;

use hotcell_api::{Code, Result, SandboxSpec};
use hotcell_guests::{HelperJob, Plan, Planner};
use hotcell_store::merge::Sides;
use hotcell_store::{Change, Digest, Node, diff};
use hotcell_tenant::{Tenant, WorkClass};

use super::{compose, output, without};

const SCRIPT: &str = concat!(include_str!("prelude.sh"), include_str!("merge.sh"));

/// What to write in a sandbox's `.git`. The objects must be there before anything names them.
#[derive(Default)]
pub struct GitChanges {
    pub objects: Vec<Change>,
    pub references: Vec<Change>,
    /// The commits conflict, and the merge is left for the sandbox's user to finish.
    pub is_unfinished: bool,
}

/// Merges the commit of the `.git` `theirs` into that of `ours`. `previous` is upstream's `.git` of
/// the last time. The caller pins the objects that are written.
pub async fn merge_upstream(
    planner: &Arc<Planner>,
    tenant: &Arc<Tenant>,
    plan: &Plan,
    previous: Digest,
    Sides { ours, theirs }: Sides<Digest>,
) -> Result<GitChanges> {
    let (base, _composed) = compose(tenant, Node::empty_digest(), move |store| {
        // Its index is not the sandbox's, which is never exported.
        let guest = without(store, (ours, None), |name, _| name == b"index")?;
        let previous = without(store, (previous, None), |name, _| name == b"objects")?;
        Ok(vec![("guest", guest), ("previous", previous), ("upstream", theirs)])
    })
    .await?;
    let job = HelperJob {
        spec: SandboxSpec { base: Some(base), ..SandboxSpec::default() },
        routing: Some(plan.routing.clone()),
        script: SCRIPT,
        arguments: Vec::new(),
        failure: Code::Conflict,
    };
    let (workspace, _written) = planner.run_helper(tenant, job).await?;
    let changes = tenant.compute(WorkClass::Long, move |Tenant { store, .. }| {
        let (before, after) =
            (output(store, base, "guest", true)?, output(store, workspace, "guest", true)?);
        Ok(diff(store, before.digest, after.digest)?)
    });
    let (mut objects, references): (Vec<_>, Vec<_>) =
        changes.await?.into_iter().partition(|it| it.path.as_bytes().starts_with(b"objects"));
    // Git takes a pack for whole once it sees the index.
    objects.sort_by_key(|it| it.path.name().ends_with(b".idx"));
    let is_unfinished = references.iter().any(|it| it.path.as_bytes() == b"MERGE_HEAD");
    Ok(GitChanges { objects, references, is_unfinished })
}
