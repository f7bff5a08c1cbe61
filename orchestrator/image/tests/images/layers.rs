//! Good layers give the tree that `umoci` gives.

use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::{env, fs};

use hotcell_image::{Compression, Digest, Limits};
use tar::EntryType;

use crate::support::judge::{compare_with_umoci, read_image};
use crate::support::layer::*;
use crate::support::layout::Layout;
use crate::support::{as_root, run_again};

fn paths(layers: &[&[Item]]) -> String {
    let nodes = compare_with_umoci(&Vec::from_iter(layers.iter().map(|items| tar(items))));
    Vec::from_iter(nodes.unwrap().into_keys().skip(1)).join(" ")
}

#[test]
fn every_kind_and_attribute_is_kept() {
    as_root(|| {
        // CAP_DAC_OVERRIDE and CAP_FOWNER together are a line break.
        let capability = [&[1, 0, 0, 2, b'\n'][..], &[0; 15]].concat();
        let mut acl = vec![2, 0, 0, 0];
        for (tag, rights, id) in [(1, 7, 0), (2, 5, 42), (4, 5, 0), (0x10, 5, 0), (0x20, 0, 0)] {
            acl.extend([tag, 0, rights, 0, id, 0, 0, 0]);
        }
        let layer = tar(&[
            dir("./").mode(0o711).pax("uid", "7"),
            dir("tmp/").mode(0o1777).xattr("system.posix_acl_default", acl.clone()),
            file("/absolute", "").pax("mtime", "-1.25"),
            file("su", "x").mode(0o6755).pax("uid", "4000000000").pax("gid", "70000"),
            file("ping", "y".repeat(200_000)).xattr("security.capability", capability.clone()),
            file("acl", "").xattr("system.posix_acl_access", acl).pax("mtime", "5000000000.5"),
            file("many", "z")
                .xattr("user.bb", [7; 999])
                .xattr("user.c", "c")
                .xattr("trusted.a", "a"),
            file("full", "").xattr("user.four", [1; 68]),
            file("over", "").xattr("user.four", [1; 69]),
            file(&format!("{0}/é{0}", "n".repeat(253)), [0; 300_000]),
            symlink("short", &"t".repeat(59)).xattr("trusted.big", [1; 200]),
            symlink("long", &"t".repeat(60)).pax("uid", "3"),
            symlink("outward", "../../../etc/passwd"),
            device(EntryType::Char, "dev/null", 1, 3),
            device(EntryType::Block, "dev/wide", 4095, 1_000_000).xattr("trusted.big", [1; 200]),
            item(EntryType::Fifo, "dev/pipe"),
        ]);
        let nodes = compare_with_umoci(&[layer]).unwrap();
        assert_eq!(nodes["/ping"].xattrs["security.capability"], capability);
        assert_eq!((nodes["/su"].mode, nodes["/su"].owner), (0o106_755, (4_000_000_000, 70_000)));
    });
}

#[test]
fn layers_of_gnu_tar_and_umoci_are_read() {
    as_root(|| {
        let layout = Layout::new(&[]);
        let long = "n".repeat(90);
        layout.sh(&format!(
            "mkdir -p t/{long}/{long} && cd t && echo x >{long}/{long}/f && touch -d 1960-01-01 old
             ln {long}/{long}/f hard && ln -s {long}/{long}/f soft && chown 3000000:9 hard && cd ..
             tar -C t --format=gnu -cf gnu.tar . && tar -C t --format=pax -cf pax.tar .
             umoci insert --image oci:v1 t /"
        ));
        let inserted = layout.blob(&layout.manifest()["layers"][0]["digest"]);
        layout.sh(&format!("gunzip <{} >umoci.tar", inserted.display()));
        for name in ["gnu.tar", "pax.tar", "umoci.tar"] {
            let nodes = compare_with_umoci(&[fs::read(layout.path(name)).unwrap()]).unwrap();
            assert_eq!((nodes["/hard"].links, nodes["/hard"].owner), (2, (3_000_000, 9)), "{name}");
        }
    });
}

#[test]
fn whiteouts_hide_only_lower_layers_wherever_they_stand() {
    as_root(|| {
        let lower = [file("a/old", "1"), file("a/b/old", "2"), file("gone/x", ""), file("z", "")];
        for marker in ["a/.wh..wh..opq", ".wh.a"] {
            for place in 0..3 {
                let mut upper = vec![dir("a"), file("a/b/new", "3"), file(".wh.gone", "")];
                upper.insert(place, file(marker, ""));
                upper.extend([file("no/such/.wh.file", ""), file("z/.wh.x", "")]);
                assert_eq!(paths(&[&lower, &upper]), "/a /a/b /a/b/new /z");
            }
        }
        assert_eq!(paths(&[&lower, &[file("new", ""), file(".wh..wh..opq", "")]]), "/new");
    });
}

#[test]
fn kinds_replace_each_other_and_hard_links_outlive_their_first_name() {
    as_root(|| {
        let lower = [file("d/x", ""), file("f", "1"), file("a", "old"), link("b", "a")];
        let middle = [file("d", "2"), dir("f"), file("f/y", ""), link("c", "/b"), file("a", "new")];
        assert_eq!(paths(&[&lower, &middle, &[file(".wh.b", "")]]), "/a /c /d /f /f/y");
    });
}

