//! A sandbox's files.

use std::io::Write;
use std::os::unix::net::UnixStream;

use hotcell_e2e::{Directory, Run, Running, noise, text};
use serde_json::json;

use crate::daemon;

#[test]
fn a_directory_goes_in_and_comes_out_the_same() {
    let (source, target) = (
        Directory::with(&[("a/b/c", "deep"), ("empty", ""), ("odd \n:name", "x")]),
        Directory::empty(),
    );
    source.write("large", noise(1, 2_500_000));
    source.write(b"not\xffutf8", "bytes");
    source.sh("chmod +x a/b/c; mkdir nothing; ln -s a/b link");
    let id = daemon().sandbox(&Directory::empty(), &[]);
    let cp = |from: &str, to: &str| {
        daemon().hotcell(&["sandbox", "cp", &from.replace("ID", &id), &to.replace("ID", &id)])
    };
    cp(&source.at("."), "ID:/tmp/in").ok();
    cp("ID:/tmp/in", &target.at("")).ok();
    assert_eq!(Directory::snapshot_of(&target.path().join("in")), source.snapshot());

    // One file is renamed, put in a directory, or replaced, as by cp.
    cp(&source.at("a/b/c"), "ID:renamed").ok();
    cp(&source.at("a/b/c"), "ID:new/").ok();
    assert_eq!(
        daemon().exec(&id, &[], "stat -c '%n %U %a' renamed new/c").run().ok().out(),
        "renamed user 755\nnew/c user 755\n"
    );
    target.write("old", "older");
    cp("ID:renamed", &target.at("old")).ok();
    assert_eq!(
        (target.read("old"), cp("ID:new/c", "-").ok().out()),
        ("deep".into(), "deep".into())
    );
    cp("ID:absent", &target.at("old")).refuses(&["absent", "No such file"]);
    assert_eq!(target.read("old"), "deep");
    cp(&source.at("large"), "ID:/etc/passwd").refuses(&["Permission denied"]);
    cp("a", "b").refuses(&["SANDBOX:PATH"]);

    // The guest's names write nothing through a symlink, into a .git, or over a file.
    daemon()
        .exec(
            &id,
            &[],
            "mkdir -p evil/.git/hooks evil/trap; echo x | tee evil/.git/hooks/hook evil/trap/file",
        )
        .run()
        .ok();
    let (victim, outside) = (Directory::empty(), Directory::empty());
    victim.sh(&format!("ln -s {} trap", outside.at("")));
    cp("ID:evil/.", &victim.at("")).exits(1).says("conflict: trap");
    victim.sh("rm trap");
    cp("ID:evil/.", &victim.at("")).ok().says("left out");
    assert!(
        outside.snapshot().is_empty()
            && victim.read("trap/file") == "x\n"
            && !victim.path().join(".git").exists()
    );
    daemon().hotcell(&["sandbox", "rm", &id]).ok();
}

#[test]
fn files_are_listed_moved_removed_and_watched() {
    let api = daemon().api();
    let sandbox = api.sandbox();
    let (id, files) = (sandbox.trim_start_matches("sandboxes/"), format!("{sandbox}/files"));
    let mut watch = Running::start(&mut daemon().command(&["sandbox", "watch", id]));
    assert_eq!(watch.line(), "watching");
    api.post(&format!("{files}/mkdir?path=dir"), json!({})).ok();
    assert_eq!(watch.line(), "created dir");
    daemon().exec(id, &[], "for n in 1 2 3 4 5; do echo $n > dir/$n; done; mkfifo fifo").run().ok();
    daemon().hotcell(&["sandbox", "mv", &format!("{id}:dir/5"), "dir/0"]).ok();
    api.send("DELETE", &format!("{files}?path=dir/4"), "").ok();
    for expected in
        ["created dir/1", "written dir/5", "moved_away dir/5", "created dir/0", "removed dir/4"]
    {
        assert!(
            std::iter::repeat_with(|| watch.line()).take(40).any(|line| line == expected),
            "{expected}"
        );
    }

    let first = api.get(&format!("{files}/list?path=dir&limit=3")).ok();
    let second = api
        .get(&format!("{files}/list?path=dir&limit=3&cursor={}", text(&first["next_cursor"])))
        .ok();
    let names: Vec<_> = [&first, &second]
        .iter()
        .flat_map(|page| page["entries"].as_array().unwrap())
        .map(|entry| text(&entry["name"]))
        .collect();
    assert!(names == ["0", "1", "2", "3"] && second["next_cursor"].is_null(), "{names:?}");
    assert_eq!(api.get(&format!("{files}?path=/workspace/dir/0")).text(), "5\n");

    api.get(&format!("{files}?path=/etc/shadow")).problem(403, "file_denied", "shadow");
    assert!(api.get(&format!("{files}?path=/etc/shadow&user=root")).text().starts_with("root:"));
    api.get(&format!("{files}?path=absent")).problem(404, "file_not_found", "absent");
    for special in ["fifo", "dir", "/dev/zero"] {
        api.get(&format!("{files}?path={special}")).problem(409, "conflict", "no regular file");
    }
    api.send("DELETE", &format!("{files}?path=dir"), "").problem(409, "conflict", "not empty");
    api.get(&files).problem(400, "invalid_request", "path");
    api.get(&format!("{files}?path=%ff")).problem(400, "invalid_request", "UTF-8");
    api.send("PUT", &format!("{files}?path=a&mode=999"), "").problem(
        400,
        "invalid_request",
        "mode",
    );

    // An upload that is cut leaves the file as it was.
    let mut cut = UnixStream::connect(daemon().home.join("run/api.sock")).unwrap();
    write!(
        cut,
        "PUT /v1/{files}?path=dir/1 HTTP/1.1\r\nhost: x\r\ncontent-length: 9000000\r\n\r\n"
    )
    .unwrap();
    cut.write_all(&noise(2, 1_000_000)).unwrap();
    drop(cut);
    let diff = api.post(&format!("{sandbox}/diffs"), json!({})).ok();
    assert_eq!(
        hotcell_e2e::changes(&diff),
        ["added dir/0", "added dir/1", "added dir/2", "added dir/3"]
    );
    assert_eq!(api.get(&format!("{files}?path=dir/1")).text(), "1\n");

    api.send("DELETE", &sandbox, "").ok();
    watch.finish().refuses(&["the watch was cut"]);
}
