//! The image's directory tree in memory, and how a layer's entries change it. No path here is ever
//! opened on the host.

use std::collections::{BTreeMap, BTreeSet};

use hotcell_ext4::{Attributes, Inode, Kind, ROOT};
use hotcell_protocol::limits::{MAX_NAME_BYTES, MAX_PATH_BYTES};

use super::LayerError::{self, LeavesRoot, Malformed};
use super::limits::{Budget, check_limit};
use crate::escaped;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// As in Linux.
const MAX_FOLLOWED_SYMLINKS: u64 = 40;

pub enum Content {
    Spooled { offset: u64, size: u64 },
    Target(Vec<u8>),
}

pub struct Tree {
    pub budget: Budget,
    /// A removed inode stays in this list without a name, and the ext4 writer leaves it out.
    inodes: Vec<Inode<Content>>,
    /// For each directory, the names that the current layer wrote or wrote below. The layer's own
    /// whiteouts do not remove them.
    written: BTreeMap<usize, BTreeSet<Vec<u8>>>,
    /// The directories that have already been cleared of lower layers' entries, so that none is
    /// searched twice.
    cleared: BTreeSet<usize>,
}

/// One component of a resolved path, and its inode if it exists.
struct Step {
    name: Vec<u8>,
    inode: Option<usize>,
}

pub fn is_whiteout(path: &[&[u8]]) -> bool {
    path.last().is_some_and(|name| name.starts_with(WHITEOUT))
}

impl Tree {
    pub fn new(budget: Budget) -> Self {
        let inodes = vec![directory(0o755)];
        Self { budget, inodes, written: BTreeMap::new(), cleared: BTreeSet::new() }
    }

    pub fn begin_layer(&mut self) {
        self.written.clear();
        self.cleared.clear();
    }

    pub fn inodes(&self) -> &[Inode<Content>] {
        &self.inodes
    }

    pub fn finish(mut self) -> Vec<Inode<Content>> {
        // e2fsck reports a missing lost+found as damage.
        if self.child(ROOT, b"lost+found").is_none() {
            self.create(ROOT, b"lost+found", directory(0o700));
        }
        self.inodes
    }

