//! Stores one part of a guest's export, whether the agent or the host has walked it.

use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;

use hotcell_api::{JsonPath, Result, Withheld};
use hotcell_evidence::Masker;
use hotcell_store::Digest;
use hotcell_tenant::Tenant;

use super::commits;
use super::import::{Exported, import_withholding, note};

#[derive(Clone)]
pub struct Importer {
    pub tenant: Arc<Tenant>,
    pub masker: Masker,
    pub scratch: PathBuf,
    pub max_bytes: u64,
    /// The tree on the guest's drive, and the one that the diff counts from.
    pub bases: (Digest, Digest),
    /// The `.git` on the guest's drive, if its changes follow in the stream.
    pub git_dir: Option<Digest>,
}

impl Importer {
    /// It blocks.
    pub fn import(&self, mut stream: impl Read) -> Result<Exported> {
        let screen = (&self.masker, &(|_: &_| true) as _);
        let mut exported = import_withholding(
            &self.tenant.store,
            self.bases,
            self.max_bytes,
            screen,
            &mut stream,
        )?;
        if let Some(git_dir) = self.git_dir {
            let Exported { tree, notes, .. } = commits::import(self, git_dir, stream)?;
            exported.git = Some(tree);
            for Withheld { path, artifact } in notes.withheld {
                let path = JsonPath::of_bytes(&[b".git/".to_vec(), path.bytes()?].concat());
                note(&mut exported.notes.withheld, Withheld { path, artifact });
            }
        }
        Ok(exported)
    }
}
