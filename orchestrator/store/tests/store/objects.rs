//! The store's own checks, and packs.

use std::fs;

use hotcell_protocol::limits::{MAX_DEPTH, MAX_FILE_BYTES};
use hotcell_store::{Digest, Error, Item, Node, Nodes, Result, Store, pack};

use crate::model::*;

fn put_node(store: &Store, names: &[&str], item: Item) -> Result<Item> {
    let mut batch = store.batch();
    let node = Node::new(names.iter().map(|&name| (name.into(), item)).collect())?;
    let digest = batch.put_node(node)?;
    batch.commit().map(|()| Item::directory(digest))
}

/// Nests directories until the store refuses. Returns the levels that it took, and its error.
fn nest(names: &[&str]) -> (usize, String) {
    let (fixture, mut item, mut levels) = (Fixture::new(), Item::empty_directory(), 0);
    loop {
        match put_node(&fixture.store, names, item) {
            Ok(parent) => (item, levels) = (parent, levels + 1),
            Err(error) => return (levels, error.to_string()),
        }
    }
}

#[test]
fn tree_bombs_are_refused_naming_the_limit() {
    let (levels, error) = nest(&["a", "b"]);
    assert!(levels == 20 && error.contains("4000000 entries"), "{levels}: {error}");
    let (levels, error) = nest(&["a"]);
    assert!(levels == MAX_DEPTH && error.contains("256 levels"), "{levels}: {error}");
    let (levels, error) = nest(&[&"n".repeat(255)]);
    assert!(levels == 16 && error.contains("bytes in a path"), "{levels}: {error}");
}

#[test]
fn an_oversized_blob_is_refused_unread() {
    let refused = Fixture::new().store.batch().put_blob(std::io::empty(), MAX_FILE_BYTES + 1);
    assert!(matches!(refused, Err(Error::Limit(_))));
}

#[test]
fn a_tree_must_tell_the_truth_about_its_entries() {
    let (fixture, item) = (Fixture::new(), file("x").item());
    assert!(matches!(put_node(&fixture.store, &["a"], item), Err(Error::Missing(_))));
    fixture.tree(&model([("b", file("x"))]));
    for lie in [Item { size: 2, ..item }, Item::directory(item.digest)] {
        assert!(matches!(put_node(&fixture.store, &["a"], lie), Err(Error::Invalid(_))));
    }
}

#[test]
fn a_pack_cut_anywhere_stores_nothing() {
    let node = Node::new([(b"a".to_vec(), file("abc").item())].into()).unwrap();
    let mut bytes = Vec::new();
    let mut writer = pack::Writer::new(&mut bytes).unwrap();
    writer.blob(3).unwrap().extend(b"abc");
    writer.node(&node).unwrap();
    writer.finish().unwrap();

    let fixture = Fixture::new();
    for length in 0..bytes.len() {
        let error = pack::import(&fixture.store, &bytes[..length], |_| Ok(())).unwrap_err();
        assert!(error.to_string().contains("cut short"), "{length}: {error}");
    }
    assert_eq!(fixture.store.fsck().unwrap().objects, 1);
    assert_eq!(pack::import(&fixture.store, bytes.as_slice(), |_| Ok(())).unwrap(), 2);
    assert_eq!(fixture.store.node(node.digest()).unwrap(), node);
}

#[test]
fn a_damaged_blob_is_never_served() {
    let (fixture, mut large) = (Fixture::new(), noise(1, 300_000));
    fixture.tree(&model([("large", file(&large)), ("small", file("s"))]));
    let digests = [Digest::of_blob(b"s"), Digest::of_blob(&large)];
    let fixture = fixture.damage_row(digests[0]);
    large[299_999] ^= 1;
    fs::write(fixture.large_file(digests[1]), large).unwrap();
    for digest in digests {
        assert!(matches!(fixture.store.blob(digest), Err(Error::Damaged(_))));
        assert!(matches!(fixture.store.copy_blob(digest, &mut Vec::new()), Err(Error::Damaged(_))));
    }
}

#[test]
fn a_second_opener_fails_and_leaves_uploads_alone() {
    let fixture = Fixture::new();
    let mut batch = fixture.store.batch();
    let digest = batch.put_blob(noise(1, 300_000).as_slice(), 300_000).unwrap();
    assert!(Store::open(fixture.dir.path()).is_err());
    batch.commit().unwrap();
    assert_eq!(fixture.store.blob(digest).unwrap().0, 300_000);
}
