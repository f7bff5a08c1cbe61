use std::fs;

use hotcell_source::{Options, read};

use crate::support::*;

#[test]
fn every_format_gives_the_tree_that_was_packed() {
    let dir = Scratch::new(
        "mkdir in; cd in; long=$(seq -s - 60); put a run $long/$long sub/.git/config; chmod +x run
         mkdir empty; ln a hard; ln -s $long/$long link; touch nothing; cp run same; mkfifo pipe
         truncate -s 300000 holes; for at in $(seq 9); do
             echo data | dd of=holes bs=30000 seek=$at conv=notrunc status=none; done",
    );
    let expected = capture(&dir.directory("in"));
    for make in [
        "tar -C in -c .",
        "tar -C in -cS . | gzip",
        "tar -C in -c . | zstd",
        "tar -C in -c . | xz",
        "tar -C in -c . | bzip2",
        "tar -C in -cS --format=posix --pax-option=comment=global .",
        "tar -C in -cS --format=posix --sparse-version=0.0 .",
        "tar -C in -cS --format=posix --sparse-version=0.1 .",
        "tar -C in -cf t .; head -c 1000 t | gzip; tail -c +1001 t | gzip; head -c 99 /dev/zero",
    ] {
        dir.sh(&format!("({make}) >archive"));
        let found = capture(&dir.archive("archive"));
        assert!(files(&found, found.tree()) == files(&expected, expected.tree()), "{make}");
        assert_eq!(found.notices().len(), 2);
    }
}

#[test]
fn a_zip_archive_keeps_modes_symlinks_and_names() {
    let dir = Scratch::new(
        "mkdir in; cd in; put a run sub/größe; chmod +x run; mkdir empty; ln -s a link; seq 99999 >long",
    );
    let expected = capture(&dir.directory("in"));
    for options in ["", "-0", "-fz"] {
        dir.sh(&format!("rm -f archive.zip; cd in; zip -qry {options} ../archive.zip ."));
        let found = capture(&dir.archive("archive.zip"));
        assert!(files(&found, found.tree()) == files(&expected, expected.tree()), "{options}");
    }
}

#[test]
fn a_long_name_keeps_its_line_breaks_in_a_pax_header() {
    let dir =
        Scratch::new(r#"name=$(seq 60); touch "$name"; tar -cf archive --format=posix "$name""#);
    assert_eq!(paths(&dir.archive("archive")), dir.sh("seq 60").trim_end());
}

#[test]
fn later_entries_win() {
    let dir = Scratch::new(
        "put 1/file 1/to-dir 1/to-file/x 1/both/x 2/file 2/to-dir/y 2/to-file 2/both/y
         ln 1/file 1/link; tar -C 1 -cf a.tar --sort=name .; tar -C 2 -rf a.tar .",
    );
    assert_eq!(paths(&dir.archive("a.tar")), "both/x both/y file link to-dir/y to-file");
    let capture = capture(&dir.archive("a.tar"));
    write_out(&files(&capture, capture.tree()), &dir.path("out"));
    assert_eq!(dir.sh("cat out/file out/link"), "2/file\n1/file\n");
}

#[test]
fn bad_archives_are_refused() {
    for (make, message) in [
        ("tar -cP --transform 's|^|../|' a", "\"../a\" in"),
        ("tar -cP \"$PWD/a\"", "leaves the root"),
        ("ln -s . link; tar -c link link/a", "lies below a symlink"),
        ("ln a b; tar -cP --transform 's|^a|../a|RSh' a b", "hard link to no earlier file"),
        ("truncate -s 1T huge; tar -cS huge", "\"huge\" passes the limit"),
        ("truncate -s 1T huge; tar -cS --format=posix huge", "\"huge\" passes the limit"),
        ("seq 1000", "no tar or zip archive"),
        ("printf '\\050\\265\\057\\375'", "no tar or zip archive"),
        ("printf 'PK\\003\\004'", "zip"),
        ("zip -q -P password z.zip a; cat z.zip", "zip"),
        ("mkdir in; cd in; zip -q - ../a", "leaves the root"),
        ("ln -s . link; zip -qy z.zip link link/a; cat z.zip", "lies below a symlink"),
    ] {
        let dir = Scratch::new(&format!("put a; ({make}) >archive"));
        assert_refused(&dir.archive("archive"), &Options::default(), &[message]);
    }
}

#[test]
fn an_archive_that_is_cut_anywhere_is_refused() {
    let dir = Scratch::new("put a b; tar -cf plain a b; gzip <plain >gzipped");
    let plain = fs::read(dir.path("plain")).unwrap();
    let gzipped = fs::read(dir.path("gzipped")).unwrap();
    let plain_cuts = (0..=2048).step_by(128).map(|length| &plain[..length]);
    for cut in plain_cuts.chain((0..gzipped.len()).map(|length| &gzipped[..length])) {
        fs::write(dir.path("cut"), cut).unwrap();
        let message = read(&dir.archive("cut"), &Options::default()).unwrap_err().to_string();
        assert!(message.contains("no tar or zip archive"), "{}: {message}", cut.len());
    }
}

#[test]
fn a_huge_name_is_not_read_into_memory() {
    let dir = Scratch::new("");
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::GNULongName);
    header.set_size(1 << 30);
    header.set_cksum();
    fs::write(dir.path("archive"), header.as_bytes()).unwrap();
    dir.sh("truncate -s 2G archive");
    assert_refused(&dir.archive("archive"), &Options::default(), &["too large"]);
}
