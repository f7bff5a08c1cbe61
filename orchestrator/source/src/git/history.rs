//! Cuts a commit's history into packs that stay the same as the history grows, so that an upload
//! costs only what is new.
//!
//! The cuts lie on the line of first parents, and the commits' ids choose them, as in a skip list.
//! The newest few commits have a pack each, those before them one for about 16 commits, and the rest
//! one for about 256. Each pack has what its commits add to the files of the commit below it. A last
//! pack has the oldest commit with all its files.

use std::cell::{Cell, OnceCell};
use std::collections::{BTreeSet, HashSet};
use std::os::unix::ffi::OsStrExt;

use gix::ObjectId;
use hotcell_store::Digest;

use super::options::Depth;
use super::pack_cache::{Pack, PackCache, Span};
use super::packer::{Contents, Packer, lines};
use super::repository::{self, GitContext};
use super::small_pack;
use crate::error::{Error, Result, show};

/// By default the history has at least this many commits, unless their changes pass the size.
pub(super) const USUAL_COMMITS: usize = 500;
pub(super) const USUAL_MIB: u64 = 256;
const TOP_LEVEL: u32 = 2;

pub(super) struct History {
    pub packs: Vec<Pack>,
    pub commits: HashSet<ObjectId>,
    /// Those of `commits` that lack a parent.
    pub shallow: BTreeSet<ObjectId>,
    /// The default depth was cut short, at this many commits, because of the size.
    pub too_large_after: Option<usize>,
}

pub(super) struct Cutter<'a> {
    repository: &'a gix::Repository,
    cache: &'a PackCache,
    /// The commits whose parents the repository lacks.
    ends: BTreeSet<ObjectId>,
    /// Git does not check the objects that it copies into a pack, so repositories share none.
    key_prefix: Vec<u8>,
    packer: OnceCell<Packer<'a>>,
    has_written: Cell<bool>,
}

impl<'a> Cutter<'a> {
    pub fn new(repository: &'a gix::Repository, cache: &'a PackCache) -> Result<Self> {
        let ends = repository::shallow_commits(repository)?;
        let path = repository.common_dir().canonicalize().unwrap_or_default();
        let key_prefix = [path.as_os_str().as_bytes(), lines("\0", &ends).as_bytes()].concat();
        Ok(Self {
            repository,
            cache,
            ends,
            key_prefix,
            packer: OnceCell::new(),
            has_written: false.into(),
        })
    }

    /// The default depth also reaches all of `needed`.
    pub fn cut(&self, head: ObjectId, depth: Depth, needed: &[ObjectId]) -> Result<History> {
        let (mut packs, mut commits) = (Vec::new(), HashSet::new());
        let (mut tip, mut length, mut level, mut too_large_after) = (head, 1, 0, None);
        let (exact, mut cuts) = (matches!(depth, Depth::Commits(_)), HashSet::from([head]));
        loop {
            level = level.max(level_of(tip));
            let has_needed = || needed.iter().all(|id| *id == tip || commits.contains(id));
            let room = match depth {
                Depth::Commits(most) => most.get() - length,
                Depth::Usual if level == TOP_LEVEL && length >= USUAL_COMMITS && has_needed() => 0,
                Depth::Usual | Depth::Full => usize::MAX,
            };
            let Some((pack, base)) = self.segment(tip, level, room, exact)? else { break };
            if !cuts.insert(base) {
                return Err(self.cycle_at(base));
            }
            let bytes = packs.iter().chain([&pack]).map(Pack::bytes).sum::<u64>();
            if depth == Depth::Usual && bytes > USUAL_MIB << 20 {
                too_large_after = Some(length);
                break;
            }
            (tip, length) = (base, length + pack.span.line.len());
            commits.extend(&pack.span.commits);
            packs.push(pack);
        }
        let key = self.key(&format!("files of {tip}"));
        packs.push(self.cache.get(key).map_or_else(|| self.write(key, vec![tip], vec![]), Ok)?);
        commits.insert(tip);
        let edges = packs.iter().flat_map(|pack| pack.span.edges.as_chunks().0);
        let shallow = edges.filter(|[_, parent]| !commits.contains(parent)).map(|[id, _]| *id);
        Ok(History { shallow: shallow.collect(), packs, commits, too_large_after })
    }

