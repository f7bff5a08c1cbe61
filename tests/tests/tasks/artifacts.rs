use hotcell_e2e::{Directory, digest};
use serde_json::Value;

use crate::daemon;

fn listed(result: &Value) -> Vec<(String, u64, String)> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let describe =
        |it: &Value| (text(&it["path"]), it["version"].as_u64().unwrap(), text(&it["digest"]));
    result["artifacts"].as_array().unwrap().iter().map(describe).collect()
}

#[test]
fn each_close_is_a_version_and_deleting_removes_nothing() {
    let (repository, downloads) = (Directory::empty(), Directory::empty());
    let script = "cd /artifacts; echo 1 > report; echo 2 > report; echo 2 > report; echo gone > deleted; rm deleted
        mkdir sub; echo m > /tmp/moved; mv /tmp/moved sub/; ln -s /etc/passwd link";
    let result = daemon().result(&repository, &["--artifacts", &downloads.at("out")], script, 0);
    let expected = [
        ("report", 1, "1\n"),
        ("report", 2, "2\n"),
        ("deleted", 1, "gone\n"),
        ("sub/moved", 1, "m\n"),
    ];
    assert_eq!(
        listed(&result),
        expected.map(|(path, version, text)| (path.into(), version, digest(text)))
    );
    assert_eq!(result["result"], result["base"]);
    let wanted = Directory::with(&[
        ("out/report", "2\n"),
        ("out/deleted", "gone\n"),
        ("out/sub/moved", "m\n"),
    ]);
    assert_eq!(downloads.snapshot(), wanted.snapshot());
}

#[test]
fn an_artifact_survives_a_crash() {
    let script = "echo saved > /artifacts/report; cat /artifacts/report; sleep 2; echo c > /proc/sysrq-trigger";
    let result = daemon().result(&Directory::empty(), &["--user", "root"], script, 125);
    let downloads = Directory::empty();
    daemon().hotcell(&["artifacts", result["task"].as_str().unwrap(), &downloads.at("")]).ok();
    assert_eq!(downloads.read("report"), "saved\n");
}

#[test]
fn appends_cannot_crowd_out_the_last_state() {
    let script =
        "cd /artifacts; truncate -s 6M log; for i in 1 2 3 4 5 6 7 8; do echo $i >> log; done";
    let result = daemon().result(&Directory::empty(), &["--disk", "16MiB"], script, 0);
    let last = [&vec![0; 6 << 20][..], b"1\n2\n3\n4\n5\n6\n7\n8\n"].concat();
    assert_eq!(listed(&result).last(), Some(&("log".into(), 3, digest(last))));
    assert!(result["notices"][0].as_str().unwrap().contains("waited for the end"), "{result}");
}

#[test]
fn an_oversized_artifact_costs_no_other_and_not_the_task() {
    let script = "echo 1 > /artifacts/small; truncate -s 1T /artifacts/huge; echo 2 > /artifacts/late; touch edit";
    let result = daemon().result(&Directory::empty(), &[], script, 0);
    assert_eq!((listed(&result).len(), hotcell_e2e::changes(&result).len()), (2, 1));
    assert!(
        result["notices"][1].as_str().unwrap().contains("at \"huge\" they pass the limit"),
        "{result}"
    );
}
