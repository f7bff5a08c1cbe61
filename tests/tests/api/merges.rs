//! `apply` on a directory that has moved on.

use hotcell_e2e::{Directory, text};

use crate::daemon;

#[test]
fn apply_merges_three_ways_and_its_advice_on_a_conflict_works() {
    let lines = "1\n2\n3\n4\n5\n6\n7\n";
    let repository = Directory::with(&[("text", lines), ("binary", "\0old"), ("other", "old\n")]);
    let script = "sed -i s/^2/task/ text; printf '\\0task' > binary; echo new > other";
    let (id, path) =
        (text(&daemon().result(&repository, &[], script, 0)["task"]), repository.at(""));
    let moved_on = repository.copy();
    moved_on.write("text", lines.replace('6', "mine"));
    for _ in 0..2 {
        daemon().hotcell(&["apply", &id, &moved_on.at("")]).ok();
        assert_eq!(
            moved_on.read("text") + &moved_on.read("other"),
            "1\ntask\n3\n4\n5\nmine\n7\nnew\n"
        );
    }

    repository.write("text", lines.replace('2', "mine"));
    repository.write("binary", "\0mine");
    let before = repository.snapshot();
    let refusal =
        daemon().hotcell(&["apply", &id, &path]).exits(1).says("text").says("binary").err();
    assert!(repository.snapshot() == before);
    let advice = refusal.split('`').nth(1).unwrap().strip_prefix("hotcell ").unwrap();
    daemon().hotcell(&Vec::from_iter(advice.split(' '))).exits(1).says("<<<<<<<");
    let marked = format!("1\n<<<<<<< yours\nmine\n=======\ntask\n>>>>>>> {id}\n3\n4\n5\n6\n7\n");
    assert_eq!(
        ["text", "binary", "other"].map(|it| repository.read(it)),
        [&marked, "\0mine", "new\n"]
    );
}

#[test]
fn an_edit_follows_a_rename_or_stays_where_it_is() {
    let repository = Directory::with(&[("text", "one\n")]);
    let id = text(&daemon().result(&repository, &[], "mkdir new; mv text new/name", 0)["task"]);
    repository.write("text", "edited\n");
    let blocked = repository.copy();
    daemon().hotcell(&["apply", &id, &repository.at("")]).ok();
    assert!(repository.snapshot() == Directory::with(&[("new/name", "edited\n")]).snapshot());
    blocked.write("new", "a file is in the way");
    daemon().hotcell(&["apply", &id, &blocked.at(""), "--markers"]).exits(1);
    assert_eq!(blocked.read("text"), "edited\n");
}
