//! The fleet's unfinished tasks and sandboxes, in memory: who holds which, and what waits.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Instant;

use tokio::sync::{Notify, watch};

use super::{About, Post, TaskPost};
use crate::lock;

#[derive(Default)]
pub struct Board {
    posts: Mutex<HashMap<String, watch::Sender<Posted>>>,
    /// For each tenant, the revision at which a host last took a task of it.
    turns: Mutex<HashMap<String, u64>>,
    /// There may be a task to take.
    pub stirred: Notify,
}

#[derive(Clone)]
pub struct Posted {
    pub tenant: String,
    pub holder: Option<String>,
    pub post: Post,
    pub revision: u64,
    pub seen_at: Instant,
    /// It has left the board.
    pub is_over: bool,
}

impl Posted {
    pub fn task(&self) -> Option<&TaskPost> {
        match &self.post {
            Post::Task(task) => Some(task),
            Post::Sandbox(_) => None,
        }
    }

    pub fn queued(&self) -> Option<&TaskPost> {
        self.task().filter(|_| self.holder.is_none())
    }
}

impl Board {
    pub(super) fn note(&self, id: &str, tenant: &str, revision: u64, about: Option<&About>) {
        let (mut posts, holder) = (lock(&self.posts), about.and_then(|it| it.holder.clone()));
        let Some(post) = about.and_then(|it| it.post.clone()) else {
            if let Some(over) = posts.remove(id) {
                over.send_modify(|posted| (posted.is_over, posted.holder) = (true, holder));
            }
            return;
        };
        let (tenant, seen_at) = (tenant.to_owned(), Instant::now());
        let posted = Posted { tenant, holder, post, revision, seen_at, is_over: false };
        if posted.queued().is_some() {
            self.stirred.notify_one();
        } else if posted.task().is_some() {
            lock(&self.turns).insert(posted.tenant.clone(), revision);
        }
        let sender = posts.entry(id.into()).or_insert_with(|| watch::Sender::new(posted.clone()));
        sender.send_replace(posted);
    }

    pub fn get(&self, id: &str) -> Option<Posted> {
        Some(lock(&self.posts).get(id)?.borrow().clone())
    }

    pub fn watch(&self, id: &str) -> Option<watch::Receiver<Posted>> {
        Some(lock(&self.posts).get(id)?.subscribe())
    }

    /// Has those who watch it look again.
    pub fn touch(&self, id: &str) {
        lock(&self.posts).get(id).inspect(|sender| sender.send_modify(|_| {}));
    }

    /// `pick` must be quick.
    pub fn gather<T>(&self, mut pick: impl FnMut(&str, &Posted) -> Option<T>) -> Vec<T> {
        lock(&self.posts).iter().filter_map(|(id, posted)| pick(id, &posted.borrow())).collect()
    }

    /// That the tenant's queued tasks take.
    pub fn places(&self, tenant: &str) -> u64 {
        self.gather(|_, it| Some(it.queued().filter(|_| it.tenant == tenant)?.places)).iter().sum()
    }

    pub fn last_turn(&self, tenant: &str) -> u64 {
        lock(&self.turns).get(tenant).copied().unwrap_or(0)
    }
}
