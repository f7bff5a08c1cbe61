//! Tests apply and checkout, with change lists from `diff` and with malformed ones.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use fastrand::Rng;
use hotcell_store::apply::{Applied, Checked, Conflict, Plan, Reason, escaping_symlinks};
use hotcell_store::{Change, Result, Store, pack};
use tempfile::TempDir;

use crate::model::*;

fn ready(target: &Path, changes: Vec<Change>) -> Plan {
    match Plan::new(target, changes).unwrap() {
        Checked::Ready(plan) => plan,
        Checked::Conflicts(conflicts) => panic!("{conflicts:?}"),
    }
}

fn stage_all(store: &Store, plan: &mut Plan) -> Result<()> {
    let mut bytes = Vec::new();
    let mut writer = pack::Writer::new(&mut bytes)?;
    for digest in plan.needed() {
        store.copy_blob(digest, writer.blob(store.blob(digest)?.0)?)?;
    }
    writer.finish()?;
    pack::read(bytes.as_slice(), |object| match object {
        pack::Object::Blob { size, content } => plan.stage(size, content),
        pack::Object::Tree(_) => panic!("only blobs were packed"),
    })
}

fn apply(fixture: &Fixture, target: &Path, changes: Vec<Change>) -> Applied {
    let mut plan = ready(target, changes);
    stage_all(&fixture.store, &mut plan).unwrap();
    plan.commit().unwrap().unwrap()
}

fn conflicts(target: &Path, changes: Vec<Change>) -> Vec<(String, Reason)> {
    let untouched = read_dir(target);
    let Checked::Conflicts(conflicts) = Plan::new(target, changes).unwrap() else {
        panic!("expected conflicts")
    };
    assert_eq!(read_dir(target), untouched);
    conflicts.into_iter().map(|Conflict { path, reason }| (path.to_string(), reason)).collect()
}

fn add(name: &str, entry: &Entry) -> Change {
    Change { path: path(name), before: None, after: Some(entry.item()) }
}

#[test]
fn random_changes_apply_exactly_in_any_order_and_twice() {
    let fixture = Fixture::new();
    for seed in 0..200 {
        let (before, after) = random_pair(seed);
        let (dir, mut changes) = (on_disk(&before), fixture.changes(&before, &after));
        Rng::with_seed(seed).shuffle(&mut changes);
        let first = apply(&fixture, dir.path(), changes.clone());
        assert_eq!(read_dir(dir.path()), after, "seed {seed}");
        let stored = escaping_symlinks(&fixture.store, fixture.tree(&after), &changes).unwrap();
        assert_eq!(stored.len(), first.escaping_symlinks.len(), "seed {seed}");

        let second = apply(&fixture, dir.path(), changes);
        assert_eq!(second.already_applied, first.added + first.modified + first.deleted);
        assert_eq!(read_dir(dir.path()), after, "seed {seed}");
    }
}

#[test]
fn checkout_makes_its_directory_only_if_it_commits() {
    let (fixture, dir) = (Fixture::new(), TempDir::new().unwrap());
    let large = noise(1, 300_000);
    let tree = model([("a/b", file(&large)), ("c", script(&large)), ("empty", DIRECTORY)]);
    let (target, changes) = (dir.path().join("new/place"), fixture.changes(&Model::new(), &tree));
    let mut plan = ready(&target, changes.clone());
    assert_eq!(plan.needed().len(), 1);
    stage_all(&fixture.store, &mut plan).unwrap();
    drop(plan);
    assert_eq!(read_dir(dir.path()), Model::new());

    assert_eq!(apply(&fixture, &target, changes), Applied { added: 2, ..Applied::default() });
    assert_eq!(read_dir(&target), tree);
}

#[test]
fn every_conflict_is_listed_and_nothing_changes() {
    let before = model([("d/f", file("1")), ("edit", file("1")), ("lost", file("1"))]);
    let after = model([
        ("d/f", file("2")),
        ("edit", file("2")),
        ("fine", file("2")),
        ("lost", file("2")),
        ("new", file("2")),
    ]);
    let dir = on_disk(&model([
        ("d", link("real")),
        ("real/f", file("1")),
        ("edit", file("3")),
        ("new", file("3")),
    ]));
    assert_eq!(
        conflicts(dir.path(), Fixture::new().changes(&before, &after)),
        [
            ("d/f".into(), Reason::Blocked(path("d"))),
            ("edit".into(), Reason::Modified),
            ("lost".into(), Reason::Missing),
            ("new".into(), Reason::Exists),
        ]
    );
}

