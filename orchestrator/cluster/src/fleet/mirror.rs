//! Mirrors the fleet's records into this host's database (the index), and acts on the changes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use hotcell_api::{Code, Result};
use hotcell_engine::{Engine, remove_logs};
use hotcell_fleet::{Entry, Swap};
use hotcell_records::{Durability, REMOVALS, ReplicaState, Table, Tables};
use hotcell_runtime::remove_path;
use hotcell_sync::{blocking, lock};
use hotcell_tenant::{Tenant, TenantPaths};

use super::Fleet;
use super::row::{Row, RowMetadata, key_of, parse_key};

struct Update {
    kind: Table,
    id: String,
    revision: u64,
    row: Option<Row>,
    /// Whether the update overrides the local record, whatever its revision.
    is_forced: bool,
}

/// What an update has done to the index.
struct Change {
    kind: Table,
    id: String,
    tenant: String,
    revision: u64,
    before: RowMetadata,
    after: Option<RowMetadata>,
    /// Whether the record was replaced, rather than only confirmed.
    is_news: bool,
}

impl Fleet {
    /// Writes or deletes a fleet record if it is still at `revision`, and returns whether it was.
    /// Either way, the index then matches the fleet.
    pub async fn swap(
        self: &Arc<Self>,
        kind: Table,
        id: &str,
        mut row: Option<Row>,
        revision: u64,
    ) -> Result<bool> {
        self.require_no_rewind().await?;
        let swapped = self.write_row(&key_of(kind, id), &mut row, revision).await?;
        let expected = revision;
        let (revision, row, is_done) = match swapped {
            Swap::Done(entry) => (entry.revision, row, true),
            Swap::Refused(Some(entry)) => (entry.revision, self.decode(&entry).await?, false),
            Swap::Refused(None) => return Ok(false),
        };
        self.absorb(
            vec![Update { kind, id: id.into(), revision, row, is_forced: revision < expected }],
            None,
        )
        .await?;
        Ok(is_done)
    }

    pub(super) async fn swap_value(
        &self,
        key: &str,
        value: Option<Bytes>,
        revision: u64,
    ) -> Result<Swap> {
        match self.rows.table.swap(key, value.clone(), revision).await? {
            // The key's tombstone has been purged, so the key counts as new.
            Swap::Refused(None) => Ok(self.rows.table.swap(key, value, 0).await?),
            swapped => Ok(swapped),
        }
    }

    /// Drops a change that this host had no right to make.
    pub(super) async fn revert(self: &Arc<Self>, kind: Table, id: &str) -> Result<()> {
        let (revision, row) = match self.rows.table.get(&key_of(kind, id)).await? {
            Some(entry) => (entry.revision, self.decode(&entry).await?),
            None => (0, None),
        };
        self.absorb(vec![Update { kind, id: id.into(), revision, row, is_forced: true }], None)
            .await
    }

    pub(super) async fn mirror(self: &Arc<Self>, entries: Vec<Entry>) -> Result<()> {
        self.require_no_rewind().await?;
        let mut updates = Vec::new();
        for entry in &entries {
            let Some((kind, id)) = parse_key(&entry.key) else { continue };
            lock(&self.unreadable).remove(&entry.key);
            match self.decode(entry).await {
                Ok(row) => updates.push(Update {
                    kind,
                    id,
                    revision: entry.revision,
                    row,
                    is_forced: false,
                }),
                Err(error) if error.code == Code::Unavailable => return Err(error),
                Err(error) => {
                    tracing::error!(key = entry.key, %error, "a record of the fleet is left out");
                    lock(&self.unreadable).insert(entry.key.clone());
                }
            }
        }
        let events = updates.iter().filter(|update| update.kind == Table::Event);
        let with_events: BTreeSet<_> =
            events.filter_map(|event| Some(event.row.as_ref()?.content.tenant.clone())).collect();
        self.absorb(updates, entries.last().map(|entry| entry.revision)).await?;
        with_events.iter().for_each(|tenant| self.records.event_watchers.notify(tenant));
        Ok(())
    }

    pub(super) fn load_work_index(&self) -> Result<()> {
        for (id, tenant, revision, about) in
            self.records.read_now(|tables| tables.unfinished_work())?
        {
            self.work_index.note(
                &id,
                &tenant,
                revision.cast_unsigned(),
                Some(&serde_json::from_str(&about)?),
            );
        }
        for (tenant, bytes) in self.records.read_now(|tables| tables.bytes_by_tenant())? {
            self.account(&tenant).row_bytes.store(bytes, Relaxed);
        }
        Ok(())
    }

    async fn absorb(self: &Arc<Self>, updates: Vec<Update>, mirrored: Option<u64>) -> Result<()> {
        let (fleet, alone) = (self.clone(), self.absorbing.clone().lock_owned().await);
        blocking(move || {
            let _alone = alone;
            // This needs no sync: changes lost to a power failure are mirrored again.
            let changes = fleet.records.write_now(Durability::DaemonCrash, |tables| {
                mirrored.map(|revision| tables.set_mirrored(revision)).transpose()?;
                let changes =
                    updates.into_iter().filter_map(|it| fleet.apply(tables, it).transpose());
                changes.collect::<Result<Vec<_>>>()
            })?;
            let (engine, mut administered) = (fleet.engine().ok(), BTreeSet::new());
            for change in changes {
                fleet.act_on(&change, engine.as_ref());
                if change.is_news
                    && matches!(change.kind, Table::Tenant | Table::Key | Table::Template)
                {
                    administered.insert(change.tenant);
                }
            }
            for (engine, tenant) in
                engine.iter().flat_map(|it| std::iter::repeat(it).zip(&administered))
            {
                if let Err(error) = engine.tenants.refresh_tenant(tenant) {
                    tracing::error!(tenant, %error, "cannot take in another host's change");
                }
            }
            Ok(())
        })
        .await
    }

