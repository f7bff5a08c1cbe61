//! API keys. A key has 192 random bits, so one fast hash keeps it as safe as a slow one would.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use hotcell_api::{Key, Result, Scope, Trust};
use hotcell_records::Records;
use hotcell_sync::lock;
use hotcell_tenant::{Caller, Tenant, TenantRegistry};
use tokio_util::sync::CancellationToken;

/// The keys that are not revoked.
pub struct Keys {
    registry: Arc<TenantRegistry>,
    by_hash: Mutex<HashMap<String, Caller>>,
}

impl Keys {
    pub(crate) fn load(records: &Records, registry: &Arc<TenantRegistry>) -> Result<Arc<Self>> {
        let keys = Self { registry: registry.clone(), by_hash: Mutex::default() };
        for key in records.read_now(|tables| tables.unfinished::<Key, String>())? {
            if let Some(tenant) = registry.with_id(&key.tenant) {
                keys.add(tenant, &key.record, key.job);
            }
        }
        Ok(Arc::new(keys))
    }

    /// Reloads a tenant's keys from the database, and revokes those that are gone.
    pub(crate) fn refresh(&self, records: &Records, tenant: &Arc<Tenant>) -> Result<()> {
        let unrevoked =
            records.read_now(|tables| tables.unfinished_of::<Key, String>(Some(&tenant.id)))?;
        let ids: HashSet<_> = unrevoked.iter().map(|key| key.record.id.as_str()).collect();
        self.revoke_where(|caller| caller.tenant.id == tenant.id && !ids.contains(caller.actor()));
        for key in unrevoked {
            if !lock(&self.by_hash).contains_key(&key.job) {
                self.add(tenant.clone(), &key.record, key.job);
            }
        }
        Ok(())
    }

    pub(crate) fn revoke_where(&self, is_doomed: impl Fn(&Caller) -> bool) {
        for (_, caller) in lock(&self.by_hash).extract_if(|_, caller| is_doomed(caller)) {
            caller.revoked.cancel();
        }
    }

    pub(crate) fn add(&self, tenant: Arc<Tenant>, key: &Key, hash: String) {
        let revoked = tenant.deleted.child_token();
        lock(&self.by_hash).insert(
            hash,
            Caller {
                tenant,
                scope: key.scope,
                trust: key.trust,
                key: Some(key.id.clone()),
                revoked,
            },
        );
    }

    /// Returns the caller that stands for anybody who can open the daemon's socket.
    pub fn owner(&self) -> Caller {
        let tenant = self.registry.default.clone();
        Caller {
            tenant,
            scope: Scope::Admin,
            trust: Trust::Internal,
            key: None,
            revoked: CancellationToken::new(),
        }
    }

    pub fn authenticate(&self, key: &[u8]) -> Option<Caller> {
        lock(&self.by_hash)
            .get(&hash_key(key))
            .filter(|caller| !caller.revoked.is_cancelled())
            .cloned()
    }

    pub fn caller_of_voucher(&self, voucher: &str) -> Option<Caller> {
        let (tenant, scope, trust): (String, _, _) = serde_json::from_str(voucher).ok()?;
        Some(Caller { tenant: self.registry.with_id(&tenant)?, scope, trust, ..self.owner() })
    }

    /// Finds a caller by its [`Caller::actor`].
    pub(crate) fn caller_named(&self, actor: &str) -> Option<Caller> {
        let keys = lock(&self.by_hash);
        let of_key = keys.values().find(|it| it.actor() == actor && !it.revoked.is_cancelled());
        of_key.cloned().or_else(|| Some(self.owner()).filter(|owner| owner.actor() == actor))
    }
}

pub fn hash_key(key: &[u8]) -> String {
    blake3::hash(key).to_hex().to_string()
}
