//! Webhooks: a tenant's events, sent to its own server.

mod delivery;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hotcell_api::{
    Code, Error, NewWebhook, Result, Webhook, WebhookPage, WebhookRequest, timestamp, to_base64,
};
use hotcell_guests::{GuestServices, HostResources};
use hotcell_home::config::Config;
use hotcell_records::{ADMINISTRATION, Durability, Paging, Record, Records, Table, Tables, new_id};
use hotcell_runtime::random_bytes;
use hotcell_sync::blocking;
use hotcell_tenant::{Caller, Tenant, TenantRegistry};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use self::delivery::{Courier, route_to};
use crate::events::EventReader;
use crate::replication::Replication;
use crate::urls::parse_http_url;

const MAX_WEBHOOKS: u32 = 16;
/// How soon a host notices that it has become the one that delivers.
const LEADER_CHECK: Duration = Duration::from_secs(2);

#[derive(Clone, Serialize, Deserialize)]
struct WebhookRecord {
    /// The tenant's id.
    tenant: String,
    #[serde(flatten)]
    webhook: Webhook,
    sealed_key: String,
    /// Every event up to here has been delivered.
    cursor: String,
}

impl Record for WebhookRecord {
    const TABLE: &str = "webhooks";

    fn key(&self) -> String {
        self.webhook.webhook.clone()
    }
}

pub struct Webhooks {
    config: Arc<Config>,
    records: Records,
    registry: Arc<TenantRegistry>,
    replication: Arc<dyn Replication>,
    changed: Notify,
}

impl Webhooks {
    pub(crate) fn new(
        host: &HostResources,
        below: &GuestServices,
        replication: &Arc<dyn Replication>,
    ) -> Arc<Self> {
        Arc::new(Self {
            config: host.config.clone(),
            records: host.records.clone(),
            registry: below.registry.clone(),
            replication: replication.clone(),
            changed: Notify::new(),
        })
    }

    /// The webhook gets the events from now on.
    pub async fn create(
        self: &Arc<Self>,
        caller: &Caller,
        WebhookRequest { url, mut events }: WebhookRequest,
    ) -> Result<NewWebhook> {
        let (tenant, (url, target)) = (&caller.tenant, parse_http_url(&url)?);
        tenant.require_open()?;
        route_to(&self.config, tenant, url.as_str()).await?;
        events.sort_by_key(|kind| *kind as u8);
        events.dedup();
        let (key, created_at) = (random_bytes::<32>()?, timestamp(SystemTime::now()));
        let webhook =
            Webhook { webhook: new_id('w')?, url: url.into(), events, created_at, error: None };
        let record = WebhookRecord {
            tenant: tenant.id.clone(),
            webhook: webhook.clone(),
            sealed_key: tenant.seal(&key)?,
            cursor: EventReader::new(tenant, Some("now".into())).read(None).await?.next_cursor,
        };
        self.change(caller, move |actor, tables| {
            if tables.count::<WebhookRecord>(&record.tenant)? >= MAX_WEBHOOKS {
                return Err(Code::LimitExceeded.because(format!(
                    "a tenant can have at most {MAX_WEBHOOKS} webhooks; remove one"
                )));
            }
            tables.insert(&record.tenant, &record, &())?;
            // The rest of a URL may be a secret.
            let detail = format!("{} {target}", record.key());
            actor.audit(tables, "webhook.create", (&record.tenant, &actor.tenant.name), &detail)
        })
        .await?;
        Ok(NewWebhook { webhook, secret: format!("whsec_{}", to_base64(&key)) })
    }

    pub async fn list(&self, tenant: &Tenant, paging: Paging) -> Result<WebhookPage> {
        let (records, next_cursor) =
            self.records.page(Some(&tenant.id), "", paging, |_| true).await?;
        let webhooks = records.into_iter().map(|it: WebhookRecord| it.webhook).collect();
        Ok(WebhookPage { webhooks, next_cursor })
    }

    pub async fn webhook(&self, tenant: &Tenant, id: &str) -> Result<Webhook> {
        Ok(self.record(tenant, id).await?.webhook)
    }

    pub async fn remove(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<()> {
        let mut found = Some(self.record(&caller.tenant, id).await?);
        // In a fleet, the deletion may lose a race with the host that saves the webhook's progress.
        while let Some(record) = found {
            self.change(caller, move |actor, tables| {
                tables.delete(&record)?;
                actor.audit(
                    tables,
                    "webhook.remove",
                    (&record.tenant, &actor.tenant.name),
                    &record.key(),
                )
            })
            .await?;
            found = self.records.find(&caller.tenant.id, id).await?;
        }
        Ok(())
    }

    async fn record(&self, tenant: &Tenant, id: &str) -> Result<WebhookRecord> {
        let found = self.records.find(&tenant.id, id).await?;
        found.ok_or_else(|| Error::absent("webhook", id, "hotcell webhook list"))
    }

    async fn change(
        self: &Arc<Self>,
        caller: &Caller,
        change: impl FnOnce(&Caller, &Tables<'_>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (service, actor) = (self.clone(), caller.clone());
        let changed = caller.tenant.run_detached(async move {
            let batch = Table::Webhook.batch_of(&actor.tenant.id);
            service
                .records
                .write(Durability::PowerLoss, move |tables| change(&actor, tables))
                .await?;
            service.note_change();
            service.replication.publish_batch(&batch).await?;
            service.replication.publish_batch(ADMINISTRATION).await
        });
        changed.await
    }

    /// Has the webhooks read anew, after one was added or removed.
    pub fn note_change(&self) {
        self.changed.notify_one();
    }

    /// Keeps one courier for each webhook, for as long as this host is the leader.
    pub(crate) async fn deliver(self: Arc<Self>) {
        let (mut couriers, mut is_stale) = (HashMap::new(), true);
        loop {
            if !self.replication.is_leader() {
                couriers.clear();
                is_stale = true;
            } else if is_stale {
                let started = self.start_couriers(&mut couriers).await;
                is_stale = started
                    .inspect_err(|error| tracing::error!(%error, "cannot read the webhooks"))
                    .is_err();
            }
            is_stale |= timeout(LEADER_CHECK, self.changed.notified()).await.is_ok();
        }
    }

    async fn start_couriers(
        &self,
        couriers: &mut HashMap<String, AbortOnDropHandle<()>>,
    ) -> Result<()> {
        let records = self.records.clone();
        let all: Vec<WebhookRecord> = blocking(move || records.all(None, "").collect()).await?;
        let mut earlier = std::mem::take(couriers);
        for record in all {
            let Some(tenant) = self.registry.with_id(&record.tenant) else { continue };
            let (id, deleted) = (record.key(), tenant.deleted.clone());
            let courier = earlier.remove(&id).unwrap_or_else(|| {
                let deliver = Courier { config: self.config.clone(), tenant, record }.deliver();
                AbortOnDropHandle::new(tokio::spawn(async move {
                    _ = deleted.run_until_cancelled(deliver).await
                }))
            });
            couriers.insert(id, courier);
        }
        Ok(())
    }
}
