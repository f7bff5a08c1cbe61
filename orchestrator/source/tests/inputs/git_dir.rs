use std::fmt::Write;

use hotcell_source::{Capture, Source, read};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::support::*;

const DESCRIBE: &str = "git describe --always --dirty; git describe --always --tags; git log -1";

/// Writes out what a guest would see, as `copy`, and has git check it.
pub fn write_copy(dir: &Scratch, source: &Source) {
    write_capture(dir, &read(source, &WITH_GIT).unwrap());
}

pub fn write_capture(dir: &Scratch, capture: &Capture) {
    dir.sh("rm -rf copy");
    write_out(&files(capture, capture.tree()), &dir.path("copy"));
    write_out(&files(capture, capture.git_dir().unwrap()), &dir.path("copy/.git"));
    let check = "cd copy; git fsck --strict --no-progress --no-dangling 2>&1; git verify-pack .git/objects/pack/*.idx";
    assert_eq!(dir.sh(check), "");
}

/// A repository `r` whose commit N, counted from 1, has these parents and perhaps a tag. It writes N
/// to one of seven files.
pub fn history(commits: &[(Vec<usize>, Option<bool>)], seconds_apart: usize) -> Scratch {
    let mut stream = String::new();
    for (number, (parents, annotated)) in (1..).zip(commits) {
        let who = format!("T <t@example.com> {} +0000", 1_000_000 + number * seconds_apart);
        let message = format!("data <<E\n{number}\nE");
        writeln!(stream, "commit refs/heads/main\nmark :{number}\ncommitter {who}\n{message}")
            .unwrap();
        for (index, parent) in parents.iter().enumerate() {
            writeln!(stream, "{} :{parent}", if index == 0 { "from" } else { "merge" }).unwrap();
        }
        writeln!(stream, "M 644 inline d{0}/f\n{message}", number % 7).unwrap();
        match annotated {
            Some(true) => {
                writeln!(stream, "tag v{number}\nfrom :{number}\ntagger {who}\n{message}")
            }
            Some(false) => writeln!(stream, "reset refs/tags/light{number}\nfrom :{number}"),
            None => Ok(()),
        }
        .unwrap();
    }
    let dir = Scratch::new("new_repo r");
    dir.sh_with_input("git -C r fast-import --quiet; git -C r reset -q --hard", &stream);
    dir
}

pub fn line(length: usize) -> Scratch {
    let commit = |before| if before == 0 { (vec![], Some(true)) } else { (vec![before], None) };
    history(&(0..length).map(commit).collect::<Vec<_>>(), 1)
}

/// Commits for [`history`], with merges and tags.
pub fn any_history() -> impl Strategy<Value = Vec<(Vec<usize>, Option<bool>)>> {
    let commit = (vec(0..5usize, 1..3), proptest::option::weighted(0.25, any::<bool>()));
    vec(commit, 1..30).prop_map(|shape| {
        let commits = shape.into_iter().enumerate().map(|(before, (steps, tag))| {
            let parents = steps.iter().map(|back| before.saturating_sub(*back).max(1));
            let mut parents: Vec<usize> = parents.filter(|_| before > 0).collect();
            parents.dedup();
            (parents, tag)
        });
        commits.collect()
    })
}

proptest! {
    #![proptest_config(seeded(25))]

    #[test]
    fn describe_prints_what_it_prints_on_the_host(
        commits in any_history(),
        seconds_apart in 0..2usize,
    ) {
        let dir = history(&commits, seconds_apart);
        write_copy(&dir, &dir.revision("r", "main"));
        let describe = "git describe --always; git describe --always --tags";
        prop_assert_eq!(dir.sh(&format!("cd copy; {describe}")), dir.sh(&format!("cd r; {describe}")));
    }
}

