//! The built-in templates that few hosts need. `hotcell setup` makes each on its first use.

use std::sync::Arc;

use hotcell_api::{Code, Result};
use hotcell_home::Disk;
use hotcell_runtime::{Runtime, assets, warden};
use hotcell_sync::blocking;
use tokio::sync::Mutex;

use super::Template;
use crate::resources::HostResources;

/// What the archive, the unpacked files and the image of one template take at most.
const NEEDED_BYTES: u64 = 4 << 30;

pub struct OptionalTemplates {
    runtime: Arc<Runtime>,
    disk: Arc<Disk>,
    /// Why this daemon cannot make one itself.
    obstacle: Option<&'static str>,
    making: Mutex<()>,
}

impl OptionalTemplates {
    pub fn new(host: &HostResources) -> Self {
        let obstacle = match (host.emulated, host.config.egress.enabled) {
            (true, _) => Some("an emulated host cannot make it, and needs a restart to see it"),
            (_, false) => Some("it downloads nothing while egress.enabled is false"),
            _ => None,
        };
        Self {
            runtime: host.runtime.clone(),
            disk: host.disk.clone(),
            obstacle,
            making: Mutex::default(),
        }
    }

    pub async fn make(&self, name: &'static str) -> Result<Template> {
        let _alone = self.making.lock().await;
        let lacks = move |why: &str| {
            Code::UnknownTemplate.because(format!(
                "this host lacks the template {name}; run `hotcell setup --template {name}` on it, since {why}"
            ))
        };
        let (runtime, disk, obstacle) = (self.runtime.clone(), self.disk.clone(), self.obstacle);
        blocking(move || {
            if runtime.assets.find(&assets::template(name))?.is_none() {
                obstacle.map_or(disk.require_room(NEEDED_BYTES), |why| Err(lacks(why)))?;
                tracing::info!(template = name, "making a built-in template");
                if let Err(error) = warden::make_template(name) {
                    // Its output can show the host's mirrors and proxies, so no tenant sees it.
                    tracing::error!(template = name, "cannot make it: {error}");
                    return Err(lacks("the daemon has failed to make it, as its log shows"));
                }
            }
            Ok(Template::built_in(&runtime.import_template(name)?)?)
        })
        .await
    }
}
