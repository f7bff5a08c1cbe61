//! Patches, with git as the judge.

use std::fs;
use std::path::Path;
use std::process::Command;

use hotcell_store::patch::{self, Delta, FileStat, MAX_TEXT_BYTES, ObjectFormat, Repository};
use tempfile::{NamedTempFile, TempDir};

use crate::model::*;

fn git(dir: &Path, arguments: &[&str]) -> Vec<u8> {
    let output = Command::new("git")
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap())
        .env("GIT_CONFIG_NOSYSTEM", "1")
        .env("GIT_CEILING_DIRECTORIES", dir.parent().unwrap())
        .current_dir(dir)
        .args(arguments)
        .output()
        .expect("these tests need git");
    assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn git_diff(before: &Model, after: &Model, options: &[&str]) -> Vec<u8> {
    let repository = TempDir::new().unwrap();
    git(repository.path(), &["init", "-q"]);
    let [old, new] = [before, after].map(|model| {
        let dir = on_disk(model);
        git(repository.path(), &["read-tree", "--empty"]);
        git(repository.path(), &["--work-tree", dir.path().to_str().unwrap(), "add", "-A"]);
        String::from_utf8(git(repository.path(), &["write-tree"])).unwrap()
    });
    git(repository.path(), &[&["diff", "-M100%", old.trim(), new.trim()], options].concat())
}

fn patch_of(fixture: &Fixture, before: &Model, after: &Model) -> Vec<u8> {
    let mut bytes = Vec::new();
    patch::write(&fixture.store, &fixture.changes(before, after), &mut bytes).unwrap();
    bytes
}

/// Drops the empty directories, which a patch cannot express.
fn leaves(model: &Model) -> Model {
    let mut leaves = Model::new();
    for (path, entry) in model.iter().filter(|(_, entry)| **entry != DIRECTORY) {
        put(&mut leaves, path.clone(), entry.clone());
    }
    leaves
}

fn assert_round_trips(fixture: &Fixture, before: &Model, after: &Model) -> String {
    let (bytes, saved) = (patch_of(fixture, before, after), NamedTempFile::new().unwrap());
    fs::write(&saved, &bytes).unwrap();
    let dir = on_disk(&leaves(before));
    let text = String::from_utf8_lossy(&bytes).into_owned();
    println!("{text:.4000}");
    git(dir.path(), &["apply", "--allow-empty", saved.path().to_str().unwrap()]);
    assert!(leaves(&read_dir(dir.path())) == leaves(after));
    text
}

fn assert_same_as_git(before: &Model, after: &Model) {
    let fixture = Fixture::new();
    let ours = assert_round_trips(&fixture, before, after);
    let theirs = git_diff(before, after, &["--binary", "--full-index"]);
    assert_eq!(ours, String::from_utf8(theirs).unwrap());
}

fn numbered(edited: &[usize]) -> String {
    let line = |number: usize| match number {
        _ if edited.contains(&number) => format!("  edited {number}\n"),
        _ if number % 25 == 2 => format!("fn f{number}({}) {{ \n", "é".repeat(number)),
        _ => format!("  line {number}\n"),
    };
    (0..90).map(line).collect()
}

#[test]
fn git_applies_random_patches() {
    let fixture = Fixture::new();
    for seed in 0..150 {
        println!("seed {seed}");
        let (before, after) = random_pair(seed);
        assert_round_trips(&fixture, &before, &after);
    }
}

#[test]
fn text_hunks_match_git() {
    assert_same_as_git(
        &model([
            ("code", file(numbered(&[]))),
            ("crlf", file("a\r\nb\r\n")),
            ("emptied", file("x\n")),
            ("filled", file("")),
            ("gains newline", file("a\nb")),
            ("gone", file("gone")),
            ("loses", file("a\nb\n")),
        ]),
        &model([
            ("code", file(numbered(&[0, 7, 15, 40, 60, 89]))),
            ("crlf", file("a\r\nc\r\n")),
            ("emptied", file("")),
            ("empty", file("")),
            ("filled", file("y\n")),
            ("gains newline", file("a\nb\n")),
            ("loses", file("a\nb")),
        ]),
    );
}

#[test]
fn modes_match_git() {
    assert_same_as_git(
        &model([("a", script("1\n")), ("b", file("2\n")), ("c", file("3\n")), ("d", file("4\n"))]),
        &model([("a", script("5\n")), ("b", script("2\n")), ("c", file("3\n")), ("d", script(""))]),
    );
}

#[test]
fn type_changes_match_git() {
    let one = model([("a", file("t")), ("d/x", file("1\n")), ("l", link("x")), ("s", link("d"))]);
    let two = model([("a", link("t")), ("d", file("2\n")), ("l", link("y")), ("s/y", file("3\n"))]);
    assert_same_as_git(&one, &two);
    assert_same_as_git(&two, &one);
}

#[test]
fn renames_match_git() {
    assert_same_as_git(
        &model([
            ("foo/bar", file("1")),
            ("foo/baz", file("1")),
            ("m", file("2")),
            ("n", link("3")),
        ]),
        &model([
            ("foo2/bar", file("1")),
            ("foo2/baz", file("1")),
            ("é m", script("2")),
            ("o", file("3")),
        ]),
    );
}

#[test]
fn odd_names_match_git() {
    let names: [&[u8]; 8] = [
        b"new file.txt",
        "naïve.txt".as_bytes(),
        b"-rf",
        b".wh.x",
        b"a\nb",
        b"\xff",
        b"\" \\",
        b"\x07\x7f",
    ];
    assert_same_as_git(&Model::new(), &names.map(|name| (path(name), file("x\n"))).into());
}

