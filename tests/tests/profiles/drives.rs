//! The drives that show a tree: the times of its files, its databases, and the room that they take.

use hotcell_e2e::workloads::{self, MAKEFILE};
use hotcell_e2e::{Answer, Directory, Instance, Run, changes, eventually, noise, text};
use serde_json::json;

use crate::{BOTH, DAEMON, under};

fn sources(one: &str, filler_files: usize) -> Directory {
    let tree = Directory::with(&[("Makefile", MAKEFILE), ("src/one", one), ("src/two", "2\n")]);
    (0..filler_files).for_each(|index| tree.write(format!("filler/{index}"), "x"));
    tree
}

/// A small tree gets a drive of its own, and a large one a delta on the other's.
#[test]
fn make_with_a_cache_rebuilds_exactly_the_sources_that_differ() {
    for filler_files in [0, 300] {
        let (a, b) = (sources("A\n", filler_files), sources("B\n", filler_files));
        let project = format!("make-{filler_files}");
        let options = under("container", &["--cache", "/home/user/out", "--project", &project]);
        let run = |tree, script: &str| {
            let script = format!("export OUT=/home/user/out; {script}");
            let result = DAEMON.result(tree, &options, &script, 0);
            assert_eq!(result["stderr"], "");
            text(&result["stdout"])
        };
        let build = |tree| run(tree, "make -s; cat $OUT/one");
        DAEMON.sh(&a, &under("container", &[]), "true").ok();
        assert_eq!(build(&b), "built one\nbuilt two\nB\n");
        assert_eq!(build(&a), "built one\nA\n");
        assert_eq!(build(&a), "A\n");

        // This task publishes the cache from B, but leaves A's output in it.
        run(&b, "touch $OUT/other");
        assert_eq!(build(&b), "built one\nB\n");

        // This one builds an edit, and takes it back.
        run(&b, "echo edit > src/two; touch -d 1990-01-01 $OUT/two; make -s; echo 2 > src/two");
        assert_eq!(run(&b, "make -s; cat $OUT/two"), "built two\n2\n");

        // Without its record, nothing is known of a cache.
        let files = DAEMON.files("data/tenants");
        let key = text(&DAEMON.result(&b, &options, "true", 0)["caches"][0]["key"]);
        let is_record =
            |file: &&std::path::PathBuf| file.to_string_lossy().contains(&format!("sources-{key}"));
        files.iter().filter(is_record).for_each(|file| std::fs::remove_file(file).unwrap());
        assert_eq!(build(&a), "built one\nbuilt two\nA\n");
    }
}

#[test]
fn which_file_is_newer_does_not_depend_on_what_ran_before() {
    let tree = sources("first\n", 301);
    DAEMON.sh(&tree, &under("container", &[]), "true").ok();
    tree.sh("echo second > src/one; rm filler/7");
    let script = "find * -printf '%T@\n' | sort -u | wc -l; cat src/one; ls filler | wc -l";
    assert_eq!(DAEMON.sh(&tree, &under("container", &[]), script).ok().out(), "1\nsecond\n300\n");
}

#[test]
fn programs_share_a_database_of_the_tree() {
    for profile in BOTH {
        workloads::check_shared_database(&DAEMON, &under(profile, &[]));
    }
    let tree = workloads::with_database();
    assert!(changes(&DAEMON.result(&tree, &under("container", &[]), "true", 0)).is_empty());
    tree.sh("truncate -s 20M app.db");
    let small = under("container", &["--disk", "16MiB"]);
    DAEMON.sh(&tree, &small, "true").refuses(&["20.0 MiB of databases", "--disk"]);
    DAEMON.sh(&tree, &[&small[..], &["--read-only"]].concat(), "test -s app.db").ok();
}

#[test]
fn a_drive_counts_against_its_tenant_and_is_freed() {
    // An older configuration may have `deltas`.
    let config =
        "[host]\nprofiles = ['container']\n[drives]\ncache_size = '50 MiB'\ndeltas = false";
    let daemon = Instance::start("drive-room", &Instance::small_config(0, config));
    let copies = |count: u64| {
        let tree = Directory::empty();
        (0..count).for_each(|index| tree.write(index.to_string(), noise(count, 1 << 20)));
        tree
    };
    let options = under("container", &[]);
    let stored = || daemon.api().get("tenants/default").ok()["usage"]["stored_bytes"].as_u64();
    let large_drives = || {
        let sizes = daemon.files("cache/drives").into_iter().flat_map(std::fs::metadata);
        sizes.filter(|file| file.len() > 1 << 20).count()
    };
    let set_quota = |bytes: u64| {
        let quota = json!({ "overrides": { "stored_bytes": bytes } });
        Answer::to(daemon.api().request("PUT", "tenants/default").json(&quota)).unwrap().ok();
    };

    set_quota(20 << 20);
    daemon.script(&copies(30), &options, "true").run().refuses(&["drive of 30.", "quota of 20"]);
    assert_eq!(large_drives(), 0);

    set_quota(100 << 20);
    let sandbox = daemon.sandbox(&copies(30), &options);
    assert!(stored() > Some(30 << 20));
    daemon.hotcell(&["sandbox", "rm", &sandbox]).ok();
    eventually("an idle drive does not count", || (stored() < Some(10 << 20)).then_some(()));

    // An idle drive goes for a collection, for the tenant's quota, and for the cache's size.
    daemon.sh(&copies(30), &options, "true").ok();
    assert_eq!(large_drives(), 1);
    daemon.await_quiet();
    daemon.hotcell(&["gc"]).ok();
    assert_eq!(large_drives(), 0);
    daemon.sh(&copies(30), &options, "true").ok();
    set_quota(20 << 20);
    eventually("the quota evicts it", || (large_drives() == 0).then_some(()));
    set_quota(100 << 20);
    daemon.sh(&copies(60), &options, "true").ok();
    eventually("the cache's size evicts it", || (large_drives() == 0).then_some(()));
}
