//! Makes, lists and revokes API keys.

use std::sync::Arc;
use std::time::SystemTime;

use hotcell_api::{Code, Key, KeyPage, KeyRequest, NewKey, Result, timestamp, word};
use hotcell_home::endpoint::new_key;
use hotcell_protocol::escape_start;
use hotcell_records::{Durability, Paging, new_id};
use hotcell_tenant::Caller;

use super::Tenants;
use crate::keys::hash_key;

/// The most keys that a tenant can have, including revoked ones.
const MAX_KEYS: u32 = 10_000;
const MAX_DESCRIPTION_CHARACTERS: usize = 200;

impl Tenants {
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
        let (service, caller) = (self.clone(), caller.clone());
        self.administer(move || {
            let tenant = match caller.is_operator() {
                true => service.ensure_tenant(&caller, &name)?,
                false => service.visible_tenant(&caller, &name)?,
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
            service.records.write_now(Durability::PowerLoss, |tables| {
                if tables.count::<hotcell_api::Key>(&tenant.id)? >= MAX_KEYS {
                    return Err(Code::LimitExceeded
                        .because(format!("a tenant can be given at most {MAX_KEYS} keys")));
                }
                tables.insert(&tenant.id, &about, &hash_key(key.as_bytes()))?;
                let detail = format!(
                    "{} with the scope {} and the trust {}",
                    about.id,
                    scope.name(),
                    word(trust)
                );
                caller.audit(tables, "key.create", (&tenant.id, &tenant.name), &detail)
            })?;
            service.keys.add(tenant, &about, hash_key(key.as_bytes()));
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

    /// Revokes a key and ends its open requests. Work that it has started keeps running.
    pub async fn revoke_key(self: &Arc<Self>, caller: &Caller, id: String) -> Result<Key> {
        let (service, caller) = (self.clone(), caller.clone());
        self.administer(move || {
            let key = service.records.write_now(Durability::PowerLoss, |tables| {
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
            service.keys.revoke_where(|caller| caller.key.as_ref() == Some(&id));
            Ok(key)
        })
        .await
    }
}
