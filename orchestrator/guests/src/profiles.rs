//! The profiles that this daemon runs.

use std::collections::BTreeSet;
use std::sync::Mutex;

use hotcell_api::{Code, Profile, Result};
use hotcell_home::config::Host;
use hotcell_sync::lock;

pub struct AvailableProfiles {
    /// The profiles that have warm pools, cheapest first.
    pub warm: Vec<Profile>,
    /// True if `host.profiles` is unset. Any profile that works on this host may then be used.
    is_open: bool,
    proven: Mutex<BTreeSet<Profile>>,
}

impl AvailableProfiles {
    pub fn new(config: &Host) -> Self {
        let (warm, is_open) = (config.warm_profiles(), config.profiles.is_none());
        Self { proven: Mutex::new(warm.iter().copied().collect()), warm, is_open }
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
        if let Err(lack) = hotcell_runtime::warden::check_host(profile) {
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
