//! The encoding of nodes; the builder and the diff against the model.

use std::collections::BTreeSet;

use fastrand::Rng;
use hotcell_store::{Change, Digest, Item, Kind, Node, TreeBuilder, diff};

use crate::model::*;

fn sample() -> Node {
    let entries = [("a", file("1")), ("b", script("2")), ("c", link("a")), ("d", DIRECTORY)];
    Node::new(entries.map(|(name, entry)| (name.into(), entry.item())).into()).unwrap()
}

#[test]
fn the_encoding_and_its_digest_are_pinned() {
    let item = Item { kind: Kind::Executable, size: 258, digest: Digest([9; 32]) };
    let node = Node::new([(b"ab".to_vec(), item)].into()).unwrap();
    assert_eq!(node.encode(), [&[1, 2, 2, 1, 0, 0, 0, 0, 0, 0][..], &[9; 32], b"\x02ab"].concat());
    assert_eq!(
        [Node::empty_digest().hex(), sample().digest().hex()],
        [
            "7cc8e2041c27e6f8f06cef19903951005337d65a257949999214548a0d028e57",
            "d64ff8ac12936d1e4e9e99c46d49ab01793d76af07c254fc7378eb8d5965e012"
        ]
    );
    assert_ne!(node.digest(), Digest::of_blob(&node.encode()));
}

#[test]
fn decoding_accepts_only_the_canonical_form() {
    let mut accepted = 0;
    for seed in 0..5000 {
        let (mut rng, mut bytes) = (Rng::with_seed(seed), sample().encode());
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
        }
        bytes.truncate(rng.usize(..2 * bytes.len()));
        if let Ok(node) = Node::decode(&bytes) {
            assert_eq!(node.encode(), bytes, "seed {seed}");
            accepted += 1;
        }
    }
    assert!((1..5000).contains(&accepted));
}

#[test]
fn diff_and_builder_agree_with_the_model() {
    let fixture = Fixture::new();
    let plain = |item: Item| if item.is_directory() { Item::empty_directory() } else { item };
    for seed in 0..200 {
        let (old, new) = random_pair(seed);
        let (old_root, new_root) = (fixture.tree(&old), fixture.tree(&new));
        let paths: BTreeSet<_> = old.keys().chain(new.keys()).collect();
        let sides = |path| [&old, &new].map(|model| model.get(path).map(Entry::item));
        let mut expected: Vec<_> = paths.into_iter().map(|path| (path, sides(path))).collect();
        expected.retain(|(_, [before, after])| before != after);
        expected.sort_by(|a, b| a.0.names().cmp(b.0.names()));

        let changes = diff(&fixture.store, old_root, new_root).unwrap();
        let found =
            changes.iter().map(|it| (&it.path, [it.before.map(plain), it.after.map(plain)]));
        assert_eq!(found.collect::<Vec<_>>(), expected, "seed {seed}");

        let mut builder = TreeBuilder::new(&fixture.store, old_root);
        for change in changes.iter().rev().filter(|change| change.after.is_none()) {
            builder.remove(&change.path).unwrap();
        }
        for Change { path, after, .. } in &changes {
            match after {
                Some(item) if item.is_directory() => builder.ensure_directory(path).unwrap(),
                Some(item) => builder.insert(path, *item).unwrap(),
                None => {}
            }
        }
        assert_eq!(builder.finish(|node| Ok(node.digest())).unwrap(), new_root, "seed {seed}");
    }
}
