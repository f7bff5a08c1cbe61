//! Finds what has changed in an overlay's upper directory, for the ledger. Unlike a diff, this leaves
//! nothing out.

use std::path::Path;

use hotcell_protocol::report::{MAX_TEXT_BYTES, Observation};
use hotcell_protocol::{TreePath, unescape_git_names};
use rustix::fs::FileType;

use crate::Error;
use crate::layer::{Layer, file_type, is_whiteout};

const MAX_WALKED: usize = 500_000;

/// Lists the files in `upper` whose ctime is at or after `since`, in seconds and nanoseconds.
pub fn changed_since(upper: &Path, since: (i64, i64)) -> Vec<Observation> {
    let (mut changes, mut lost, mut walked) = (Vec::new(), 0, 0);
    let (layer, mut pending) = (Layer::open(upper).map(Layer::with_escaped_git_names), vec![None]);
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
                    let path = b"/"
                        .iter()
                        .copied()
                        .chain(unescape_git_names(path.as_bytes()))
                        .take(MAX_TEXT_BYTES)
                        .collect();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_git_directory_is_listed_like_any_other() {
        let upper = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(upper.path().join("a/.git")).unwrap();
        std::fs::write(upper.path().join("a/.git/config"), "").unwrap();
        let changed = Observation::Changed { path: "/a/.git/config".into(), is_deleted: false };
        assert_eq!(changed_since(upper.path(), (0, 0)), [changed]);
    }
}
