//! The profiles that this daemon runs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use hotcell_runtime::host::{self, Finding};

use crate::config::Host;
use crate::model::Profile;
use crate::{Code, Result, lock};

impl Profile {
    /// All that it needs of the host.
    pub fn findings(self, home: &Path) -> Vec<Finding> {
        match self.oci_runtime() {
            Some(runtime) => host::container_findings(runtime, home),
            None => host::microvm_findings(home),
        }
    }

    pub fn require_of_host(self, home: &Path) -> anyhow::Result<()> {
        let met = self.findings(home).into_iter().try_for_each(Finding::require);
        met.map_err(|lack| anyhow::anyhow!("the profile {self} cannot run here: {lack}"))
    }
}

pub struct AvailableProfiles {
    /// From the cheapest on.
    pub warm: Vec<Profile>,
    /// The operator has named none, so any that works is run when a task asks for it.
    is_open: bool,
    home: PathBuf,
    proven: Mutex<BTreeSet<Profile>>,
}

impl AvailableProfiles {
    pub fn new(config: &Host, home: &Path) -> Self {
        let (warm, is_open) = (config.warm_profiles(), config.profiles.is_none());
        Self {
            proven: Mutex::new(warm.iter().copied().collect()),
            warm,
            is_open,
            home: home.into(),
        }
    }

    pub fn strictest(&self) -> Profile {
        self.warm.last().copied().unwrap_or_default()
    }

    pub fn has(&self, profile: Profile) -> bool {
        self.warm.contains(&profile) || (self.is_open && self.require(profile).is_ok())
    }

    pub fn require(&self, profile: Profile) -> Result<()> {
        if lock(&self.proven).contains(&profile) {
            return Ok(());
        }
        let met = profile.require_of_host(&self.home);
        if let Err(lack) = met {
            return Err(Code::ProfileUnavailable.because(lack.to_string()));
        }
        if !self.is_open {
            return Err(Code::ProfileUnavailable.because(format!(
                "this daemon does not run the profile {profile}; add it to host.profiles or to `hotcell up --profiles`"
            )));
        }
        lock(&self.proven).insert(profile);
        Ok(())
    }
}
