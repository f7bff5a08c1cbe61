//! What a VM finds on its devices.

use std::os::unix::fs::MetadataExt;

use hotcell_e2e::workloads::{self, MAKEFILE};
use hotcell_e2e::{Directory, Run, changes};
use serde_json::json;

use crate::daemon;

#[test]
fn a_tree_close_to_a_cached_one_gets_a_small_delta_and_no_byte_of_the_other() {
    let repository = Directory::with(&[
        ("to-dir", "PRIVATE"),
        ("to-file/inner", "PRIVATE"),
        ("PRIVATE/inner", "g"),
        ("edit", "PRIVATE"),
        ("later", "SECRET"),
    ]);
    (0..300).for_each(|index| repository.write(format!("many/{index}"), format!("delta {index}")));
    // The sectors of the delta, and which of the words are on the two read-only drives.
    let look = |more: &str| {
        let script = format!(
            "{more} cat /sys/block/vdd/size; cat /dev/vdc /dev/vdd | tr -d '\\0' | grep -aoE 'PRIVATE|SECRET' | sort -u"
        );
        let run = daemon().sh(&repository, &["--user", "root"], &script).ok();
        let out = run.out();
        let (sectors, words) = out.split_once('\n').unwrap();
        (sectors.parse::<u64>().unwrap(), words.to_owned(), run.task())
    };
    let (sectors, words, _) = look("");
    assert_eq!((sectors, words.as_str()), (0, "PRIVATE\nSECRET\n"));

    repository.sh("rm -r to-dir to-file PRIVATE many/7; mkdir to-dir; echo > to-dir/new; echo > to-file; echo new > edit");
    let (sectors, words, task) = look("mkdir all && mv edit later many to-* all &&");
    assert!((1..200).contains(&sectors) && words == "SECRET\n", "{sectors} sectors, {words}");
    let checkout = Directory::empty();
    daemon().hotcell(&["checkout", &task, &checkout.at("")]).ok();
    assert_eq!(Directory::snapshot_of(&checkout.path().join("all")), repository.snapshot());

    // A drive that no guest has is edited, so the next edit costs no copy of the tree.
    let bases = || {
        let has_tree = |file: &std::path::PathBuf| {
            String::from_utf8_lossy(&std::fs::read(file).unwrap_or_default()).contains("delta 299")
        };
        let files = daemon().files("cache/drives").into_iter().filter(has_tree);
        files.map(|file| file.metadata().unwrap()).collect::<Vec<_>>()
    };
    let inodes = || {
        hotcell_e2e::eventually("no jail has them", || {
            let bases = bases();
            let mut inodes: Vec<_> = bases.iter().map(MetadataExt::ino).collect();
            inodes.sort_unstable();
            bases.iter().all(|file| file.nlink() == 1).then_some(inodes)
        })
    };
    let before = inodes();
    repository.write("later", "public");
    let (sectors, words, _) = look("test ! later -nt many/1 -a ! edit -nt many/1 || exit;");
    assert!((1..200).contains(&sectors) && words.is_empty(), "{sectors} sectors, {words}");
    assert_eq!(inodes(), before);
}

#[test]
fn a_reset_makes_what_it_brings_back_newer_and_a_database_is_shared() {
    let repository = workloads::with_database();
    for (path, content) in [("Makefile", MAKEFILE), ("src/one", "A\n"), ("src/two", "2\n")] {
        repository.write(path, content);
    }
    let id = daemon().sandbox(&repository, &[]);
    let sh = |script| daemon().exec(&id, &["-e", "OUT=/tmp/out"], script).run().ok().out();
    let reset = || daemon().hotcell(&["sandbox", "reset", &id]).ok();
    let first = sh("echo B > src/one; make -s; python3 share.py");
    assert_eq!(first, "built one\nbuilt two\n0 150 ok\n");
    reset();
    assert_eq!(sh("make -s; cat /tmp/out/one; python3 share.py"), "built one\nA\n0 150 ok\n");

    // A second reset keeps the times that the first gave.
    sh("echo 3 > src/two; make -s; rm -r src");
    reset();
    reset();
    assert_eq!(sh("make -s > /dev/null; cat /tmp/out/*; mv src moved"), "A\n2\n");
    let diff = daemon().hotcell(&["sandbox", "diff", &id, "--json"]).ok().json();
    assert!(changes(&diff).iter().all(|it| it.contains("src") || it.contains("moved")), "{diff}");
    daemon().hotcell(&["sandbox", "rm", &id]).ok();
}

#[test]
fn special_files_are_left_out_and_listed() {
    let base = Directory::with(&[("replaced", "x")]);
    let script = "rm replaced; mkfifo replaced; mknod device c 1 3
        perl -e 'socket S, 1, 1, 0; bind S, pack(q(S Z108), 1, q(socket)) or die $!'";
    let result = daemon().result(&base, &["--user", "root"], script, 0);
    assert_eq!(changes(&result), ["deleted replaced"]);
    let special = [("device", "device"), ("replaced", "fifo"), ("socket", "socket")];
    assert_eq!(
        result["special"],
        json!(special.map(|(path, kind)| json!({ "path": path, "kind": kind })))
    );
}

#[test]
fn a_directory_with_a_long_path_can_be_renamed() {
    let deep = format!("{0}/{0}/inner", "n".repeat(200));
    let base = Directory::with(&[(&format!("{deep}/file"), "x"), (&format!("{deep}.kept"), "")]);
    let script = format!("perl -e 'rename q({deep}), q(out) or die $!'");
    let result = daemon().result(&base, &[], &script, 0);
    assert_eq!(changes(&result), [format!("deleted {deep}/file"), "added out/file".into()]);
}
