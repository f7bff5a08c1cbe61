//! Encodes records for NATS. Each is compressed, and encrypted together with its key, so NATS can
//! neither read nor forge one. A record too large for a message goes to S3.

use std::collections::BTreeMap;
use std::time::SystemTime;

use hotcell_api::{Code, Profile, Result};
use hotcell_fleet::Entry;
use hotcell_records::{Content, Record, ReplicaState, Table, position_at};
use hotcell_store::Digest;
use hotcell_tenant::Load;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::bundles::Bundle;
use super::files::{StoredFile, file_key};
use super::{Fleet, id_of_token, token};

const FORMAT: u8 = 1;
/// A larger row goes to S3. By default, NATS limits a message to 1 MiB.
const MAX_INLINE_BYTES: usize = 256 << 10;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Row {
    pub content: Content,
    pub about: RowMetadata,
    pub writer: String,
}

/// What hosts need to know of a record without reading it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RowMetadata {
    /// The only host that may write this task or sandbox, or the host that finished it.
    pub holder: Option<String>,
    /// The work index's entry for a task or sandbox, until it finishes.
    pub post: Option<WorkInfo>,
    pub trees: Vec<Digest>,
    pub blobs: Vec<Digest>,
    /// The record's files, by their paths in the tenant's directory.
    pub files: BTreeMap<String, StoredFile>,
    /// The bundle that holds the record's small objects and files.
    pub parcel: Option<Bundle>,
    /// The digest of the S3 file that holds the row, if it is too large for NATS.
    pub spill: Option<String>,
    /// The bytes that count against the storage quota, apart from objects.
    pub bytes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WorkInfo {
    Task(TaskInfo),
    Sandbox(SandboxInfo),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TaskInfo {
    pub load: Load,
    pub places: u64,
    pub profile: Profile,
    pub attempt: u32,
    /// The receipt of the queue's delivery, once a host has pulled the task.
    pub receipt: Option<String>,
    /// A cancelled task is not retried if its host is lost.
    pub is_cancelled: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SandboxInfo {
    pub is_paused: bool,
    /// The fingerprint of the host that last saved the sandbox's memory.
    pub machine: String,
    #[serde(default)]
    pub profile: Profile,
    #[serde(rename = "pass_holders")]
    pub token_holders: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Stored {
    Inline(Box<Row>),
    Spilled { tenant: String, digest: String },
}

impl Row {
    pub fn new(tenant: &str) -> Self {
        let content = Content {
            tenant: tenant.into(),
            sequence: position_at(SystemTime::now()),
            ..Content::default()
        };
        Self { content, ..Self::default() }
    }

    pub fn record<R: Record>(&self) -> Result<R> {
        Ok(serde_json::from_str(&self.content.record)?)
    }

    pub fn job<J: DeserializeOwned>(&self) -> Result<Option<J>> {
        Ok(serde_json::from_str(self.content.job.as_deref().unwrap_or("null"))?)
    }

    /// Stores a record and its job in the row. A finished record keeps no job.
    pub fn set(&mut self, record: &impl Record, job: &impl Serialize) -> Result<()> {
        let content = &mut self.content;
        (content.record, content.finished) = (serde_json::to_string(record)?, record.is_finished());
        content.job = (!content.finished).then(|| serde_json::to_string(job)).transpose()?;
        Ok(())
    }
}

impl RowMetadata {
    pub(super) fn of(replica: &ReplicaState) -> Result<Self> {
        let about = serde_json::from_str(replica.about.as_deref().unwrap_or("{}"))?;
        Ok(Self { holder: replica.holder.clone(), ..about })
    }

    pub(super) fn file_digests(&self) -> impl Iterator<Item = &String> {
        let parcel = self.parcel.iter().map(|parcel| &parcel.digest);
        self.files.values().map(|file| &file.digest).chain(&self.spill).chain(parcel)
    }
}

pub(super) fn key_of(kind: Table, id: &str) -> String {
    format!("{}.{}", kind.table(), token(id))
}

pub(super) fn parse_key(key: &str) -> Option<(Table, String)> {
    let (table, id) = key.split_once('.')?;
    Some((Table::of_table(table)?, id_of_token(id)))
}

impl Fleet {
    /// Reads a row and its replication state from this host's index.
    pub async fn row(&self, kind: Table, id: &str) -> Result<(Option<Row>, ReplicaState)> {
        let id = id.to_owned();
        let (content, replica) =
            self.read(move |it| Ok((it.content(kind, &id)?, it.replica(kind, &id)?))).await?;
        let about = RowMetadata::of(&replica)?;
        Ok((content.map(|content| Row { content, about, writer: String::new() }), replica))
    }

    pub(super) async fn encode(&self, key: &str, row: &mut Row) -> Result<Vec<u8>> {
        (row.writer, row.about.spill) = (self.host.clone(), None);
        let whole = self.seal(key, &Stored::Inline(row.clone().into()))?;
        if whole.len() <= MAX_INLINE_BYTES {
            return Ok(whole);
        }
        let (tenant, digest) = (row.content.tenant.clone(), Digest::of_blob(&whole).hex());
        self.bucket.put(&file_key(&tenant, &digest), whole.into()).await?;
        row.about.spill = Some(digest.clone());
        self.seal(key, &Stored::Spilled { tenant, digest })
    }

    /// Decodes an entry. Returns `None` for a deletion.
    pub(super) async fn decode(&self, entry: &Entry) -> Result<Option<Row>> {
        let Some(value) = &entry.value else { return Ok(None) };
        let (tenant, digest) = match self.unseal(entry, value).await? {
            Stored::Inline(row) => return Ok(Some(*row)),
            Stored::Spilled { tenant, digest } => (tenant, digest),
        };
        let lost = || Code::ObjectDamaged.because("its file in S3 is missing or damaged");
        let whole =
            self.bucket.get(&file_key(&tenant, &digest)).await?.ok_or_else(lost)?.whole().await?;
        match self.unseal(entry, &whole).await? {
            Stored::Inline(mut row) if Digest::of_blob(&whole).hex() == digest => {
                row.about.spill = Some(digest);
                Ok(Some(*row))
            }
            _ => Err(lost()),
        }
    }

    fn seal(&self, key: &str, stored: &Stored) -> Result<Vec<u8>> {
        let packed = zstd::bulk::compress(&serde_json::to_vec(stored)?, 1)?;
        Ok([vec![FORMAT], self.secret().ring.seal_bytes(key, packed)?].concat())
    }

    async fn unseal(&self, entry: &Entry, value: &[u8]) -> Result<Stored> {
        let Some((&FORMAT, sealed)) = value.split_first() else {
            return Err(Code::Conflict.because("a newer Hotcell wrote it; upgrade Hotcell"));
        };
        let open = || self.secret().ring.unseal_bytes(&entry.key, sealed);
        let (packed, generation) = match open() {
            Ok(opened) => opened,
            // This host may have missed a rotation.
            Err(_) => self.refresh_secret().await.and_then(|()| Ok(open()?))?,
        };
        if !self.secret().allows(generation, entry.revision) {
            return Err(Code::Untrusted.because("it was written with a key that had been retired"));
        }
        Ok(serde_json::from_slice(&zstd::decode_all(packed.as_slice())?)?)
    }
}