#[test]
fn unknown_files_keep_their_directory_unless_it_must_make_way() {
    let (fixture, before) = (Fixture::new(), model([("d/sub/f", file("1"))]));
    let dir = on_disk(&before);
    fs::write(dir.path().join("d/sub/.git"), "mine").unwrap();
    assert_eq!(
        conflicts(dir.path(), fixture.changes(&before, &model([("d", file("2"))]))),
        [("d/sub".into(), Reason::Occupied(b".git".into()))]
    );
    apply(&fixture, dir.path(), fixture.changes(&before, &Model::new()));
    assert_eq!(read_dir(dir.path()), model([("d/sub", DIRECTORY)]));
    assert_eq!(fs::read(dir.path().join("d/sub/.git")).unwrap(), b"mine");
}

#[test]
fn lists_that_contradict_themselves_are_refused() {
    let (dir, x) = (TempDir::new().unwrap(), file("x"));
    for changes in [
        vec![add("a", &x), add("a", &x)],
        vec![add("l/deep/f", &x), add("l.b", &x), add("l", &link(".."))],
        vec![add("l", &link(""))],
        vec![Change { path: path("a"), before: None, after: None }],
    ] {
        assert!(Plan::new(dir.path(), changes.clone()).is_err(), "{changes:?}");
    }
}

#[test]
fn names_that_fold_to_git_are_conflicts() {
    let dir = TempDir::new().unwrap();
    for name in [".git.", ".GIT ", "GIT~1", ".g\u{200c}it", ".git::$X", "a\\.git", ".Hotcell-apply"]
    {
        let found = conflicts(dir.path(), vec![add(&format!("a/{name}/config"), &file("x"))]);
        assert_eq!(found[0].1, Reason::ReservedName, "{name}");
    }
    assert_eq!(ready(dir.path(), vec![add(".github/git~x", &file("x"))]).needed().len(), 1);
}

#[test]
fn no_list_changes_anything_outside_the_target() {
    let fixture = Fixture::new();
    let entries = [file("1"), file("2"), link("../outside"), DIRECTORY];
    fixture.tree(&model([("a", file("1")), ("b", file("2")), ("c", link("../outside"))]));
    let outside = model([("a", file("1")), ("b/a", file("1"))]);
    let mut committed = 0;
    for seed in 0..500 {
        let mut rng = Rng::with_seed(seed);
        let dir = on_disk(&model([("outside", DIRECTORY), ("target/a", link("../outside"))]));
        write_dir(&outside, &dir.path().join("outside"));
        let changes = (0..rng.usize(1..4)).map(|_| Change {
            path: path(rng.choice(["a", "b", "a/a", "a/b", "b/a", "a/b/a"]).unwrap()),
            before: entries.get(rng.usize(..8)).map(Entry::item),
            after: entries.get(rng.usize(..5)).map(Entry::item),
        });
        if let Ok(Checked::Ready(mut plan)) =
            Plan::new(&dir.path().join("target"), changes.collect())
        {
            stage_all(&fixture.store, &mut plan).unwrap();
            committed += usize::from(matches!(plan.commit(), Ok(Ok(_))));
        }
        assert_eq!(read_dir(&dir.path().join("outside")), outside, "seed {seed}");
    }
    assert!(committed > 30, "{committed}");
}

#[test]
fn permissions_stay_and_hard_links_are_left_alone() {
    let before = model([("edit", script("1")), ("minus", script("2")), ("plus", file("3"))]);
    let after = model([("edit", script("4")), ("minus", file("2")), ("plus", script("3"))]);
    let (fixture, dir) = (Fixture::new(), on_disk(&before));
    let modes = [("edit", 0o6750, 0o750), ("minus", 0o775, 0o664), ("plus", 0o640, 0o750)];
    let twins = TempDir::new().unwrap();
    for (name, old, _) in modes {
        fs::set_permissions(dir.path().join(name), Permissions::from_mode(old)).unwrap();
        fs::hard_link(dir.path().join(name), twins.path().join(name)).unwrap();
    }
    apply(&fixture, dir.path(), fixture.changes(&before, &after));
    for (name, _, new) in modes {
        assert_eq!(fs::metadata(dir.path().join(name)).unwrap().mode() & 0o7777, new, "{name}");
    }
    assert_eq!(read_dir(twins.path()), before);
}

