//! A lock for each name that is in use.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::OwnedMutexGuard;

/// Shared values by name. Each is created on first use and freed with its last `Arc`.
pub struct Keyed<T>(Mutex<BTreeMap<String, Weak<T>>>);

pub type KeyedMutex = Keyed<tokio::sync::Mutex<()>>;
pub type KeyedGuard = OwnedMutexGuard<()>;

impl<T> Default for Keyed<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Keyed<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }
}

impl<T: Default> Keyed<T> {
    pub fn get(&self, name: &str) -> Arc<T> {
        let mut values = crate::lock(&self.0);
        values.retain(|_, value| value.strong_count() > 0);
        let value = values.get(name).and_then(Weak::upgrade).unwrap_or_default();
        values.insert(name.into(), Arc::downgrade(&value));
        value
    }
}

impl KeyedMutex {
    pub async fn lock(&self, name: &str) -> KeyedGuard {
        self.get(name).lock_owned().await
    }
}
