//! API keys. A key has 192 random bits, so one fast hash keeps it as safe as a slow one would.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use hotcell_api::{
    Code, DEFAULT_TENANT, Key, KeyPage, KeyRequest, NewKey, Result, Scope, Trust, timestamp, word,
};
use hotcell_home::endpoint::new_key;
use hotcell_protocol::escape_start;
use hotcell_records::{Durability, Paging, Records, new_id};
use hotcell_sync::lock;
use tokio_util::sync::CancellationToken;

use super::registry::Tenants;
use super::tenant::Tenant;
use crate::engine::Engine;

/// Revoked ones count too.
const MAX_KEYS: u32 = 10_000;
const MAX_DESCRIPTION_CHARACTERS: usize = 200;

/// Who makes a request.
#[derive(Clone)]
pub struct Caller {
    pub tenant: Arc<Tenant>,
    pub scope: Scope,
    pub trust: Trust,
    /// The id of its key. The daemon's owner has none.
    pub key: Option<String>,
    /// What it has open must end with this.
    pub revoked: CancellationToken,
}

impl Caller {
    pub fn actor(&self) -> &str {
        self.key.as_deref().unwrap_or("owner")
    }

    /// Tells another host of the fleet what it may do, once this one has checked and counted its key.
    pub fn voucher(&self) -> String {
        serde_json::json!([self.tenant.id, self.scope, self.trust]).to_string()
    }

    /// Whether it may see how the whole host is doing.
    pub fn belongs_to_host(&self) -> bool {
        self.tenant.name == DEFAULT_TENANT
    }

    pub fn is_operator(&self) -> bool {
        self.belongs_to_host() && self.scope == Scope::Admin
    }

    pub fn may_claim(&self, trust: Trust) -> Result<()> {
        if trust <= self.trust {
            return Ok(());
        }
        let (own, wanted) = (word(self.trust), word(trust));
        Err(Code::Forbidden.because(format!(
            "trust: this key may claim at most {own}; use one from `hotcell key create --trust {wanted}`"
        )))
    }

    /// The id of the one tenant that it administers, or `None` for all.
    pub(crate) fn reach(&self) -> Option<&str> {
        (!self.is_operator()).then_some(&self.tenant.id)
    }
}

/// The keys that are not revoked, by their hashes.
pub struct Keys(Mutex<HashMap<String, Caller>>);

impl Keys {
    pub fn load(records: &Records, tenants: &Tenants) -> Result<Self> {
        let keys = Self(Mutex::default());
        for key in records.read_now(|tables| tables.unfinished::<Key, String>())? {
            if let Some(tenant) = tenants.with_id(&key.tenant) {
                keys.add(tenant, &key.record, key.job);
            }
        }
        Ok(keys)
    }

    /// Makes a tenant's keys those that the index has.
    pub fn refresh(&self, records: &Records, tenant: &Arc<Tenant>) -> Result<()> {
        let unrevoked =
            records.read_now(|tables| tables.unfinished_of::<Key, String>(Some(&tenant.id)))?;
        let ids: HashSet<_> = unrevoked.iter().map(|key| key.record.id.as_str()).collect();
        self.revoke_where(|caller| caller.tenant.id == tenant.id && !ids.contains(caller.actor()));
        for key in unrevoked {
            if !lock(&self.0).contains_key(&key.job) {
                self.add(tenant.clone(), &key.record, key.job);
            }
        }
        Ok(())
    }

    pub fn revoke_where(&self, is_doomed: impl Fn(&Caller) -> bool) {
        for (_, caller) in lock(&self.0).extract_if(|_, caller| is_doomed(caller)) {
            caller.revoked.cancel();
        }
    }