#[test]
fn git_works_in_the_copy_and_knows_nothing_else_of_the_host() {
    for format in ["sha1", "sha256"] {
        let dir = Scratch::new(&format!(
            "new_repo r --object-format={format}; cd r; commit; git tag -am v0 v0
             git switch -qc private; put secret; commit; git tag -am p p; git switch -q main
             put gone; commit; git tag -am v1 v1; rm gone; put a sub/run 'x:y'; chmod +x sub/run
             ln -s a link; commit; git branch other; git remote add origin file:///private
             echo stashed >a; git stash -q; echo edited >a; put new"
        ));
        write_copy(&dir, &dir.directory("r"));
        let look =
            format!("git status -sb; git diff; git diff HEAD~1; git blame sub/run; {DESCRIBE}");
        assert_eq!(dir.sh(&format!("cd copy; {look}")), dir.sh(&format!("cd r; {look}")));
        assert_eq!(
            dir.sh("cd copy; git remote; git for-each-ref --format='%(refname)'; ls .git"),
            "refs/heads/main\nrefs/tags/v0\nrefs/tags/v1\nHEAD\nconfig\nindex\nobjects\npacked-refs\nrefs\n"
        );
        let objects = dir.sh("git -C copy cat-file --batch-all-objects --batch-check");
        assert!(!objects.contains(dir.sh("git -C r rev-parse p:secret").trim()));
        assert!(dir.sh("cd copy; commit; git gc -q; git describe").starts_with("v1-2-g"));
    }
}

#[test]
fn head_is_on_a_branch_only_if_the_revision_is_one() {
    let dir = Scratch::new("new_repo r; cd r; put a; commit; git tag -am v1 v1");
    for (revision, head) in [("main", "## main\n"), ("v1", "## HEAD (no branch)\n")] {
        for source in [dir.revision("r", revision), dir.remote("r", Some(revision))] {
            write_copy(&dir, &source);
            assert_eq!(dir.sh("git -C copy status -sb"), head);
        }
    }
}

#[test]
fn a_remote_is_fetched_back_to_its_tag() {
    let dir = line(1200);
    write_copy(&dir, &dir.remote("r", None));
    assert_eq!(dir.sh(&format!("cd copy; {DESCRIBE}")), dir.sh(&format!("cd r; {DESCRIBE}")));
}

#[test]
fn ids_are_as_long_as_in_a_large_repository() {
    let dir = line(3);
    let blobs: String =
        (0..17_000).map(|number| format!("blob\ndata <<E\n{number}\nE\n")).collect();
    dir.sh_with_input("git -C r fast-import --quiet", &blobs);
    write_copy(&dir, &dir.revision("r", "main"));
    assert_eq!(dir.sh("git -C copy describe"), dir.sh("git -C r describe"));
    assert_eq!(dir.sh("git -C copy config core.abbrev"), "8\n");
}

#[test]
fn a_tag_past_the_bound_gets_a_notice() {
    let dir = line(5002);
    assert!(read(&dir.directory("r"), &WITH_GIT).unwrap().notices()[0].contains("5000 commits"));
}

#[test]
fn what_is_no_whole_repository_is_refused() {
    let dir = Scratch::new(
        "put plain/a; tar cf a.tar plain; new_repo new; new_repo r; cd r; put sub/a; commit",
    );
    for (source, reason) in [
        (dir.directory("plain"), "no working tree"),
        (dir.archive("a.tar"), "archive"),
        (dir.directory("new"), "has none yet"),
        (dir.directory("r/sub"), "subdirectory"),
        (dir.revision("r/sub", "HEAD"), "subdirectory"),
    ] {
        assert_refused(&source, &WITH_GIT, &["--with-git", reason]);
    }
}

#[test]
fn the_deepest_tree_fits_on_a_small_stack() {
    let dir = Scratch::new("new_repo r; cd r; put $(seq -s / 256); commit");
    for source in [dir.directory("r"), dir.revision("r", "HEAD")] {
        let capture = read(&source, &WITH_GIT).unwrap();
        assert_eq!(files(&capture, capture.tree()).len(), 256);
    }
}
