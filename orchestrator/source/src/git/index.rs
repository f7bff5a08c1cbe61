//! The index of a clean `.git`.

use gix::ObjectId;
use hotcell_protocol::TreePath;

use super::repository::{self, GitContext};
use crate::draft::Budget;
use crate::error::Result;

const TREE_CACHE_BYTES: usize = 16 << 20;

/// Builds the index. It has no timestamps or inodes, so git compares file contents the first
/// time it looks.
pub(super) fn index_of(
    mut repository: gix::Repository,
    commit: ObjectId,
) -> Result<gix::index::State> {
    // Each tree is read twice, and most lie at the end of a chain of deltas.
    repository.object_cache_size(TREE_CACHE_BYTES);
    let (repository, tree) = (&repository, repository::tree_of(&repository, commit)?);
    check_limits(repository, tree, None, &Budget::default())?;
    // Apply the same checks on every host. Names that only Windows or macOS refuse are fine.
    let checks = gix::validate::path::component::Options {
        protect_windows: false,
        protect_hfs: false,
        protect_ntfs: false,
    };
    gix::index::State::from_tree(&tree, &repository.objects, checks).reading(repository, "a tree")
}

/// The commit may hold more paths than the working tree does, and the index lists them all.
fn check_limits(
    repository: &gix::Repository,
    id: ObjectId,
    parent: Option<&TreePath>,
    budget: &Budget,
) -> Result<()> {
    let tree = repository.find_tree(id).reading(repository, "a tree")?;
    let entries = tree.decode().reading(repository, "a tree")?.entries;
    for (siblings, entry) in entries.into_iter().enumerate() {
        let path = TreePath::child(parent, entry.filename)?;
        if entry.mode.is_tree() {
            check_limits(repository, entry.oid.to_owned(), Some(&path), budget)?;
        }
        budget.charge(&path, 0, siblings)?;
    }
    Ok(())
}

pub(super) fn encode_index(
    repository: &gix::Repository,
    state: gix::index::State,
) -> Result<Vec<u8>> {
    let extensions = gix::index::write::Extensions::None;
    let mut bytes = Vec::new();
    gix::index::File::from_state(state, "index")
        .write_to(&mut bytes, gix::index::write::Options { extensions, skip_hash: false })
        .reading(repository, "a tree")?;
    Ok(bytes)
}
