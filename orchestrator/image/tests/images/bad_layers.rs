//! Bad layers get a clear error, and never a panic or an unsound image.

use std::process::Command;

use hotcell_image::{Compression, Digest, Limits};
use tar::EntryType;

use crate::support::layer::*;
use crate::support::{refused, run};

#[track_caller]
fn check(items: &[Item], words: &str) {
    refused(unpacked_tars(&[tar(items)]), words);
}

#[test]
fn nothing_leaves_the_root() {
    for items in [
        &[file("../x", "")][..],
        &[file("/a/../../x", "")],
        &[file("../.wh.x", "")],
        &[file("x", ""), link("a", "../x")],
        &[symlink("up", "../etc"), file("up/passwd", "")],
        &[symlink("up", "/.."), file("up/.wh.x", "")],
        &[symlink("a", "."), symlink("b", "a/.."), link("c", "b/x")],
    ] {
        check(items, "leaves the image's root");
    }
    let layers = [tar(&[]), tar(&[file("../\x1b[2J\n", "")])];
    refused(unpacked_tars(&layers), r"layer 2: `../\x1b[2J\n`");
}

#[test]
fn entries_that_make_no_sense_are_named() {
    check(&[link("a", "missing")], "`a`: it is a hard link to `missing`");
    check(&[dir("d"), link("d/loop", "d")], "missing or a directory");
    check(&[file("f", ""), file("f/x", "")], "a parent is no directory");
    check(&[file(".", "")], "the root is no directory");
    check(&[file("a/.wh...", "")], "names no file");
    check(&[file("a\0b", "")], "NUL");
    check(&[symlink("s", "")], "a symlink's target");
    check(&[symlink("s", &"t".repeat(4096))], "a symlink's target");
    check(&[file("a", "").pax("uid", "4294967296")], "out of range");
    check(&[device(EntryType::Char, "c", 4096, 0)], "out of range");
    check(&[file("a", "").pax("mtime", "soon")], "a pax header is damaged");
    check(&[item(EntryType::new(b'?'), "a")], "`a` is of an unknown kind");
    check(&[file("a", "").pax("GNU.sparse.major", "1")], "sparse");
    check(&[file("a", "").xattr("system.posix_acl_access", "x")], "access control list");
    refused(unpacked_tars(&[vec![b'x'; 2000]]), "no tar archive");
}

#[test]
fn fixed_limits_are_named() {
    check(&[file(&"n".repeat(256), "")], "255 bytes in a name");
    check(&[file(&"n/".repeat(2048), "")], "4095 bytes in a path");
    check(&[file(&"n/".repeat(257), "")], "256 levels");
    check(&[symlink("s", &"n/".repeat(256)), file("s/x", "")], "256 levels");
    check(&[symlink("s", "s"), file("s/x", "")], "40 symlinks");
    check(&[file("a", "").xattr("user.a", [1; 4096])], "limit of 4 KiB");
    check(&[file("a", "").pax("comment", vec![b'c'; 1 << 20])], "bytes in an extended header");
    let links = (0..65_000).map(|index| link(&index.to_string(), "a"));
    check(&Vec::from_iter([file("a", "")].into_iter().chain(links)), "65000 hard links");
}

#[test]
fn bombs_are_refused() {
    // No content follows, so only a refusal at the header gives this error.
    check(&[file("a", "").pax("size", u64::MAX.to_string())], "bytes once decompressed");

    let limits = Limits { layers: 3, bytes: 1 << 20, entries: 9, metadata_bytes: 999, depth: 20 };
    let check = |tars: &[Vec<u8>], words| {
        let zstd = Compression::Zstd;
        let layers = tars.iter().map(|tar| stored(&compress(tar, zstd), zstd, Digest::sha256(tar)));
        refused(unpacked(&Vec::from_iter(layers), limits), words);
    };
    check(&vec![tar(&[]); 4], "4 layers, above the limit of 3");
    check(&[vec![0; 2 << 20]], "limit of 1048576 bytes");
    check(&vec![tar(&[file("a", vec![0; 600_000])]); 2], "layer 2: `a`: the image passes");
    check(&[tar(&vec![file(".wh.a", ""); 10])], "limit of 9 entries");
    check(&[tar(&[file(&"d/".repeat(10), "")])], "limit of 9 entries");
    let detour = symlink("s", &"./".repeat(200));
    check(&[tar(&[detour, file("s/a", ""), file("s/b", "")])], "limit of 999 bytes of names");
    assert!(unpacked(&[plain(&tar(&vec![file("a", ""); 9]))], limits).is_ok());
}

#[test]
fn a_layer_that_is_cut_or_changed_is_refused() {
    let layer = tar(&[file("a", "a".repeat(700)), dir("b")]);
    for compression in [Compression::None, Compression::Gzip, Compression::Zstd] {
        let bytes = compress(&layer, compression);
        for length in (0..bytes.len()).step_by(1 + bytes.len() / 300) {
            let layers = [stored(&bytes[..length], compression, Digest::sha256(&layer))];
            refused(unpacked(&layers, Limits::default()), "again");
        }
        let layers = [stored(&bytes, compression, Digest::sha256(b"other"))];
        let words = format!("its content is {}, but the image names", Digest::sha256(&layer));
        refused(unpacked(&layers, Limits::default()), &words);
    }
    refused(unpacked_tars(&[layer[..1700].to_vec()]), "`a`: the layer is cut short");
    let mislabelled = [stored(&layer, Compression::Zstd, Digest::sha256(&layer))];
    refused(unpacked(&mislabelled, Limits::default()), "cannot be read");
}

#[test]
fn a_mangled_layer_gives_an_error_or_a_sound_image() {
    let layer = tar(&[
        dir("d").xattr("user.a", "b").pax("mtime", "-99999999999.5"),
        file("d/f", "content").pax("mtime", "99999999999"),
        symlink("s", "/d/../d"),
        link("s/l", "d/f"),
        device(EntryType::Block, "s/b", 8, 1),
        file("d/.wh.f", ""),
    ]);
    let used: Vec<_> = (0..layer.len()).filter(|&at| layer[at] != 0).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    for _ in 0..2000 {
        let mut bytes = layer.clone();
        for _ in 0..random.usize(1..4) {
            let byte = [random.u8(..), *random.choice(b"\0\xff\x80./-012357xLK").unwrap()];
            bytes[*random.choice(&used).unwrap()] = random.choice(byte).unwrap();
        }
        for block in bytes.chunks_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
            let mut header = tar::Header::from_byte_slice(block).clone();
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
        match unpacked_tars(&[bytes]) {
            Ok((image, _)) => {
                accepted += 1;
                let report = run(Command::new("e2fsck").arg("-fn").arg(image.path()));
                assert!(!report.contains("? no"), "{report}");
            }
            error => drop(refused(error, "layer 1: ")),
        }
    }
    assert!((100..1900).contains(&accepted), "{accepted}");
}
