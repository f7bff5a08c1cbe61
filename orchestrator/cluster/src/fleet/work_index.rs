//! An in-memory index of the fleet's unfinished tasks and sandboxes, and of who holds each.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Instant;

use hotcell_sync::lock;
use tokio::sync::{Notify, watch};

use super::row::{RowMetadata, TaskInfo, WorkInfo};

#[derive(Default)]
pub struct WorkIndex {
    unfinished_work: Mutex<HashMap<String, watch::Sender<IndexedWork>>>,
    /// For each tenant, the revision at which a host last took a task of it.
    turns: Mutex<HashMap<String, u64>>,
    /// Notified when there may be a task to take.
    pub changed: Notify,
}

#[derive(Clone)]
pub struct IndexedWork {
    pub tenant: String,
    pub holder: Option<String>,
    pub post: WorkInfo,
    pub revision: u64,
    pub seen_at: Instant,
    /// Whether the work has finished or been deleted, and so has left the index.
    pub is_over: bool,
}

impl IndexedWork {
    pub fn task(&self) -> Option<&TaskInfo> {
        match &self.post {
            WorkInfo::Task(task) => Some(task),
            WorkInfo::Sandbox(_) => None,
        }
    }

    pub fn queued(&self) -> Option<&TaskInfo> {
        self.task().filter(|_| self.holder.is_none())
    }
}

impl WorkIndex {
    pub(super) fn note(&self, id: &str, tenant: &str, revision: u64, about: Option<&RowMetadata>) {
        let (mut unfinished_work, holder) =
            (lock(&self.unfinished_work), about.and_then(|it| it.holder.clone()));
        let Some(post) = about.and_then(|it| it.post.clone()) else {
            if let Some(over) = unfinished_work.remove(id) {
                over.send_modify(|posted| (posted.is_over, posted.holder) = (true, holder));
            }
            return;
        };
        let (tenant, seen_at) = (tenant.to_owned(), Instant::now());
        let posted = IndexedWork { tenant, holder, post, revision, seen_at, is_over: false };
        if posted.queued().is_some() {
            self.changed.notify_one();
        } else if posted.task().is_some() {
            lock(&self.turns).insert(posted.tenant.clone(), revision);
        }
        let sender =
            unfinished_work.entry(id.into()).or_insert_with(|| watch::Sender::new(posted.clone()));
        sender.send_replace(posted);
    }

    pub fn get(&self, id: &str) -> Option<IndexedWork> {
        Some(lock(&self.unfinished_work).get(id)?.borrow().clone())
    }

    pub fn watch(&self, id: &str) -> Option<watch::Receiver<IndexedWork>> {
        Some(lock(&self.unfinished_work).get(id)?.subscribe())
    }

    /// Wakes the watchers of a task or sandbox.
    pub fn touch(&self, id: &str) {
        lock(&self.unfinished_work).get(id).inspect(|sender| sender.send_modify(|_| {}));
    }

    /// Visits all unfinished work. `pick` runs under the index's lock, so it must be quick.
    pub fn filter_map<T>(&self, mut pick: impl FnMut(&str, &IndexedWork) -> Option<T>) -> Vec<T> {
        lock(&self.unfinished_work)
            .iter()
            .filter_map(|(id, posted)| pick(id, &posted.borrow()))
            .collect()
    }

    /// Returns how many queue places the tenant's queued tasks take.
    pub fn places(&self, tenant: &str) -> u64 {
        self.filter_map(|_, it| Some(it.queued().filter(|_| it.tenant == tenant)?.places))
            .iter()
            .sum()
    }

    pub fn last_turn(&self, tenant: &str) -> u64 {
        lock(&self.turns).get(tenant).copied().unwrap_or(0)
    }
}
