//! `e2fsck` and `debugfs` judge the drives that we write.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use hotcell_protocol::TreePath;
use hotcell_runtime::drive::{Image, ImageEntry};
use hotcell_runtime::host::find_tool;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn judge(tool: &str, arguments: &[&str], image: &Path) -> String {
    let output =
        Command::new(find_tool(tool).expect("e2fsprogs")).args(arguments).arg(image).output();
    let output = output.expect("the judge runs");
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success() && !text.contains("? no"), "{tool}: {text}");
    text
}

fn path(bytes: impl Into<Vec<u8>>) -> TreePath {
    TreePath::new(bytes).expect("a valid path")
}

#[derive(Debug, Clone, PartialEq)]
enum Leaf {
    File(Vec<u8>, bool),
    Symlink(Vec<u8>),
    EmptyDirectory,
}

fn leaf() -> impl Strategy<Value = Leaf> {
    let size = prop_oneof![0..3usize, 4095..4098usize, 0..20_000usize];
    let content = (size, any::<u8>()).prop_map(|(size, step)| {
        (0..size).map(|index| (index as u8).wrapping_mul(step)).collect::<Vec<_>>()
    });
    prop_oneof![
        4 => (content, any::<bool>()).prop_map(|(content, executable)| Leaf::File(content, executable)),
        1 => prop_oneof![58..62usize, 1..4096usize].prop_map(|size| Leaf::Symlink(vec![b't'; size])),
        1 => Just(Leaf::EmptyDirectory),
    ]
}

fn leaf_path() -> impl Strategy<Value = TreePath> {
    let name = vec((1..=255u8).prop_filter("no slash", |&byte| byte != b'/'), 0..254);
    (vec(prop_oneof![Just("a/"), Just("b/")], 0..3), name)
        .prop_map(|(parents, name)| path([parents.concat().as_bytes(), b"x", &name].concat()))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24, rng_seed: RngSeed::Fixed(0xe474), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn an_image_is_sound_and_holds_its_tree(leaves in btree_map(leaf_path(), leaf(), 0..150)) {
        let dir = tempfile::tempdir().unwrap();
        let mut image = Image::default();
        for (path, leaf) in &leaves {
            image.add(path, match leaf {
                Leaf::File(content, executable) => {
                    ImageEntry::File { executable: *executable, size: content.len() as u64, content }
                }
                Leaf::Symlink(content) => ImageEntry::Symlink { size: content.len() as u64, content },
                Leaf::EmptyDirectory => ImageEntry::Directory,
            });
        }
        let drive = image.write(&dir.path().join("image"), |bytes, out| Ok(out.write_all(bytes)?));
        let drive = drive.unwrap();
        judge("e2fsck", &["-fn"], &drive.path);
        judge("debugfs", &["-R", &format!("rdump /tree {}", dir.path().display())], &drive.path);

        let found: BTreeMap<_, _> = leaves.keys().map(|path| {
            let at = dir.path().join("tree").join(path.as_path());
            let metadata = fs::symlink_metadata(&at).unwrap();
            (path.clone(), if metadata.is_symlink() {
                Leaf::Symlink(fs::read_link(at).unwrap().as_os_str().as_bytes().to_vec())
            } else if metadata.is_dir() {
                Leaf::EmptyDirectory
            } else {
                Leaf::File(fs::read(at).unwrap(), metadata.permissions().mode() & 0o100 != 0)
            })
        }).collect();
        prop_assert_eq!(found, leaves);
    }
}

#[test]
fn more_inodes_than_a_group_holds_and_whiteouts_are_sound() {
    let dir = tempfile::tempdir().unwrap();
    let mut image = Image::<()>::default();
    for index in 0..70_000 {
        image.add(&path(format!("d{}/{index}", index % 50)), ImageEntry::Whiteout);
    }
    let drive = image.write(&dir.path().join("image"), |(), _| Ok(())).unwrap();
    assert!(judge("e2fsck", &["-fn"], &drive.path).contains("70062/"));
}

#[test]
fn a_file_with_more_extents_than_its_inode_holds_reads_back() {
    const SIZE: u64 = (513 << 20) + 3;
    let dir = tempfile::tempdir().unwrap();
    let mut image = Image::default();
    image.add(&path("large"), ImageEntry::File { executable: false, size: SIZE, content: () });
    let drive = image.write(&dir.path().join("image"), |(), target| {
        io::copy(&mut io::repeat(b'.').take(SIZE - 3).chain(&b"end"[..]), target)?;
        Ok(())
    });
    let drive = drive.unwrap();
    judge("e2fsck", &["-fn"], &drive.path);
    let block =
        judge("debugfs", &["-R", &format!("bmap /tree/large {}", SIZE / 4096)], &drive.path);
    let mut tail = [0; 4];
    let offset = block.trim().parse::<u64>().unwrap() * 4096;
    std::os::unix::fs::FileExt::read_exact_at(
        &fs::File::open(drive.path).unwrap(),
        &mut tail,
        offset,
    )
    .unwrap();
    assert_eq!(&tail, b"end\0");
}

#[test]
fn a_content_of_the_wrong_size_leaves_no_image() {
    let dir = tempfile::tempdir().unwrap();
    let mut image = Image::default();
    image.add(&path("file"), ImageEntry::File { executable: false, size: 2, content: () });
    assert!(image.write(&dir.path().join("image"), |(), out| Ok(out.write_all(b"abc")?)).is_err());
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}
