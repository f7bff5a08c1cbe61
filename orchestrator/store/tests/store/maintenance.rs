//! Garbage collection and fsck.

use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fs, thread};

use hotcell_store::{Collected, Digest, Node, Nodes, Retention, lookup};

use crate::model::*;

/// Returns a retention that keeps only `keep`, and treats every object as old.
fn keeping(keep: &[Digest]) -> Retention {
    let later = SystemTime::now() + Duration::from_secs(3600);
    Retention {
        keep: keep.into(),
        released: vec![],
        written_before: later,
        abandoned_before: later,
    }
}

fn has(fixture: &Fixture, digest: Digest) -> bool {
    fixture.store.missing(&[digest]).unwrap().is_empty()
}

fn assert_whole(fixture: &Fixture) {
    let report = fixture.store.fsck().unwrap();
    assert!(report.damaged.is_empty() && report.affected_trees.is_empty(), "{report:?}");
}

fn subtree(fixture: &Fixture, root: Digest, name: &str) -> Digest {
    lookup(&fixture.store, root, &path(name)).unwrap().unwrap().digest
}

#[test]
fn exactly_what_the_kept_roots_reach_stays() {
    let fixture = Fixture::new();
    for seed in 0..30 {
        let (old, new) = random_pair(seed);
        let (_, kept) = (fixture.tree(&old), fixture.tree(&new));
        let stored = fixture.store.fsck().unwrap();
        let collected = fixture.store.collect(&keeping(&[kept, Digest([7; 32])])).unwrap();

        let fresh = Fixture::new();
        fresh.tree(&new);
        let left = fixture.store.fsck().unwrap();
        assert_eq!(left, fresh.store.fsck().unwrap(), "seed {seed}");
        let (objects, bytes) = (stored.objects - left.objects, stored.bytes - left.bytes);
        assert_eq!(collected, Collected { objects, bytes });
    }
}

#[test]
fn uploads_stay_while_released_trees_go() {
    let fixture = Fixture::new();
    let released = fixture.tree(&model([("own", file("own")), ("shared", file("shared"))]));
    let upload = fixture.tree(&model([("shared", file("shared"))]));
    let retention =
        Retention { released: vec![released], abandoned_before: UNIX_EPOCH, ..keeping(&[]) };

    let while_running = Retention { written_before: UNIX_EPOCH, ..retention.clone() };
    assert_eq!(fixture.store.collect(&while_running).unwrap(), Collected::default());
    assert_eq!(fixture.store.collect(&retention).unwrap().objects, 2);
    assert!(has(&fixture, upload) && !has(&fixture, released));
    assert_whole(&fixture);
    assert_eq!(fixture.store.collect(&keeping(&[])).unwrap().objects, 2);
    assert!(has(&fixture, Node::empty_digest()));
}

#[test]
fn space_goes_back_to_the_file_system() {
    let fixture = Fixture::new();
    let sizes = (0..60).map(|seed| (seed, 200_000 + 1000 * seed));
    let files = sizes.map(|(seed, size)| (path(seed.to_string()), file(noise(seed as u64, size))));
    let mut tree: Model = files.collect();
    tree.insert(path("large"), file(noise(0, 300_000)));
    fixture.tree(&tree);
    fs::write(fixture.large_file(Digest([7; 32])), "orphan").unwrap();

    assert_eq!(fixture.store.collect(&keeping(&[])).unwrap().objects, 63);
    let bytes: usize = read_dir(fixture.dir.path()).values().map(|entry| entry.1.len()).sum();
    assert!(bytes < 64 << 10, "{bytes}");
}

#[test]
fn trees_stay_whole_beside_running_batches() {
    let fixture = Fixture::new();
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for round in 0..100 {
                fixture.tree(&random_pair(round % 5).1);
            }
        });
        loop {
            fixture.store.collect(&keeping(&[])).unwrap();
            assert_whole(&fixture);
            if writer.is_finished() {
                break;
            }
        }
    });
}

#[test]
fn what_may_lie_below_a_damaged_node_is_spared() {
    let fixture = Fixture::new();
    let root = fixture.tree(&model([("d/e/f", file("hidden"))]));
    let garbage = fixture.tree(&model([("g", file("too large to be below d"))]));
    let (damaged, below) = (subtree(&fixture, root, "d"), subtree(&fixture, root, "d/e"));
    let fixture = fixture.damage_row(damaged);
    let stays = |fixture: &Fixture| has(fixture, below) && has(fixture, Digest::of_blob(b"hidden"));

    assert_eq!(fixture.store.collect(&keeping(&[root])).unwrap().objects, 2);
    assert!(stays(&fixture) && !has(&fixture, garbage));
    let fixture = fixture.tamper("DELETE FROM objects WHERE digest = ?1", damaged);
    fixture.store.collect(&keeping(&[root])).unwrap();
    assert!(stays(&fixture));
    assert_eq!(fixture.store.fsck().unwrap().damaged, [damaged]);
    assert_eq!(fixture.store.collect(&keeping(&[])).unwrap().objects, 3);
}

