//! Reads a directory in two passes: list it and check the limits, then hash what is not cached.

mod root;
mod scan;
mod stat_cache;
mod view;

use std::num::NonZero;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::SystemTime;
use std::{panic, thread};

use hotcell_protocol::OuterIgnoreRules;
use hotcell_store::{Digest, Item, Kind};

pub(crate) use self::root::Root;
use self::scan::{FoundFile, Leaf};
use self::stat_cache::StatCache;
use self::view::GitView;
use crate::error::{Error, Result, show};
use crate::git::git_dir::GitDir;
use crate::git::repository::{self, Location};
use crate::git::working_tree::WorkingTree;
use crate::notices::Notices;
use crate::objects::{Objects, Origin};
use crate::{Capture, Options};

const MAX_HASHING_THREADS: usize = 8;

pub(crate) fn read(path: &Path, options: &Options) -> Result<Capture> {
    let started = SystemTime::now();
    let path = path.canonicalize().map_err(|cause| Error::unreadable(path, cause))?;
    let cache_file = options.cache_dir.as_deref().and_then(|dir| stat_cache::file_for(dir, &path));
    let root = Arc::new(Root::open(&path, cache_file.clone())?);
    let mut notices = Notices::default();

    let location = repository::discover(&path)?.filter(|location| location.top.is_some());
    let head = match &location {
        _ if !options.with_git => None,
        Some(location) => Some(GitDir::of_revision(location, "HEAD")?),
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

    let scan = scan::scan(&root, view, &mut notices)?;
    let mut cache = StatCache::load(cache_file, started);
    let digests = digests_of(&root, &scan.files, &mut cache)?;
    cache.save();

    let mut objects = Objects::with_capacity(digests.len());
    let tree = objects.add_tree(scan.listing, &mut |objects, leaf| {
        Ok(match leaf {
            Leaf::Symlink(target) => objects.add_bytes(Kind::Symlink, target),
            Leaf::File(index) => {
                let FoundFile { path, kind, stamp } = &scan.files[index];
                let item = Item { kind: *kind, size: stamp.size, digest: digests[index] };
                objects.add_blob(item, Origin::File { root: root.clone(), path: path.clone() })
            }
        })
    })?;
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
        notices: notices.into_lines(),
    })
}

fn digests_of(root: &Root, files: &[FoundFile], cache: &mut StatCache) -> Result<Vec<Digest>> {
    let cached: Vec<Option<Digest>> = files.iter().map(|file| cache.get(file)).collect();
    let unknown: Vec<usize> = (0..files.len()).filter(|&index| cached[index].is_none()).collect();
    let mut digests: Vec<_> = cached.into_iter().map(|d| d.unwrap_or(Digest([0; 32]))).collect();
    for (index, digest) in hash_in_parallel(root, files, &unknown)? {
        cache.insert(&files[index], digest);
        digests[index] = digest;
    }
    Ok(digests)
}

/// Hashes `files` at each of `indices`, and returns the results in no order.
fn hash_in_parallel(
    root: &Root,
    files: &[FoundFile],
    indices: &[usize],
) -> Result<Vec<(usize, Digest)>> {
    let next = AtomicUsize::new(0);
    let work = || -> Result<Vec<(usize, Digest)>> {
        let mut hashed = Vec::new();
        while let Some(&index) = indices.get(next.fetch_add(1, Ordering::Relaxed)) {
            let digest = root.hash(&files[index].path, files[index].stamp);
            // The first failure leaves no work for the other threads.
            let digest = digest.inspect_err(|_| next.store(indices.len(), Ordering::Relaxed))?;
            hashed.push((index, digest));
        }
        Ok(hashed)
    };
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    thread::scope(|scope| {
        let workers: Vec<_> = (1..cores.min(MAX_HASHING_THREADS).min(indices.len()))
            .filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok())
            .collect();
        let mut hashed = work()?;
        for worker in workers {
            hashed.extend(worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?);
        }
        Ok(hashed)
    })
}
