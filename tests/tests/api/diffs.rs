//! Each kind of change comes back exactly. The same script, run in a plain directory, is the model.

use std::fs;

use hotcell_e2e::{Directory, Leaf, Snapshot, changes, digest, noise, profile};
use serde_json::{Value, json};

use crate::daemon;

/// Checks `apply` and `git apply` against the model, and returns the result.
#[track_caller]
fn round_trip(base: &Directory, script: &str) -> Value {
    let scratch = Directory::empty();
    let result = daemon().result(base, &["--patch", &scratch.at("patch")], script, 0);
    let (model, applied, patched) = (base.copy(), base.copy(), base.copy());
    model.sh(script);
    daemon().hotcell(&["apply", result["task"].as_str().unwrap(), &applied.at("")]).ok();
    assert_eq!(applied.snapshot(), model.snapshot());

    patched.git(&["apply", "--allow-empty", &scratch.at("patch")]);
    // A patch knows no directories.
    let files = |mut snapshot: Snapshot| {
        snapshot.retain(|_, leaf| *leaf != Leaf::Directory);
        snapshot
    };
    assert_eq!(files(patched.snapshot()), files(model.snapshot()));
    result
}

#[test]
fn binary_files() {
    let base = Directory::with(&[("main.c", "int x;\n")]);
    let (mut image, random) =
        ([b"\x89PNG\r\n\x1a\n\0", &noise(3, 5000)[..]].concat(), noise(4, 1 << 20));
    base.write("logo.png", &image);
    base.write("seed", &random);
    let script = "echo 'int y;' >> main.c; cat seed seed | tail -c +2 | head -c 1048576 > new.bin
        printf X | dd of=logo.png bs=1 seek=100 conv=notrunc status=none";
    let result = round_trip(&base, script);
    image[100] = b'X';
    let digests: Vec<_> =
        result["changes"].as_array().unwrap().iter().map(|change| &change["digest"]).collect();
    let expected =
        [digest(image), digest("int x;\nint y;\n"), digest([&random[1..], &random[..1]].concat())];
    assert_eq!(json!(digests), json!(expected));
}

#[test]
fn modes_and_rewrites_of_the_same_bytes() {
    let base = Directory::with(&[
        ("script", "a\n"),
        ("plain", "b\n"),
        ("touched", "c\n"),
        ("rewritten", "d\n"),
    ]);
    base.sh("chmod 755 script");
    let result = round_trip(
        &base,
        "echo e >> script; chmod 4755 plain; touch touched; rm rewritten; echo d > rewritten",
    );
    assert_eq!(changes(&result), ["modified plain", "modified script"]);
    let plain = &result["changes"][0];
    assert_eq!(
        (&plain["executable"], &plain["digest"]),
        (&json!(true), &plain["before"]["digest"])
    );

    let applied = base.copy();
    daemon().hotcell(&["apply", result["task"].as_str().unwrap(), &applied.at("")]).ok();
    let mode = std::os::unix::fs::MetadataExt::mode(&fs::metadata(applied.at("plain")).unwrap());
    assert_eq!(mode & 0o7777, 0o755);
}

#[test]
fn renamed_directories() {
    let base = Directory::with(&[("foo/bar", "content\n")]);
    for script in ["mv foo foo2", "perl -e 'rename q(foo), q(foo2) or die $!'"] {
        let result = round_trip(&base, script);
        assert_eq!(changes(&result), ["deleted foo/bar", "added foo2/bar"]);
        assert_eq!(result["changes"][1]["digest"], digest("content\n"));
    }
    // A container has the host's limit on the path of a renamed directory, 256 bytes.
    let deep =
        format!("{0}/{0}/inner", "n".repeat(if profile::is_container() { 100 } else { 200 }));
    let base =
        Directory::with(&[(&format!("{deep}/file"), "x"), ("a/b/kept", "y"), ("a/lost", "z")]);
    let script = format!(
        "perl -e 'rename q({deep}), q(out) or die $!'; mv a/b b; rm -r a; mkdir a; mv b a/b"
    );
    round_trip(&base, &script);
}

#[test]
fn odd_names() {
    let script = r#"for name in 'new file.txt' naïve.txt -rf .wh.x "$(printf 'line\nbreak')" "$(printf 'byte\377')"; do echo x > "./$name"; done"#;
    let result = round_trip(&Directory::with(&[("x", "stays")]), script);
    assert_eq!(changes(&result).len(), 6);
    assert_eq!(result["changes"][2]["path_base64"], "Ynl0Zf8=");
}

#[test]
fn every_change_of_type_and_hard_links() {
    let base =
        Directory::with(&[("f1", "1"), ("f2", "2"), ("d1/x", "3"), ("d2/x", "4"), ("linked", "5")]);
    base.sh("ln -s f1 s1; ln -s f1 s2; mkdir was-empty");
    let script =
        "rm -r f1 f2 d1 d2 s1 s2 was-empty; mkdir f1 s1 empty; echo > f1/in; ln -s x f2; ln -s x d2
        echo > d1; : > s2; ln linked second; echo more >> second";
    let listed = changes(&round_trip(&base, script));
    assert!(listed.contains(&"added empty".into()) && listed.contains(&"deleted was-empty".into()));
}

#[test]
fn nothing_of_any_git_directory_is_exported() {
    let base = Directory::committed(&[("tracked", "a\n")]);
    let script = "git init -q --template= sub; echo x > sub/f; echo b >> tracked; mkdir -p .GiT/hooks; echo x > .GiT/hooks/h";
    assert_eq!(changes(&round_trip(&base, script)), ["added sub/f", "modified tracked"]);
}
