use std::collections::BTreeSet;
use std::fs;

use hotcell_source::{Options, read};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::*;

fn step() -> impl Strategy<Value = String> {
    let path = vec(select(&["a", "b", "c.o", "d"][..]), 1..4).prop_map(|names| names.join("/"));
    let pattern = select(
        &["a", "b/", "*.o", "!*.o", "/d", "a/b", "!a", "**/d", "a/**", "*", "!*/", "[ab]/*", "!/b"]
            [..],
    );
    (0..12, path, pattern).prop_map(|(action, path, pattern)| match action {
        0..4 => format!("put {path}"),
        4 | 5 => format!("put {path} && git add -f {path}"),
        6 => format!("rm -rf {path}"),
        7 => format!("rm -rf {path} && ln -s nowhere {path}"),
        8 => format!("mkdir -p {path} && echo '{pattern}' >>{path}/.gitignore"),
        9 => format!("echo '{pattern}' >>.gitignore"),
        10 => format!("echo '{pattern}' >>.git/info/exclude"),
        _ => format!("echo '{pattern}' >>.git/global-ignore"),
    })
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn the_files_are_those_that_git_lists(steps in vec(step(), 5..30)) {
        // A step that the earlier ones have made impossible does nothing.
        let steps: String = steps.iter().map(|step| format!("({step}) || true\n")).collect();
        let dir = Scratch::new(&format!(
            "new_repo .; mkdir -p .git/info; git config core.excludesFile .git/global-ignore\n{steps}"
        ));
        let listed = dir.sh("git ls-files --cached --others --exclude-standard");
        let on_disk = |path: &&str| fs::symlink_metadata(dir.path(path)).is_ok_and(|m| !m.is_dir());
        let listed: BTreeSet<&str> = listed.lines().filter(on_disk).collect();
        prop_assert_eq!(paths(&dir.directory(".")), Vec::from_iter(listed.clone()).join(" "));
        let in_a: Vec<&str> = listed.iter().filter_map(|path| path.strip_prefix("a/")).collect();
        if !in_a.is_empty() {
            prop_assert_eq!(paths(&dir.directory("a")), in_a.join(" "));
        }
    }
}

#[test]
fn a_symlink_in_place_of_a_tracked_directory_is_not_followed() {
    let dir = Scratch::new("put out/x; new_repo r; cd r; put d/x; commit; rm -r d; ln -s ../out d");
    assert_eq!(paths(&dir.directory("r")), "d");
}

#[test]
fn submodules_and_nested_repositories_follow_their_own_rules() {
    let dir = Scratch::new(
        "new_repo lib; (cd lib; put kept.o; commit; echo '*.o' >.gitignore; commit)
         new_repo r; cd r; git submodule -q add ../lib on; git submodule -q add ../lib off; commit
         git submodule -q deinit off; git -C on config core.excludesFile /dev/null
         printf '*.log\nhidden\n' >.gitignore; new_repo nested; new_repo hidden
         put on/new.o on/new.log nested/x.log hidden/x",
    );
    assert_eq!(
        paths(&dir.directory("r")),
        ".gitignore .gitmodules nested/x.log off/ on/.gitignore on/kept.o on/new.log"
    );
    assert!(capture(&dir.directory("r")).notices()[0].contains("\"off\" is not checked out"));
}

#[test]
fn every_form_of_index_and_working_tree_is_read() {
    for (form, expected) in [
        ("cd ..; mv r main; git -C main worktree add -q ../r", "a/x.o b/y.o"),
        ("git update-index --split-index; put a/z.o; git add -f a/z.o", "a/x.o a/z.o b/y.o"),
        ("git update-index --index-version 4", "a/x.o b/y.o"),
        ("git sparse-checkout set --sparse-index a", "a/x.o"),
        ("git sparse-checkout set --sparse-index a; put b/y.o b/new.o", "a/x.o b/y.o"),
        ("git config core.ignoreCase true; mv a/x.o a/X.o; put new.O", "a/X.o b/y.o"),
        ("rm -rf .git; new_repo . --object-format=sha256; commit", "a/x.o b/y.o"),
    ] {
        let dir = Scratch::new(&format!(
            "new_repo r; cd r; put a/x.o b/y.o; commit; echo '*.o' >.git/info/exclude; {form}"
        ));
        assert_eq!(paths(&dir.directory("r")), expected, "{form}");
    }
}

