//! What is in S3 and in the index: collection, damage, a lost database and a single host's data.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hotcell_e2e::fleet::{CONTAINER, Fleet, SHORT_TIMEOUT, host, s3};
use hotcell_e2e::{Directory, Run, digest, eventually, text};
use serde_json::json;

use crate::{busybox_image, only};

fn blob_key(fleet: &Fleet, content: &str) -> String {
    format!("{}/tenants/default/blobs/{}", fleet.name, &digest(content)["blake3:".len()..])
}

#[test]
fn gc_on_one_host_takes_nothing_that_another_needs() {
    let mut fleet = Fleet::start("gc", 2, SHORT_TIMEOUT);
    let (repository, is_over) =
        (Directory::with(&[("dir/base.txt", "base\n")]), AtomicBool::new(false));
    // Each deletion frees the very objects that the other host is about to name again. They are too
    // many for a parcel.
    let work = "echo same > dir/made.txt; seq 40 | xargs -I N sh -c 'echo N > N'; echo printed";
    let kept: Vec<_> = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                let id = fleet.hosts[0].sh(&repository, &CONTAINER, work).ok().task();
                fleet.hosts[0].hotcell(&["delete", &id]).ok();
            }
        });
        let rounds = (0..10).map(|round| {
            let ran = fleet.hosts[1].sh(&repository, &CONTAINER, work);
            let keys = fleet.keys("tenants/default/blobs");
            if round < 9 && ran.status == 0 {
                fleet.hosts[1].hotcell(&["delete", &ran.task()]);
            }
            (ran, keys)
        });
        let rounds = rounds.collect();
        is_over.store(true, Relaxed);
        rounds
    });
    let mut last = String::new();
    for (ran, keys) in kept {
        last = ran.ok().task();
        assert!(
            ["base\n", "same\n"].iter().all(|it| keys.contains(&blob_key(&fleet, it))),
            "{keys:?}"
        );
    }
    fleet.add(SHORT_TIMEOUT);
    assert!(fleet.hosts[2].hotcell(&["diff", &last]).ok().out().contains("+same"));
    assert_eq!(fleet.hosts[2].hotcell(&["logs", &last]).ok().out(), "printed\n");

    // An upload that no task names yet stays, and all else goes: from every host too.
    fleet.hosts[0]
        .hotcell(&["upload", "--repo", &Directory::with(&[("new", "new\n")]).at("")])
        .ok();
    let report = fleet.hosts[2].hotcell(&["gc", "--max-age", "0s", "--json"]).ok().json();
    assert_eq!(report["tasks_removed"], 1);
    assert_eq!(fleet.keys("tenants/default/blobs"), [blob_key(&fleet, "new\n")]);
    assert_eq!(fleet.keys("tenants/default/files"), [""; 0]);
    for host in &fleet.hosts {
        assert_eq!(host.api().get("tasks").ok()["tasks"], json!([]));
        assert_eq!(host.files("data/tenants/default/logs"), Vec::<std::path::PathBuf>::new());
        let blob = format!("blobs/{}", digest("same\n"));
        eventually("its cache has let go", || (host.api().get(&blob).status == 404).then_some(()));
    }
}

#[test]
fn a_deletion_during_another_hosts_sweep_leaves_nothing_in_s3() {
    let (fleet, repository) = (Fleet::start("erase", 2, SHORT_TIMEOUT), Directory::empty());
    let is_over = AtomicBool::new(false);
    let left: Vec<_> = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                fleet.hosts[0].hotcell(&["gc"]).ok();
            }
        });
        let rounds = (0..20).map(|round| {
            let ran = fleet.hosts[1].sh(&repository, &CONTAINER, &format!("echo {round}"));
            let stored = fleet.keys("tenants/default/files").len();
            if ran.status == 0 {
                fleet.hosts[1].hotcell(&["delete", &ran.task()]);
            }
            (stored, fleet.keys("tenants/default/files").len())
        });
        let rounds = rounds.collect();
        is_over.store(true, Relaxed);
        rounds
    });
    assert_eq!(left, [(1, 0); 20]);
}

#[test]
fn what_s3_gives_back_is_checked_and_an_upload_heals_it() {
    let mut fleet = Fleet::start("damage", 1, SHORT_TIMEOUT);
    let repository = Directory::with(&[("dir/a.txt", "right\n"), ("dir/b.txt", "beside\n")]);
    let id = fleet.hosts[0].sh(&repository, &CONTAINER, "cat dir/a.txt").ok().task();
    fleet.hosts[0].hotcell(&["down"]).ok();
    s3("PUT", &blob_key(&fleet, "right\n"), "wrong\n");
    let files = fleet.keys("tenants/default/files");
    assert_eq!(files.len(), 1);
    files.iter().for_each(|key| drop(s3("PUT", key, "wrong")));

    fleet.add(SHORT_TIMEOUT);
    let other = &fleet.hosts[1];
    other.api().get(&format!("tasks/{id}/logs/stdout")).problem(500, "object_damaged", "in S3");
    other.api().get(&format!("tasks/{id}/ledger")).problem(500, "object_damaged", "in S3");
    other.hotcell(&["checkout", &id, &Directory::empty().at("out")]).refuses(&["damaged in S3"]);
    // What the broken tree names besides is no garbage, even when another task has let go of it.
    let twin = Directory::with(&[("dir/b.txt", "beside\n")]);
    other.hotcell(&["delete", &other.sh(&twin, &CONTAINER, "true").ok().task()]).ok();
    assert_eq!(s3("GET", &blob_key(&fleet, "beside\n"), ""), "beside\n");
    assert_eq!(other.sh(&repository, &CONTAINER, "cat dir/a.txt").ok().out(), "right\n");
    assert_eq!(s3("GET", &blob_key(&fleet, "right\n"), ""), "right\n");
}

