use std::fmt;

use hotcell_protocol::OuterIgnoreRules;
use hotcell_store::Digest;
use hotcell_store::patch::Repository;

use crate::objects::Objects;
use crate::{Error, Upload};

/// An input that has been read and hashed. Its temporary files vanish when it is dropped.
pub struct Capture {
    pub(crate) objects: Objects,
    pub(crate) tree: Digest,
    pub(crate) git_dir: Option<Digest>,
    pub(crate) outer_ignore_rules: OuterIgnoreRules,
    pub(crate) repository: Repository,
    pub(crate) notices: Vec<String>,
}

impl Capture {
    pub fn tree(&self) -> Digest {
        self.tree
    }

    /// With [`crate::Options::with_git`]: a separate tree, the contents of a clean `.git`.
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

    /// A bounded number of lines for the user, safe for a terminal, on what was left out.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// Drops it without freeing what it has read from a directory. Temporary files still vanish.
    pub fn leak_memory(self) {
        self.objects.leak_memory();
    }

    /// Asks which objects are missing: from the roots down, level by level, at most 10,000
    /// digests a call. Below a tree that is present nothing is asked.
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
