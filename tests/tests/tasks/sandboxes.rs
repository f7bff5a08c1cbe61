//! The diffs and failures of a sandbox in a microVM.

use hotcell_e2e::{Directory, Run, Running, changes};
use serde_json::{Value, json};

use crate::daemon;

#[track_caller]
fn sandbox(arguments: &[&str]) -> Value {
    daemon().hotcell(&[&["sandbox", "--json"], arguments].concat()).ok().json()
}

#[test]
fn diffs_compare_any_two_moments_and_reset_goes_back() {
    let repository = Directory::committed(&[
        ("kept", "1\n"),
        ("edited", "1\n"),
        ("dir/gone", "1\n"),
        (".gitignore", "out\n"),
    ]);
    let id = daemon().sandbox(&repository, &[]);
    let sh = |script| daemon().exec(&id, &[], script).run().ok().out();
    sh("echo 2 > edited; echo 1 > brief; mkdir out; touch out/built /tmp/outside");
    let first = sandbox(&["diff", &id]);
    assert_eq!(changes(&first), ["added brief", "modified edited"]);
    assert_eq!(first["ignored"][0]["path"], "out");
    sh("rm -r brief dir; echo 3 > edited");
    assert_eq!(
        changes(&sandbox(&["diff", &id, "--since", "1"])),
        ["deleted brief", "deleted dir/gone", "modified edited"]
    );
    assert_eq!(
        changes(&sandbox(&["diff", &format!("{id}@2")])),
        ["deleted dir/gone", "modified edited"]
    );
    daemon().hotcell(&["sandbox", "diff", &id, "--since", "9"]).refuses(&["no diff 9"]);

    let (judged, scratch) = (repository.copy(), Directory::empty());
    for (name, options) in [(format!("{id}@1"), &[][..]), (format!("{id}@2"), &["--since", "1"])] {
        scratch.write(
            "patch",
            daemon().hotcell(&[&["sandbox", "diff", &name], options].concat()).ok().stdout,
        );
        judged.git(&["apply", &scratch.at("patch")]);
    }
    let applied = repository.copy();
    daemon().hotcell(&["apply", &id, &applied.at("")]).ok();
    assert_eq!((applied.snapshot(), applied.read("edited")), (judged.snapshot(), "3\n".into()));

    let busy =
        Running::until_ready(&mut daemon().exec(&id, &[], "exec 3> held; echo ready; sleep 3000"));
    sandbox(&["reset", &id]);
    busy.finish().exits(137);
    assert_eq!(
        sh("ls -A . dir /tmp/outside | xargs; cat edited"),
        "/tmp/outside .: .gitignore dir edited kept dir: gone\n1\n"
    );
    let after = sandbox(&["diff", &id]);
    assert_eq!(after["result"], after["base"]);
    sh("echo again > new");
    assert_eq!(changes(&sandbox(&["diff", &id])), ["added new"]);
    daemon().hotcell(&["sandbox", "rm", &id]).ok();
}

#[test]
fn a_sandbox_whose_guest_dies_comes_back_with_what_it_had_synced() {
    let id = daemon().sandbox(&Directory::empty(), &[]);
    daemon()
        .exec(
            &id,
            &["--user", "root"],
            "echo saved | tee file > /etc/kept; sync; echo b > /proc/sysrq-trigger; sleep 3000",
        )
        .run()
        .exits(125);
    let diff = sandbox(&["diff", &id]);
    assert_eq!((changes(&diff), &diff["salvaged"]), (vec!["added file".to_owned()], &json!(true)));
    assert_eq!(sandbox(&["show", &id])["error"]["code"], "guest_failed");
    let back = daemon().exec(&id, &[], "cat file /etc/kept").run().ok().says("started cold");
    assert_eq!(back.out(), "saved\nsaved\n");
    daemon().hotcell(&["sandbox", "rm", &id]).ok();
}

#[test]
fn a_file_that_root_replaces_keeps_its_owner_and_mode() {
    let source = Directory::with(&[("new", "new")]);
    let id = daemon().sandbox(&Directory::empty(), &[]);
    daemon().exec(&id, &[], "echo old > file; chmod 755 file").run().ok();
    daemon()
        .hotcell(&["sandbox", "cp", "--user", "root", &source.at("new"), &format!("{id}:file")])
        .ok();
    assert_eq!(
        daemon().exec(&id, &[], "stat -c '%U %a' file; cat file").run().ok().out(),
        "user 755\nnew"
    );
    daemon().hotcell(&["sandbox", "rm", &id]).ok();
}
