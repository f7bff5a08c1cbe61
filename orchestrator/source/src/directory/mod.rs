//! Reads a directory in two passes: list it and check the limits, then hash what is not cached.

mod root;
mod scan;
mod stat_cache;
mod view;

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::SystemTime;

use hotcell_protocol::OuterIgnoreRules;
use hotcell_store::{Digest, Item, Kind, Node};
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

pub(crate) use self::root::Root;
use self::scan::{FoundFile, Leaf};
use self::stat_cache::StatCache;
use self::view::GitView;
use crate::draft::{Draft, Listing};
use crate::error::{Error, Result, show};
use crate::git::git_dir::PendingGitDir;
use crate::git::repository::{self, Location};
use crate::git::working_tree::WorkingTree;
use crate::notices::Notices;
use crate::objects::Objects;
use crate::{Capture, Options};

const MAX_THREADS: usize = 16;
/// Enough for the deepest tree, even if a waiting thread starts on another deep one.
const STACK_BYTES: usize = 64 << 20;

pub(crate) fn read(path: &Path, options: &Options) -> Result<Capture> {
    let started = SystemTime::now();
    let path = path.canonicalize().map_err(|cause| Error::unreadable(path, cause))?;
    let cache_file =
        options.cache_outside(&path, "stat").map(|dir| stat_cache::file_for(&dir, &path));
    let root = Arc::new(Root::open(&path, cache_file.clone())?);
    let mut notices = Notices::default();

    let location = repository::discover(&path)?.filter(|location| location.top.is_some());
    let head = match &location {
        Some(location) => PendingGitDir::of_revision(location, "HEAD", options)?,
        None if options.git.is_none() => None,
        None => {
            return Err(Error::no_git_dir(&format!("\"{}\" is no working tree", show(&path))));
        }
    };
    let mut outer_ignore_rules = OuterIgnoreRules::default();
    let mut view = None;
    if let Some(location) = &location {
        view = GitView::at(location, &path)?;
    }
    if let Some(view) = &view {
        outer_ignore_rules = view.outer_rules(&mut notices);
    } else if path.join(".git").exists() {
        notices.push("the input's .git is no repository, so no ignore rule applies".into());
    }

    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let threads =
        ThreadPoolBuilder::new().num_threads(cores.min(MAX_THREADS)).stack_size(STACK_BYTES);
    let threads =
        threads.build().map_err(|cause| Error::unreadable(&path, std::io::Error::other(cause)))?;
    let (listing, cache) = threads
        .join(|| scan::scan(&root, view, &mut notices), || StatCache::load(cache_file, started));
    let hasher = Hasher { root: &root, cache, objects: Mutex::default() };
    let tree = threads.install(|| hasher.hash_tree(listing?))?;
    hasher.cache.save();
    let mut objects = hasher.objects.into_inner().unwrap_or_else(PoisonError::into_inner);
    objects.add_files(root.clone(), tree);

    let working_tree = Some(WorkingTree { root: &root, tree });
    let git_dir =
        head.map(|head| head.add_to(working_tree, &mut objects, &mut notices)).transpose()?;
    let repository = location.as_ref().map(Location::for_patches).transpose()?.unwrap_or_default();
    Ok(Capture {
        objects,
        tree,
        git_dir,
        outer_ignore_rules,
        repository,
        provenance: location.map(|location| location.provenance(None)),
        notices: notices.into_lines(),
    })
}

/// Turns a listing into nodes, in parallel.
struct Hasher<'a> {
    root: &'a Root,
    cache: StatCache,
    objects: Mutex<Objects>,
}

impl Hasher<'_> {
    fn hash_tree(&self, listing: Listing<Leaf>) -> Result<Digest> {
        let (mut entries, mut unknown) = (Vec::with_capacity(listing.len()), Vec::new());
        for (name, draft) in listing {
            match &draft {
                Draft::Leaf(Leaf::File(file)) if let Some(digest) = self.cache.get(file) => {
                    entries.push((name, file.item(digest)));
                }
                _ => unknown.push((name, draft)),
            }
        }
        let hashed = unknown.into_par_iter().map(|(name, draft)| Ok((name, self.hash(draft)?)));
        entries.extend(hashed.collect::<Result<Vec<_>>>()?);
        let node = Node::new(BTreeMap::from_iter(entries))?;
        let digest = node.digest();
        self.objects().add_node(digest, node);
        Ok(digest)
    }

    fn hash(&self, draft: Draft<Leaf>) -> Result<Item> {
        match draft {
            Draft::Directory(inner) => self.hash_tree(inner).map(Item::directory),
            Draft::Leaf(Leaf::Symlink(target)) => {
                Ok(self.objects().add_bytes(Kind::Symlink, target))
            }
            Draft::Leaf(Leaf::File(file)) => {
                let digest = self.root.hash(&file.path, file.stamp)?;
                self.cache.insert(&file, digest);
                Ok(file.item(digest))
            }
        }
    }

    fn objects(&self) -> std::sync::MutexGuard<'_, Objects> {
        self.objects.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl FoundFile {
    fn item(&self, digest: Digest) -> Item {
        Item { kind: self.kind, size: self.stamp.size, digest }
    }
}
