use std::collections::BTreeMap;
use std::iter::successors;
use std::sync::Arc;

use hotcell_api::{Code, Result, SandboxSpec};
use hotcell_guests::{HelperJob, Plan, Planner};
use hotcell_protocol::TreePath;
use hotcell_store::merge::Sides;
use hotcell_store::{Change, Digest, Item, Node, Store, TreeBuilder, diff};
use hotcell_tenant::{Tenant, WorkClass};

use super::{FileChanges, compose, file_changes, output, read_paths, without};

const SCRIPT: &str = concat!(include_str!("prelude.sh"), include_str!("merge.sh"));

/// What to write in a sandbox's `.git`. The objects must be there before anything names them.
#[derive(Default)]
pub struct GitChanges {
    pub objects: Vec<Change>,
    pub references: Vec<Change>,
    /// The commits conflict, and the merge is left for the sandbox's user to finish.
    pub is_unfinished: bool,
    pub conflicts: Vec<TreePath>,
    /// What upstream's new commits change, and what merging them changes in the sandbox's commit.
    committed: FileChanges,
    merged: FileChanges,
}

impl GitChanges {
    /// Takes upstream's earlier and newer files, and returns the base and the other side for a merge
    /// with the sandbox's files. Where upstream's files are as it has committed them, those two are the
    /// sandbox's commit before and after git's merge, which has followed renames and shared history.
    pub fn base_and_theirs(
        &self,
        store: &Store,
        earlier: Digest,
        newer: Digest,
    ) -> Result<[Digest; 2]> {
        let on_disk = file_changes(store, earlier, newer)?;
        let taken_in = self.committed.iter().map(|(path, [_, after])| (path, [*after; 2]));
        let mut edits = BTreeMap::from_iter(
            taken_in.chain(self.merged.iter().map(|(path, sides)| (path, *sides))),
        );
        edits.retain(|path, _| self.committed.get(path) == on_disk.get(path));
        let edit = |side: usize, start| {
            let (mut tree, mut batch) = (TreeBuilder::new(store, start), store.batch());
            for path in
                edits.iter().filter(|(_, sides)| sides[side].is_none()).map(|(path, _)| path)
            {
                tree.leaf(path)?.map(|_| tree.remove(path)).transpose()?;
            }
            for (path, item) in edits.iter().filter_map(|(path, sides)| Some((path, sides[side]?)))
            {
                let parents = Vec::from_iter(successors(path.parent(), TreePath::parent));
                parents.iter().rev().try_for_each(|parent| tree.ensure_directory(parent))?;
                tree.insert(path, item)?;
            }
            let tree = tree.finish(|node| batch.put_node(node))?;
            batch.commit().map(|_| tree)
        };
        Ok([edit(0, earlier)?, edit(1, newer)?])
    }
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
        Ok(vec![("guest", guest), ("previous", previous), ("upstream", Item::directory(theirs))])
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
    let read = move |Tenant { store, .. }: &Tenant| {
        let tree = |root, name: &str| output(store, root, name, true).map(|it| it.digest);
        let files = |name| {
            file_changes(
                store,
                tree(workspace, &format!("{name}-before"))?,
                tree(workspace, &format!("{name}-after"))?,
            )
        };
        let changes = diff(store, tree(base, "guest")?, tree(workspace, "guest")?)?;
        let (mut objects, references): (Vec<_>, Vec<_>) =
            changes.into_iter().partition(|it| it.path.as_bytes().starts_with(b"objects"));
        // Git takes a pack for whole once it sees the index.
        objects.sort_by_key(|it| it.path.name().ends_with(b".idx"));
        Ok(GitChanges {
            is_unfinished: references.iter().any(|it| it.path.as_bytes() == b"MERGE_HEAD"),
            objects,
            references,
            conflicts: read_paths(store, workspace, "conflicts")?,
            committed: files("upstream")?,
            merged: files("merge")?,
        })
    };
    tenant.compute(WorkClass::Long, read).await
}
