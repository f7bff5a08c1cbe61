//! Reads a tenant's events.

use std::sync::Arc;

use hotcell_api::{EventPage, Result};
use hotcell_records::{Paging, Tables};
use hotcell_tenant::Tenant;
use tokio::sync::watch;

/// A place in a tenant's events.
pub struct EventReader {
    tenant: Arc<Tenant>,
    cursor: Option<String>,
    added: watch::Receiver<()>,
}

impl EventReader {
    /// Without a cursor, it starts at the oldest event.
    pub fn new(tenant: &Arc<Tenant>, cursor: Option<String>) -> Self {
        let added = tenant.records().event_watchers.subscribe(&tenant.id);
        Self { tenant: tenant.clone(), cursor, added }
    }

    /// Returns the next events, which may be none.
    pub async fn read(&mut self, limit: Option<u32>) -> Result<EventPage> {
        let (limit, id, cursor) =
            (Paging::limit(limit)?, self.tenant.id.clone(), self.cursor.clone());
        self.added.mark_unchanged();
        let look =
            move |tables: &Tables<'_>| tables.events_after(&id, cursor.as_deref(), limit).map(Some);
        let page = self.tenant.records().look_up(&self.tenant.id, look).await?;
        let page = page.ok_or_else(Paging::bad_cursor)?;
        self.cursor = Some(page.next_cursor.clone());
        Ok(page)
    }

    /// Waits until there is an event, and returns the next ones.
    pub async fn await_next(&mut self, limit: u32) -> Result<EventPage> {
        loop {
            let page = self.read(Some(limit)).await?;
            if !page.events.is_empty() {
                return Ok(page);
            }
            // The sender lasts as long as any receiver.
            let _ = self.added.changed().await;
        }
    }
}
