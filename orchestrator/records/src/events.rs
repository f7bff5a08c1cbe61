//! The table of events. Each is written in the transaction of what it tells of.
//!
//! A cursor is a position in the order in which events became visible. On a standalone host that is
//! the order of their commits. In a fleet it is the order of the fleet's revisions, which is the same
//! on every host.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::SystemTime;

use hotcell_api::{
    Denial, EventKind, EventPage, Labels, Result, Sandbox, SandboxState, Task, TenantEvent,
    timestamp,
};
use hotcell_sync::lock;
use tokio::sync::watch;

use crate::history::{charged_bytes, tenant_name};
use crate::usage::{UsageRecord, birth_of};
use crate::{PAGE_BYTES, Paging, Record, Tables, new_id};

impl Record for TenantEvent {
    const TABLE: &str = "events";

    fn key(&self) -> String {
        self.id.clone()
    }
}

/// Wakes those who wait for a tenant's events.
#[derive(Default)]
pub struct EventWatchers(Mutex<HashMap<String, watch::Sender<()>>>);

impl EventWatchers {
    pub fn subscribe(&self, tenant: &str) -> watch::Receiver<()> {
        let mut tenants = lock(&self.0);
        tenants.retain(|_, sender| !sender.is_closed());
        tenants.entry(tenant.into()).or_default().subscribe()
    }

    pub fn notify(&self, tenant: &str) {
        lock(&self.0).get(tenant).inspect(|sender| sender.send_replace(()));
    }
}

fn new_event(id: String, event: EventKind, work: &str, labels: &Labels) -> TenantEvent {
    let is_sandbox = work.starts_with('s');
    TenantEvent {
        id,
        event,
        at: timestamp(SystemTime::now()),
        tenant: String::new(),
        task: (!is_sandbox).then(|| work.into()),
        sandbox: is_sandbox.then(|| work.into()),
        labels: labels.clone(),
        cursor: String::new(),
        outcome: None,
        exit_code: None,
        end_reason: None,
        usage: None,
        denial: None,
    }
}

/// Each method that writes returns the bytes that it adds to the tenant's storage.
impl Tables<'_> {
    pub fn note_task_started(&self, tenant: &str, task: &Task) -> Result<u64> {
        let id = format!("{}-started-{}-{}", task.task, birth_of(task), task.attempt);
        self.add_event(tenant, new_event(id, EventKind::TaskStarted, &task.task, &task.labels))
    }

    /// Also records the task's usage. Doing so again changes nothing.
    pub fn note_task_finished(&self, tenant: &str, task: &Task) -> Result<u64> {
        let (id, usage) =
            (format!("{}-finished-{}", task.task, birth_of(task)), UsageRecord::of_task(task));
        let is_counted = self.find::<UsageRecord>(tenant, &usage.key())?.is_some();
        let bytes = if is_counted { 0 } else { self.put_usage(tenant, &usage)? };
        let event = TenantEvent {
            outcome: task.run.outcome,
            exit_code: task.run.exit_code,
            usage: Some(task.usage),
            ..new_event(id, EventKind::TaskFinished, &task.task, &task.labels)
        };
        Ok(bytes + self.add_event(tenant, event)?)
    }

    /// Adds an event if the sandbox's state differs from `before`, which is `None` for a new one.
    pub fn note_sandbox_state(
        &self,
        tenant: &str,
        before: Option<SandboxState>,
        sandbox: &Sandbox,
    ) -> Result<u64> {
        let kind = match sandbox.state {
            state if Some(state) == before => return Ok(0),
            SandboxState::Running if before.is_none() => EventKind::SandboxStarted,
            SandboxState::Running => EventKind::SandboxResumed,
            SandboxState::Paused => EventKind::SandboxPaused,
            SandboxState::Ended => EventKind::SandboxEnded,
        };
        let event = TenantEvent {
            end_reason: sandbox.end_reason,
            usage: sandbox.end_reason.map(|_| sandbox.usage),
            ..new_event(new_id('e')?, kind, &sandbox.sandbox, &sandbox.labels)
        };
        self.add_event(tenant, event)
    }

    /// Does nothing unless `work` is a task or a sandbox that is on record.
    pub fn note_denial(&self, tenant: &str, work: &str, denial: Denial) -> Result<u64> {
        let table = if work.starts_with('s') { Sandbox::TABLE } else { Task::TABLE };
        let query = format!(
            "SELECT COALESCE(record -> '$.labels', '{{}}') FROM {table} WHERE id = ?1 AND tenant = ?2"
        );
        let Some((labels,)) = self.row::<(String,)>(&query, (work, tenant))? else { return Ok(0) };
        let event =
            new_event(new_id('e')?, EventKind::Denied, work, &serde_json::from_str(&labels)?);
        self.add_event(tenant, TenantEvent { denial: Some(denial), ..event })
    }

    fn add_event(&self, tenant: &str, event: TenantEvent) -> Result<u64> {
        if self.find::<TenantEvent>(tenant, &event.id)?.is_some() {
            return Ok(0);
        }
        let event = TenantEvent { tenant: tenant_name(tenant).into(), ..event };
        self.insert(tenant, &event, &())?;
        self.2.borrow_mut().push(tenant.into());
        Ok(charged_bytes(&serde_json::to_string(&event)?))
    }

    /// Returns the events after `cursor`, which may be `now`. Without one, they start at the oldest.
    pub fn events_after(
        &self,
        tenant: &str,
        cursor: Option<&str>,
        limit: u32,
    ) -> Result<EventPage> {
        // A fleet's index may have later revisions than this one, but with gaps.
        let complete_until = self.mirrored()?.map(u64::cast_signed);
        let (order, source) = match complete_until {
            None => (
                'c',
                "SELECT sequence AS position, record FROM events WHERE tenant = ?1 AND parent = ''",
            ),
            Some(_) => (
                'r',
                "SELECT revision AS position, record FROM shared INDEXED BY shared_events
                JOIN events USING (id) WHERE kind = 'events' AND shared.tenant = ?1",
            ),
        };
        let until = complete_until.unwrap_or(i64::MAX);
        let mut after = match cursor {
            None => 0,
            Some("now") => {
                let newest = format!("{source} AND position <= ?2 ORDER BY position DESC LIMIT 1");
                self.row::<(i64, String)>(&newest, (tenant, until))?
                    .map_or(0, |(position, _)| position)
            }
            Some(cursor) => parse_cursor(cursor, order).ok_or_else(Paging::bad_cursor)?,
        };
        let query =
            format!("{source} AND position > ?2 AND position <= ?3 ORDER BY position LIMIT ?4");
        let mut statement = self.0.prepare_cached(&query)?;
        let (mut rows, mut events, mut bytes) =
            (statement.query((tenant, after, until, limit))?, Vec::new(), 0);
        while bytes < PAGE_BYTES / 4
            && let Some(row) = rows.next()?
        {
            let (position, text): (i64, String) = row.try_into()?;
            events.push(TenantEvent {
                cursor: format!("{order}{position}"),
                ..serde_json::from_str(&text)?
            });
            (after, bytes) = (position, bytes + text.len());
        }
        Ok(EventPage { events, next_cursor: format!("{order}{after}") })
    }
}

/// A cursor from before the host founded its fleet is in the other order, and starts over.
fn parse_cursor(cursor: &str, order: char) -> Option<i64> {
    let position = cursor.strip_prefix(['c', 'r'])?.parse().ok().filter(|it| *it >= 0)?;
    Some(if cursor.starts_with(order) { position } else { 0 })
}
