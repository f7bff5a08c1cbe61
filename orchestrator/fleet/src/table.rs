//! A bucket of JetStream's key-value store. Every read is the leader's.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use async_nats::HeaderMap;
use async_nats::header::{NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, NATS_MESSAGE_ID};
use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::stream::{Config, DiscardPolicy, LastRawMessageErrorKind, Stream};
use bytes::Bytes;

use crate::nats::Link;
use crate::{Nats, Result};

const OPERATION: &str = "KV-Operation";
/// A key that is written only to learn a revision.
const BARRIER: &str = "barrier";

#[derive(Debug, Clone)]
pub struct Entry {
    pub key: String,
    /// `None` for the mark that a deletion leaves.
    pub value: Option<Bytes>,
    /// Counts up through all of the table's writes.
    pub revision: u64,
    /// By the server's clock.
    pub written_at: SystemTime,
}

pub enum Swap {
    Done(Entry),
    /// With what is there instead.
    Refused(Option<Entry>),
}

pub struct KvTable {
    pub(crate) nats: Nats,
    pub(crate) stream: Stream,
    pub(crate) link: Link,
    prefix: String,
    /// The server that is known to have applied all that came before its election.
    leader: Mutex<Option<String>>,
}

impl KvTable {
    pub async fn open(nats: &Nats, name: &str) -> Result<Self> {
        let prefix = format!("$KV.{name}.");
        // As the client library makes a bucket, but without reads from followers.
        let config = Config {
            name: format!("KV_{name}"),
            subjects: vec![format!("{prefix}>")],
            max_messages_per_subject: 1,
            allow_rollup: true,
            deny_delete: true,
            duplicate_window: Duration::from_mins(2),
            discard: DiscardPolicy::New,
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

    /// It has failed for longer than an election takes.
    pub fn is_down(&self) -> bool {
        self.link.is_down()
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

    /// Writes or, with `None`, deletes, if the key is at `revision`: 0 for one that is not there. A
    /// try whose answer was lost is recognised by its value.
    pub async fn swap(&self, key: &str, value: Option<Bytes>, revision: u64) -> Result<Swap> {
        let mut headers = HeaderMap::new();
        headers.insert(NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, revision.to_string());
        // A cluster checks that before it replicates the write, and up to 2.9.20 lets two pass that
        // arrive together. Of two with one id, it keeps only the first.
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

    /// Removes the mark of a deletion, unless the key has been written since.
    pub async fn forget(&self, key: &str, revision: u64) -> Result<()> {
        let purge =
            || self.stream.purge().filter(self.subject(key)).sequence(revision + 1).into_future();
        self.link.insist(purge).await.map(drop)
    }

    /// At least that of every write that was confirmed before this call.
    pub async fn last_revision(&self) -> Result<u64> {
        let info = self.link.insist(|| self.stream.get_info()).await?;
        let leader = info.cluster.map_or(Some(String::new()), |cluster| cluster.leader);
        let known = || self.leader.lock().unwrap_or_else(PoisonError::into_inner);
        if leader.is_some() && leader == *known() {
            return Ok(info.state.last_sequence);
        }
        // During an election any server answers, and its winner may still be applying its log.
        let revision = self.put(BARRIER, Bytes::new()).await?;
        *known() = leader;
        Ok(revision)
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
