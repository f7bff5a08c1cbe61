//! `e2fsck` and `debugfs` judge the drives that we write.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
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
                Leaf::EmptyDirectory => ImageEntry::Directory(BTreeMap::new()),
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

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24, rng_seed: RngSeed::Fixed(0x5c7b), failure_persistence: None, ..Default::default()
    })]

    /// Each file has a mark of its own in its name and all through its content.
    #[test]
    fn no_byte_is_left_of_what_was_removed(
        files in vec(("([ab]/){0,3}", 0..3usize, 0..900usize, 0..4u8), 1..400),
    ) {
        let dir = tempfile::tempdir().unwrap();
        let mark = |index: usize| format!("<mark {index}>");
        let mut left: BTreeMap<_, _> =
            files.iter().enumerate().map(|(at, file)| (path(file.0.clone() + &mark(at)), at)).collect();
        let mut image = Image::default();
        for (path, &at) in &left {
            let (_, kind, repeats, _) = files[at];
            let content = mark(at).repeat(if kind == 0 { 1 + repeats % 12 } else { repeats });
            let size = content.len() as u64;
            image.add(path, match kind {
                0 => ImageEntry::Symlink { size, content },
                _ => ImageEntry::File { executable: false, size, content },
            });
        }
        let fetch = |content: &String, out: &mut dyn io::Write| Ok(out.write_all(content.as_bytes())?);
        let mut drive = image.write(&dir.path().join("whole"), fetch).unwrap();

        // Single files from a copy, more in place, and then a directory.
        for round in 0..3 {
            let is_doomed = |path: &TreePath, at: usize| match round {
                2 => path.as_bytes().starts_with(b"a/"),
                _ => files[at].3 == round,
            };
            let mut doomed: Vec<_> =
                left.extract_if(.., |path, at| is_doomed(path, *at)).map(|(path, _)| path).collect();
            if round == 2 {
                doomed = doomed.first().map(TreePath::top).into_iter().collect();
            }
            let (doomed, target) = (Vec::from_iter(&doomed), dir.path().join(round.to_string()));
            let before = (drive.clone(), fs::read(&drive.path).unwrap());
            drive = match round {
                0 => drive.copy_without(&doomed, &target),
                _ => drive.take_without(&doomed, &target),
            }.unwrap();
            prop_assert_eq!(fs::read(before.0.path).ok(), (round == 0).then_some(before.1));
            prop_assert_ne!(before.0.identity, drive.identity);
            judge("e2fsck", &["-fn"], &drive.path);
            let bytes = String::from_utf8_lossy(&fs::read(&drive.path).unwrap()).into_owned();
            let marks = bytes.split("<mark ").skip(1).filter_map(|rest| rest.split_once('>'));
            let marks: BTreeSet<usize> = marks.map(|(number, _)| number.parse().unwrap()).collect();
            prop_assert_eq!(marks, left.values().copied().collect());
        }
        judge("debugfs", &["-R", &format!("rdump /tree {}", dir.path().display())], &drive.path);
        for (path, &at) in left.iter().filter(|(_, at)| files[**at].1 > 0) {
            let found = fs::read_to_string(dir.path().join("tree").join(path.as_path())).unwrap();
            prop_assert_eq!(found, mark(at).repeat(files[at].2));
        }
    }
}

#[test]
fn a_drive_that_a_jail_has_linked_is_never_edited() {
    let dir = tempfile::tempdir().unwrap();
    let [whole, link, smaller] = ["whole", "link", "smaller"].map(|name| dir.path().join(name));
    let mut image = Image::<()>::default();
    image.add(&path("file"), ImageEntry::Bytes(b"content".to_vec()));
    let drive = image.write(&whole, |(), _| Ok(())).unwrap();
    fs::hard_link(&whole, &link).unwrap();
    let before = fs::read(&link).unwrap();
    drive.take_without(&[&path("file")], &smaller).unwrap();
    assert_eq!(fs::read(&link).unwrap(), before);
    assert!(!judge("debugfs", &["-R", "ls /tree"], &smaller).contains("file"));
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
    let drive = drive.take_without(&[&path("d9")], &dir.path().join("smaller")).unwrap();
    assert!(judge("e2fsck", &["-fn"], &drive.path).contains("68661/"));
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
        &fs::File::open(&drive.path).unwrap(),
        &mut tail,
        offset,
    )
    .unwrap();
    assert_eq!(&tail, b"end\0");
    let drive = drive.take_without(&[&path("large")], &dir.path().join("smaller")).unwrap();
    judge("e2fsck", &["-fn"], &drive.path);
    assert!(fs::metadata(drive.path).unwrap().blocks() < 1000);
}

#[test]
fn a_content_of_the_wrong_size_leaves_no_image() {
    let dir = tempfile::tempdir().unwrap();
    let mut image = Image::default();
    image.add(&path("file"), ImageEntry::File { executable: false, size: 2, content: () });
    assert!(image.write(&dir.path().join("image"), |(), out| Ok(out.write_all(b"abc")?)).is_err());
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}
