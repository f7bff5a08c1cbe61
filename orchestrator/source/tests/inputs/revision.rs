use hotcell_source::{Options, Source, read};

use crate::support::*;

const TWO_COMMITS: &str = "new_repo r; cd r; put a sub/run; chmod +x sub/run; ln -s a link
    commit; git tag -am v1 v1; git branch old; cp -a . ../first; put b; commit; git gc -q
    cp -a . ../second; put untracked; echo edit >a; git clone -q --bare . ../bare";

#[test]
fn a_revision_is_the_tree_of_its_clean_checkout() {
    let dir = Scratch::new(TWO_COMMITS);
    let id = dir.sh("git -C r rev-parse old");
    dir.sh("git -C r replace $(git -C r rev-parse HEAD:b HEAD:a)");
    for (source, checkout) in [
        (dir.revision("r", "HEAD"), "second"),
        (dir.revision("r", "HEAD~"), "first"),
        (dir.revision("r", &id[..8]), "first"),
        (dir.revision("bare", "v1"), "first"),
        (dir.revision("r/sub", "old"), "first/sub"),
        (dir.remote("r", None), "second"),
        (dir.remote("bare", Some("old")), "first"),
        (dir.remote("r", Some("v1")), "first"),
        (dir.remote("r", Some(id.trim())), "first"),
    ] {
        let (found, expected) = (capture(&source), capture(&dir.directory(checkout)));
        assert_eq!(files(&found, found.tree()), files(&expected, expected.tree()));
    }
}

#[test]
fn submodules_are_included_where_their_objects_are() {
    let dir = Scratch::new(
        "new_repo lib; (cd lib; put x; commit); new_repo r; cd r
         for name in on off gone; do git submodule -q add ../lib $name; done; commit
         git submodule -q deinit off gone; rm -rf .git/modules/gone; cd on; put later; commit",
    );
    assert_eq!(paths(&dir.revision("r", "HEAD")), ".gitmodules gone/ off/x on/x");
    assert!(capture(&dir.revision("r", "HEAD")).notices()[0].contains("\"gone\""));
    assert_eq!(paths(&dir.remote("r", None)), ".gitmodules gone/ off/ on/");
}

#[test]
fn forged_trees_cannot_leave_the_root_or_plant_a_git_directory() {
    let dir = Scratch::new(
        r#"new_repo .; blob=$(echo x | git hash-object -w --stdin)
        forge() { git tag $1 $(git commit-tree -m forged $(printf "100644 blob $blob\t%s\n" $2 $3 | git mktree)); }
        forge up .. a; forge planted .GIT a; forge twice a a"#,
    );
    assert_refused(&dir.revision(".", "up"), &Options::default(), &["\"..\""]);
    assert_refused(&dir.revision(".", "twice"), &Options::default(), &["\"a\" twice"]);
    assert_eq!(paths(&dir.revision(".", "planted")), "a");
}

#[test]
fn bad_revisions_and_urls_are_refused() {
    let dir = Scratch::new("mkdir plain; new_repo r; cd r; put a; commit; mkdir new");
    let url = |url: &str| Source::Remote { url: url.into(), revision: None };
    for (source, message) in [
        (dir.revision("r", "absent"), "\"absent\" names no commit"),
        (dir.revision("r", "HEAD:a"), "names no commit"),
        (dir.revision("r", ""), "names no commit"),
        (dir.revision("r/new", "HEAD"), "has no directory \"new\""),
        (dir.revision("plain", "HEAD"), "in no git repository"),
        (dir.remote("plain", None), "cannot fetch \"HEAD\""),
        (dir.remote("r", Some("absent")), "couldn't find remote ref"),
        (dir.remote("r", Some("--upload-pack=false")), "cannot be fetched"),
        (dir.remote("r", Some("main:other")), "cannot be fetched"),
        (url("--upload-pack=false"), "refused as a git URL"),
        (url("ext::false"), "refused as a git URL"),
    ] {
        assert_refused(&source, &Options::default(), &[message]);
    }
}

#[test]
fn a_password_reaches_no_message() {
    let dir = Scratch::new("");
    let url = format!("file://me:hunter2@{}", dir.path("absent").display());
    let error = read(&Source::Remote { url, revision: None }, &Options::default()).unwrap_err();
    let text = format!("{error} {error:?}");
    assert!(text.contains("absent") && !text.contains("hunter2"), "{text}");
}
