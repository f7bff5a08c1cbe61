use hotcell_e2e::Instance;

#[test]
fn the_benchmark_measures_every_goal_and_leaves_no_tenant() {
    let instance = Instance::start(
        "bench",
        "[host]\nmemory = '32 GiB'\n[templates.base]\npool = 2\nmax_pool = 2\nvcpus = 1\nmemory = '512 MiB'\nworking_set = 0",
    );
    let flags = "bench --json --runs 1 --burst 2 --vms 3 --idle 2s --files 50";
    let report = instance.hotcell(&flags.split(' ').collect::<Vec<_>>()).ok().json();
    let goals = report["goals"].as_array().unwrap();
    assert_eq!((goals.len(), &report["pooled_vms"]), (22, &3.into()), "{report}");
    for goal in goals {
        let value = goal["value"].as_f64().unwrap();
        assert!(value > 0.0 || goal["name"] == "idle_cpu_percent", "{goal}");
    }
    assert!(!instance.hotcell(&["tenant", "list"]).ok().out().contains("bench"));
    instance.hotcell(&["bench", "--idle", "2h"]).refuses(&["from 1s to 1h"]);
}
