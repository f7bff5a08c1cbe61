//! Forks, checkpoints and roll-back.

use std::collections::HashSet;

use hotcell_e2e::{Directory, Run, Running, changes, eventually};
use serde_json::json;

use crate::{COUNT, COUNTER, daemon, sandbox, sh};

#[test]
fn forks_share_their_past_and_nothing_else() {
    let source = daemon().sandbox(&Directory::with(&[("base", "")]), &["--label", "a=b"]);
    sh(daemon(), &source, &format!("{COUNTER} {COUNT}; echo past | tee shared > /tmp/shared"));
    sh(daemon(), &source, "yes | head -c 24M > /dev/shm/data");
    let streaming = Running::until_ready(&mut daemon().exec(
        &source,
        &[],
        "echo ready; until [ -e /tmp/stop ]; do sleep 0.3; done; echo done",
    ));
    let forks = daemon().hotcell(&["sandbox", "fork", &source, "--count", "2"]).ok().out();
    let mut ids: Vec<_> = forks.lines().map(String::from).chain([source.clone()]).collect();
    // What a fork only reads is not copied for it.
    ids[..2].iter().for_each(|id| _ = sh(daemon(), id, "cat /dev/shm/data > /dev/null"));
    let private = daemon().api().get("bench/pools").ok()["sandbox_private_bytes"].take();
    assert!(ids[..2].iter().all(|id| private[id].as_u64().unwrap() < 20 << 20), "{private}");
    // A fork of a fork lies on three files of memory.
    ids.push(daemon().hotcell(&["sandbox", "fork", &ids[0]]).ok().out().trim().into());
    let mut identities = HashSet::new();
    for id in &ids {
        let script = format!(
            "echo {id} | tee -a /tmp/shared > {id}; cat shared /tmp/shared | xargs; {COUNT}"
        );
        assert_eq!(sh(daemon(), id, &script), format!("past past {id}\n2\n"));
        identities.extend(
            sh(daemon(), id, "cat /proc/sys/kernel/random/uuid /proc/sys/kernel/random/boot_id")
                .lines()
                .map(String::from),
        );
    }
    assert_eq!(identities.len(), 8);
    sh(daemon(), &source, "touch /tmp/stop");
    assert_eq!(streaming.finish().ok().out(), "done\n");
    daemon().hotcell(&["sandbox", "rm", &source]).ok();
    let fork = sandbox(daemon(), &["show", &ids[1]]);
    assert_eq!((&fork["forked_from"], &fork["labels"]), (&json!(source), &json!({ "a": "b" })));
    for id in ids.iter().filter(|id| **id != source) {
        let mut expected = [format!("added {id}"), "added shared".into()];
        expected.sort();
        assert_eq!(changes(&sandbox(daemon(), &["diff", id])), expected);
        daemon().hotcell(&["sandbox", "rm", id]).ok();
    }

    // Past the quota, none is made.
    let api = daemon().tenant("forker", "run");
    daemon().hotcell(&["tenant", "set", "forker", "--sandboxes", "2"]).ok();
    api.post(&format!("{}/fork", api.sandbox()), json!({ "count": 2 })).problem(
        429,
        "quota_exceeded",
        "2 sandboxes",
    );
    assert_eq!(api.get("tenants/forker").ok()["usage"]["sandboxes"], 1);
    daemon().hotcell(&["tenant", "delete", "forker"]).ok();
}

#[test]
fn a_roll_back_restores_memory_and_drives_as_often_as_wanted() {
    let id = daemon().sandbox(&Directory::empty(), &[]);
    let advance = format!("printf x | tee -a trail >> /tmp/trail; cat trail /tmp/trail; {COUNT}");
    sh(daemon(), &id, &format!("{COUNTER} {advance}"));
    sandbox(daemon(), &["checkpoint", &id, "one"]);
    sh(daemon(), &id, &advance);
    let checkpoints = sandbox(daemon(), &["checkpoint", &id, "two"]);
    for _ in 0..10 {
        daemon().api().send("PUT", &format!("sandboxes/{id}/checkpoints/two"), "").ok();
    }
    // The cost follows what was written, and not the 256 MiB of the guest.
    assert!(
        checkpoints[1]["name"] == "two" && checkpoints[1]["bytes"].as_u64().unwrap() < 100 << 20,
        "{checkpoints}"
    );

    let busy = Running::until_ready(&mut daemon().exec(&id, &[], "echo ready; sleep 3000"));
    for (name, expected) in [("one", "xxxx2\n"), ("two", "xxxxxx3\n"), ("one", "xxxx2\n")] {
        sandbox(daemon(), &["rollback", &id, name]);
        assert_eq!(sh(daemon(), &id, &advance), expected);
    }
    busy.finish().refuses(&["rolled back"]);
    let fork = daemon().hotcell(&["sandbox", "fork", &id, "--checkpoint", "two"]).ok().out();
    assert_eq!(sh(daemon(), fork.trim(), &advance), "xxxxxx3\n");
    daemon().hotcell(&["sandbox", "checkpoint", &id, "two", "--remove"]).ok();
    daemon().hotcell(&["sandbox", "rollback", &id, "two"]).refuses(&["no checkpoint \"two\""]);
    daemon().hotcell(&["sandbox", "checkpoint", &id, "No/Name"]).refuses(&["a-z"]);

    // A guest that dies does not take its checkpoints along.
    daemon()
        .exec(&id, &["--user", "root"], "echo b > /proc/sysrq-trigger; sleep 3000")
        .run()
        .exits(125);
    let fallen = eventually("it is paused", || {
        Some(sandbox(daemon(), &["show", &id])).filter(|shown| shown["state"] == "paused")
    });
    assert_eq!(fallen["error"]["code"], "guest_failed");
    sandbox(daemon(), &["rollback", &id, "one"]);
    assert_eq!(sh(daemon(), &id, &advance), "xxxx2\n");
    daemon().hotcell(&["sandbox", "rm", &id, fork.trim()]).ok();
}
