//! A JetStream work queue of ids, with a subject and a consumer for each lane.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use async_nats::jetstream::AckKind;
use async_nats::jetstream::consumer::{PullConsumer, pull};
use async_nats::jetstream::stream::{Config, RetentionPolicy, Stream};
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use crate::nats::{ATTEMPT_TIMEOUT, Link, unavailable};
use crate::{Nats, Result};

const FIRST_TIMEOUT: Duration = Duration::from_millis(150);
const ELECTION_PAUSE: Duration = Duration::from_millis(25);

pub struct Queue {
    nats: Nats,
    stream: Stream,
    link: Link,
    name: String,
    /// An id is redelivered if its consumer is silent for this long.
    lease: Duration,
    consumers: Mutex<HashMap<String, PullConsumer>>,
}

pub struct Delivery {
    pub id: String,
    /// The reply subject, with which any process can acknowledge the delivery.
    pub receipt: String,
    pub is_first: bool,
    pub age: Duration,
}

impl Queue {
    pub async fn open(nats: &Nats, name: &str, lease: Duration) -> Result<Self> {
        let config = Config {
            name: name.into(),
            subjects: vec![format!("{name}.*")],
            retention: RetentionPolicy::WorkQueue,
            ..Config::default()
        };
        let (stream, consumers) = (nats.stream(config).await?, Mutex::default());
        Ok(Self {
            nats: nats.clone(),
            stream,
            link: Link::new(nats),
            name: name.into(),
            lease,
            consumers,
        })
    }

    /// Queues an id. If the acknowledgement is lost, the id is queued twice.
    pub async fn push(&self, lane: &str, id: &str) -> Result<()> {
        let push = || async {
            self.nats.jetstream.publish(self.subject(lane), id.to_owned().into()).await?.await
        };
        self.link.insist(push).await.map(drop)
    }

    /// Takes the lane's next message, without waiting if there is none.
    pub async fn pull(&self, lane: &str) -> Result<Option<Delivery>> {
        let consumer = self.consumer(lane).await?;
        let fetch =
            async { consumer.fetch().max_messages(1).messages().await?.next().await.transpose() };
        let fetched = timeout(ATTEMPT_TIMEOUT, fetch).await.unwrap_or_else(|late| Err(late.into()));
        if fetched.is_err() {
            self.consumers.lock().await.remove(lane);
        }
        let Some(message) = fetched.map_err(unavailable)? else { return Ok(None) };
        let info = message.info().map_err(unavailable)?;
        Ok(Some(Delivery {
            id: String::from_utf8_lossy(&message.payload).into_owned(),
            receipt: message.reply.as_deref().unwrap_or_default().into(),
            is_first: info.delivered == 1,
            age: std::time::SystemTime::from(info.published).elapsed().unwrap_or_default(),
        }))
    }

    pub async fn finish(&self, receipt: &str) {
        self.answer(receipt, AckKind::Ack).await;
    }

    pub async fn hand_back(&self, receipt: &str, delay: Option<Duration>) {
        self.answer(receipt, AckKind::Nak(delay)).await;
    }

    pub async fn keep(&self, receipt: &str) {
        self.answer(receipt, AckKind::Progress).await;
    }

    pub async fn remove_lane(&self, lane: &str) -> Result<()> {
        self.consumers.lock().await.remove(lane);
        // The lane may have no consumer.
        let _ = self.stream.delete_consumer(lane).await;
        let purge = || self.stream.purge().filter(self.subject(lane)).into_future();
        self.link.insist(purge).await.map(drop)
    }

    /// Acknowledges a delivery. Errors are ignored, since a lost acknowledgement only causes a
    /// redelivery.
    async fn answer(&self, receipt: &str, kind: AckKind) {
        let sent = self.nats.client.publish(receipt.to_owned(), Bytes::from(kind));
        let _ = timeout(ATTEMPT_TIMEOUT, sent).await;
    }

    async fn consumer(&self, lane: &str) -> Result<PullConsumer> {
        if let Some(known) = self.consumers.lock().await.get(lane) {
            return Ok(known.clone());
        }
        let config = pull::Config {
            durable_name: Some(lane.into()),
            filter_subject: self.subject(lane),
            ack_wait: self.lease,
            max_ack_pending: -1,
            max_waiting: 4096,
            ..pull::Config::default()
        };
        // While a new consumer elects its leader, it may not answer, and it drops every pull.
        let open = || self.stream.get_or_create_consumer(lane, config.clone());
        let (mut limit, started) = (FIRST_TIMEOUT, Instant::now());
        let consumer = loop {
            let Ok(opened) = timeout(limit, open()).await else {
                limit *= 2;
                continue;
            };
            let consumer = opened.map_err(unavailable)?;
            if self.is_led(&consumer) || started.elapsed() > ATTEMPT_TIMEOUT {
                break consumer;
            }
            sleep(ELECTION_PAUSE).await;
        };
        self.consumers.lock().await.insert(lane.into(), consumer.clone());
        Ok(consumer)
    }

    fn is_led(&self, consumer: &PullConsumer) -> bool {
        self.stream.cached_info().config.num_replicas <= 1
            || consumer.cached_info().cluster.as_ref().is_some_and(|it| it.leader.is_some())
    }

    fn subject(&self, lane: &str) -> String {
        format!("{}.{lane}", self.name)
    }
}
