//! How much history the guest gets, and what it costs to send.

use std::collections::HashSet;

use hotcell_source::{Capture, Error, GitOptions, Options, Source, read};
use hotcell_store::Digest;
use proptest::prelude::*;

use crate::git_dir::{any_history, history, line, write_capture};
use crate::support::*;

/// Every object that the copy has, whether or not anything names it.
const STORED: &str = "git -C copy cat-file --batch-all-objects --batch-check='%(objectname)'";

fn capture_at(dir: &Scratch, source: &Source, depth: Option<&str>) -> Capture {
    let depth = depth.map(|depth| depth.parse().unwrap()).unwrap_or_default();
    let git = Some(GitOptions { depth, author: None });
    read(source, &Options { cache_dir: Some(dir.path("cache")), git }).unwrap()
}

fn count(dir: &Scratch) -> usize {
    dir.sh("git -C copy rev-list --count HEAD").trim().parse().unwrap()
}

proptest! {
    #![proptest_config(seeded(20))]

    /// The cache is warm from other depths, and must not add their objects.
    #[test]
    fn a_depth_brings_its_commits_whole_and_no_other_object(
        commits in any_history(),
        is_remote in any::<bool>(),
        depths in proptest::collection::vec(1..12usize, 3),
    ) {
        let dir = history(&commits, 1);
        dir.sh("cd r; git tag | xargs -r git tag -d");
        for depth in depths {
            let source = if is_remote { dir.remote("r", None) } else { dir.revision("r", "main") };
            let capture = capture_at(&dir, &source, Some(&depth.to_string()));
            write_capture(&dir, &capture);
            let expected = format!(
                "cd r; oldest=$(git rev-list --first-parent -n {depth} main | tail -n 1)
                 git rev-list --objects --no-object-names --no-walk $oldest $(git rev-list $oldest..main) | sort"
            );
            prop_assert_eq!(dir.sh(STORED), dir.sh(&expected));
            dir.sh("git -C copy log --patch");
        }
    }
}

#[test]
fn the_depth_is_as_asked_from_every_kind_of_source() {
    let dir = line(2000);
    dir.sh("git -C r tag -d v1; git clone -q --depth 3 file://$PWD/r shallow");
    for source in [dir.revision("r", "main"), dir.remote("r", None)] {
        for (depth, expected) in
            [(None, 500..=1999), (Some("40"), 40..=40), (Some("full"), 2000..=2000)]
        {
            write_capture(&dir, &capture_at(&dir, &source, depth));
            assert!(expected.contains(&count(&dir)), "{depth:?}: {}", count(&dir));
            let look = "git blame -l main d1/f; git show HEAD~30";
            assert_eq!(dir.sh(&format!("cd copy; {look}")), dir.sh(&format!("cd r; {look}")));
        }
    }
    write_capture(&dir, &capture_at(&dir, &dir.directory("shallow"), Some("full")));
    assert_eq!(count(&dir), 3);
    dir.sh("git -C shallow fetch -q --deepen 2");
    write_capture(&dir, &capture_at(&dir, &dir.directory("shallow"), None));
    assert_eq!(count(&dir), 5);
}

#[test]
fn a_new_commit_costs_little_even_after_a_repack_or_damage_to_the_cache() {
    let (dir, mut sent) = (line(2000), HashSet::<Digest>::new());
    let mut upload = || {
        let capture = capture_at(&dir, &dir.directory("r"), Some("full"));
        let missing = |digests: &[Digest]| {
            Ok::<_, Error>(digests.iter().copied().filter(|it| sent.insert(*it)).collect())
        };
        let bytes = capture.plan_upload(missing).unwrap().bytes();
        (bytes, capture)
    };
    let first = upload().0;
    dir.sh("git -C r gc -q --aggressive");
    assert_eq!(upload().0, 0);
    // One commit in 16 has its predecessors packed again.
    let mut next = || {
        dir.sh("cd r; echo more >> d1/f; commit");
        upload().0
    };
    let least = (0..5).map(|_| next()).min().unwrap();
    assert!(least < first / 50, "{least} of {first}");

    dir.sh("set -- cache/git-packs/*; rm -f $1/pack $2/idx; : > $3/description.json");
    upload();
    dir.sh(
        "pack=$(ls -S cache/git-packs/*/pack | head -n 1); chmod u+w $pack; printf junk 1<> $pack",
    );
    assert!(matches!(whole_pack(&upload().1), Err(Error::Changed { .. })));
    write_capture(&dir, &upload().1);
    assert_eq!(count(&dir), 2005);
}

#[test]
fn a_partial_clone_gives_its_last_commit_and_fetches_nothing() {
    let dir = line(20);
    dir.sh("git -C r config uploadpack.allowFilter true; git clone -q --filter=blob:none file://$PWD/r partial");
    let list = "find partial/.git -type f | sort";
    let (before, source) = (dir.sh(list), dir.directory("partial"));
    let capture = capture_at(&dir, &source, None);
    assert!(capture.notices()[0].contains("only the last commit"), "{capture:?}");
    write_capture(&dir, &capture);
    assert_eq!((count(&dir), dir.sh(list)), (1, before));
    let git = Some(GitOptions { depth: "full".parse().unwrap(), author: None });
    assert_refused(&source, &Options { cache_dir: None, git }, &["partial clone", "--depth"]);
}

#[test]
fn an_author_stays_text_in_the_configuration() {
    let dir = line(1);
    let author = r#"Zoë "Z" \ #1; [x] <z@example.com>"#;
    let git = Some(GitOptions { author: author.parse().ok(), ..GitOptions::default() });
    write_capture(
        &dir,
        &read(&dir.revision("r", "main"), &Options { cache_dir: None, git }).unwrap(),
    );
    let shown =
        dir.sh(r#"cd copy; printf '%s <%s>' "$(git config user.name)" "$(git config user.email)""#);
    assert_eq!(shown, author);
    for bad in ["", "name", "<a@b>", "name <>", "a\n[core] <a@b>", "a <b> <c>"] {
        assert!(bad.parse::<hotcell_source::Author>().is_err(), "{bad:?}");
    }
}

#[test]
fn wrong_dates_bring_nothing_from_below_the_depth() {
    let dir = Scratch::new(
        "new_repo r; cd r; put secret; commit; rm secret; commit; git switch -qc side; put a; commit
         git switch -q main
         for day in $(seq 9); do GIT_COMMITTER_DATE=2001-01-0${day}T00:00:00 git commit -q --allow-empty -m old; done
         git merge -q --no-ff -m merge side",
    );
    let secret = dir.sh("echo secret | git hash-object --stdin");
    capture_at(&dir, &dir.directory("r"), None);
    for source in [dir.directory("r"), dir.remote("r", None)] {
        write_capture(&dir, &capture_at(&dir, &source, Some("4")));
        assert_eq!((count(&dir), dir.sh(STORED).contains(&secret)), (5, false));
    }
}

#[test]
fn a_commit_that_is_its_own_ancestor_is_refused() {
    let dir = Scratch::new(
        r#"new_repo r; cd r; put a; commit; forged=$(printf f%.0s $(seq 40))
        id=$(git cat-file commit HEAD | sed "1a parent $forged" | git hash-object -wt commit --stdin)
        mkdir -p .git/objects/ff; cp .git/objects/$(echo $id | sed 's|..|&/|') .git/objects/ff/${forged#ff}
        echo $forged > .git/refs/heads/main"#,
    );
    assert_refused(&dir.directory("r"), &WITH_GIT, &["its own ancestor", "git fsck"]);
}
