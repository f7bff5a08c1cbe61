//! Packs of trees and blobs, and git's objects.

use std::cell::RefCell;
use std::io::sink;

use hotcell_store::pack::{self, Object};
use hotcell_store::{Digest, Item, Kind, Node, Store};
use tempfile::TempDir;

use crate::guest::{encode, file};
use crate::made_by;

/// To open a store costs more than most inputs, so each serves this many.
const USES_OF_A_STORE: u32 = 500;

pub fn with_store<T>(work: impl FnOnce(&Store) -> T) -> T {
    thread_local!(static STORE: RefCell<Option<(Store, TempDir, u32)>> = const { RefCell::new(None) });
    STORE.with_borrow_mut(|kept| {
        if let Some((store, ..)) = kept.take_if(|(.., uses)| *uses >= USES_OF_A_STORE) {
            store.fsck().unwrap();
        }
        let (store, _, uses) = kept.get_or_insert_with(|| {
            let directory = tempfile::tempdir().unwrap();
            (Store::open(directory.path()).unwrap(), directory, 0)
        });
        *uses += 1;
        work(store)
    })
}

/// A tree must have only one encoding, and a stored one must be whole.
pub fn pack(input: &[u8]) -> bool {
    let mut trees = Vec::new();
    let _ = pack::read(input, |object| {
        match object {
            Object::Blob { content, .. } => _ = std::io::copy(content, &mut sink()),
            Object::Tree(node) => {
                let encoding = node.encode();
                assert!(
                    encoding.is_empty() || input.windows(encoding.len()).any(|it| it == encoding)
                );
                trees.push(node.digest());
            }
        }
        Ok(())
    });
    with_store(|store| {
        let is_stored = pack::import(store, input, |_| Ok(())).is_ok();
        for tree in trees.into_iter().filter(|_| is_stored) {
            let changes = hotcell_store::diff(store, Node::empty_digest(), tree).unwrap();
            hotcell_store::patch::write(store, &changes, &mut sink()).unwrap();
        }
        is_stored
    })
}

pub fn pack_seeds() -> Vec<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut writer = pack::Writer::new(&mut bytes).unwrap();
    writer.blob(1).unwrap().push(b'x');
    let item = |kind| Item { kind, size: 1, digest: Digest::of_blob(b"x") };
    let below = Node::new(
        [(b"file".into(), item(Kind::file(true))), (b"link".into(), item(Kind::Symlink))].into(),
    )
    .unwrap();
    let top = Node::new([(b"below".into(), Item::directory(below.digest()))].into()).unwrap();
    [below, top].iter().for_each(|node| writer.node(node).unwrap());
    writer.finish().unwrap();
    vec![bytes]
}

/// The input is two bytes with the length of an index, the index, and a pack or a loose object.
pub fn git(input: &[u8]) -> bool {
    let Some((length, rest)) = input.split_first_chunk() else { return false };
    let (index, pack) = rest.split_at(usize::from(u16::from_le_bytes(*length)).min(rest.len()));
    let entries = match index {
        [] => vec![file("objects/ab/cd", pack.len())],
        _ => vec![file("objects/pack/p.idx", index.len()), file("objects/pack/p.pack", pack.len())],
    };
    let mut records = Vec::new();
    hotcell_source::inflate_objects(&encode(&entries, rest)[..], &mut records).unwrap();
    records.ends_with(b"p.pack") || records.ends_with(b"ab/cd")
}

pub fn git_seeds() -> Vec<Vec<u8>> {
    let files = made_by(
        "git init --quiet
        for last in 60 61 62; do seq $last > a; git add a; git -c user.name=a -c user.email=a commit -qm $last; done
        cp \"$(find .git/objects -type f | head -n 1)\" out/0
        git rev-list --objects HEAD > list
        git pack-objects --quiet out/1 < list; git pack-objects --quiet --delta-base-offset out/2 < list
        rm -f out/*.rev",
    );
    let with_index =
        |pair: &[Vec<u8>]| [&(pair[0].len() as u16).to_le_bytes()[..], &pair[0], &pair[1]].concat();
    files[1..].chunks(2).map(with_index).chain([[&[0, 0], &files[0][..]].concat()]).collect()
}
