//! The snapshots of sizes that have no pool.

use hotcell_e2e::{Directory, Instance, Run, eventually};

#[test]
fn snapshots_count_against_their_tenant_and_evict_only_its_own() {
    let daemon = Instance::start_small("sizes", 0, "");
    let snapshots = || std::fs::read_dir(daemon.home.join("cache/snapshots")).unwrap().count();
    let (empty, hosts_own) = (Directory::empty(), snapshots());
    daemon.hotcell(&["tenant", "set", "one", "--stored", "230MiB"]).ok();
    daemon.hotcell(&["tenant", "set", "other", "--floor", "container"]).ok();
    let [one, other] = ["one", "other"].map(|tenant| {
        daemon.hotcell(&["key", "create", "--tenant", tenant, "--trust", "internal"]).ok().out()
    });
    let run = |key: &str, mib: u32, profile: &str| {
        let options =
            ["--memory", &format!("{mib}MiB"), "--trust", "internal", "--profile", profile];
        daemon.script(&empty, &options, "true").env("HOTCELL_KEY", key.trim()).run()
    };
    let stored = || daemon.api().get("tenants/one").ok()["usage"]["stored_bytes"].as_u64();

    run(&one, 192, "microvm").ok();
    assert!(stored() > Some(40 << 20));
    // Containers have a pool for each size too, and start faster.
    (0..9).for_each(|index| _ = run(&other, 200 + 2 * index, "container").ok());
    assert_eq!(snapshots(), hosts_own + 1);

    run(&one, 200, "microvm").ok();
    eventually("the first has made room", || (snapshots() == hosts_own + 1).then_some(()));
    run(&one, 400, "microvm").refuses(&["snapshot of 400", "quota of 230"]);
    eventually("a collection frees it", || {
        daemon.hotcell(&["gc"]).ok();
        (snapshots() == hosts_own && stored() < Some(20 << 20)).then_some(())
    });
}
