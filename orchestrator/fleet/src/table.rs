//! A bucket of JetStream's key-value store. All reads go to the stream's leader.

use std::sync::atomic::Ordering;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use async_nats::HeaderMap;
use async_nats::header::{NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, NATS_MESSAGE_ID};
use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::stream::{Config, LastRawMessageErrorKind, Stream};
use bytes::Bytes;

use crate::nats::Link;
use crate::{Nats, Result};

const OPERATION: &str = "KV-Operation";
/// A key that is written only to learn a revision.
const BARRIER: &str = "barrier";

#[derive(Debug, Clone)]
pub struct Entry {
    pub key: String,
    /// The value, or `None` for the tombstone of a deleted key.
    pub value: Option<Bytes>,
    /// A number that increases with every write to the table.
    pub revision: u64,
    /// When the entry was written, by the server's clock.
    pub written_at: SystemTime,
}

pub enum Swap {
    Done(Entry),
    /// The revision did not match. This holds the key's current entry, if any.
    Refused(Option<Entry>),
}

pub struct KvTable {
    pub(crate) nats: Nats,
    pub(crate) stream: Stream,
    pub(crate) link: Link,
    prefix: String,
    /// The stream leader that is known to have applied all writes from before its election.
    leader: Mutex<Option<String>>,
}

impl KvTable {
    pub async fn open(nats: &Nats, name: &str) -> Result<Self> {
        let prefix = format!("$KV.{name}.");
        // This is the client library's bucket configuration, but without reads from followers.
        let config = Config {
            name: format!("KV_{name}"),
            subjects: vec![format!("{prefix}>")],
            max_messages_per_subject: 1,
            allow_rollup: true,
            deny_delete: true,
            duplicate_window: Duration::from_mins(2),
            ..Config::default()
        };
        Ok(Self {
            stream: nats.stream(config).await?,
            link: Link::new(nats),
            nats: nats.clone(),
            prefix,
            leader: Mutex::default(),
        })
    }

    /// Whether the table has been failing for longer than an election takes.
    pub fn is_down(&self) -> bool {
        self.link.is_down()
    }

    /// How often this process has connected to a server.
    pub fn connections(&self) -> u64 {
        self.nats.client.statistics().connects.load(Ordering::Relaxed)
    }

    pub async fn get(&self, key: &str) -> Result<Option<Entry>> {
        let subject = self.subject(key);
        let get = || async {
            match self.stream.get_last_raw_message_by_subject(&subject).await {
                Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => Ok(None),
                found => found.map(Some),
            }
        };
        Ok(self.link.insist(get).await?.map(|found| {
            let headers = Some(&found.headers);
            self.entry(&subject, headers, found.payload, found.sequence, found.time.into())
        }))
    }

    pub async fn put(&self, key: &str, value: Bytes) -> Result<u64> {
        let put =
            || async { self.nats.jetstream.publish(self.subject(key), value.clone()).await?.await };
        Ok(self.link.insist(put).await?.sequence)
    }

    /// Writes a key, or deletes it with `None`, if it is at `revision` (0 for an absent key). A
    /// write whose reply was lost is recognised by its value.
    pub async fn swap(&self, key: &str, value: Option<Bytes>, revision: u64) -> Result<Swap> {
        let mut headers = HeaderMap::new();
        headers.insert(NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, revision.to_string());
        // A cluster checks the revision before it replicates, so NATS up to 2.9.20 can accept two
        // concurrent writes. With the same message id, it keeps only the first.
        headers.insert(NATS_MESSAGE_ID, format!("{key}@{revision}"));
        if value.is_none() {
            headers.insert(OPERATION, "DEL");
        }
        let swap = || async {
            let (headers, payload) = (headers.clone(), value.clone().unwrap_or_default());
            let sent =
                self.nats.jetstream.publish_with_headers(self.subject(key), headers, payload);
            match sent.await?.await {
                Err(error) if error.kind() == PublishErrorKind::WrongLastSequence => Ok(None),
                Ok(answer) if answer.sequence == 0 => Err("another write is under way".into()),
                answer => Ok::<_, async_nats::Error>(
                    Some(answer?).filter(|it| !it.duplicate).map(|it| it.sequence),
                ),
            }
        };
        if let Some(revision) = self.link.insist(swap).await? {
            let written_at = SystemTime::now();
            return Ok(Swap::Done(Entry { key: key.into(), value, revision, written_at }));
        }
        Ok(match self.get(key).await? {
            Some(entry) if entry.value == value => Swap::Done(entry),
            other => Swap::Refused(other),
        })
    }

    /// Purges a deleted key's tombstone, unless the key has been written since.
    pub async fn forget(&self, key: &str, revision: u64) -> Result<()> {
        let purge =
            || self.stream.purge().filter(self.subject(key)).sequence(revision + 1).into_future();
        self.link.insist(purge).await.map(drop)
    }

    /// Returns a revision at least as high as that of every write confirmed before this call.
    pub async fn last_revision(&self) -> Result<u64> {
        let info = self.link.insist(|| self.stream.get_info()).await?;
        let leader = info.cluster.map_or(Some(String::new()), |cluster| cluster.leader);
        let known = || self.leader.lock().unwrap_or_else(PoisonError::into_inner);
        if leader.is_some() && leader == *known() {
            return Ok(info.state.last_sequence);
        }
        // Any server may answer during an election, and a new leader may still be applying its log.
        // Only a write then gives a reliable revision.
        let revision = self.barrier().await?;
        *known() = leader;
        Ok(revision)
    }

    /// Writes nothing but a new revision. The leader has then applied all earlier writes.
    pub async fn barrier(&self) -> Result<u64> {
        self.put(BARRIER, Bytes::new()).await
    }

    pub(crate) fn entry(
        &self,
        subject: &str,
        headers: Option<&HeaderMap>,
        payload: Bytes,
        revision: u64,
        written_at: SystemTime,
    ) -> Entry {
        let operation = headers.and_then(|headers| headers.get(OPERATION));
        Entry {
            key: subject.strip_prefix(&self.prefix).unwrap_or(subject).into(),
            value: operation.is_none_or(|it| it.as_str() == "PUT").then_some(payload),
            revision,
            written_at,
        }
    }

    fn subject(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }
}

impl Entry {
    pub fn age(&self) -> Duration {
        self.written_at.elapsed().unwrap_or_default()
    }
}
