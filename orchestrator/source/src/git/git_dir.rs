//! Makes the contents of a clean `.git`. No file is copied from the source repository: all is
//! written anew from one commit and its history.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZero;
use std::path::PathBuf;

use gix::ObjectId;
use gix::bstr::BString;
use hotcell_protocol::TreePath;
use hotcell_store::{Digest, Item, Kind};

use super::describe::{self, MAX_COMMITS};
use super::history::{Cutter, History, USUAL_MIB};
use super::options::{Depth, GitOptions};
use super::pack_cache::PackCache;
use super::packer::lines;
use super::repository::{self, GitContext, Location};
use super::working_tree::WorkingTree;
use crate::Options;
use crate::draft::{Budget, Draft, Listing};
use crate::error::{Error, Result, show};
use crate::notices::Notices;
use crate::objects::Objects;

/// How many digits of a commit id git prints in a small repository.
const DEFAULT_ABBREVIATION: u32 = 7;

pub(crate) struct GitDir<'a> {
    pub(super) repository: &'a gix::Repository,
    pub(super) commit: ObjectId,
    /// A full reference name. Without one, `HEAD` is detached.
    pub(super) branch: Option<BString>,
    pub(super) options: &'a GitOptions,
    /// Where packs are kept for later runs.
    pub(super) cache_dir: Option<PathBuf>,
}

/// The tags of the history: their full names, and the tag object or commit that each names.
type Tags = BTreeMap<BString, ObjectId>;

impl<'a> GitDir<'a> {
    /// The copy's `HEAD` is on a branch if `revision` is a local branch, or is `HEAD` while that is
    /// on one. Returns `None` if `options` ask for no `.git`.
    pub fn of_revision(
        location: &'a Location,
        revision: &str,
        options: &'a Options,
    ) -> Result<Option<Self>> {
        let Some(git) = &options.git else { return Ok(None) };
        let top = location.top.as_deref().unwrap_or(location.repository.git_dir());
        let (cache_dir, options) = (options.cache_outside(top, "git-packs"), git);
        if !location.subdirectory.as_os_str().is_empty() {
            let subdirectory = show(&location.subdirectory);
            return Err(Error::no_git_dir(&format!("\"{subdirectory}\" is a subdirectory")));
        }
        let repository = &location.repository;
        let name = if matches!(revision, "HEAD" | "@") {
            if repository.head().is_ok_and(|head| head.is_unborn()) {
                return Err(Error::Invalid(
                    "--with-git needs a commit, and this branch has none yet; \
                     commit first, or leave out --with-git"
                        .into(),
                ));
            }
            repository.head_name().ok().flatten()
        } else {
            repository.find_reference(revision).ok().map(|found| found.name().to_owned())
        };
        let branch = name.map(BString::from).filter(|name| name.starts_with(b"refs/heads/"));
        let commit = repository::resolve(repository, revision)?;
        Ok(Some(Self { repository, commit, branch, options, cache_dir }))
    }

    /// Adds the `.git` to `objects` and returns its digest. Without a `working_tree`, the guest's
    /// files are exactly as committed.
    pub fn add_to(
        self,
        working_tree: Option<WorkingTree>,
        objects: &mut Objects,
        notices: &mut Notices,
    ) -> Result<Digest> {
        let tree = repository::tree_of(self.repository, self.commit)?;
        self.check_limits(tree, None, &Budget::default())?;
        let cache = PackCache::open(self.cache_dir.as_deref(), objects)?;
        let (history, tags) = self.history(&cache, notices)?;
        let (budget, path) = (Budget::default(), TreePath::new("the history for --with-git")?);
        history.packs.iter().try_for_each(|pack| budget.charge(&path, pack.bytes(), 0))?;
        let packs = cache.list(&history.packs, objects);
        let mut index = self.index(tree)?;
        let additions =
            working_tree.map(|it| it.additions(self.repository, &mut index, objects, notices));
        let additions = additions.transpose()?.unwrap_or_default();

        let mut file = |bytes: Vec<u8>| Draft::Leaf(objects.add_bytes(Kind::File, bytes));
        let mut top = listing([
            ("HEAD", file(self.head())),
            ("config", file((self.config() + &additions.config).into_bytes())),
            ("index", file(self.encode_index(index)?)),
            ("objects", Draft::Directory(listing([("pack", Draft::Directory(packs))]))),
            ("packed-refs", file(self.packed_refs(&tags))),
            ("refs", Draft::Directory(Listing::new())),
        ]);
        if !history.shallow.is_empty() {
            top.insert(b"shallow".to_vec(), file(lines("", &history.shallow).into_bytes()));
        }
        for (path, item) in additions.files {
            insert(&mut top, &path, item);
        }
        objects.add_tree(top, &mut |_, item| Ok(item))
    }

