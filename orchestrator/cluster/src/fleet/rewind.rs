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

/// Whether NATS lacks the revision that was `applied`, or the newest record of the index.
pub(super) async fn has_rewound(
    records: &Records,
    (rows, applied): (&KvTable, u64),
    hosts: &KvTable,
) -> Result<bool> {
    let records = records.clone();
    let newest = blocking(move || records.read_now(|tables| tables.newest_replica())).await?;
    if rows.barrier().await? < applied {
        return Ok(true);
    }
    let Some((kind, id, revision)) = newest else { return Ok(false) };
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
            let rows = (&self.rows.table, self.rows.applied());
            if has_rewound(&self.records, rows, &self.hosts.table).await? {
                self.give_up(REWOUND);
                return Err(Code::Unavailable.because(REWOUND));
            }
            self.checked_connections.store(connections, Relaxed);
        }
        Ok(())
    }
}
