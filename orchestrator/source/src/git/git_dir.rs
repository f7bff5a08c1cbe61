//! Makes the contents of a clean `.git`. No file is copied from the source repository: all is
//! written anew from one commit and its history.

use std::path::PathBuf;

use gix::ObjectId;
use gix::bstr::BString;
use hotcell_protocol::TreePath;
use hotcell_store::{Digest, Item, Kind};

use super::background::Background;
use super::index::{encode_index, index_of};
use super::options::GitOptions;
use super::packer::lines;
use super::packing::{Packed, Tags, pack};
use super::repository::{self, Location};
use super::working_tree::WorkingTree;
use crate::Options;
use crate::draft::{Budget, Draft, Listing};
use crate::error::{Error, Result, show};
use crate::notices::Notices;
use crate::objects::Objects;

/// How many digits of a commit id git prints in a small repository.
const DEFAULT_ABBREVIATION: u32 = 7;

struct GitDir<'a> {
    repository: &'a gix::Repository,
    commit: ObjectId,
    /// A full reference name. Without one, `HEAD` is detached.
    branch: Option<BString>,
    options: &'a GitOptions,
}

/// A `.git` whose packs and index are being made.
pub(crate) struct PendingGitDir<'a>(GitDir<'a>, Background<Packed>, Background<gix::index::State>);

impl<'a> PendingGitDir<'a> {
    pub(super) fn start(
        repository: &'a gix::Repository,
        (commit, branch): (ObjectId, Option<BString>),
        options: &'a GitOptions,
        cache_dir: Option<PathBuf>,
    ) -> Result<Self> {
        let depth = options.depth;
        let packing = Background::start(repository, move |it| pack(&it, commit, depth, cache_dir))?;
        let index = Background::start(repository, move |it| index_of(it, commit))?;
        Ok(Self(GitDir { repository, commit, branch, options }, packing, index))
    }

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
        Self::start(repository, (commit, branch), options, cache_dir).map(Some)
    }

    /// Adds the `.git` to `objects` and returns its digest. Without a `working_tree`, the guest's
    /// files are exactly as committed.
    pub fn add_to(
        self,
        working_tree: Option<WorkingTree>,
        objects: &mut Objects,
        notices: &mut Notices,
    ) -> Result<Digest> {
        let Self(git_dir, packing, index) = self;
        let mut index = index.finish()?;
        let additions =
            working_tree.map(|it| it.additions(git_dir.repository, &mut index, objects, notices));
        let (additions, index) =
            (additions.transpose()?.unwrap_or_default(), encode_index(git_dir.repository, index)?);
        let Packed { cache, history, tags, notices: of_history } = packing.finish()?;
        notices.append(of_history);
        let (budget, path) = (Budget::default(), TreePath::new("the history for --with-git")?);
        history.packs.iter().try_for_each(|pack| budget.charge(&path, pack.bytes(), 0))?;
        let packs = cache.list(&history.packs, objects);

        let mut file = |bytes: Vec<u8>| Draft::Leaf(objects.add_bytes(Kind::File, bytes));
        let mut top = listing([
            ("HEAD", file(git_dir.head())),
            ("config", file((git_dir.config() + &additions.config).into_bytes())),
            ("index", file(index)),
            ("objects", Draft::Directory(listing([("pack", Draft::Directory(packs))]))),
            ("packed-refs", file(git_dir.packed_refs(&tags))),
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
}

impl GitDir<'_> {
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
