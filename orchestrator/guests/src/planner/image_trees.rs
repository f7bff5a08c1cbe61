//! A workspace that has a path but no input starts as what the template has at that path.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use hotcell_api::Result;
use hotcell_store::{Digest, Node};
use hotcell_sync::{KeyedMutex, blocking, lock};
use hotcell_tenant::Tenant;

use super::Planner;
use crate::guest::Builder;
use crate::plan::Plan;

const MAX_REMEMBERED: usize = 10_000;

/// The trees that directories of templates have given: the files, and their `.git`.
#[derive(Default)]
pub struct ImageTrees {
    known: Mutex<HashMap<String, [Digest; 2]>>,
    storing: KeyedMutex,
}

impl Planner {
    /// Makes what the template has at the workspace's path the plan's base. The first time, this
    /// takes a guest, which runs none of the template's code.
    pub(super) async fn start_from_image(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        plan: Plan,
    ) -> Result<Plan> {
        let key = format!("{} {:?} {}", tenant.id, plan.template_digest, plan.workspace());
        let _alone = self.image_trees.storing.lock(&key).await;
        let (known, owner) = (lock(&self.image_trees.known).get(&key).copied(), tenant.clone());
        let is_stored = move |trees: &[Digest; 2]| {
            trees.iter().all(|tree| owner.require_sound_tree("base", *tree).is_ok())
        };
        let [base, git_dir] = match blocking(move || Ok(known.filter(is_stored))).await? {
            Some(trees) => trees,
            None => {
                let stored = self.clone().store_image_trees(tenant.clone(), plan.clone());
                let trees = tenant.run_detached(stored).await?;
                let mut known = lock(&self.image_trees.known);
                if known.len() >= MAX_REMEMBERED {
                    known.clear();
                }
                *known.entry(key).insert_entry(trees).get()
            }
        };
        Ok(Plan { base, git_dir: Some(git_dir).filter(|it| *it != Node::empty_digest()), ..plan })
    }

    async fn store_image_trees(
        self: Arc<Self>,
        tenant: Arc<Tenant>,
        plan: Plan,
    ) -> Result<[Digest; 2]> {
        tenant.require_open()?;
        let (template, profile) =
            (plan.find_template(&self.catalog, &tenant)?, self.profiles.strictest());
        tenant.require_within_floor(profile)?;
        self.pools.fetch_template(&tenant, &template).await?;
        let size = self.catalog.size_of(&template, plan.vcpus, plan.memory_mib);
        let mut ticket = self.admission.ticket_within_quota(&tenant, size.load()).await?;
        ticket.admitted().await;
        let offline = Plan { containment: Default::default(), ..plan };
        let recorder = self.guests.new_recorder(&tenant, "", &offline);
        recorder.discard_events();
        let _writes = tenant.pin_new_objects();
        let machine = self.catalog.machine(&template, size)?;
        let guest = Builder::start(&self.guests, &recorder, machine, profile).await?;
        let path = offline.workspace();
        Ok([guest.store_tree(path).await?, guest.store_tree(&format!("{path}/.git")).await?])
    }
}
