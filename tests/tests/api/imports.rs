//! Repositories that reach the API without the CLI.

use hotcell_e2e::internet::TOKEN;
use hotcell_e2e::{Answer, Directory, Run, profile, text};
use serde_json::{Value, json};

use crate::{INTERNET, ONLINE, daemon};

#[test]
fn each_kind_of_archive_gives_the_tree_of_its_directory() {
    let dir = Directory::with(&[("in/sub/größe", "text"), ("in/run", "#!/bin/sh")]);
    dir.sh("cd in; chmod +x run; ln -s run link; seq 99999 > long");
    let tree = daemon().hotcell(&["upload", "--repo", &dir.at("in")]).ok().out();
    let import = |make: &str| {
        dir.sh(&format!("set -e; rm -f *.zip; cd in; ({make}) > ../archive"));
        daemon().api().send("POST", "imports/archive", std::fs::read(dir.at("archive")).unwrap())
    };
    let zip = "zip -qry ../a.zip .; cat ../a.zip";
    for make in ["tar -c .", "tar -cz .", "tar -c . | zstd", "tar -c . | xz", zip] {
        assert_eq!(import(make).ok()["base"], tree.trim(), "{make}");
    }
    for (make, words) in [
        ("seq 999", "no tar or zip archive"),
        ("tar -c . | zstd | head -c 999", "no tar or zip archive"),
        ("zip -qry ../a.zip .; head -c 999 ../a.zip", "zip"),
        ("tar -cP ../in/run", "leaves the root"),
        ("cd ..; truncate -s 1T huge; tar -cS huge; rm huge", "passes the limit"),
    ] {
        import(make).problem(400, "invalid_request", words);
    }
}

fn import(mut request: Value) -> Answer {
    (request["trust"], request["profile"]) = (json!("internal"), json!(profile::name()));
    ONLINE.api().post("imports/git", request)
}

#[test]
fn a_guest_fetches_a_revision_with_a_token_that_it_never_has() {
    let source = Directory::committed(&[("file", "one\n")]);
    source.git(&["tag", "--annotate", "--message", "first", "v1"]);
    source.write("file", "two\n");
    source.git(&["commit", "--all", "--message", "second"]);
    source.git(&["clone", "--quiet", "--bare", ".", &INTERNET.web.files.at("private.git")]);
    let (url, token) = ("https://api.test/smart/private.git", json!({ "value": TOKEN }));
    let first = source.git(&["rev-parse", "HEAD~"]).out().trim().to_owned();
    for (revision, expected) in
        [(None, "two\n2\n"), (Some("v1"), "one\n1\n"), (Some(&first), "one\n1\n")]
    {
        let imported =
            import(json!({ "url": url, "token": token, "revision": revision, "with_git": true }))
                .ok();
        let script = "cat file; git rev-list --count HEAD; git status --short; git remote; grep -r hotcell_placeholder .git";
        let sandbox = json!({ "base": imported["base"], "git_dir": imported["git_dir"] });
        let task = json!({ "command": { "argv": ["sh", "-c", script] }, "sandbox": sandbox });
        let id = text(&ONLINE.api().post("tasks", task).ok()["task"]);
        ONLINE.api().finished(&id);
        assert_eq!(ONLINE.api().get(&format!("tasks/{id}/logs/stdout")).text(), expected);
    }
    let key = ONLINE.api().post("keys", json!({ "scope": "run", "trust": "internal" })).ok();
    let metadata = json!({ "hotcell.repository": url, "hotcell.revision": "v1", "hotcell.token": TOKEN, "hotcell.profile": profile::name() });
    let request = ONLINE.api().request("POST", "/sandboxes").header("x-api-key", text(&key["key"]));
    let made = Answer::to(request.json(&json!({ "templateID": "base", "metadata": metadata })))
        .unwrap()
        .ok();
    let id = text(&made["sandboxID"]);
    assert_eq!(
        ONLINE.exec(&id, &[], "cat file; git rev-parse HEAD").run().ok().out(),
        format!("one\n{first}\n")
    );
    assert!(!ONLINE.api().get(&format!("sandboxes/{id}")).text().contains(TOKEN));
    ONLINE.hotcell(&["sandbox", "rm", &id]).ok();

    for (request, words) in [
        (json!({ "url": url }), "check the URL and the token"),
        (json!({ "url": url, "token": token, "revision": "absent" }), "name a branch"),
        (json!({ "url": url, "revision": "--upload-pack=x" }), "cannot be fetched"),
        (
            json!({ "url": "http://api.test/smart/private.git", "token": token }),
            "only to an https URL",
        ),
        (json!({ "url": "https://private.test/smart/private.git" }), "private address"),
        (json!({ "url": "https://name:password@api.test/r" }), "without a user"),
        (json!({ "url": "file:///etc" }), "write https://"),
    ] {
        import(request).problem(400, "invalid_request", words);
    }
    import(json!({ "url": "http://127.0.0.1/r" })).problem(403, "forbidden", "ceiling");
    assert!(!ONLINE.log().contains(TOKEN));
}
