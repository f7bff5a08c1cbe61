//! Both writers of ext4 images, and the removal of files from one. `e2fsck` judges each image.

use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::process::Command;

use hotcell_ext4::{Entries, Entry, EntryKind, Removals, Source, TreePlan};
use tempfile::NamedTempFile;

use crate::archives;

const MAX_DEPTH: usize = 40;

/// Each content is one letter, repeated.
struct Letters;

impl Source<u64> for Letters {
    type Error = io::Error;

    fn list(&self, count: &u64) -> io::Result<Entries<u64>> {
        let entry = |number| (format!("{number:040}").into(), EntryKind::Whiteout.into());
        Ok((0..*count).map(entry).collect())
    }

    fn copy(&self, size: &u64, target: &mut dyn Write) -> io::Result<()> {
        io::copy(&mut io::repeat(b'x').take(*size), target).map(drop)
    }
}

/// An input that starts with a zero describes a tree. Any other is a layer.
pub fn ext4(input: &[u8]) -> bool {
    let image = NamedTempFile::new().unwrap();
    let Some(mut rest) = input.strip_prefix(&[0]) else {
        return archives::unpack(input, image.as_file()) && judge(&image);
    };
    let mut removals = Removals::default();
    let root =
        EntryKind::Directory(describe(&mut rest, &mut Vec::new(), Some(&mut removals))).into();
    let Ok(plan) = TreePlan::new(&root, &Letters) else { return false };
    plan.write(image.as_file(), [1; 16], 1 << 30, (1000, 1000)).unwrap();
    judge(&image);
    let erase = |range: std::ops::Range<u64>| {
        image.as_file().write_all_at(&vec![0; (range.end - range.start) as usize], range.start)
    };
    removals.apply(image.as_file(), [2; 16], erase).unwrap();
    judge(&image)
}

/// Each entry takes four bytes: its kind, its name's length, its name's letter, and its size.
fn describe(
    rest: &mut &[u8],
    path: &mut Vec<Vec<u8>>,
    mut removals: Option<&mut Removals>,
) -> Entries<u64> {
    let mut entries = Entries::new();
    while let Some((&[kind, length, letter, size], after)) = rest.split_first_chunk() {
        *rest = after;
        let name = vec![letter; length.max(1).into()];
        if hotcell_protocol::check_name(&name).is_err() || entries.contains_key(&name) {
            break;
        }
        path.push(name.clone());
        let is_removed = kind >= 128;
        if let Some(removals) = removals.as_mut().filter(|_| is_removed) {
            removals.add(path.iter().map(Vec::as_slice));
        }
        let size = u64::from(size);
        let (file, link) = (size * size, (size * 16).max(1));
        let kind = match kind % 5 {
            0 if path.len() < MAX_DEPTH => EntryKind::Directory(describe(
                rest,
                path,
                removals.as_deref_mut().filter(|_| !is_removed),
            )),
            1 => EntryKind::StoredDirectory(size),
            2 => EntryKind::Symlink { size: link, content: link },
            3 => EntryKind::Whiteout,
            _ => EntryKind::File { executable: letter % 2 == 0, size: file, content: file },
        };
        entries.insert(name, Entry { kind, time: Some(size << 24) });
        path.pop();
    }
    entries
}

fn judge(image: &NamedTempFile) -> bool {
    let report = Command::new("/sbin/e2fsck").arg("-fn").arg(image.path()).output().unwrap();
    assert!(report.status.success(), "{}", String::from_utf8_lossy(&report.stdout));
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let tree = b"\0\x00\x01d\0\x01\x09s\xc8\x82\x01l\x03\x81\xfff\x50\0\0\0\0\x02\x01m\x40\x03\x01w\0\x04\x01g\xff";
    [archives::tar_seeds(), vec![tree.into()]].concat()
}
