//! Validates a list of changes, which must not contradict itself.

use std::ops::Deref;

use hotcell_protocol::TreePath;

use crate::{Change, Error, Item, Result};

/// The changes in depth-first order, so each path is followed by everything below it.
pub(super) struct ChangeList(Vec<Change>);

impl ChangeList {
    pub fn new(mut changes: Vec<Change>) -> Result<Self> {
        changes.sort_by(|a, b| a.path.names().cmp(b.path.names()));
        let mut ancestors: Vec<&Change> = Vec::new();
        for change in &changes {
            while ancestors.pop_if(|above| !is_within(&change.path, &above.path)).is_some() {}
            if let Some(problem) = contradiction(change, ancestors.last().copied()) {
                return Err(Error::Invalid(format!(
                    "the changes are malformed: \"{}\" {problem}; nothing was changed, so fetch \
                     them again",
                    change.path
                )));
            }
            for item in change.before.iter().chain(&change.after) {
                item.check_size(change.path.as_bytes())?;
            }
            ancestors.push(change);
        }
        Ok(Self(changes))
    }

    pub fn contains(&self, path: &TreePath) -> bool {
        self.0.binary_search_by(|change| change.path.names().cmp(path.names())).is_ok()
    }
}

impl Deref for ChangeList {
    type Target = [Change];

    fn deref(&self) -> &[Change] {
        &self.0
    }
}

pub(super) fn is_directory(side: Option<Item>) -> bool {
    side.is_some_and(|item| item.is_directory())
}

/// Whether `path` is `ancestor` or lies below it.
pub(super) fn is_within(path: &TreePath, ancestor: &TreePath) -> bool {
    let rest = path.as_bytes().strip_prefix(ancestor.as_bytes());
    matches!(rest, Some([] | [b'/', ..]))
}

fn contradiction(change: &Change, above: Option<&Change>) -> Option<&'static str> {
    if change.before == change.after || (is_directory(change.before) && is_directory(change.after))
    {
        return Some("is listed but does not change");
    }
    let above = above?;
    if above.path == change.path {
        return Some("is listed twice");
    }
    [(change.before, above.before), (change.after, above.after)]
        .into_iter()
        .any(|(side, parent)| side.is_some() && !is_directory(parent))
        .then_some("lies below something that is no directory")
}
