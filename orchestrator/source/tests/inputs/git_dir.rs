use std::fmt::Write;

use hotcell_source::{Source, read};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::support::*;

const DESCRIBE: &str = "git describe --always --dirty; git describe --always --tags; git log -1";

/// Writes out what a guest would see, as `copy`, and has git check it.
pub fn write_copy(dir: &Scratch, source: &Source) {
    dir.sh("rm -rf copy");
    let capture = read(source, &WITH_GIT).unwrap();
    write_out(&files(&capture, capture.tree()), &dir.path("copy"));
    write_out(&files(&capture, capture.git_dir().unwrap()), &dir.path("copy/.git"));
    let check =
        "cd copy; git fsck --strict --no-progress 2>&1; git verify-pack .git/objects/pack/*.idx";
    assert_eq!(dir.sh(check), "");
}

/// A repository `r` whose commit N, counted from 1, has these parents and perhaps a tag.
fn history(commits: &[(Vec<usize>, Option<bool>)], seconds_apart: usize) -> Scratch {
    let mut stream = String::new();
    for (number, (parents, annotated)) in (1..).zip(commits) {
        let who = format!("T <t@example.com> {} +0000", 1_000_000 + number * seconds_apart);
        let message = format!("data <<E\n{number}\nE");
        writeln!(stream, "commit refs/heads/main\nmark :{number}\ncommitter {who}\n{message}")
            .unwrap();
        for (index, parent) in parents.iter().enumerate() {
            writeln!(stream, "{} :{parent}", if index == 0 { "from" } else { "merge" }).unwrap();
        }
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
    dir.sh_with_input("git -C r fast-import --quiet", &stream);
    dir
}

fn line(length: usize) -> Scratch {
    let commit = |before| if before == 0 { (vec![], Some(true)) } else { (vec![before], None) };
    history(&(0..length).map(commit).collect::<Vec<_>>(), 1)
}

proptest! {
    #![proptest_config(seeded(50))]

    #[test]
    fn describe_prints_what_it_prints_on_the_host(
        shape in vec((vec(0..5usize, 1..3), proptest::option::weighted(0.25, any::<bool>())), 1..30),
        seconds_apart in 0..2usize,
    ) {
        let commits = shape.into_iter().enumerate().map(|(before, (steps, tag))| {
            let parents = steps.iter().map(|back| before.saturating_sub(*back).max(1));
            let mut parents: Vec<usize> = parents.filter(|_| before > 0).collect();
            parents.dedup();
            (parents, tag)
        });
        let dir = history(&commits.collect::<Vec<_>>(), seconds_apart);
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
             put secret; commit; git tag -am v1 v1; rm secret; put a sub/run 'x:y'; chmod +x sub/run
             ln -s a link; commit; git branch other; git remote add origin file:///private
             echo stashed >a; git stash -q; echo edited >a; put new"
        ));
        write_copy(&dir, &dir.directory("r"));
        let look = format!("git status -sb; git diff; {DESCRIBE}");
        assert_eq!(dir.sh(&format!("cd copy; {look}")), dir.sh(&format!("cd r; {look}")));
        assert_eq!(
            dir.sh("cd copy; git remote; git for-each-ref --format='%(refname)'; ls .git"),
            "refs/heads/main\nrefs/tags/v1\nHEAD\nconfig\nindex\nobjects\npacked-refs\nrefs\nshallow\n"
        );
        let objects = dir.sh("git -C copy cat-file --batch-all-objects --batch-check");
        assert!(!objects.contains(dir.sh("git -C r rev-parse v1:secret").trim()));
        assert!(dir.sh("cd copy; commit; git gc -q; git describe").starts_with("v1-2-g"));

        let digest = |source| read(&source, &WITH_GIT).unwrap().git_dir().unwrap();
        let first = digest(dir.directory("r"));
        dir.sh("git -C r gc -q");
        assert_eq!(digest(dir.revision("r", "main")), first);
        assert_eq!(digest(dir.remote("r", None)), first);
        assert_eq!(digest(dir.remote("r", Some("main"))), first);
    }
}

#[test]
fn a_tagged_or_tagless_commit_comes_alone() {
    let dir = Scratch::new("new_repo r; cd r; put a; commit; put b; commit");
    let look = "cd copy; git rev-list --count HEAD; git status -sb; git tag";
    write_copy(&dir, &dir.directory("r"));
    assert_eq!(dir.sh(look), "1\n## main\n");
    dir.sh("git -C r tag -am v1 v1");
    for source in [dir.revision("r", "v1"), dir.remote("r", Some("v1"))] {
        write_copy(&dir, &source);
        assert_eq!(dir.sh(look), "1\n## HEAD (no branch)\nv1\n");
    }
}

#[test]
fn a_remote_is_fetched_back_to_its_tag() {
    let dir = line(100);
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
