//! A sorted table of bounded size.

use std::collections::BTreeMap;

pub const MAX_ROWS: usize = 1000;

pub struct Rows<K, V> {
    /// The rows whose keys sort first. Their values are exact, since an evicted key never returns.
    pub kept: BTreeMap<K, V>,
    pub is_truncated: bool,
}

impl<K, V> Default for Rows<K, V> {
    fn default() -> Self {
        Self { kept: BTreeMap::new(), is_truncated: false }
    }
}

impl<K: Ord, V: Default> Rows<K, V> {
    pub fn update(&mut self, key: K, change: impl FnOnce(&mut V)) {
        change(self.kept.entry(key).or_default());
        if self.kept.len() > MAX_ROWS {
            self.kept.pop_last();
            self.is_truncated = true;
        }
    }
}