#[test]
fn a_single_hosts_data_moves_in_and_an_index_is_made_anew() {
    let mut fleet = Fleet::new("moving", 1);
    let (single, second) = (host("moving-single", SHORT_TIMEOUT), host("moving-second", ""));
    let (repository, (_dir, image)) = (Directory::with(&[("a.txt", "old\n")]), busybox_image());
    single.hotcell(&["up", "--profiles", "container"]).ok();
    single.hotcell(&["host", "list"]).refuses(&["in no fleet"]);
    single.hotcell(&["template", "import", "small", &image]).ok();
    let options = [&CONTAINER[..], &["--template", "small"]].concat();
    let id = single.sh(&repository, &options, "echo new > a.txt; echo printed").ok().task();
    let sandbox = single.sandbox(&repository, &options);
    let key = single.tenant("acme", "run").key.unwrap();
    let before = ["tasks", "keys", "tenants"]
        .map(|list| single.api().get(list).ok()[list].as_array().unwrap().len());
    fleet.up(&single).run().refuses(&["in no fleet", "hotcell down"]);
    single.hotcell(&["down", "--keep-running"]).ok();
    fleet.up(&single).run().ok();
    fleet.hosts.push(single);
    eventually("it has published all", || {
        (fleet.hosts[0].api().get("hosts").ok()["hosts"][0]["unpublished"] == 0).then_some(())
    });

    second.hotcell(&["up", "--profiles", "container"]).ok();
    second.tenant("its-own", "run");
    second.hotcell(&["down"]).ok();
    fleet.up(&second).run().refuses(&["data of its own"]);
    fleet.add(SHORT_TIMEOUT);
    let [single, other] = &fleet.hosts[..] else { unreachable!() };
    assert_eq!(other.exec(&sandbox, &[], "cat a.txt").run().ok().out(), "old\n");
    only(&fleet, 1);
    single.hotcell(&["down"]).ok();
    single.hotcell(&["up", "--profiles", "container"]).refuses(&["belongs to a fleet", "--nats"]);
    let has_all = || {
        let lists = ["tasks", "keys", "tenants"]
            .map(|list| other.api().get(list).ok()[list].as_array().unwrap().len());
        assert_eq!(lists, before);
        other.api().with_key(&key).get("tasks").ok();
        assert_eq!(text(&other.api().get("tasks?search=printed").ok()["tasks"][0]["task"]), id);
        assert_eq!(other.hotcell(&["logs", &id]).ok().out(), "printed\n");
        assert!(other.hotcell(&["diff", &id]).ok().out().contains("+new"));
    };
    has_all();

    other.hotcell(&["down"]).ok();
    for name in ["data/records.db", "data/records.db-wal", "data/tenants"] {
        let path = other.home.join(name);
        let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
    }
    fleet.up(other).run().ok();
    has_all();
    // Its request was encrypted by the single host.
    other.hotcell(&["replay", &id]).ok();
}

#[test]
fn a_host_that_was_away_while_a_deletion_was_forgotten_makes_its_index_anew() {
    let mut fleet = Fleet::new("marks", 1);
    (0..2).for_each(|_| fleet.add(&format!("{SHORT_TIMEOUT}[gc]\ninterval = '1s'")));
    let [present, absent] = &fleet.hosts[..] else { unreachable!() };
    let [deleted, kept] =
        [(); 2].map(|()| absent.sh(&Directory::empty(), &CONTAINER, "true").ok().task());
    absent.hotcell(&["down"]).ok();
    present.hotcell(&["delete", &deleted]).ok();
    let is_in_nats = |id: &str| {
        let wanted =
            json!({ "last_by_subj": format!("$KV.hotcell-records.tasks.{id}") }).to_string();
        fleet.nats.request("$JS.API.STREAM.MSG.GET.KV_hotcell-records", &wanted).unwrap()["message"]
            .is_object()
    };
    assert!(is_in_nats(&deleted));
    present.hotcell(&["down"]).ok();
    let age = "import sqlite3, sys; sqlite3.connect(sys.argv[1], isolation_level=None).execute('UPDATE shared SET noted_at = 0')";
    std::process::Command::new("python3")
        .args(["-c", age])
        .arg(present.home.join("data/records.db"))
        .run()
        .ok();
    fleet.up(present).run().ok();
    eventually("the mark is gone", || (!is_in_nats(&deleted)).then_some(()));

    fleet.up(absent).run().ok();
    absent.api().get(&format!("tasks/{deleted}")).problem(404, "not_found", "task");
    absent.api().get(&format!("tasks/{kept}")).ok();
}
