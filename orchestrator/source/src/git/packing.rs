//! Packs a commit's history and its tags.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZero;
use std::path::PathBuf;

use gix::ObjectId;
use gix::bstr::BString;

use super::describe::{self, MAX_COMMITS};
use super::history::{Cutter, History, USUAL_MIB};
use super::options::Depth;
use super::pack_cache::PackCache;
use super::repository::GitContext;
use crate::error::{Error, Result};
use crate::notices::Notices;

/// The tags of the history: their full names, and the tag object or commit that each names.
pub(super) type Tags = BTreeMap<BString, ObjectId>;

pub(super) struct Packed {
    pub cache: PackCache,
    pub history: History,
    pub tags: Tags,
    pub notices: Notices,
}

/// `cache_dir` is where packs are kept for later runs.
pub(super) fn pack(
    repository: &gix::Repository,
    commit: ObjectId,
    depth: Depth,
    cache_dir: Option<PathBuf>,
) -> Result<Packed> {
    let cache = PackCache::open(cache_dir)?;
    let (cutter, mut notices) = (Cutter::new(repository, &cache)?, Notices::default());
    let all_tags = describe::tags_by_commit(repository)?;
    let mut needed = Vec::new();
    if depth == Depth::Usual {
        let found = describe::find_needed(repository, &all_tags, commit)?;
        if found.gave_up {
            notices.push(format!(
                "`git describe` may fail in the sandbox: the nearest annotated tag, if there \
                     is one, is more than {MAX_COMMITS} commits back; --depth full brings it"
            ));
        }
        needed = found.commits;
    }
    let mut history = match cutter.cut(commit, depth, &needed) {
        Err(Error::Git(_)) if depth == Depth::Usual && is_partial_clone(repository) => {
            let alone = cutter.cut(commit, Depth::Commits(NonZero::<usize>::MIN), &[])?;
            let text = "git in the sandbox has only the last commit, because the repository \
                    is a partial clone that lacks files of earlier ones";
            notices.push(text.into());
            alone
        }
        history => history?,
    };
    if let Some(commits) = history.too_large_after {
        notices.push(format!(
            "git in the sandbox has only the last {commits} commits, because more would take \
                 over {USUAL_MIB} MiB; --depth brings more"
        ));
    }
    let tags = all_tags.into_iter().filter(|(commit, _)| history.commits.contains(commit));
    let tags: Tags = tags.flat_map(|(_, tags)| tags).collect();
    let mut annotated = BTreeSet::new();
    for mut id in tags.values().copied() {
        // A tag may name another tag.
        while !history.commits.contains(&id) && annotated.insert(id) {
            let target = repository.find_tag(id).and_then(|tag| tag.target_id());
            id = target.reading(repository, "a tag")?.detach();
        }
    }
    if !annotated.is_empty() {
        history.packs.push(cutter.pack_objects(&annotated)?);
    }
    drop(cutter);
    Ok(Packed { cache, history, tags, notices })
}

fn is_partial_clone(repository: &gix::Repository) -> bool {
    let packs = std::fs::read_dir(repository.common_dir().join("objects/pack"));
    let mut packs = packs.into_iter().flatten().flatten();
    packs.any(|file| file.path().extension().is_some_and(|it| it == "promisor"))
}
