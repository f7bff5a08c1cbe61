//! A home that the first release wrote opens whole, whatever migrations have come since.

use hotcell_e2e::released::ReleasedHome;
use hotcell_e2e::{Directory, text};
use serde_json::Value;

/// These say what the daemon is doing, and not what it has stored.
const VOLATILE: [&str; 2] = ["usage", "last_used_at"];

/// A later version may say more, but nothing else.
#[track_caller]
fn assert_says_all(new: &Value, old: &Value, place: &str) {
    match (new, old) {
        (Value::Object(_), Value::Object(fields)) => {
            for (name, old) in fields.iter().filter(|(name, _)| !VOLATILE.contains(&name.as_str()))
            {
                assert_says_all(&new[name], old, &format!("{place}.{name}"));
            }
        }
        (Value::Array(new), Value::Array(old)) if new.len() == old.len() => {
            new.iter().zip(old).for_each(|(new, old)| assert_says_all(new, old, place));
        }
        _ => assert_eq!(new, old, "{place}"),
    }
}

#[test]
fn a_home_of_the_first_release_opens_whole() {
    let home = ReleasedHome::unpack("released");
    // The second start finds what the first has migrated.
    for has_collected in [false, true] {
        home.instance.hotcell(&["down"]);
        home.instance.hotcell(&["up", "--profiles", "container"]).ok();
        let answers = home.answers();
        assert_eq!(answers.len(), 20);
        for (arguments, old) in answers {
            let place = arguments.join(" ");
            // The collection is one more entry there.
            if has_collected && place.starts_with("audit") {
                continue;
            }
            let new = home.hotcell(&Vec::from_iter(arguments.iter().map(String::as_str))).ok();
            match place.contains("--json") {
                true => assert_says_all(&new.json(), &serde_json::from_str(&old).unwrap(), &place),
                false => assert_eq!(new.out(), old, "{place}"),
            }
        }
        home.hotcell(&["gc"]).ok();
        home.hotcell(&["fsck"]).ok();
    }

    let (files, empty) = (Directory::empty(), Directory::empty());
    let tasks = home.instance.api().with_key(&home.key).get("tasks").ok()["tasks"].take();
    for task in tasks.as_array().unwrap().iter().map(|task| text(&task["task"])) {
        files.write("ledger", home.hotcell(&["ledger", &task]).ok().stdout);
        home.hotcell(&["receipt", &task, "-o", &files.at("receipt")]).ok();
        home.hotcell(&["verify", &files.at("receipt"), "--ledger", &files.at("ledger")]).ok();
    }
    let first = text(&tasks[2]["task"]);
    home.hotcell(&["checkout", &first, &files.at("result")]).ok();
    home.hotcell(&["artifacts", &first, &files.at("artifacts")]).ok();
    assert_eq!(files.read("result/src/edited"), "first\nsecond\n");
    assert_eq!(files.read("result/moved"), "x".repeat(300_000));
    assert_eq!(files.read("artifacts/a"), "made\n");

    let run = ["run", "--repo", &empty.at(""), "--template", "tiny", "--profile", "container"];
    let cached =
        ["--trust", "internal", "--cache", "/cache", "--", "/bin/copy", "/cache/kept", "-"];
    assert_eq!(home.hotcell(&[&run[..], &cached].concat()).ok().out(), "from the image\n");
    let manifests = home.instance.files("data").into_iter();
    assert_eq!(manifests.filter(|file| file.ends_with("checkpoint.json")).count(), 2);
}
