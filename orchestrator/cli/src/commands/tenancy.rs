//! `hotcell key`, `hotcell tenant` and `hotcell audit`.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use hotcell_api::{
    AuditEntry, Code, DEFAULT_TENANT, KEY_PREFIX, Key, KeyRequest, NewKey, Profile, QuotaOverrides,
    Rule, Scope, TenantReport, TenantRequest,
};
use reqwest::Method;

use crate::arguments::{KeyCommand, Quota, TenantCommand};
use crate::client::{Client, has_code};
use crate::terminal::{note, print_json, print_line, print_list, short_time, word};

pub fn key(command: KeyCommand, json: bool) -> Result<u8> {
    let client = Client::connect()?;
    match command {
        KeyCommand::Create { tenant, scope, trust, description } => {
            let request = KeyRequest {
                tenant: Some(tenant),
                scope,
                trust,
                description: description.unwrap_or_default(),
            };
            let new: NewKey = client.post(&["keys"], &request)?;
            if json { print_json(&new) } else { print_line(&new.key) }?;
            let Key { id, tenant, scope, .. } = &new.about;
            note(format_args!(
                "key {id} of the tenant {tenant}, with the scope {}; it is not shown again",
                scope.name()
            ));
            if tenant == DEFAULT_TENANT && *scope == Scope::Admin {
                note("warning: it operates the whole host, and every tenant");
            }
            Ok(0)
        }
        KeyCommand::List { tenant } => {
            let query: Vec<_> = tenant.iter().map(|name| ("tenant", name.as_str())).collect();
            print_keys(&client.list(&["keys"], &query, "keys", u32::MAX)?, json)
        }
        KeyCommand::Revoke { id } => {
            // A secret in the URL path could end up in a proxy's log.
            ensure!(
                !id.starts_with(KEY_PREFIX),
                "name the key by its id, not its secret; `hotcell key list` shows the ids"
            );
            let key: Key = client.post(&["keys", &id, "revoke"], &serde_json::json!({}))?;
            if json { print_json(&key).map(|()| 0) } else { print_keys(&[key], false) }
        }
    }
}

fn print_keys(keys: &[Key], json: bool) -> Result<u8> {
    print_list(
        keys,
        json,
        ["KEY", "TENANT", "SCOPE", "TRUST", "CREATED (UTC)", "REVOKED", "DESCRIPTION"],
        |key| {
            let revoked = key.revoked_at.as_deref().map_or("no".into(), short_time);
            [
                key.id.clone(),
                key.tenant.clone(),
                key.scope.name().into(),
                word(key.trust),
                short_time(&key.created_at),
                revoked,
                key.description.clone(),
            ]
        },
    )
}

pub fn tenant(command: TenantCommand, json: bool) -> Result<u8> {
    let client = Client::connect()?;
    match command {
        TenantCommand::List => {
            print_tenants(&client.list(&["tenants"], &[], "tenants", u32::MAX)?, json)
        }
        TenantCommand::Set { name, defaults, allow, disallow, floor, waive, quota } => {
            let (before, mut ceiling) = match client.get::<TenantReport>(&["tenants", &name], &[]) {
                Err(error) if !has_code(&error, Code::NotFound) => return Err(error),
                Ok(tenant) if !defaults => (tenant.overrides, tenant.ceiling),
                _ => (QuotaOverrides::default(), vec![Rule::PUBLIC]),
            };
            for rule in disallow {
                ensure!(
                    ceiling.contains(&rule),
                    "the ceiling has no rule {rule}; `hotcell tenant list` shows those that it has"
                );
                ceiling.retain(|kept| *kept != rule);
            }
            ceiling.retain(|kept| !allow.contains(kept));
            let request = TenantRequest {
                overrides: quota.over(before),
                ceiling: Some([ceiling, allow].concat()),
                floor: floor.or(defaults.then(|| Profile::first_floor_of(&name))),
                waived: waive.or(defaults.then(Vec::new)).map(FromIterator::from_iter),
            };
            let tenant = client
                .exchange(client.request(Method::PUT, &["tenants", &name], &[]).json(&request))?;
            if json { print_json(&tenant).map(|()| 0) } else { print_tenants(&[tenant], false) }
        }
        TenantCommand::Delete { name } => client.delete(&["tenants", &name]).map(|()| 0),
    }
}

impl Quota {
    fn over(&self, before: QuotaOverrides) -> QuotaOverrides {
        QuotaOverrides {
            sandboxes: self.sandboxes.or(before.sandboxes),
            vcpus: self.vcpus.or(before.vcpus),
            memory_bytes: self.memory.map(|size| size.0).or(before.memory_bytes),
            stored_bytes: self.stored.map(|size| size.0).or(before.stored_bytes),
            requests_per_second: self.requests_per_second.or(before.requests_per_second),
            queued: self.queued.or(before.queued),
        }
    }
}

fn print_tenants(tenants: &[TenantReport], json: bool) -> Result<u8> {
    let titles = [
        "TENANT",
        "SANDBOXES",
        "VCPUS",
        "MEMORY",
        "STORED",
        "QUEUED",
        "REQUESTS/S",
        "FLOOR",
        "WAIVED",
        "CEILING",
    ];
    print_list(
        tenants,
        json,
        titles,
        |TenantReport { name, usage, quota, ceiling, floor, waived, .. }| {
            [
                name.clone(),
                format!("{} / {}", usage.sandboxes, quota.sandboxes),
                format!("{} / {}", usage.vcpus, quota.vcpus),
                format!("{} / {}", ByteSize(usage.memory_bytes), ByteSize(quota.memory_bytes)),
                format!("{} / {}", ByteSize(usage.stored_bytes), ByteSize(quota.stored_bytes)),
                format!("{} / {}", usage.queued, quota.queued),
                quota.requests_per_second.to_string(),
                floor.to_string(),
                if waived.is_empty() {
                    "-".into()
                } else {
                    waived.iter().map(word).collect::<Vec<_>>().join(",")
                },
                ceiling.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "),
            ]
        },
    )
}

pub fn audit(limit: u32, json: bool) -> Result<u8> {
    let entries = Client::connect()?.list(&["audit"], &[], "entries", limit)?;
    print_list(
        &entries,
        json,
        ["TIME (UTC)", "ACTOR", "ACTION", "TENANT", "DETAIL"],
        |entry: &AuditEntry| {
            [
                short_time(&entry.at),
                entry.actor.clone(),
                entry.action.clone(),
                entry.tenant.clone(),
                entry.detail.clone(),
            ]
        },
    )
}
