//! Notices that NATS has lost writes that it had confirmed, as after a loss of power. It then uses
//! their revisions again, and a host that went on would skip those records.

use std::sync::atomic::Ordering::Relaxed;

use hotcell_api::{Code, Result};
use hotcell_fleet::KvTable;
use hotcell_records::Records;
use hotcell_sync::blocking;

use super::Fleet;
use super::row::key_of;
use super::sweep::horizon;

pub(super) const REWOUND: &str = "NATS has lost writes that it had confirmed; start this daemon again, and it rebuilds its index";

/// Whether NATS lacks the newest record of the index.
pub(super) async fn has_rewound(
    records: &Records,
    rows: &KvTable,
    hosts: &KvTable,
) -> Result<bool> {
    let records = records.clone();
    let newest = blocking(move || records.read_now(|tables| tables.newest_replica())).await?;
    let Some((kind, id, revision)) = newest else { return Ok(false) };
    // After this, a new leader has applied all earlier writes.
    rows.last_revision().await?;
    Ok(match rows.get(&key_of(kind, &id)).await? {
        Some(entry) => entry.revision < revision,
        None => horizon(hosts).await? < revision,
    })
}

impl Fleet {
    /// No server loses its writes without losing its connections, so each new one is checked once.
    pub(super) async fn require_no_rewind(&self) -> Result<()> {
        let connections = self.rows.table.connections();
        if self.checked_connections.load(Relaxed) != connections {
            if has_rewound(&self.records, &self.rows.table, &self.hosts.table).await? {
                self.give_up(REWOUND);
                return Err(Code::Unavailable.because(REWOUND));
            }
            self.checked_connections.store(connections, Relaxed);
        }
        Ok(())
    }
}