    pub fn pack_objects(&self, ids: &BTreeSet<ObjectId>) -> Result<Pack> {
        let key = self.key(&lines("object ", ids));
        let write = |target: &_| self.packer()?.pack(&Contents::Objects(ids), target);
        self.cache.get(key).map_or_else(|| self.cache.insert(key, Span::default(), write), Ok)
    }

    /// Returns the pack from `tip` down to the next commit of this `level`, and that commit. It
    /// goes down by at most `room` commits.
    fn segment(
        &self,
        tip: ObjectId,
        level: u32,
        room: usize,
        exact: bool,
    ) -> Result<Option<(Pack, ObjectId)>> {
        let with_base = |pack: Pack| pack.span.line.last().copied().map(|base| (pack, base));
        let mut key = self.key(&format!("{tip} to level {level}, {exact}"));
        if let Some(pack) = self.cache.get(key).filter(|pack| pack.span.line.len() <= room) {
            return Ok(with_base(pack));
        }
        let (mut commits, mut line, mut has_merge) = (Vec::new(), Vec::new(), false);
        let mut seen = HashSet::from([tip]);
        while line.last().is_none_or(|&last| level_of(last) < level) {
            if line.len() == room {
                key = self.key(&format!("{tip} down by {room}"));
                break;
            }
            let commit = line.last().copied().unwrap_or(tip);
            let parents = self.parents(commit)?;
            let Some(&first) = parents.first().filter(|_| !self.ends.contains(&commit)) else {
                break;
            };
            if !seen.insert(first) {
                return Err(self.cycle_at(first));
            }
            commits.push(commit);
            line.push(first);
            has_merge |= parents.len() > 1;
        }
        let Some(&base) = line.last() else { return Ok(None) };
        let write = || {
            let all =
                if has_merge { self.packer()?.commits_between(base, tip, exact)? } else { commits };
            self.write(key, all, line)
        };
        self.cache.get(key).map_or_else(write, Ok).map(with_base)
    }

    fn write(&self, key: Digest, commits: Vec<ObjectId>, line: Vec<ObjectId>) -> Result<Pack> {
        let (inside, mut edges) = (HashSet::<&ObjectId>::from_iter(&commits), Vec::new());
        for &commit in &commits {
            let outside = self.parents(commit)?.into_iter().filter(|it| !inside.contains(it));
            edges.extend(outside.flat_map(|parent| [commit, parent]));
        }
        let without = line.last().map(|&base| repository::tree_of(self.repository, base));
        let without = without.transpose()?;
        let write = |target: &_| {
            self.has_written.set(true);
            let alone = <[_; 1]>::try_from(&commits[..]).ok().map(|[commit]| commit).zip(without);
            let contents = Contents::Commits { commits: &commits, without };
            alone
                .and_then(|alone| small_pack::write(self.repository, alone, target))
                .map_or_else(|| self.packer()?.pack(&contents, target), Ok)
        };
        self.cache.insert(key, Span { commits: commits.clone(), edges, line }, write)
    }

    fn parents(&self, commit: ObjectId) -> Result<Vec<ObjectId>> {
        let commit = self.repository.find_commit(commit).reading(self.repository, "a commit")?;
        Ok(commit.parent_ids().map(gix::Id::detach).collect())
    }

    /// Only forged objects can have one.
    fn cycle_at(&self, commit: ObjectId) -> Error {
        Error::Git(format!(
            "the commit {commit} in \"{}\" is its own ancestor; check the repository with `git fsck`",
            show(self.repository.git_dir())
        ))
    }

    fn key(&self, contents: &str) -> Digest {
        Digest::of_blob(&[&self.key_prefix[..], b"\0\0", contents.as_bytes()].concat())
    }

    fn packer(&self) -> Result<&Packer<'a>> {
        if let Some(packer) = self.packer.get() {
            return Ok(packer);
        }
        let packer = Packer::new(self.repository, &self.ends, &self.cache.dir)?;
        Ok(self.packer.get_or_init(|| packer))
    }
}

impl Drop for Cutter<'_> {
    /// Only a run that has added to the cache trims it, and by now it has marked what it uses.
    fn drop(&mut self) {
        if self.has_written.get() {
            self.cache.trim();
        }
    }
}

/// One commit in 16 has at least level 1, and one in 256 the top level.
fn level_of(commit: ObjectId) -> u32 {
    commit.first_byte().leading_zeros() / 4
}