#[test]
fn shared_bytes_count_for_the_first_set_only() {
    let fixture = Fixture::new();
    let one = fixture.tree(&model([("a", file("12345")), ("b", file("12345"))]));
    let two = fixture.tree(&model([("a", file("12345")), ("b", file("678"))]));
    let node = fixture.store.node(one).unwrap().encode().len() as u64;
    let sets = [vec![one], vec![Digest::of_blob(b"678")], vec![two, one], vec![Digest([7; 32])]];
    assert_eq!(fixture.store.marginal_bytes(&sets).unwrap(), [node + 5, 3, node, 0]);
}

#[test]
fn damage_is_found_asked_for_again_and_healed() {
    let large = noise(1, 300_000);
    let tree = model([("a/small", file("s")), ("b/large", file(&large)), ("c/fine", file("f"))]);
    let fixture = Fixture::new();
    let root = fixture.tree(&tree);
    let mut damaged = vec![Digest::of_blob(b"s"), Digest::of_blob(&large)];
    let mut affected = vec![root, subtree(&fixture, root, "a"), subtree(&fixture, root, "b")];
    let fixture = fixture.damage_row(damaged[0]);
    fs::remove_file(fixture.large_file(damaged[1])).unwrap();
    damaged.sort();
    affected.sort();

    let report = fixture.store.fsck().unwrap();
    assert_eq!((&report.damaged, &report.affected_trees), (&damaged, &affected));
    let all = [damaged, affected].concat();
    assert_eq!(fixture.store.missing(&all).unwrap(), all);
    assert!(has(&fixture, subtree(&fixture, root, "c")));

    // Only the blobs are uploaded again, under other names. Fsck then clears the trees above them.
    fixture.tree(&model([("x", file("s")), ("y", file(&large))]));
    assert!(!has(&fixture, root));
    assert_whole(&fixture);
    assert_eq!(fixture.store.missing(&all).unwrap(), []);
}

#[test]
fn a_damaged_node_heals_with_a_new_upload() {
    let (fixture, tree) = (Fixture::new(), model([("d/f", file("x"))]));
    let root = fixture.tree(&tree);
    let node = subtree(&fixture, root, "d");
    let fixture = fixture.damage_row(node);
    let report = fixture.store.fsck().unwrap();
    assert_eq!((report.damaged, report.affected_trees), (vec![node], vec![root]));
    fixture.tree(&tree);
    assert!(has(&fixture, root));
    assert_whole(&fixture);
}

/// Downgrades the store to format 1, which has no reference counts, and opens it again.
fn reopened_from_the_first_format(fixture: Fixture) -> Fixture {
    let Fixture { store, dir } = fixture;
    drop(store);
    let downgrade = "DROP TABLE parents; DROP TABLE uncounted; PRAGMA user_version = 1;";
    let database = rusqlite::Connection::open(dir.path().join("objects.db")).unwrap();
    database.execute_batch(downgrade).unwrap();
    drop(database);
    Fixture { store: hotcell_store::Store::open(dir.path()).unwrap(), dir }
}

#[test]
fn a_release_leaves_exactly_what_a_whole_collection_would() {
    let (mut fixture, mut kept) = (Fixture::new(), Vec::new());
    let later = keeping(&[]).written_before;
    for seed in 0..30 {
        let (old, new) = random_pair(seed);
        let roots = [fixture.tree(&old), fixture.tree(&new), fixture.tree(&new)];
        kept.push(roots[1]);
        let released =
            [vec![roots[0]], kept.drain(..kept.len().saturating_sub(3)).collect()].concat();
        if seed % 7 == 3 {
            fixture = reopened_from_the_first_format(fixture);
        }
        let store = &fixture.store;
        let is_kept = |digest| Ok::<_, hotcell_store::Error>(kept.contains(&digest));
        assert_eq!(store.release(&released, UNIX_EPOCH, is_kept).unwrap(), Collected::default());
        // A full collection must keep the reference counts right too.
        if seed % 5 == 0 {
            store.collect(&keeping(&kept)).unwrap();
        }
        store.release(&released, later, is_kept).unwrap();
        let counted = store.stored_bytes();
        assert_eq!(store.collect(&keeping(&kept)).unwrap(), Collected::default(), "seed {seed}");
        assert_eq!(store.stored_bytes(), counted);
        assert_eq!(store.missing(&kept).unwrap(), []);
        assert_whole(&fixture);
    }
}

#[test]
fn a_release_looks_only_at_its_own_objects() {
    let fixture = Fixture::new();
    (0..50).for_each(|seed| _ = fixture.tree(&random_pair(seed).1));
    fixture.tree(&model([("shared", file("shared"))]));
    let root = fixture.tree(&model([("own", file("own")), ("shared", file("shared"))]));
    let mut asked = Vec::new();
    let released = fixture.store.release(&[root], keeping(&[]).written_before, |digest| {
        asked.push(digest);
        Ok::<_, hotcell_store::Error>(false)
    });
    assert_eq!((released.unwrap().objects, asked), (2, vec![root, Digest::of_blob(b"own")]));
}