    fn apply(&self, tables: &Tables<'_>, update: Update) -> Result<Option<Change>> {
        let Update { kind, id, revision, mut row, is_forced } = update;
        let replica = tables.replica(kind, &id)?;
        if revision <= replica.revision && !is_forced {
            return Ok(None);
        }
        if kind == Table::Key && self.revocations.enforce(&id, row.as_mut())? {
            self.probe_now.notify_one();
        }
        // The echo of our own write must not undo newer local changes.
        let is_echo = row.as_ref().is_some_and(|row| row.writer == self.host) && !is_forced;
        let change = replica.change.clone().filter(|_| is_echo);
        // An update must not undo the local progress of a task that this host runs, either.
        let runs_on = kind == Table::Task
            && replica.holder.as_ref() == Some(&self.host)
            && row
                .as_ref()
                .is_some_and(|row| !row.content.finished && row.about.holder == replica.holder);
        let is_news = change.is_none() && !runs_on;
        if is_news {
            tables.overwrite(kind, &id, row.as_ref().map(|row| &row.content))?;
        }
        let tenant = row.as_ref().map_or(&replica.tenant, |row| &row.content.tenant).clone();
        let before = RowMetadata::of(&replica)?;
        // A task's result goes to the fleet first. Its usage and its event follow from whoever
        // wrote that result, also after a crash in between.
        if let Some(row) = &row
            && (kind, is_echo) == (Table::Task, true)
            && row.content.finished
            && before.post.is_some()
        {
            tables.note_task_finished(&tenant, &row.record()?)?;
        }
        let is_own_removal = replica.change.as_ref().is_some_and(|(batch, _)| batch == REMOVALS);
        let was_held = before.post.is_some() && before.holder.as_ref() == Some(&self.host);
        let after = row.map(|row| row.about);
        let is_held = after.as_ref().is_some_and(|after| after.holder == before.holder);
        if kind == Table::Sandbox && was_held && !(is_held || is_echo || is_own_removal) {
            tables.disown_history(&id)?;
        }
        for (about, is_there) in [(Some(&before), false), (after.as_ref(), true)] {
            let Some(parcel) = about.and_then(|about| about.parcel.as_ref()) else { continue };
            for (digest, part) in &parcel.objects {
                tables
                    .set_bundled((&tenant, digest.0, &parcel.digest), is_there.then_some(part))?;
            }
        }
        let about = after.as_ref().map(serde_json::to_string).transpose()?;
        let holder = after.as_ref().and_then(|about| about.holder.clone());
        tables.set_replica(
            kind,
            &id,
            &ReplicaState { tenant: tenant.clone(), revision, holder, about, change },
        )?;
        Ok(Some(Change { kind, id, tenant, revision, before, after, is_news }))
    }

    fn act_on(&self, change: &Change, engine: Option<&Arc<Engine>>) {
        let Change { kind, id, tenant, revision, before, after, .. } = change;
        let account = self.account(tenant);
        let bytes = after.as_ref().map_or(0, |about| about.bytes);
        account.row_bytes.fetch_add(bytes.cast_signed() - before.bytes.cast_signed(), Relaxed);
        lock(&account.released).add_dropped(before, after.as_ref());

        let is_own = |about: &RowMetadata| about.holder.as_ref() == Some(&self.host);
        let is_gone = after.as_ref().is_none_or(|after| is_own(before) && !is_own(after));
        let paths = TenantPaths::of(&self.home, tenant);
        let removed = match kind {
            _ if tenant.is_empty() => Ok(()),
            Table::Task | Table::Sandbox if is_gone => {
                if let Some(engine) = engine
                    && let Some(tenant) = engine.guests.registry.with_id(tenant)
                {
                    disown(engine, &tenant, id, before);
                }
                remove_logs(&paths, id).map(drop)
            }
            Table::Snapshot if after.is_none() => {
                remove_path(&paths.snapshots().join(id)).map_err(Into::into)
            }
            _ => Ok(()),
        };
        if let Err(error) = removed {
            tracing::error!(id, %error, "cannot remove what this host no longer holds");
        }
        if let Some(engine) = engine.filter(|_| *kind == Table::Webhook) {
            engine.webhooks.note_change();
        }
        if let Some(engine) = engine.filter(|_| *kind == Table::Service)
            && let Err(error) = engine.services.reload(tenant, id)
        {
            tracing::error!(id, %error, "cannot take in another host's change");
        }
        if matches!(kind, Table::Task | Table::Sandbox) {
            self.work_index.note(id, tenant, *revision, after.as_ref());
        }
    }
}

/// Stops a task or sandbox that this host no longer holds, and releases its objects.
fn disown(engine: &Engine, tenant: &Tenant, id: &str, about: &RowMetadata) {
    let bundled = about.parcel.iter().flat_map(|parcel| &parcel.objects).map(|(digest, _)| digest);
    lock(&tenant.released).extend(about.trees.iter().chain(&about.blobs).chain(bundled));
    engine.tasks.abandon(tenant, id);
    engine.sandboxes.abandon(tenant, id);
}
