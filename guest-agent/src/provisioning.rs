//! Sets up what commands get besides the workspace: a route, caches, variables and secrets.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use hotcell_protocol::{Provisions, SECRETS_DIR};
use rustix::mount::{MountFlags, UnmountFlags, mount_remount, unmount};

use crate::caches::Cache;
use crate::{boot, network, trust};

#[derive(Clone, Default)]
pub struct Provisioned {
    pub caches: Vec<Cache>,
    pub variables: Vec<(String, String)>,
    pub has_secrets: bool,
}

impl Provisioned {
    pub fn for_microvm(provisions: &Provisions) -> Result<Self> {
        network::add_default_route().context("cannot set the route")?;
        let caches =
            provisions.caches.iter().enumerate().map(|(index, cache)| Cache::mount(index, cache));
        let provisioned = Self::with(provisions, caches.collect::<Result<_>>()?)?;
        // Secrets are mounted last, so that no other mount can cover or expose them.
        let has_secrets = !provisions.secrets.is_empty();
        if has_secrets {
            mount_secrets(&provisions.secrets).context("cannot mount the secrets")?;
        }
        Ok(Self { has_secrets, ..provisioned })
    }

    pub fn for_container(provisions: &Provisions) -> Result<Self> {
        Self::with(provisions, provisions.caches.iter().map(Cache::find).collect::<Result<_>>()?)
    }

    fn with(provisions: &Provisions, caches: Vec<Cache>) -> Result<Self> {
        let mut variables = provisions.variables.clone();
        if let Some(authority) = &provisions.authority {
            variables.extend(trust::install(authority).context("cannot trust the brokers")?);
        }
        Ok(Self { caches, variables, has_secrets: false })
    }

    /// Revokes the secrets, and leaves no trace of a cache in the workspace.
    pub fn tear_down(&self) {
        if self.has_secrets {
            let _ = unmount(SECRETS_DIR, UnmountFlags::DETACH);
        }
        self.caches.iter().rev().for_each(Cache::tear_down);
    }
}

fn mount_secrets(secrets: &[(String, Vec<u8>)]) -> Result<()> {
    let hardened = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    boot::mount("secrets", SECRETS_DIR, "tmpfs", hardened, "mode=555")?;
    for (name, value) in secrets {
        fs::write(Path::new(SECRETS_DIR).join(name), value)?;
    }
    Ok(mount_remount(SECRETS_DIR, hardened | MountFlags::RDONLY, "")?)
}
