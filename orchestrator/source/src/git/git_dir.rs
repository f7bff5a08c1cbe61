//! Makes the contents of a clean, shallow `.git`. No file is copied from the source repository:
//! all is written anew from one commit and the history that describes it.

use std::collections::BTreeSet;

use gix::ObjectId;
use gix::bstr::BString;
use hotcell_protocol::TreePath;
use hotcell_store::{Digest, Item, Kind};

use super::history::{self, History, MAX_COMMITS};
use super::pack;
use super::repository::{self, GitContext, Location};
use super::working_tree::WorkingTree;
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
}

impl<'a> GitDir<'a> {
    /// The copy's `HEAD` is on a branch if `revision` is a local branch, or is `HEAD` while that is
    /// on one.
    pub fn of_revision(location: &'a Location, revision: &str) -> Result<Self> {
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
        Ok(Self { repository, commit: repository::resolve(repository, revision)?, branch })
    }

    /// Adds the `.git` to `objects` and returns its digest. Without a `working_tree`, the guest's
    /// files are exactly as committed.
    pub fn add_to(
        self,
        working_tree: Option<WorkingTree>,
        objects: &mut Objects,
        notices: &mut Notices,
    ) -> Result<Digest> {
        let history = history::select(self.repository, self.commit)?;
        if history.gave_up {
            notices.push(format!(
                "`git describe` may fail in the sandbox: the nearest annotated tag, if there is \
                 one, is more than {MAX_COMMITS} commits back"
            ));
        }
        let tree = repository::tree_of(self.repository, self.commit)?;
        let pack = pack::write(self.repository, &self.object_ids(tree, &history)?, objects)?;
        let mut index = self.index(tree)?;
        let additions =
            working_tree.map(|it| it.additions(self.repository, &mut index, objects, notices));
        let additions = additions.transpose()?.unwrap_or_default();

        let mut file = |bytes: Vec<u8>| Draft::Leaf(objects.add_bytes(Kind::File, bytes));
        let pack_name = |extension| format!("pack-{}.{extension}", pack.checksum).into_bytes();
        let mut packs = Listing::from([
            (pack_name("pack"), Draft::Leaf(pack.data)),
            (pack_name("idx"), file(pack.index)),
        ]);
        if is_partial(&history) {
            packs.insert(pack_name("promisor"), file(Vec::new()));
        }
        let mut top = listing([
            ("HEAD", file(self.head())),
            ("config", file((self.config(&history) + &additions.config).into_bytes())),
            ("index", file(self.encode_index(index)?)),
            ("objects", Draft::Directory(listing([("pack", Draft::Directory(packs))]))),
            ("packed-refs", file(self.packed_refs(&history))),
            ("refs", Draft::Directory(Listing::new())),
        ]);
        if !history.shallow.is_empty() {
            let lines: String = history.shallow.iter().map(|id| format!("{id}\n")).collect();
            top.insert(b"shallow".to_vec(), file(lines.into_bytes()));
        }
        for (path, item) in additions.files {
            insert(&mut top, &path, item);
        }
        objects.add_tree(top, &mut |_, item| Ok(item))
    }

    fn object_ids(&self, tree: ObjectId, history: &History) -> Result<BTreeSet<ObjectId>> {
        let mut ids: BTreeSet<ObjectId> = history.commits.iter().copied().collect();
        for mut id in history.tags.values().copied() {
            // A tag may name another tag; the chain ends at a commit that is included already.
            while ids.insert(id) {
                let target = self.repository.find_tag(id).and_then(|tag| tag.target_id());
                id = target.reading(self.repository, "a tag")?.detach();
            }
        }
        self.collect_tree(tree, None, &mut ids, &Budget::default())?;
        Ok(ids)
    }

    /// The commit may hold more than the working tree does, so it has a budget of its own.
    fn collect_tree(
        &self,
        id: ObjectId,
        parent: Option<&TreePath>,
        ids: &mut BTreeSet<ObjectId>,
        budget: &Budget,
    ) -> Result<()> {
        let repository = self.repository;
        ids.insert(id);
        let tree = repository.find_tree(id).reading(repository, "a tree")?;
        let entries = tree.decode().reading(repository, "a tree")?.entries;
        for (siblings, entry) in entries.into_iter().enumerate() {
            let (path, id) = (TreePath::child(parent, entry.filename)?, entry.oid.to_owned());
            let mut size = 0;
            if entry.mode.is_tree() {
                self.collect_tree(id, Some(&path), ids, budget)?;
            } else if !entry.mode.is_commit() {
                size =
                    repository.find_header(id).reading(repository, &format!("\"{path}\""))?.size();
                ids.insert(id);
            }
            budget.charge(&path, size, siblings)?;
        }
        Ok(())
    }

    fn head(&self) -> Vec<u8> {
        match &self.branch {
            Some(branch) => [b"ref: ", branch.as_slice(), b"\n"].concat(),
            None => format!("{}\n", self.commit).into_bytes(),
        }
    }

    fn packed_refs(&self, history: &History) -> Vec<u8> {
        let references = self.branch.iter().map(|name| (name, &self.commit)).chain(&history.tags);
        references
            .flat_map(|(name, id)| [format!("{id} ").as_bytes(), name, b"\n"].concat())
            .collect()
    }

    fn config(&self, history: &History) -> String {
        let mut extensions = String::new();
        if self.commit.kind() == gix::hash::Kind::Sha256 {
            extensions += "\tobjectFormat = sha256\n";
        }
        if is_partial(history) {
            extensions += "\tpartialClone = history-left-out\n";
        }
        let version = u8::from(!extensions.is_empty());
        let mut config = format!(
            "[core]\n\trepositoryFormatVersion = {version}\n\tfileMode = true\n\tbare = false\n"
        );
        // Git prints one digit for each factor of 4 in the packed objects, and the copy has few.
        let packed = self.repository.objects.packed_object_count().unwrap_or(0);
        let digits = (u64::BITS - packed.leading_zeros()).div_ceil(2);
        if is_partial(history) && digits > DEFAULT_ABBREVIATION {
            config += &format!("\tabbrev = {digits}\n");
        }
        if !extensions.is_empty() {
            config += &format!("[extensions]\n{extensions}");
        }
        config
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

/// Earlier commits come without their files, which may hold secrets that were deleted since. Git
/// accepts that in a partial clone.
fn is_partial(history: &History) -> bool {
    history.commits.len() > 1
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
