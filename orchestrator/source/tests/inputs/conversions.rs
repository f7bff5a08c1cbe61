//! Working trees whose files differ from their commit because git converts them.

use hotcell_protocol::TreePath;
use hotcell_source::{read, unpatchable};
use hotcell_store::patch::{ObjectFormat, Repository};
use hotcell_store::{Change, Digest, Item, Kind};

use crate::git_dir::write_copy;
use crate::support::*;

const WITH_LFS: &str = "new_repo r; cd r; git lfs install --local >/dev/null
    echo '*.bin filter=lfs -text' >.gitattributes; put same.bin sub/edited.bin gone.bin text; commit";
const SHOW: &str = "find . -name .git -prune -o -type f -print | sort | xargs -d '\\n' cksum";

/// The copy has no Git LFS, as the scripts see no configuration but a repository's own.
#[track_caller]
fn assert_copy_behaves_alike(dir: &Scratch) {
    write_copy(dir, &dir.directory("r"));
    let steps = format!(
        "git status -s; git stash -q; git status -s; {SHOW}; git stash pop -q; {SHOW}
         git add -A; git write-tree"
    );
    assert_eq!(dir.sh(&format!("cd copy; {steps}")), dir.sh(&format!("cd r; {steps}")));
}

#[test]
fn git_lfs_files_are_clean_and_survive_a_stash() {
    let dir =
        Scratch::new(&format!("{WITH_LFS}; echo more >>sub/edited.bin; rm gone.bin; put new.bin"));
    assert_copy_behaves_alike(&dir);
    assert_eq!(
        dir.sh("cd copy; rm same.bin; cd sub; git checkout -q ..; cat ../same.bin"),
        "same.bin\n"
    );
}

#[test]
fn line_endings_modes_and_marks_are_judged_as_at_home() {
    let again = "rm a 'b [*é'; git checkout -q .";
    for setup in [
        format!("git config core.autocrlf true; {again}"),
        "git config core.autocrlf input; printf 'a\\r\\n' >a; git add a".into(),
        format!("echo '* text' >.gitattributes; commit; git config core.eol crlf; {again}"),
        format!("echo '* eol=crlf' >.git/info/attributes; {again}"),
        format!("echo '* eol=crlf' >../mine; git config core.attributesFile $PWD/../mine; {again}"),
        "git config core.fileMode false; chmod +x a".into(),
        "echo mine >a; git update-index --skip-worktree a".into(),
        "git sparse-checkout set --sparse-index other".into(),
    ] {
        println!("{setup}");
        assert_copy_behaves_alike(&Scratch::new(&format!(
            "new_repo r; cd r; put a 'b [*é' sub/c edited; commit; {setup}; echo more >>edited"
        )));
    }
}

#[test]
fn a_file_of_another_filter_is_left_alone() {
    let dir = Scratch::new(
        "new_repo r; cd r; git config filter.up.clean 'tr a-z A-Z'; git config filter.up.smudge 'tr A-Z a-z'
         echo 'secret filter=up' >.gitattributes; put secret edited; commit; echo more >>edited",
    );
    assert_copy_behaves_alike(&dir);
    assert!(
        read(&dir.directory("r"), &WITH_GIT).unwrap().notices()[0].contains("\"secret\" alone")
    );
}

#[test]
fn a_commits_pointers_get_a_notice() {
    let notices = capture(&Scratch::new(WITH_LFS).revision("r", "HEAD")).notices().to_vec();
    assert!(matches!(&notices[..], [one] if one.contains("3 Git LFS pointers")), "{notices:?}");
}

#[test]
fn exactly_the_changes_that_git_apply_rejects_are_named() {
    let dir = Scratch::new(&format!(
        "{WITH_LFS}; git cat-file blob HEAD:gone.bin >pointer.bin; echo '$Id$' | tee id >no.id
         echo 'id ident' >>.gitattributes; commit; rm id; git checkout -q id"
    ));
    for name in ["same.bin", "sub/edited.bin", "pointer.bin", "new.bin", "text", "id", "no.id"] {
        let item = |bytes: &[u8]| Item {
            kind: Kind::File,
            size: bytes.len() as u64,
            digest: Digest::of_blob(bytes),
        };
        let before = std::fs::read(dir.path("r").join(name)).ok().map(|bytes| item(&bytes));
        let change =
            Change { path: TreePath::new(name).unwrap(), before, after: Some(item(b"new\n")) };
        let named = unpatchable(&dir.path("r"), &[change]).unwrap();
        let verdict = dir.sh(&format!(
            "rm -rf a b; mkdir -p a/sub b/sub; cp r/{name} a/{name} || true; echo new >b/{name}
             git diff --no-index --no-prefix a b >patch || true
             git -C r apply ../patch && cat r/{name} || echo rejected"
        ));
        assert_eq!(verdict, if named.is_empty() { "new\n" } else { "rejected\n" }, "{name}");
    }
}

#[test]
fn a_capture_knows_its_place_and_object_format() {
    let dir = Scratch::new(
        "new_repo r --object-format=sha256; cd r; echo out >.gitignore; put a/b/c out/d; commit",
    );
    for (source, directory) in [
        (dir.directory("r"), None),
        (dir.directory("r/a/b"), Some("a/b")),
        (dir.directory("r/out"), Some("out")),
        (dir.revision("r/a", "HEAD"), Some("a")),
        (dir.remote("r", None), None),
    ] {
        let directory = directory.map(|it| TreePath::new(it).unwrap());
        let expected = Repository { directory, object_format: ObjectFormat::Sha256 };
        assert_eq!(capture(&source).repository(), &expected);
    }
}
