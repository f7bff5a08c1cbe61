//! The labels of tasks and sandboxes.

use std::collections::BTreeMap;

use crate::error::{Code, Result};

const MAX_LABELS: usize = 64;
const MAX_NAME_BYTES: usize = 128;
const MAX_VALUE_BYTES: usize = 1024;

pub type Labels = BTreeMap<String, String>;

pub fn check_labels(labels: &Labels) -> Result<()> {
    let is_sound = |(name, value): (&String, &String)| {
        (1..=MAX_NAME_BYTES).contains(&name.len())
            && !name.contains('=')
            && value.len() <= MAX_VALUE_BYTES
    };
    if labels.len() <= MAX_LABELS && labels.iter().all(is_sound) {
        return Ok(());
    }
    Err(Code::InvalidRequest.because(format!(
        "labels: give at most {MAX_LABELS}, with names of 1 to {MAX_NAME_BYTES} bytes without \"=\", \
         and values of at most {MAX_VALUE_BYTES}"
    )))
}

pub fn update_labels(labels: &mut Labels, changes: BTreeMap<String, Option<String>>) -> Result<()> {
    for (name, value) in changes {
        match value {
            Some(value) => labels.insert(name, value),
            None => labels.remove(&name),
        };
    }
    check_labels(labels)
}

/// `wanted` is `NAME=VALUE`, or `NAME` for any value.
pub fn has_label(labels: &Labels, wanted: &str) -> bool {
    match wanted.split_once('=') {
        Some((name, value)) => labels.get(name).is_some_and(|found| found == value),
        None => labels.contains_key(wanted),
    }
}