    fn history(&self, cache: &PackCache, notices: &mut Notices) -> Result<(History, Tags)> {
        let (cutter, depth) = (Cutter::new(self.repository, cache)?, self.options.depth);
        let all_tags = describe::tags_by_commit(self.repository)?;
        let mut needed = Vec::new();
        if depth == Depth::Usual {
            let found = describe::find_needed(self.repository, &all_tags, self.commit)?;
            if found.gave_up {
                notices.push(format!(
                    "`git describe` may fail in the sandbox: the nearest annotated tag, if there \
                     is one, is more than {MAX_COMMITS} commits back; --depth full brings it"
                ));
            }
            needed = found.commits;
        }
        let mut history = match cutter.cut(self.commit, depth, &needed) {
            Err(Error::Git(_)) if depth == Depth::Usual && is_partial_clone(self.repository) => {
                let alone = cutter.cut(self.commit, Depth::Commits(NonZero::<usize>::MIN), &[])?;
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
                let target = self.repository.find_tag(id).and_then(|tag| tag.target_id());
                id = target.reading(self.repository, "a tag")?.detach();
            }
        }
        if !annotated.is_empty() {
            history.packs.push(cutter.pack_objects(&annotated)?);
        }
        Ok((history, tags))
    }

    /// The commit may hold more paths than the working tree does, and the index lists them all.
    fn check_limits(&self, id: ObjectId, parent: Option<&TreePath>, budget: &Budget) -> Result<()> {
        let repository = self.repository;
        let tree = repository.find_tree(id).reading(repository, "a tree")?;
        let entries = tree.decode().reading(repository, "a tree")?.entries;
        for (siblings, entry) in entries.into_iter().enumerate() {
            let path = TreePath::child(parent, entry.filename)?;
            if entry.mode.is_tree() {
                self.check_limits(entry.oid.to_owned(), Some(&path), budget)?;
            }
            budget.charge(&path, 0, siblings)?;
        }
        Ok(())
    }

    fn head(&self) -> Vec<u8> {
        match &self.branch {
            Some(branch) => [b"ref: ", branch.as_slice(), b"\n"].concat(),
            None => format!("{}\n", self.commit).into_bytes(),
        }
    }

    fn packed_refs(&self, tags: &Tags) -> Vec<u8> {
        let references = self.branch.iter().map(|name| (name, &self.commit)).chain(tags);
        references
            .flat_map(|(name, id)| [format!("{id} ").as_bytes(), name, b"\n"].concat())
            .collect()
    }

    fn config(&self) -> String {
        let is_sha256 = self.commit.kind() == gix::hash::Kind::Sha256;
        let mut config = format!(
            "[core]\n\trepositoryFormatVersion = {}\n\tfileMode = true\n\tbare = false\n",
            u8::from(is_sha256)
        );
        // Git prints one digit for each factor of 4 in the packed objects, and the copy has fewer.
        let packed = self.repository.objects.packed_object_count().unwrap_or(0);
        let digits = (u64::BITS - packed.leading_zeros()).div_ceil(2);
        if digits > DEFAULT_ABBREVIATION {
            config += &format!("\tabbrev = {digits}\n");
        }
        if is_sha256 {
            config += "[extensions]\n\tobjectFormat = sha256\n";
        }
        // Otherwise the first commit could make git repack the whole history.
        config += "[gc]\n\tautoPackLimit = 0\n";
        config + &self.options.author.as_ref().map(|author| author.config()).unwrap_or_default()
    }

    /// Builds the index. It has no timestamps or inodes, so git compares file contents the first
    /// time it looks.
    fn index(&self, tree: ObjectId) -> Result<gix::index::State> {
        let repository = self.repository;
        // Apply the same checks on every host. Names that only Windows or macOS refuse are fine.
        let checks = gix::validate::path::component::Options {
            protect_windows: false,
            protect_hfs: false,
            protect_ntfs: false,
        };
        gix::index::State::from_tree(&tree, &repository.objects, checks)
            .reading(repository, "a tree")
    }

    fn encode_index(&self, state: gix::index::State) -> Result<Vec<u8>> {
        let repository = self.repository;
        let extensions = gix::index::write::Extensions::None;
        let mut bytes = Vec::new();
        gix::index::File::from_state(state, "index")
            .write_to(&mut bytes, gix::index::write::Options { extensions, skip_hash: false })
            .reading(repository, "a tree")?;
        Ok(bytes)
    }
}

fn is_partial_clone(repository: &gix::Repository) -> bool {
    let packs = std::fs::read_dir(repository.common_dir().join("objects/pack"));
    let mut packs = packs.into_iter().flatten().flatten();
    packs.any(|file| file.path().extension().is_some_and(|it| it == "promisor"))
}

fn insert(listing: &mut Listing<Item>, path: &str, item: Item) {
    let Some((name, rest)) = path.split_once('/') else {
        return drop(listing.insert(path.into(), Draft::Leaf(item)));
    };
    let entry = listing.entry(name.into()).or_insert_with(|| Draft::Directory(Listing::new()));
    if let Draft::Directory(inner) = entry {
        insert(inner, rest, item);
    }
}

fn listing<const N: usize>(entries: [(&str, Draft<Item>); N]) -> Listing<Item> {
    entries.into_iter().map(|(name, draft)| (name.into(), draft)).collect()
}
