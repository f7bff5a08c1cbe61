//! Finds the volumes that a request mounts.

use std::collections::HashSet;
use std::path::Path;

use hotcell_api::{Code, Result, word};
use hotcell_tenant::Tenant;

use super::Planner;
use crate::plan::Plan;

impl Planner {
    /// Fills in each volume's tree. Less trusted code must not affect more trusted work through one.
    pub(super) async fn find_volumes(&self, tenant: &Tenant, plan: &mut Plan) -> Result<()> {
        let (workspace, mut names) = (plan.workspace().to_owned(), HashSet::new());
        let policy = &mut plan.containment.policy;
        for mounted in &mut policy.volumes {
            let (owner, name, read_only) =
                (tenant.id.clone(), mounted.name.clone(), mounted.read_only);
            let found = self.records.look_up(&tenant.id, move |tables| match read_only {
                true => tables.volume(&owner, &name).map(Some),
                false => tables.idle_volume(&owner, &name).map(Some),
            });
            let Some(volume) = found.await?.map(|record| record.volume) else { continue };
            let (name, trust) = (&volume.name, word(volume.trust));
            if Path::new(&mounted.path).starts_with(&workspace) || !names.insert(name.clone()) {
                return Err(Code::InvalidRequest.because(format!(
                    "mount the volume {name} once, at an absolute path outside {workspace}"
                )));
            } else if policy.trust > volume.trust || (policy.trust < volume.trust && !read_only) {
                return Err(Code::Forbidden.because(format!(
                    "the volume {name} has the trust {trust}, so only such work may write it, and no more \
                     trusted work may read it; give --trust {trust}, or make another volume"
                )));
            }
            mounted.tree = volume.tree;
        }
        Ok(())
    }
}
