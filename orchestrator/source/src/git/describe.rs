//! Finds the commits that `git describe`, with or without `--tags`, needs.
//!
//! `git describe` counts the commits that a tag does not reach. So this walk goes back by date, as
//! git's does, until every open line of history is reachable from every tag that could be the
//! nearest. Cutting the history there changes no count.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use gix::ObjectId;
use gix::bstr::BString;

use super::repository::{self, GitContext};
use crate::error::Result;

/// How far back a tag is looked for.
pub(super) const MAX_COMMITS: usize = 5000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum TagKind {
    Lightweight,
    Annotated,
}

pub(super) struct Needed {
    pub commits: Vec<ObjectId>,
    /// The best kind among the tags that could be the nearest.
    pub reaches: Option<TagKind>,
    /// The walk met the end of a shallow clone, where more history could change the result.
    pub met_shallow_end: bool,
    /// The walk stopped at [`MAX_COMMITS`].
    pub gave_up: bool,
}

/// The tags of each tagged commit: their full names, and the tag object or commit that each names.
pub(super) type Tags = HashMap<ObjectId, Vec<(BString, ObjectId)>>;
/// One bit for each candidate: a tagged commit that could be the nearest.
type Marks = u128;

struct Visit {
    id: ObjectId,
    parents: Vec<ObjectId>,
    reached_from: Marks,
}

struct Walk<'a> {
    repository: &'a gix::Repository,
    visits: Vec<Visit>,
    positions: HashMap<ObjectId, usize>,
    /// The newest commit first; among equals, the one that was found first.
    queue: BinaryHeap<(i64, Reverse<usize>)>,
}

/// A point of the walk at which the history can be cut.
#[derive(Clone, Copy)]
struct Cut {
    visits: usize,
    candidates: usize,
}

pub(super) fn find_needed(
    repository: &gix::Repository,
    all_tags: &Tags,
    head: ObjectId,
) -> Result<Needed> {
    let best_kind = all_tags.keys().filter_map(|&commit| kind_at(all_tags, commit)).max();
    let ends = repository::shallow_commits(repository)?;

    let mut walk =
        Walk { repository, visits: vec![], positions: HashMap::new(), queue: BinaryHeap::new() };
    walk.discover(head, 0)?;
    let mut candidates = Vec::new();
    let (mut all, mut annotated): (Marks, Marks) = (0, 0);
    let mut cut = Cut { visits: 1, candidates: 0 };
    let (mut met_shallow_end, mut gave_up) = (false, false);
    while let Some((_, Reverse(position))) = best_kind.and_then(|_| walk.queue.pop()) {
        let visit = &mut walk.visits[position];
        // A tag is never the nearest if it is an ancestor of another whose kind is at least as
        // good.
        if let Some(kind) = kind_at(all_tags, visit.id)
            && visit.reached_from & (if kind == TagKind::Annotated { annotated } else { all }) == 0
            && let Some(mark) = Marks::checked_shl(1, all.count_ones())
        {
            candidates.push(visit.id);
            visit.reached_from |= mark;
            all |= mark;
            annotated |= if kind == TagKind::Annotated { mark } else { 0 };
        }
        let (id, marks, parents) = (visit.id, visit.reached_from, visit.parents.clone());
        let mut open = walk.queue.iter().map(|(_, Reverse(other))| &walk.visits[*other]);
        let can_cut = marks == all && open.all(|other| other.reached_from == all);
        if can_cut && candidates.len() > cut.candidates {
            cut = Cut { visits: walk.visits.len(), candidates: candidates.len() };
            if annotated != 0 || best_kind == Some(TagKind::Lightweight) {
                break;
            }
        }
        if walk.visits.len() > MAX_COMMITS {
            gave_up = true;
            break;
        }
        if ends.contains(&id) {
            met_shallow_end = true;
        } else {
            parents.into_iter().try_for_each(|parent| walk.discover(parent, marks))?;
        }
        // With unrelated roots or misleading dates, the walk may reach the end of history without
        // finding a cut.
        if walk.queue.is_empty() && candidates.len() > cut.candidates {
            cut = Cut { visits: walk.visits.len(), candidates: candidates.len() };
        }
    }

    let (kept, candidates) = (&walk.visits[..cut.visits], &candidates[..cut.candidates]);
    Ok(Needed {
        commits: kept.iter().map(|visit| visit.id).collect(),
        reaches: candidates.iter().filter_map(|&id| kind_at(all_tags, id)).max(),
        met_shallow_end,
        gave_up,
    })
}

impl Walk<'_> {
    fn discover(&mut self, id: ObjectId, marks: Marks) -> Result<()> {
        if let Some(&position) = self.positions.get(&id) {
            self.visits[position].reached_from |= marks;
            return Ok(());
        }
        let commit = self.repository.find_commit(id).reading(self.repository, "a commit")?;
        let parents = commit.parent_ids().map(gix::Id::detach).collect();
        let position = self.visits.len();
        self.queue.push((commit.time().map_or(0, |time| time.seconds), Reverse(position)));
        self.positions.insert(id, position);
        self.visits.push(Visit { id, parents, reached_from: marks });
        Ok(())
    }
}

fn kind_at(tags: &Tags, commit: ObjectId) -> Option<TagKind> {
    let annotated = tags.get(&commit)?.iter().any(|(_, target)| *target != commit);
    Some(if annotated { TagKind::Annotated } else { TagKind::Lightweight })
}

/// Broken tags are passed over, as git does.
pub(super) fn tags_by_commit(repository: &gix::Repository) -> Result<Tags> {
    let references = repository.references().reading(repository, "the tags")?;
    let mut tags = Tags::new();
    for mut reference in references.tags().reading(repository, "the tags")?.flatten() {
        let name = reference.name().as_bstr().to_owned();
        if let Some(target) = reference.try_id()
            && let Ok(peeled) = reference.peel_to_id()
        {
            tags.entry(peeled.detach()).or_default().push((name, target.detach()));
        }
    }
    Ok(tags)
}