    /// Splits a path from an archive into its components. An absolute path starts at the image's
    /// root.
    pub fn clean<'a>(&self, path: &'a [u8]) -> Result<Vec<&'a [u8]>, LayerError> {
        check_limit(path.len() as u64, MAX_PATH_BYTES as u64, "bytes in a path")?;
        if path.contains(&0) {
            return Err(Malformed("a path holds a NUL byte"));
        }
        let mut clean = Vec::new();
        for name in names(path) {
            if name != b".." {
                clean.push(name);
            } else if clean.pop().is_none() {
                return Err(LeavesRoot(format!("the path `{}`", escaped(path))));
            }
        }
        self.budget.check_depth(clean.len())?;
        Ok(clean)
    }

    /// Adds an entry. A directory over an existing directory keeps the children, and anything else
    /// replaces what was there. Returns the entry's index.
    pub fn insert(&mut self, path: &[&[u8]], inode: Inode<Content>) -> Result<usize, LayerError> {
        let Some((name, parents)) = path.split_last() else {
            inode.children().ok_or(Malformed("the root is no directory"))?;
            self.inodes[ROOT].attributes = inode.attributes;
            return Ok(ROOT);
        };
        let parent = self.ensure_parents(parents, name)?;
        Ok(match self.child(parent, name) {
            Some(old) if self.is_directory(old) && inode.children().is_some() => {
                self.inodes[old].attributes = inode.attributes;
                old
            }
            _ => self.create(parent, name, inode),
        })
    }

    /// Adds a hard link. It shares its target's inode, so the attributes in its own header are
    /// ignored.
    pub fn link(&mut self, path: &[&[u8]], target: &[u8]) -> Result<(), LayerError> {
        let (name, parents) = path.split_last().ok_or(Malformed("the root is no directory"))?;
        self.budget.spend_metadata(target.len())?;
        let found = match self.clean(target)?.split_last() {
            Some((name, parents)) => self.find(parents)?.and_then(|at| self.child(at, name)),
            None => None,
        };
        let inode = found.filter(|&inode| !self.is_directory(inode));
        let inode = inode.ok_or_else(|| LayerError::BadLink(escaped(target)))?;
        let parent = self.ensure_parents(parents, name)?;
        self.bind(parent, name, inode);
        Ok(())
    }

    /// Applies a whiteout. It removes only what lower layers made, so its position in the layer
    /// does not matter.
    pub fn white_out(&mut self, path: &[&[u8]]) -> Result<(), LayerError> {
        let Some((&marker, parents)) = path.split_last() else { return Ok(()) };
        let name = marker.strip_prefix(WHITEOUT).unwrap_or_default();
        if matches!(name, b"" | b"." | b"..") {
            return Err(Malformed("a whiteout names no file"));
        }
        let Some(parent) = self.find(parents)? else { return Ok(()) };
        if marker == OPAQUE {
            self.clear(parent);
        } else if self.written.get(&parent).is_some_and(|names| names.contains(name)) {
            self.child(parent, name).into_iter().for_each(|child| self.clear(child));
        } else if let Some(children) = self.inodes[parent].children_mut() {
            children.remove(name);
        }
        Ok(())
    }

    /// Removes all that lower layers made below `top`.
    fn clear(&mut self, top: usize) {
        let mut pending = vec![top];
        while let Some(index) = pending.pop() {
            if let Some(children) = self.inodes[index].children_mut()
                && self.cleared.insert(index)
            {
                let written = self.written.get(&index);
                children.retain(|name, _| written.is_some_and(|names| names.contains(name)));
                pending.extend(children.values());
            }
        }
    }

    /// Returns the parent directory for a new `name`, and makes any directories that are missing.
    fn ensure_parents(&mut self, parents: &[&[u8]], name: &[u8]) -> Result<usize, LayerError> {
        let steps = self.resolve(parents)?;
        self.budget.check_depth(steps.len() + 1)?;
        let mut parent = ROOT;
        for step in steps {
            self.mark_written(parent, &step.name)?;
            parent = match step.inode {
                Some(inode) if self.is_directory(inode) => inode,
                Some(_) => return Err(Malformed("a parent is no directory")),
                None => {
                    self.budget.spend_entry(step.name.len())?;
                    self.create(parent, &step.name, directory(0o755))
                }
            };
        }
        self.mark_written(parent, name)?;
        Ok(parent)
    }

    fn mark_written(&mut self, parent: usize, name: &[u8]) -> Result<(), LayerError> {
        check_limit(name.len() as u64, MAX_NAME_BYTES as u64, "bytes in a name")?;
        let names = self.written.entry(parent).or_default();
        if !names.contains(name) {
            names.insert(name.to_vec());
        }
        Ok(())
    }

    fn find(&mut self, path: &[&[u8]]) -> Result<Option<usize>, LayerError> {
        Ok(end_of(&self.resolve(path)?))
    }

    /// Follows symlinks as a process in the image would, but refuses one that climbs out of it.
    fn resolve(&mut self, path: &[&[u8]]) -> Result<Vec<Step>, LayerError> {
        let mut pending: Vec<&[u8]> = path.iter().rev().copied().collect();
        let (mut steps, mut followed, mut last_target) = (Vec::new(), 0, &[][..]);
        while let Some(name) = pending.pop() {
            if name == b".." {
                let leaves =
                    || LeavesRoot(format!("a parent's link to `{}`", escaped(last_target)));
                steps.pop().ok_or_else(leaves)?;
                continue;
            }
            let inode = end_of(&steps).and_then(|parent| self.child(parent, name));
            if let Some(Kind::Symlink { content: Content::Target(target), .. }) =
                inode.map(|inode| &self.inodes[inode].kind)
            {
                followed += 1;
                check_limit(followed, MAX_FOLLOWED_SYMLINKS, "symlinks on one path")?;
                self.budget.spend_metadata(target.len())?;
                if target.starts_with(b"/") {
                    steps.clear();
                }
                pending.extend(names(target).rev());
                last_target = target;
            } else {
                steps.push(Step { name: name.to_vec(), inode });
            }
        }
        Ok(steps)
    }

    fn create(&mut self, parent: usize, name: &[u8], inode: Inode<Content>) -> usize {
        let index = self.inodes.len();
        self.inodes.push(inode);
        self.bind(parent, name, index);
        index
    }

    fn bind(&mut self, parent: usize, name: &[u8], inode: usize) {
        if let Some(children) = self.inodes[parent].children_mut() {
            children.insert(name.to_vec(), inode);
        }
    }

    fn child(&self, parent: usize, name: &[u8]) -> Option<usize> {
        self.inodes[parent].children()?.get(name).copied()
    }

    fn is_directory(&self, index: usize) -> bool {
        self.inodes[index].children().is_some()
    }
}

fn end_of(steps: &[Step]) -> Option<usize> {
    steps.last().map_or(Some(ROOT), |step| step.inode)
}

fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

fn directory(mode: u16) -> Inode<Content> {
    let attributes = Attributes { mode, ..Attributes::default() };
    Inode { kind: Kind::Directory(BTreeMap::new()), attributes }
}