    fn add(&self, tenant: Arc<Tenant>, key: &Key, hash: String) {
        let revoked = tenant.deleted.child_token();
        lock(&self.0).insert(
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
}

fn hash(key: &[u8]) -> String {
    blake3::hash(key).to_hex().to_string()
}

impl Engine {
    /// Whoever may open the daemon's socket.
    pub fn owner(&self) -> Caller {
        let tenant = self.tenants.default.clone();
        Caller {
            tenant,
            scope: Scope::Admin,
            trust: Trust::Internal,
            key: None,
            revoked: CancellationToken::new(),
        }
    }

    pub fn authenticate(&self, key: &[u8]) -> Option<Caller> {
        lock(&self.keys.0).get(&hash(key)).filter(|caller| !caller.revoked.is_cancelled()).cloned()
    }

    pub fn caller_of_voucher(&self, voucher: &str) -> Option<Caller> {
        let (tenant, scope, trust): (String, _, _) = serde_json::from_str(voucher).ok()?;
        Some(Caller { tenant: self.tenants.with_id(&tenant)?, scope, trust, ..self.owner() })
    }

    /// For an action that can reach any work of a tenant: the caller's own, unless one is named. No
    /// work is more trusted than the tenant's most trusted key, or in `default` than the owner.
    pub async fn require_trust_of_tenant(&self, caller: &Caller, name: Option<&str>) -> Result<()> {
        if caller.trust == Trust::Internal {
            return Ok(());
        }
        let tenant = match name.map(|name| self.visible_tenant(caller, name)) {
            None => caller.tenant.clone(),
            Some(Ok(tenant)) => tenant,
            Some(Err(_)) => return Ok(()),
        };
        if tenant.name == DEFAULT_TENANT {
            return caller.may_claim(Trust::Internal);
        }
        let id = tenant.id.clone();
        let highest = self.records.scanning(&tenant.id, move |records| {
            records.read_now(|tables| tables.highest_trust_of_keys(&id))
        });
        caller.may_claim(highest.await?)
    }

    /// By its [`Caller::actor`].
    pub(crate) fn caller_named(&self, actor: &str) -> Option<Caller> {
        let keys = lock(&self.keys.0);
        let of_key = keys.values().find(|it| it.actor() == actor && !it.revoked.is_cancelled());
        of_key.cloned().or_else(|| Some(self.owner()).filter(|owner| owner.actor() == actor))
    }

    pub async fn create_key(
        self: &Arc<Self>,
        caller: &Caller,
        request: KeyRequest,
    ) -> Result<NewKey> {
        let KeyRequest { tenant, scope, trust, description } = request;
        caller.may_claim(trust)?;
        if description.chars().count() > MAX_DESCRIPTION_CHARACTERS {
            let limit =
                format!("description: write at most {MAX_DESCRIPTION_CHARACTERS} characters");
            return Err(Code::InvalidRequest.because(limit));
        }
        let name = tenant.unwrap_or_else(|| caller.tenant.name.clone());
        if name != caller.tenant.name && !caller.is_operator() {
            return Err(
                Code::Forbidden.because("tenant: this key can make keys only for its own tenant")
            );
        }
        let (engine, caller) = (self.clone(), caller.clone());
        self.administer(move || {
            let tenant = match caller.is_operator() {
                true => engine.ensure_tenant(&caller, &name)?,
                false => engine.visible_tenant(&caller, &name)?,
            };
            let (key, created_at) = (new_key()?, timestamp(SystemTime::now()));
            let about = Key {
                id: new_id('k')?,
                tenant: name,
                scope,
                trust,
                description,
                created_at,
                revoked_at: None,
            };
            engine.records.write_now(Durability::PowerLoss, |tables| {
                if tables.count_keys(&tenant.id)? >= MAX_KEYS {
                    return Err(Code::LimitExceeded
                        .because(format!("a tenant can be given at most {MAX_KEYS} keys")));
                }
                tables.insert(&tenant.id, &about, &hash(key.as_bytes()))?;
                let detail = format!(
                    "{} with the scope {} and the trust {}",
                    about.id,
                    scope.name(),
                    word(trust)
                );
                caller.audit(tables, "key.create", (&tenant.id, &tenant.name), &detail)
            })?;
            engine.keys.add(tenant, &about, hash(key.as_bytes()));
            Ok(NewKey { key, about })
        })
        .await
    }

    /// An operator sees the keys of all tenants.
    pub async fn keys(
        &self,
        caller: &Caller,
        tenant: Option<String>,
        paging: Paging,
    ) -> Result<KeyPage> {
        let wanted = move |key: &Key| tenant.as_ref().is_none_or(|name| *name == key.tenant);
        let (keys, next_cursor) = self.records.page(caller.reach(), "", paging, wanted).await?;
        Ok(KeyPage { keys, next_cursor })
    }

    /// Its open requests end too. What it has started runs on.
    pub async fn revoke_key(self: &Arc<Self>, caller: &Caller, id: String) -> Result<Key> {
        let (engine, caller) = (self.clone(), caller.clone());
        self.administer(move || {
            let key = engine.records.write_now(Durability::PowerLoss, |tables| {
                let absent = || {
                    let id = escape_start(id.as_bytes(), 17);
                    Code::NotFound.because(format!(
                        "there is no key \"{id}\"; `hotcell key list` shows their ids"
                    ))
                };
                let owner = tables.owner_of_key(&id)?.ok_or_else(absent)?;
                let mut key: Key =
                    tables.find(caller.reach().unwrap_or(&owner), &id)?.ok_or_else(absent)?;
                caller.may_claim(key.trust)?;
                if key.revoked_at.is_none() {
                    key.revoked_at = Some(timestamp(SystemTime::now()));
                    tables.update(&key)?;
                    caller.audit(tables, "key.revoke", (&owner, &key.tenant), &id)?;
                }
                Ok(key)
            })?;
            engine.keys.revoke_where(|caller| caller.key.as_ref() == Some(&id));
            Ok(key)
        })
        .await
    }
}
