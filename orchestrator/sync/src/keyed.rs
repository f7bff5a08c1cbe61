//! A lock for each name that is in use.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::OwnedMutexGuard;

use crate::lock;

#[derive(Default)]
pub struct KeyedMutex(Mutex<BTreeMap<String, Weak<tokio::sync::Mutex<()>>>>);

pub type KeyedGuard = OwnedMutexGuard<()>;

impl KeyedMutex {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub async fn lock(&self, name: &str) -> KeyedGuard {
        self.lock_of(name).lock_owned().await
    }

    fn lock_of(&self, name: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut turns = lock(&self.0);
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(name).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(name.into(), Arc::downgrade(&turn));
        turn
    }
}