#[test]
fn a_subdirectory_reports_the_rules_above_it() {
    let dir = Scratch::new(
        "new_repo .; echo x >.git/info/exclude; put a/b/x a/b/y a/b/z a/b/kept out/x; mkdir out/e
         printf 'y\nout\n' >.gitignore; echo b/z >a/.gitignore; commit",
    );
    assert_eq!(paths(&dir.directory("a/b")), "kept");
    for source in [dir.directory("a/b"), dir.revision("a/b", "HEAD")] {
        let capture = capture(&source);
        let rules = capture.outer_ignore_rules();
        let files: Vec<_> = rules.files.iter().map(|f| (&*f.directory, &*f.patterns)).collect();
        assert_eq!(rules.subdirectory, "a/b");
        assert_eq!(files, [("", "x\n"), ("", "y\nout\n"), ("a", "b/z\n")]);
    }
    assert_eq!(paths(&dir.directory("out")), "e/ x");
    assert_eq!(capture(&dir.directory("out")).outer_ignore_rules().files, []);
}

#[test]
fn a_repository_cannot_have_any_file_sent_as_its_rules() {
    let dir =
        Scratch::new("put key; new_repo r; cd r; git config core.excludesFile ../key; put key");
    let capture = capture(&dir.directory("r"));
    assert_eq!(capture.outer_ignore_rules().files, []);
    assert!(capture.notices()[0].contains("not to the diff"));
    assert_eq!(paths(&dir.directory("r")), "");
}

#[test]
fn the_owner_of_the_repository_does_not_matter() {
    let dir = Scratch::new(
        "new_repo .; put a; commit; put b; echo b >.git/ignore
         git config core.excludesFile .git/ignore; chmod -R a+rX .
         [ $(id -u) != 0 ] || chown -R 1234 .",
    );
    assert_eq!(paths(&dir.directory(".")), "a");
}

#[test]
fn a_damaged_repository_is_an_error_and_is_not_read_whole() {
    let dir = Scratch::new(
        "mkdir lost; echo 'gitdir: ../gone' >lost/.git
         for size in 0 10 40; do new_repo $size; (cd $size; put a; commit; truncate -s $size .git/index); done",
    );
    assert_refused(&dir.directory("lost"), &Options::default(), &["lost/.git", "not there"]);
    for size in ["0", "10", "40"] {
        assert_refused(&dir.directory(size), &Options::default(), &["cannot read the index"]);
    }
}

#[test]
fn nothing_is_executed_filtered_or_modified() {
    let dir = Scratch::new(
        r#"trap="$PWD/trap"; printf '#!/bin/sh\ntouch "%s/sprung"\n' "$PWD" >trap; chmod +x trap
        new_repo r; cd r; printf 'a\r\n' >file; commit; git tag -am v1 v1
        echo '* filter=x diff=x text eol=lf' >.gitattributes
        for hook in post-index-change post-checkout reference-transaction; do cp $trap .git/hooks/$hook; done
        git config core.repositoryFormatVersion 1; git config extensions.partialClone origin
        git config remote.origin.url "$PWD"
        for key in core.fsmonitor core.sshCommand core.askPass core.pager core.alternateRefsCommand \
            filter.x.clean filter.x.smudge filter.x.process diff.x.textconv credential.helper \
            remote.origin.uploadpack uploadpack.packObjectsHook; do git config $key $trap; done"#,
    );
    let state = || dir.sh("find r -printf '%p %s %T@ %C@\n' | sort");
    let before = state();
    for source in [dir.directory("r"), dir.revision("r", "v1"), dir.remote("r", None)] {
        let capture = read(&source, &WITH_GIT).unwrap();
        assert_eq!(files(&capture, capture.tree())[std::path::Path::new("file")].1, b"a\r\n");
    }
    assert_eq!(state(), before);

    dir.sh("cd r; rm -f .git/objects/$(git rev-parse HEAD:file | sed 's|..|&/|')");
    assert_refused(&dir.revision("r", "v1"), &Options::default(), &["\"file\"", "partial clone"]);
    assert!(!dir.path("sprung").exists());
    dir.sh("git -C r status || true");
    assert!(dir.path("sprung").exists(), "the traps must work on git itself");
}
