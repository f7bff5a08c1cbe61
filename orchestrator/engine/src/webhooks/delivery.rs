//! Delivers one webhook's events at least once, signed as Standard Webhooks describes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::future::ready;
use futures_util::{StreamExt, stream};
use hotcell_api::{Code, Result, TenantEvent, to_base64};
use hotcell_egress::{Policy, Route};
use hotcell_home::config::Config;
use hotcell_records::Durability;
use hotcell_sync::blocking;
use hotcell_tenant::Tenant;
use ring::hmac;
use tokio::time::sleep;

use super::WebhookRecord;
use crate::events::EventReader;
use crate::urls::parse_http_url;

/// The events of this many tasks and sandboxes are under way at a time.
const IN_FLIGHT: usize = 8;
const EVENTS_AT_ONCE: u32 = 100;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_mins(5);

/// Checks the URL's address as the proxy would for a guest that asked for all of the ceiling.
pub(super) async fn route_to(config: &Config, tenant: &Tenant, url: &str) -> Result<Route> {
    let ((url, target), egress) = (parse_http_url(url)?, &config.egress);
    if !egress.enabled {
        return Err(Code::Forbidden
            .because("this host sends nothing out; its operator can set egress.enabled"));
    }
    let ceiling = tenant.ceiling.borrow().clone();
    let own =
        target.parse().map_err(|error| Code::InvalidRequest.because(format!("url: {error}")))?;
    let policy = Policy {
        rules: ceiling.iter().cloned().chain([own]).collect(),
        ceiling,
        tenant: tenant.name.clone(),
        api_port: config.server.listen.map(|address| address.port()),
        ..Policy::default()
    };
    let uplink = egress.uplink();
    blocking(move || {
        let route = Route::check(&policy, url.as_str(), uplink);
        route.map_err(|why| Code::Forbidden.because(format!("url: {why}")))
    })
    .await
}

pub(super) struct Courier {
    pub config: Arc<Config>,
    pub tenant: Arc<Tenant>,
    pub record: WebhookRecord,
}

/// The events that wait, in order for each task and sandbox.
type Pending = BTreeMap<String, VecDeque<TenantEvent>>;

impl Courier {
    pub async fn deliver(mut self) {
        let mut reader = EventReader::new(&self.tenant, Some(self.record.cursor.clone()));
        loop {
            let page = match reader.await_next(EVENTS_AT_ONCE).await {
                Ok(page) => page,
                Err(error) => {
                    tracing::error!(webhook = self.record.webhook.webhook, %error, "cannot read its events");
                    sleep(FIRST_PAUSE).await;
                    continue;
                }
            };
            let (kinds, mut pending) = (&self.record.webhook.events, Pending::new());
            for event in
                page.events.into_iter().filter(|it| kinds.is_empty() || kinds.contains(&it.event))
            {
                pending.entry(event.work().into()).or_default().push_back(event);
            }
            // Skipped events are not worth a write. A restart skips them again.
            if pending.is_empty() {
                continue;
            }
            let count = |pending: &Pending| pending.values().map(VecDeque::len).sum::<usize>();
            let (mut pause, mut left) = (FIRST_PAUSE, count(&pending));
            while let Err(error) = self.send(&mut pending).await {
                // A receiver that takes some events is not down.
                if count(&pending) < left {
                    (pause, left) = (FIRST_PAUSE, count(&pending));
                }
                self.save(Some(format!("{error}; its events wait, and are sent again"))).await;
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
            self.record.cursor = page.next_cursor;
            self.save(None).await;
        }
    }

    /// Removes each event that is delivered. After a failure, it starts on no further work.
    async fn send(&self, pending: &mut Pending) -> Result<()> {
        let route = route_to(&self.config, &self.tenant, &self.record.webhook.url).await?;
        let key = hmac::Key::new(
            hmac::HMAC_SHA256,
            &self.tenant.unseal::<[u8; 32]>(&self.record.sealed_key)?,
        );
        let failure = std::sync::OnceLock::new();
        let queues =
            stream::iter(pending.values_mut()).take_while(|_| ready(failure.get().is_none()));
        let sent = queues.for_each_concurrent(IN_FLIGHT, |events| async {
            if let Err(error) = post_all(&route, &key, events).await {
                failure.get_or_init(|| error);
            }
        });
        Box::pin(sent).await;
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// If this is lost, some events are only sent twice.
    async fn save(&mut self, error: Option<String>) {
        self.record.webhook.error = error;
        let record = self.record.clone();
        let saved = self.tenant.records().write(Durability::DaemonCrash, move |tables| {
            // A rotation may have encrypted the key again.
            let stored = tables.find::<WebhookRecord>(&record.tenant, &record.webhook.webhook)?;
            stored.map_or(Ok(()), |it| {
                tables.update(&WebhookRecord { sealed_key: it.sealed_key, ..record })
            })
        });
        let _ = saved.await;
    }
}

async fn post_all(
    route: &Route,
    key: &hmac::Key,
    events: &mut VecDeque<TenantEvent>,
) -> Result<()> {
    while let Some(event) = events.front() {
        let (id, body) = (&event.id, serde_json::to_string(event)?);
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let signature = hmac::sign(key, format!("{id}.{now}.{body}").as_bytes());
        let headers = [
            ("content-type", "application/json".into()),
            ("webhook-id", id.clone()),
            ("webhook-timestamp", now.to_string()),
            ("webhook-signature", format!("v1,{}", to_base64(signature.as_ref()))),
        ];
        let posted = route.post(&headers, body).await;
        posted.map_err(|error| {
            Code::Unavailable.because(format!("the event {id} was not delivered: {error:#}"))
        })?;
        events.pop_front();
    }
    Ok(())
}
