//! Files that outlive their sandboxes.

use hotcell_e2e::internet::TOKEN;
use hotcell_e2e::{Directory, Instance, Run, eventually, profile};

fn create(daemon: &Instance, name: &str, options: &[&str]) {
    let trust = if profile::is_container() { "internal" } else { "external" };
    daemon.hotcell(&[&["volume", "create", name, "--trust", trust], options].concat()).ok();
}

#[test]
fn one_writer_at_a_time_keeps_its_files_through_a_crash_a_pause_and_gc() {
    let (daemon, empty) = (Instance::start_small("volumes", 1, ""), Directory::empty());
    let start = Directory::with(&[("first", "one\n"), ("gone", "")]);
    create(&daemon, "data", &["--from", &start.at("")]);
    let read = |script: &str| {
        daemon.sh(&empty, &["--volume", "data:/mnt/data:ro"], &format!("cd /mnt/data; {script}"))
    };
    let writer = daemon.sandbox(&empty, &["--volume", "data:/data"]);
    let script = "set -e; cd /data; echo two >> first; rm gone; ln -s first link; echo '*' > .gitignore
        git init -q repo; git -C repo -c user.name=a -c user.email=a@b commit -q --allow-empty -m kept; sync";
    daemon.exec(&writer, &[], script).run().ok();
    let second = ["sandbox", "create", "--repo", &empty.at(""), "--volume", "data:/data"];
    for refused in [&second[..], &["volume", "rm", "data"]] {
        daemon.hotcell(refused).refuses(&[&writer, "one writer"]);
    }
    daemon.sh(&empty, &["--volume", "data:/data"], "true").refuses(&["only a sandbox", ":ro"]);
    assert_eq!(read("cat first; ! touch new").ok().out(), "one\n");

    daemon.kill_daemon();
    daemon.up();
    daemon.hotcell(&["sandbox", "diff", &writer]).ok();
    assert_eq!(read("cat link").ok().out(), "one\ntwo\n");
    daemon.exec(&writer, &[], "echo three >> /data/first").run().ok();
    for step in ["pause", "resume", "pause", "stop", "rm"] {
        daemon.hotcell(&["sandbox", step, &writer]).ok();
    }
    daemon.hotcell(&["gc", "--max-age", "0s"]).ok();
    assert_eq!(
        read("ls; cat first; git -C repo log --format=%s").ok().out(),
        "first\nlink\nrepo\none\ntwo\nthree\nkept\n"
    );

    // Even a sandbox that is given up saves its volume.
    let writer = daemon.sandbox(&empty, &["--volume", "data:/data"]);
    daemon.exec(&writer, &[], "echo last > /data/first").run().ok();
    daemon.hotcell(&["sandbox", "rm", &writer]).ok();
    assert_eq!(read("cat first").ok().out(), "last\n");
    daemon.hotcell(&["volume", "rm", "data"]).ok();
    read("true").refuses(&["volume list"]);
}

#[test]
fn a_volume_takes_no_secret_and_gives_nothing_to_more_trusted_work() {
    let (daemon, empty) = (crate::daemon(), Directory::empty());
    create(daemon, "screened", &[]);
    let mut sandbox = daemon.command(&[
        "sandbox",
        "create",
        "--repo",
        &empty.at(""),
        "--volume",
        "screened:/data",
        "--secret",
        "TOKEN=env:TOKEN",
    ]);
    let id = sandbox.env("TOKEN", TOKEN).run().ok().out().trim().to_owned();
    daemon.exec(&id, &[], "cp /run/secrets/TOKEN /data/secret; touch /data/plain").run().ok();
    daemon.hotcell(&["sandbox", "stop", &id]).ok();
    assert_eq!(
        daemon.result(&empty, &["--volume", "screened:/data:ro"], "ls /data", 0)["stdout"],
        "plain\n"
    );
    daemon.hotcell(&["volume", "create", "strangers"]).ok();
    daemon
        .sh(&empty, &["--trust", "internal", "--volume", "strangers:/data:ro"], "true")
        .refuses(&["trust external"]);
}

#[test]
fn a_volume_that_cannot_be_saved_keeps_its_sandbox_until_it_is_mended_or_given_up() {
    let (daemon, empty) = (crate::daemon(), Directory::empty());
    ["oversized", "sound"].into_iter().for_each(|name| create(daemon, name, &[]));
    let start = |script: &str| {
        let id = daemon.sandbox(&empty, &["--volume", "oversized:/a", "--volume", "sound:/b"]);
        daemon.exec(&id, &[], &format!("truncate -s 1T /a/huge; {script}")).run().ok();
        id
    };
    let files = |name: &str| {
        daemon.sh(&empty, &["--volume", &format!("{name}:/data:ro")], "ls /data").ok().out()
    };
    let id = start("touch /a/first /b/first");
    daemon.hotcell(&["sandbox", "rm", &id]).refuses(&["the volume oversized", "--force"]);
    assert_eq!(files("oversized") + &files("sound"), "first\n");
    daemon.hotcell(&["sandbox", "extend", &id, "1s"]).ok();
    let notices = || daemon.api().get(&format!("sandboxes/{id}")).ok()["notices"].to_string();
    eventually("it is paused", || notices().contains("cannot be saved").then_some(()));
    daemon.hotcell(&["sandbox", "resume", &id]).ok();
    daemon.exec(&id, &[], "rm /a/huge").run().ok();
    daemon.hotcell(&["sandbox", "extend", &id, "1s"]).ok();
    eventually("it ends", || {
        daemon.api().get(&format!("sandboxes/{id}")).ok()["ended_at"].is_string().then_some(())
    });
    daemon.hotcell(&["sandbox", "rm", "--force", &start("touch /a/second")]).ok();
    assert_eq!(files("oversized"), "first\n");
}