#[test]
fn wrong_short_or_absent_blobs_change_nothing() {
    let dir = TempDir::new().unwrap();
    let mut plan = ready(dir.path(), vec![add("a", &file("a")), add("b", &file("b"))]);
    assert!(plan.stage(1, &mut b"x".as_slice()).unwrap_err().to_string().contains("do not need"));
    assert!(plan.stage(2, &mut b"a".as_slice()).is_err());
    plan.stage(1, &mut b"a".as_slice()).unwrap();
    assert!(plan.commit().unwrap_err().to_string().contains("was not received"));
    assert_eq!(read_dir(dir.path()), Model::new());
}

#[test]
fn an_edit_after_the_check_is_not_overwritten() {
    let (fixture, before) = (Fixture::new(), model([("z", file("1"))]));
    let dir = on_disk(&before);
    let after = model([("a", file("2")), ("z", file("2"))]);
    let mut plan = ready(dir.path(), fixture.changes(&before, &after));
    stage_all(&fixture.store, &mut plan).unwrap();
    fs::write(dir.path().join("z"), "mine").unwrap();
    let conflict = Conflict { path: path("z"), reason: Reason::EditedMeanwhile };
    assert_eq!(plan.commit().unwrap(), Err(vec![conflict]));
    assert_eq!(read_dir(dir.path()), model([("z", file("mine"))]));
}

#[test]
fn an_edit_during_a_long_apply_is_a_conflict() {
    let tree = |content| (0..2000).map(|n| (path(format!("{n:04}")), file(content))).collect();
    let (fixture, before, after): (_, Model, Model) = (Fixture::new(), tree("1"), tree("2"));
    let dir = on_disk(&before);
    let mut plan = ready(dir.path(), fixture.changes(&before, &after));
    stage_all(&fixture.store, &mut plan).unwrap();
    let outcome = std::thread::scope(|scope| {
        let commit = scope.spawn(|| plan.commit().unwrap());
        while fs::read(dir.path().join("0000")).unwrap() == b"1" && !commit.is_finished() {}
        fs::write(dir.path().join("1999"), "mine").unwrap();
        commit.join().unwrap()
    });
    // On a busy machine, the edit may come after the apply has finished.
    let mut expected = if outcome.is_ok() { after } else { before };
    expected.insert(path("1999"), file("mine"));
    assert!(read_dir(dir.path()) == expected, "{outcome:?}");
}

#[test]
fn a_replaced_file_keeps_its_extended_attributes() {
    let (fixture, before) = (Fixture::new(), model([("a", file("1"))]));
    let (dir, mut value) = (on_disk(&before), [0; 4]);
    let a = dir.path().join("a");
    rustix::fs::setxattr(&a, "user.note", b"kept", rustix::fs::XattrFlags::empty()).unwrap();
    apply(&fixture, dir.path(), fixture.changes(&before, &model([("a", file("2"))])));
    rustix::fs::getxattr(&a, "user.note", &mut value).unwrap();
    assert_eq!(&value, b"kept");
}

#[test]
fn one_apply_at_a_time_works_in_a_directory() {
    let dir = TempDir::new().unwrap();
    let _first = ready(dir.path(), Vec::new());
    let second = Plan::new(dir.path(), Vec::new()).err().unwrap();
    assert!(second.to_string().contains("another apply"));
}

#[test]
fn links_that_escape_are_flagged() {
    let before = model([("d/root", link("..")), ("old", link("/nowhere"))]);
    let escaping = [
        ("absolute", "/nowhere"),
        ("d/up", "../.."),
        ("git", "d/../.GIT/config"),
        ("through", "d/root/.."),
        ("via-old", "old/x"),
    ];
    let staying = [("d/ok", "../x"), ("loop", "loop"), ("twice", "d/root/d/root/d")];
    let mut after = before.clone();
    after.extend(escaping.iter().chain(&staying).map(|(name, target)| (path(name), link(target))));
    let (fixture, expected) = (Fixture::new(), escaping.map(|(name, _)| path(name)));
    let changes = fixture.changes(&before, &after);
    let stored = escaping_symlinks(&fixture.store, fixture.tree(&after), &changes).unwrap();
    assert_eq!(stored, expected);
    assert_eq!(apply(&fixture, on_disk(&before).path(), changes).escaping_symlinks, expected);
}
