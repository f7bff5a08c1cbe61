//! Replaces the host's keys while it serves.

use std::sync::Arc;

use hotcell_api::{HostKey, Result, word};
use hotcell_evidence::{HostKeys, Keyring};
use hotcell_guests::HostResources;
use hotcell_records::Records;
use hotcell_sync::blocking;
use hotcell_tenant::Caller;

use crate::replication::Replication;

#[derive(Clone)]
pub struct Rotations {
    keys: Arc<HostKeys>,
    records: Records,
    replication: Arc<dyn Replication>,
}

impl Rotations {
    pub(crate) fn new(host: &HostResources, replication: &Arc<dyn Replication>) -> Self {
        let (keys, records) = (host.host_keys.clone(), host.records.clone());
        Self { keys, records, replication: replication.clone() }
    }

    pub async fn rotate(&self, caller: &Caller, key: HostKey) -> Result<()> {
        let (service, actor) = (self.clone(), caller.clone());
        let rotated = caller.tenant.run_detached(async move {
            let Self { keys, records, replication } = service;
            replication.rotate(key).await?;
            let stands_alone = replication.host_name().is_none();
            blocking(move || match key {
                HostKey::Receipts => Ok(keys.replace_signing_key()?),
                HostKey::Tokens => Ok(keys.change_own_ring(Keyring::replace_token_key)?),
                HostKey::Secrets => {
                    keys.change_own_ring(|ring| ring.add_key().map(|()| ring.use_newest_key()))?;
                    records.reseal(stands_alone)
                }
            })
            .await?;
            replication.announce().await;
            actor.audit_best_effort("host.rotate", word(key)).await;
            Ok(())
        });
        rotated.await
    }
}
