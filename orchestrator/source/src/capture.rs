use std::fmt;

use hotcell_protocol::{OuterIgnoreRules, TreePath};
use hotcell_store::patch::Repository;
use hotcell_store::{Digest, Kind};

use crate::objects::{Object, Objects};
use crate::{Error, Upload};

/// An input that has been read and hashed. Its temporary files vanish when it is dropped.
pub struct Capture {
    pub(crate) objects: Objects,
    pub(crate) tree: Digest,
    pub(crate) git_dir: Option<Digest>,
    pub(crate) outer_ignore_rules: OuterIgnoreRules,
    pub(crate) repository: Repository,
    pub(crate) provenance: Option<Provenance>,
    pub(crate) notices: Vec<String>,
}

/// The git repository and the commit that an input was read from.
pub struct Provenance {
    /// Its URL without credentials or, if it has none, the name of its directory.
    pub repository: String,
    pub commit: Option<String>,
}

impl Capture {
    pub fn tree(&self) -> Digest {
        self.tree
    }

    /// The digest of a separate tree with a clean `.git`, if [`crate::Options::git`] was set.
    pub fn git_dir(&self) -> Option<Digest> {
        self.git_dir
    }

    pub fn outer_ignore_rules(&self) -> &OuterIgnoreRules {
        &self.outer_ignore_rules
    }

    /// What a patch of the tree must know of the git repository around it.
    pub fn repository(&self) -> &Repository {
        &self.repository
    }

    pub fn provenance(&self) -> Option<&Provenance> {
        self.provenance.as_ref()
    }

    /// Reads a small file of the tree. Returns `None` if nothing but a directory is at `path`.
    pub fn read_file(&self, path: &TreePath, max_bytes: u64) -> Result<Option<Vec<u8>>, Error> {
        let Some(item) = self.objects.leaf_at(self.tree, path) else { return Ok(None) };
        match self.objects.get(item.digest)? {
            Object::Blob { size, origin } if item.kind != Kind::Symlink && *size <= max_bytes => {
                let mut bytes = Vec::new();
                origin.send(item.digest, *size, &mut bytes).map(|()| Some(bytes))
            }
            _ => Err(Error::Invalid(format!(
                "\"{path}\" must be a plain file of at most {max_bytes} bytes"
            ))),
        }
    }

    /// Lines that tell the user what was left out. They are limited in number and safe for a
    /// terminal.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// Drops the capture quickly, by leaking the memory of its file list. Temporary files are still
    /// removed.
    pub fn leak_memory(self) {
        self.objects.leak_memory();
    }

    /// Finds the objects to upload by calling `missing` level by level from the roots, with at most
    /// 10,000 digests in a call. Nothing below a tree that the receiver has is asked about.
    pub fn plan_upload<E: From<Error>>(
        &self,
        missing: impl FnMut(&[Digest]) -> Result<Vec<Digest>, E>,
    ) -> Result<Upload<'_>, E> {
        let roots: Vec<Digest> = [self.tree].into_iter().chain(self.git_dir).collect();
        Upload::plan(&self.objects, &roots, missing)
    }
}

impl fmt::Debug for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Capture")
            .field("tree", &self.tree)
            .field("git_dir", &self.git_dir)
            .finish_non_exhaustive()
    }
}