#[test]
fn symlinked_parents_resolve_inside_the_root() {
    as_root(|| {
        let lower = [file("usr/lib/old", ""), symlink("lib", "usr/lib"), symlink("usr/e", "/etc")];
        let upper =
            [file("usr/e/passwd", ""), link("lib/new", "usr/e/passwd"), file("lib/.wh.old", "")];
        assert_eq!(
            paths(&[&lower, &upper]),
            "/etc /etc/passwd /lib /usr /usr/e /usr/lib /usr/lib/new"
        );
    });
}

fn random_item(random: &mut fastrand::Rng) -> Item {
    let mut path = |depths| {
        let names = (0..random.usize(depths)).map(|_| random.choice(["a", "b", "c"]).unwrap());
        Vec::from_iter(names).join("/")
    };
    let (at, other, parent) = (path(1..4), path(1..3), path(0..3));
    let item = match random.u8(..16) {
        0..4 => file(&at, vec![random.u8(..); random.usize(..9000)]).mode(random.u32(..0o10000)),
        4..7 => dir(&at).mode(random.u32(..0o2000)).xattr("user.d", vec![1; random.usize(1..200)]),
        7..9 => symlink(&at, &format!("{}{other}", random.choice(["", "/", "../"]).unwrap())),
        9..12 => link(&format!("{parent}/h{}", random.u32(..)), &other),
        12..14 => file(&format!("{parent}/.wh.{}", random.char('a'..='c')), ""),
        14 => file(&format!("{parent}/.wh..wh..opq"), ""),
        _ => device(EntryType::Char, &at, random.u32(1..300), random.u32(..300)),
    };
    item.pax("uid", random.u32(..99_999).to_string())
        .pax("mtime", random.u32(..1 << 30).to_string())
}

#[test]
fn random_stacks_agree_with_umoci() {
    as_root(|| {
        let (mut entries, mut refusals) = (0, 0);
        for seed in 0..env::var("HOTCELL_SEEDS").map_or(25, |seeds| seeds.parse().unwrap()) {
            println!("seed {seed}");
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut tars, mut refused) = (Vec::new(), Vec::new());
            // An entry that we refuse is taken out again, and umoci must refuse one such stack too.
            for _ in 0..3 {
                let mut items = Vec::new();
                for _ in 0..20 {
                    items.push(random_item(&mut random));
                    let stack = [tars.clone(), vec![tar(&items)]].concat();
                    if let Err(error) = unpacked_tars(&stack) {
                        items.pop();
                        refused.extend((!error.to_string().contains("leaves")).then_some(stack));
                    }
                }
                tars.push(tar(&items));
            }
            entries += compare_with_umoci(&tars).unwrap().len();
            if let Some(stack) = random.choice(refused) {
                assert_eq!(compare_with_umoci(&stack), None);
                refusals += 1;
            }
        }
        assert!(entries > 150 && refusals > 10, "{entries} {refusals}");
    });
}

#[test]
fn compression_in_several_members_changes_no_byte() {
    let layer = tar(&[file("a", "a".repeat(9000)), file("b", "b")]);
    let images = [Compression::None, Compression::Gzip, Compression::Zstd].map(|compression| {
        let bytes = Vec::from_iter(layer.chunks(5000).flat_map(|part| compress(part, compression)));
        let layers = [stored(&bytes, compression, Digest::sha256(&layer))];
        let (image, summary) = unpacked(&layers, Limits::default()).unwrap();
        assert_eq!((summary.layer_bytes, summary.inodes), (layer.len() as u64, 4));
        fs::read(image).unwrap()
    });
    assert!(images[0] == images[1] && images[0] == images[2]);
}

#[test]
fn attributes_of_other_systems_and_of_overlays_are_dropped_and_counted() {
    let names =
        ["com.apple.provenance", "trusted.overlay.redirect", "security.selinux", "user.kept"];
    let marked = names.into_iter().fold(dir("d"), |dir, name| dir.xattr(name, "x"));
    let (image, summary) = unpacked_tars(&[tar(&[marked])]).unwrap();
    assert_eq!(Vec::from_iter(read_image(image.path())["/d"].xattrs.keys()), ["user.kept"]);
    assert_eq!(summary.dropped_xattrs, 3);
}

#[test]
fn an_image_without_layers_is_sound() {
    let (image, _) = unpacked_tars(&[]).unwrap();
    assert_eq!(Vec::from_iter(read_image(image.path()).into_keys()), ["", "/lost+found"]);
}

#[test]
fn a_large_file_takes_no_memory_and_its_zeros_no_disk() {
    if env::var_os("ALONE").is_none() {
        return run_again(Command::new("env").arg("ALONE=1"));
    }
    let layout = Layout::new(&[]);
    let sum =
        layout.sh("truncate -s 200M big; tar -c big | zstd >l.zst; zstd -dc l.zst | sha256sum");
    let diff_id = format!("sha256:{}", &sum[..64]).parse().unwrap();
    let layers = [(fs::File::open(layout.path("l.zst")).unwrap(), Compression::Zstd, diff_id)];
    let (image, summary) = unpacked(&layers, Limits::default()).unwrap();
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let peak_kib = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    assert!(peak_kib.parse::<u64>().unwrap() < 40 << 10, "{peak_kib}");
    assert!(summary.image_bytes > 200 << 20);
    assert!(image.as_file().metadata().unwrap().blocks() * 512 < 1 << 20);
}
