//! The mode `key`, in which each key has an instance of its own.

use std::sync::Arc;

use hotcell_api::{Code, Result, ServiceMode};
use hotcell_sync::lock;
use serde_json::json;

use super::{Admitted, RunningService, State, mode_has_changed};
use crate::sandbox::InstanceHandle;

impl State {
    /// The id of the key's instance, if it is among the slots and still counts.
    fn slot_of(&self, hash: &str) -> Option<String> {
        let instance = &self.slots.get(self.keys.get(hash)?)?.instance;
        (!instance.is_ending() && !self.is_outdated(&instance.about)).then(|| instance.id().into())
    }
}

impl RunningService {
    /// A key may be a session's secret, so only this hash is shown.
    pub fn hash_of(&self, key: &str) -> String {
        self.launcher.sandboxes.blind_hash(&json!(["key", self.id, key]))
    }

    /// The id of the key's instance, on whichever host it is.
    pub async fn sandbox_of(&self, hash: &str) -> Result<Option<String>> {
        if let Some(id) = lock(&self.state).slot_of(hash) {
            return Ok(Some(id));
        }
        let (record, hash) = (self.record(), hash.to_owned());
        self.launcher
            .records
            .look_up(&self.tenant.id, move |it| it.instance_with_key(&record, &hash))
            .await
    }

    pub(super) async fn admit_by_key(self: &Arc<Self>, key: &str) -> Result<Admitted> {
        let hash = self.hash_of(key);
        let at_once = self.take_keyed(&mut lock(&self.state), &hash, InstanceHandle::is_ready);
        if let Some(admitted) = at_once {
            return admitted.awake().await;
        }
        let _waiting = self.join_queue()?;
        let mut turn = self.queues.lock(&hash).await;
        loop {
            let (service, key, wanted) = (self.clone(), key.to_owned(), hash.clone());
            // The turn goes along, so that a client who leaves does not let a second start begin.
            let found = self.tenant.run_detached(async move {
                Ok((service.find_or_start(&key, &wanted).await?, turn))
            });
            let instance;
            (instance, turn) = found.await?;
            let admitted = self.until(|state| {
                if instance.is_ending() || state.is_outdated(&instance.about) {
                    return Some(Ok(None));
                }
                state.insert(instance.clone());
                self.take_keyed(state, &hash, |_| true).map(|it| Ok(Some(it)))
            });
            if let Some(admitted) = admitted.await? {
                return admitted.awake().await;
            } else if instance.is_ending() {
                instance.await_end().await;
                self.tenant.require_open()?;
            }
        }
    }

    fn take_keyed(
        self: &Arc<Self>,
        state: &mut State,
        hash: &str,
        fits: impl Fn(&InstanceHandle) -> bool,
    ) -> Option<Admitted> {
        let (id, most) = (state.slot_of(hash)?, state.scaling().concurrency);
        let slot = state
            .slots
            .get_mut(&id)
            .filter(|slot| slot.in_flight < most && fits(&slot.instance))?;
        Some(self.occupy(slot))
    }

    async fn find_or_start(&self, key: &str, hash: &str) -> Result<InstanceHandle> {
        let sandboxes = &self.launcher.sandboxes;
        let here = |id: String| {
            sandboxes.instance(&self.tenant, &id).ok_or_else(|| {
                Code::Conflict.because("the key's instance is ending, or is on another host")
            })
        };
        if let Some(id) = self.sandbox_of(hash).await? {
            return here(id);
        }
        // Another host may have got a request with the same key.
        let _alone = self.launcher.replication.lock(&format!("key {hash}")).await?;
        if let Some(id) = self.sandbox_of(hash).await? {
            return here(id);
        }
        self.count_new_key().await?;
        self.start((Some(key), Some(hash.into()))).await
    }

    /// Counts an instance as starting, unless the service has all the keys that it may have.
    async fn count_new_key(&self) -> Result<()> {
        let _one_at_a_time = self.queues.lock("").await;
        // An instance that is recorded between these two counts twice, and never not at all.
        let record = self.record();
        let starting = lock(&self.state).starting;
        let counted = self
            .launcher
            .records
            .look_up(&self.tenant.id, move |it| it.count_keys(&record).map(Some));
        let (counted, mut state) = (counted.await?.unwrap_or(0), lock(&self.state));
        let most = state.scaling().max_keys;
        if state.scaling().mode != ServiceMode::Key {
            return Err(mode_has_changed());
        } else if counted + starting >= most {
            return Err(Code::QuotaExceeded.because(format!(
                "the service has {most} keys, which is its max_keys; its owner can raise that, or remove instances"
            )));
        }
        state.starting += 1;
        Ok(())
    }
}
