//! What each profile needs of the host.

use std::path::Path;

use hotcell_api::Profile;
use hotcell_runtime::OciRuntime;
use hotcell_runtime::host::{self, Finding};

pub fn check_host_for(profile: Profile, home: &Path) -> Vec<Finding> {
    match OciRuntime::of(profile) {
        Some(runtime) => host::container_findings(runtime, home),
        None => host::microvm_findings(home),
    }
}

pub fn require_host_for(profile: Profile, home: &Path) -> anyhow::Result<()> {
    let met = check_host_for(profile, home).into_iter().try_for_each(Finding::require);
    met.map_err(|lack| anyhow::anyhow!("the profile {profile} cannot run here: {lack}"))
}
