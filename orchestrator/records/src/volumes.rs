//! A volume's record names its last writer. That sandbox holds the volume until it ends, so nothing
//! has to be released, and no crash can leave a volume locked.

use std::time::SystemTime;

use hotcell_api::{Code, Error, MountedVolume, Result, Sandbox, Volume, timestamp};
use hotcell_store::Digest;
use serde::{Deserialize, Serialize};

use crate::{Record, Tables};

#[derive(Clone, Serialize, Deserialize)]
pub struct VolumeRecord {
    /// The tenant's id.
    pub tenant: String,
    #[serde(flatten)]
    pub volume: Volume,
}

impl Record for VolumeRecord {
    const TABLE: &str = "volumes";

    fn key(&self) -> String {
        key_of(&self.tenant, &self.volume.name)
    }
}

fn key_of(tenant: &str, name: &str) -> String {
    format!("{tenant}.{name}")
}

impl Tables<'_> {
    /// Finds a volume. Its `writer` is set only while that sandbox has not ended.
    pub fn volume(&self, tenant: &str, name: &str) -> Result<VolumeRecord> {
        let found = self.find::<VolumeRecord>(tenant, &key_of(tenant, name))?;
        let mut record =
            found.ok_or_else(|| Error::absent("volume", name, "hotcell volume list"))?;
        if let Some(writer) = &record.volume.writer
            && self.find::<Sandbox>(tenant, writer)?.is_none_or(|it| it.is_finished())
        {
            record.volume.writer = None;
        }
        Ok(record)
    }

    /// Like [`Tables::volume`], but fails if a sandbox writes it.
    pub fn idle_volume(&self, tenant: &str, name: &str) -> Result<VolumeRecord> {
        let record = self.volume(tenant, name)?;
        match &record.volume.writer {
            None => Ok(record),
            Some(writer) => Err(Code::Conflict.because(format!(
                "the sandbox {writer} writes the volume {name}, which has one writer at a time; stop that sandbox first"
            ))),
        }
    }

    /// Makes a new sandbox the volume's writer.
    pub fn claim_volume(
        &self,
        tenant: &str,
        mounted: &MountedVolume,
        sandbox: &Sandbox,
    ) -> Result<()> {
        let mut record = self.idle_volume(tenant, &mounted.name)?;
        if (record.volume.tree, record.volume.trust) != (mounted.tree, sandbox.policy.trust) {
            let name = &mounted.name;
            return Err(
                Code::Conflict.because(format!("the volume {name} has just changed; try again"))
            );
        }
        record.volume.writer = Some(sandbox.sandbox.clone());
        self.update(&record)
    }

    /// Saves a volume's files, if `writer` still holds it. Returns the tree that they replace.
    pub fn save_volume(
        &self,
        (tenant, name): (&str, &str),
        writer: Option<&str>,
        tree: Digest,
    ) -> Result<Option<Digest>> {
        let mut record = self.volume(tenant, name)?;
        if record.volume.writer.as_deref() != writer || record.volume.tree == tree {
            return Ok(None);
        }
        record.volume.saved_at = timestamp(SystemTime::now());
        let replaced = std::mem::replace(&mut record.volume.tree, tree);
        self.update(&record).map(|()| Some(replaced))
    }
}
