//! Finds what has changed outside the workspace. These changes go into the ledger, not the diff.

use std::path::Path;

use hotcell_protocol::TreePath;
use hotcell_protocol::report::{MAX_TEXT_BYTES, Observation};
use rustix::fs::FileType;

use crate::Error;
use crate::layer::{Layer, file_type, is_whiteout};

const MAX_WALKED: usize = 100_000;

/// Lists the files in `upper` whose ctime is at or after `since`, in seconds and nanoseconds.
pub fn changed_since(upper: &Path, since: (i64, i64)) -> Vec<Observation> {
    let (mut changes, mut lost, mut walked) = (Vec::new(), 0, 0);
    let (layer, mut pending) = (Layer::open(upper), vec![None]);
    while let (Ok(layer), Some(path)) = (&layer, pending.pop()) {
        let visit = || {
            let Some(directory) = layer.directory(path)? else { return Ok(()) };
            for name in directory.all_names()? {
                walked += 1;
                if walked > MAX_WALKED {
                    pending.clear();
                    return Err(Error::Limit(String::new()));
                }
                let Some(found) = directory.stat(&name)? else { continue };
                let Ok(path) = TreePath::child(directory.path.as_ref(), &name) else {
                    lost += 1;
                    continue;
                };
                if file_type(&found) == FileType::Directory {
                    pending.push(Some(path));
                } else if (found.st_ctime, found.st_ctime_nsec.cast_signed()) >= since {
                    let path =
                        b"/".iter().chain(path.as_bytes()).take(MAX_TEXT_BYTES).copied().collect();
                    changes.push(Observation::Changed { path, is_deleted: is_whiteout(&found) });
                }
            }
            Ok(())
        };
        let has_failed = { visit }().is_err();
        lost += u64::from(has_failed);
    }
    changes.extend((lost > 0).then_some(Observation::Lost { of_files: true, count: lost }));
    changes
}
