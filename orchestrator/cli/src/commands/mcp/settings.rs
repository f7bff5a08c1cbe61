//! The settings of the user who started the server. No tool can change them.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use hotcell_api::{SandboxSpec, from_base64};
use hotcell_evidence::Masker;

use crate::arguments::{Create, Mcp, User};

pub struct Settings {
    pub create: Create,
    pub user: User,
    /// The policy and the secrets are read only once, because an `apply` could change their files.
    pub containment: SandboxSpec,
    /// Masks secrets in files and their names. The daemon masks only command output.
    pub masker: Masker,
    /// The directory that `apply` changes, or `None` if the input is not a directory or is
    /// read-only.
    pub target: Option<PathBuf>,
}

impl Settings {
    pub fn read(Mcp { mut create, user, .. }: Mcp) -> Result<Self> {
        let workspace = &mut create.workspace;
        if workspace.is_local() {
            let named = workspace.directory();
            let problem =
                || format!("{} is no directory; name the repository with --repo", named.display());
            let directory = named.canonicalize().with_context(problem)?;
            ensure!(directory.is_dir(), problem());
            workspace.tree.repo = Some(directory);
        }
        let target = workspace.tree.repo.clone().filter(|_| !workspace.read_only);
        let containment = workspace.containment.spec()?;
        Ok(Self { masker: masker(&containment)?, containment, target, create, user })
    }

    pub fn has_network(&self) -> bool {
        let network = &self.containment.network;
        !network.allow.is_empty() || !network.brokers.is_empty()
    }
}

/// Builds the masker without the brokered secrets. A guest never has those, and masking them would
/// let it test guesses.
fn masker(spec: &SandboxSpec) -> Result<Masker> {
    let is_brokered = |name| spec.network.brokers.iter().any(|broker| &broker.secret == name);
    let given = spec.secrets.iter().filter(|(name, _)| !is_brokered(*name));
    let values = given
        .filter_map(|(name, secret)| Some(from_base64(name, secret.value_base64.as_ref()?)))
        .collect::<Result<Vec<_>, _>>()?;
    Ok(Masker::new(values.iter().map(Vec::as_slice))?)
}
