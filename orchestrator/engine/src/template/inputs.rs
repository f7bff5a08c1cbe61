//! The inputs of a build whose client sends no blobs: images that the daemon pulls.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use hotcell_api::{ImageLayer, NetworkSpec, Result, SandboxSpec};
use hotcell_guests::{PullJob, PulledImage};
use hotcell_sync::lock;
use hotcell_tenant::Tenant;
use tokio::sync::Semaphore;

use super::Templates;

const MAX_PULLS: usize = 16;
const MAX_PULLS_OF_A_TENANT: usize = 4;
const MAX_KNOWN_LAYERS: usize = 2000;

pub struct Pulls {
    turns: Semaphore,
    tenants: Mutex<HashMap<String, Arc<OfTenant>>>,
}

struct OfTenant {
    turns: Semaphore,
    /// The blobs of the layers that it has pulled. Its store may have collected some since.
    layers: Mutex<HashMap<hotcell_image::Digest, ImageLayer>>,
}

impl Default for Pulls {
    fn default() -> Self {
        Self { turns: Semaphore::new(MAX_PULLS), tenants: Mutex::default() }
    }
}

impl Templates {
    /// Pulls an image into the tenant's store, from hosts that its ceiling allows.
    pub async fn pull_image(
        &self,
        tenant: &Arc<Tenant>,
        reference: String,
        login: Option<(String, String)>,
    ) -> Result<(hotcell_image::Config, Vec<ImageLayer>)> {
        tenant.require_open()?;
        let new = || {
            OfTenant { turns: Semaphore::new(MAX_PULLS_OF_A_TENANT), layers: Mutex::default() }
                .into()
        };
        let own = lock(&self.pulls.tenants).entry(tenant.id.clone()).or_insert_with(new).clone();
        let _turns = (own.turns.acquire().await, self.pulls.turns.acquire().await);
        let mut known = lock(&own.layers).clone();
        let missing = tenant.missing(known.values().map(|layer| layer.blob).collect()).await?;
        known.retain(|_, layer| !missing.contains(&layer.blob));

        let network = NetworkSpec { allow: self.planner.ceiling(tenant), ..NetworkSpec::default() };
        let plan =
            self.planner.unrouted(tenant, &SandboxSpec { network, ..SandboxSpec::default() })?;
        let recorder = self.guests.new_recorder(tenant, "", &plan);
        recorder.discard_events();
        let (mirrors, room) =
            (self.config.egress.registry_mirrors.clone(), tenant.room_for_layers());
        let job = PullJob { reference, login, mirrors, known, room };
        let PulledImage { config, layers } = job.run(&self.runtime, &recorder).await?;
        let mut known = lock(&own.layers);
        if known.len() > MAX_KNOWN_LAYERS {
            known.clear();
        }
        known.extend(layers.iter().take(MAX_KNOWN_LAYERS).cloned());
        Ok((config, layers.into_iter().map(|(_, layer)| layer).collect()))
    }
}
