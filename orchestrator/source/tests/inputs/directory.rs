use std::path::Path;

use hotcell_source::{Options, read};
use hotcell_store::Kind;

use crate::support::*;

#[test]
fn a_plain_directory_is_read_whole_but_for_git() {
    let dir = Scratch::new(
        "mkdir in; ln -s in root; cd in; put a .git/config sub/.GiT/x sub/b run; chmod +x run
         echo a >.gitignore; mkdir empty; ln -s sub link; mkfifo pipe",
    );
    assert_eq!(paths(&dir.directory("root")), ".gitignore a empty/ link run sub/b");
    let capture = capture(&dir.directory("in"));
    let files = files(&capture, capture.tree());
    assert_eq!(files[Path::new("run")], (Kind::Executable, b"run\n".to_vec()));
    assert_eq!(files[Path::new("link")], (Kind::Symlink, b"sub".to_vec()));
    assert!(capture.notices()[0].contains(".git is no repository"));
    assert_eq!(capture.notices()[1..], ["the FIFO \"pipe\" is left out"]);
}

#[test]
fn a_repository_below_a_plain_directory_keeps_what_it_ignores() {
    let dir =
        Scratch::new("put all/.env; new_repo all/r; cd all/r; put a .env; echo .env >.gitignore");
    assert_eq!(paths(&dir.directory("all")), ".env r/.gitignore r/a");
}

#[test]
fn notices_are_escaped_and_bounded() {
    let dir = Scratch::new(r#"mkfifo "$(printf '\033[2J')" $(seq 50)"#);
    let capture = capture(&dir.directory("."));
    assert_eq!(capture.notices().len(), 21);
    assert!(capture.notices()[0].contains(r"\x1b[2J"));
    assert!(capture.notices()[20].starts_with("31 more"));
}

#[test]
fn limits_are_refused_before_anything_is_hashed() {
    let dir = Scratch::new(
        "mkdir -p file/sub tree deep/$(seq -s / 257); truncate -s 1T file/sub/huge
         cd tree; truncate -s 32G $(seq 9)",
    );
    let options = Options::default();
    assert_refused(&dir.directory("file"), &options, &["sub/huge", "34359738368 bytes in a file"]);
    assert_refused(&dir.directory("tree"), &options, &["\"9\"", "274877906944 bytes in a tree"]);
    assert_refused(&dir.directory("deep"), &options, &["1/2/3", "limit of 256 levels"]);
}

#[test]
fn what_cannot_be_read_is_an_error() {
    let dir = Scratch::new("put a/secret b/closed/x; chmod -R a+rX .; chmod 0 a/secret b/closed");
    let options = Options::default();
    assert_refused(&dir.directory("absent"), &options, &["absent", "No such file"]);
    assert_refused(&dir.directory("a/secret"), &options, &["secret", "Not a directory"]);
    as_ordinary_user(|| {
        assert_refused(&dir.directory("a"), &options, &["a/secret", "Permission denied"]);
        assert_refused(&dir.directory("b"), &options, &["b/closed", "Permission denied"]);
    });
    dir.sh("chmod 700 b/closed");
}

#[test]
fn the_cache_never_hides_an_edit() {
    let dir = Scratch::new("put in/file in/other blocked; touch -d 2001-01-01 in/*; sleep 0.2");
    let source = dir.directory("in");
    for cache in ["cache", "blocked/cache"] {
        let options = Options { cache_dir: Some(dir.path(cache)), git: None };
        for round in 0..5 {
            assert_eq!(read(&source, &options).unwrap().tree(), capture(&source).tree());
            dir.sh(&format!("echo in/fil{round} >in/file; touch -d 2001-01-01 in/file"));
        }
    }
}