#[test]
fn binary_files_round_trip_beside_text() {
    let image = |byte| file([b"\x89PNG\0".as_slice(), &noise(1, 3000), &[byte]].concat());
    let text = assert_round_trips(
        &Fixture::new(),
        &model([("a.png", image(1)), ("main.c", file("a\n"))]),
        &model([("a.png", image(2)), ("main.c", file("b\n")), ("new", file(noise(2, 1 << 20)))]),
    );
    assert_eq!(text.matches("GIT binary patch").count(), 2);
}

#[test]
fn a_nested_repository_is_ordinary_files() {
    assert_same_as_git(
        &model([("tracked", file("a\n"))]),
        &model([("sub/f", file("x\n")), ("tracked", file("b\n"))]),
    );
}

#[test]
fn text_past_the_limit_is_binary() {
    let large = model([("log", file(vec![b'x'; MAX_TEXT_BYTES as usize + 1]))]);
    let text = assert_round_trips(&Fixture::new(), &model([("log", file("x"))]), &large);
    assert!(text.contains("GIT binary patch\nliteral 8388609\n"));
}

#[test]
fn the_summary_matches_git() {
    let long = format!("{}file", "directory/".repeat(9));
    let before = model([
        ("bin", file("\0a")),
        ("code", file(numbered(&[]))),
        ("src/old/f", file("1")),
        ("src/g", file("2")),
        ("top", file("3")),
    ]);
    for lines in [1, 500] {
        let after = model([
            ("bin", file("\0abc")),
            ("code", file(numbered(&[1, 50]))),
            (if lines > 1 { &long } else { "short" }, file("new\n".repeat(lines))),
            ("src/new/f", file("1")),
            ("src/sub/g", file("2")),
            ("up", file("3")),
        ]);
        let fixture = Fixture::new();
        let stats = patch::stat(&fixture.store, &fixture.changes(&before, &after)).unwrap();
        for (colour, option) in [(false, "--no-color"), (true, "--color")] {
            let mut ours = Vec::new();
            patch::write_stat(&stats, &mut ours, colour).unwrap();
            let theirs = git_diff(&before, &after, &["--stat=80", option]);
            assert_eq!(String::from_utf8(ours), String::from_utf8(theirs));
        }
    }
}

#[test]
fn the_summary_takes_any_numbers_and_names() {
    let delta = Delta::Lines { added: u64::MAX, removed: u64::MAX };
    let stat = FileStat { path: path("a/\x1b"), renamed_from: Some(path("a/\x1b")), delta };
    let mut out = Vec::new();
    patch::write_stat(&[stat.clone(), stat], &mut out, false).unwrap();
    assert!(out.len() < 300 && !out.contains(&0x1b));
}

fn shown(patch: &[u8], colour: bool) -> String {
    let mut out = Vec::new();
    patch::write_for_terminal(patch, &mut out, colour).unwrap();
    String::from_utf8(out).unwrap()
}

#[test]
fn a_terminal_gets_colours_escapes_and_folded_binaries() {
    let patch = patch_of(
        &Fixture::new(),
        &model([("bin", file("\0")), ("text", file("-- old\n"))]),
        &model([("bin", file([0; 999])), ("text", file("\t\x1b[2J\r\nGIT binary patch\n"))]),
    );
    let plain = shown(&patch, false);
    assert!(plain.contains("100644\nBinary file: 1 -> 999 bytes\ndiff --git a/text"), "{plain}");
    assert!(plain.ends_with("+\t\\x1b[2J\\r\n+GIT binary patch\n"), "{plain}");
    assert!(shown(&patch, true).contains("\n\x1b[31m--- old\x1b[m\n\x1b[32m+\t"));
}

#[test]
fn long_lines_and_noise_are_shown_safely() {
    let line = "€\u{202e}".repeat(20_000);
    assert!(shown(line.as_bytes(), false) == "€\\u{202e}".repeat(20_000) + "\n");
    let text = shown(&noise(3, 100_000), false);
    assert!(!text.contains(|c: char| c.is_control() && c != '\n' && c != '\t'));
}

#[test]
fn a_patch_applies_from_the_top_and_from_its_directory_in_either_object_format() {
    let before = model([("binary", file("\0old")), ("from", file("moves")), ("text", file("1\n"))]);
    let after = model([
        ("binary", file("\0new")),
        ("new", file("\0")),
        ("text", file("2\n")),
        ("to", file("moves")),
    ]);
    let (fixture, directory) = (Fixture::new(), "sub dir/é");
    for (object_format, name) in [(ObjectFormat::Sha1, "sha1"), (ObjectFormat::Sha256, "sha256")] {
        let repository = Repository { directory: Some(path(directory)), object_format };
        let (changes, mut saved) =
            (fixture.changes(&before, &after), NamedTempFile::new().unwrap());
        patch::write_for(&repository, &fixture.store, &changes, &mut saved).unwrap();
        for place in ["", directory] {
            let top = TempDir::new().unwrap();
            let inner = top.path().join(directory);
            fs::create_dir_all(&inner).unwrap();
            write_dir(&before, &inner);
            git(top.path(), &["init", "-q", "--object-format", name]);
            git(top.path(), &["-C", place, "apply", saved.path().to_str().unwrap()]);
            assert_eq!(read_dir(&inner), after, "{name} from {place:?}");
        }
    }
}
