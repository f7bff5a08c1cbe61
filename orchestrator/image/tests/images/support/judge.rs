//! Compares what `debugfs` reads from our image with what `umoci` unpacks.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use hotcell_image::Digest;
use rustix::fs::{lgetxattr, llistxattr, major, minor};

use super::layer::unpacked_tars;
use super::layout::Layout;
use super::run;

#[derive(Debug, PartialEq)]
pub struct Node {
    pub mode: u32,
    pub owner: (u32, u32),
    pub links: u64,
    pub mtime: (i64, i64),
    pub device: (u32, u32),
    pub content: Digest,
    pub xattrs: BTreeMap<String, Vec<u8>>,
    /// Tells which paths are one file.
    pub first_name: String,
}

pub type Nodes = BTreeMap<String, Node>;

/// Gives the tree, or `None` if both refuse the layers.
pub fn compare_with_umoci(tars: &[Vec<u8>]) -> Option<Nodes> {
    let layout = Layout::new(tars);
    let verdict = layout.sh("umask 022; umoci unpack --image oci:v1 bundle 2>&1 || echo REFUSED");
    let image = match (unpacked_tars(tars), verdict.contains("REFUSED")) {
        (Ok((image, _)), false) => image,
        (Err(_), true) => return None,
        (ours, _) => panic!("we say {ours:?}, and umoci {verdict:?}"),
    };
    let started = fs::metadata(layout.path("oci/oci-layout")).unwrap().mtime();
    let (mut ours, mut theirs) = (read_image(image.path()), Nodes::new());
    read_tree(&layout.path("bundle/rootfs"), String::new(), &mut theirs, &mut BTreeMap::new());
    ours.remove("/lost+found").unwrap();
    ours.get_mut("").unwrap().links -= 1;
    assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(theirs.keys()));
    for (path, mut node) in theirs {
        // A parent that umoci has to make, and the one above that, get the present time.
        if node.mode >> 12 == 4 && (started..started + 3600).contains(&node.mtime.0) {
            node.mtime = ours[&path].mtime;
        }
        assert_eq!(ours[&path], node, "{path}");
    }
    Some(ours)
}

fn read_tree(at: &Path, path: String, nodes: &mut Nodes, names: &mut BTreeMap<u64, String>) {
    let found = fs::symlink_metadata(at).unwrap();
    let content = match found.mode() >> 12 {
        0o10 => fs::read(at).unwrap(),
        0o12 => fs::read_link(at).unwrap().into_os_string().into_vec(),
        _ => Vec::new(),
    };
    let mut buffer = [0; 4096];
    let length = llistxattr(at, &mut buffer).unwrap();
    let list = String::from_utf8(buffer[..length].to_vec()).unwrap();
    let xattrs =
        list.split_terminator('\0').filter(|&name| name != "security.selinux").map(|name| {
            let length = lgetxattr(at, name, &mut buffer).unwrap();
            xattr(name, buffer[..length].to_vec())
        });
    // Not every filesystem counts a directory's links.
    let children = fs::read_dir(at).into_iter().flatten().filter(|_| found.is_dir());
    let mut children: Vec<_> = children.map(Result::unwrap).collect();
    children.sort_by_key(fs::DirEntry::file_name);
    let inner = children.iter().filter(|child| child.file_type().unwrap().is_dir()).count();
    let node = Node {
        mode: found.mode(),
        owner: (found.uid(), found.gid()),
        links: if found.is_dir() { 2 + inner as u64 } else { found.nlink() },
        mtime: (found.mtime(), found.mtime_nsec()),
        device: (major(found.rdev()), minor(found.rdev())),
        content: Digest::sha256(&content),
        xattrs: xattrs.collect(),
        first_name: names.entry(found.ino()).or_insert(path.clone()).clone(),
    };
    nodes.insert(path.clone(), node);
    for child in children {
        read_tree(&child.path(), format!("{path}/{}", child.file_name().display()), nodes, names);
    }
}

/// Also has `e2fsck` check the image.
pub fn read_image(image: &Path) -> Nodes {
    let report = run(Command::new("e2fsck").arg("-fn").arg(image));
    assert!(!report.contains("? no"), "{report}");
    let mut nodes = Nodes::new();
    read_inode(image, 2, String::new(), &mut nodes, &mut BTreeMap::new());
    nodes
}

fn read_inode(
    image: &Path,
    inode: u64,
    path: String,
    nodes: &mut Nodes,
    names: &mut BTreeMap<u64, String>,
) {
    let ask = |request: &str| run(Command::new("debugfs").args(["-R", request]).arg(image));
    let bytes = |request: &str| {
        let out = tempfile::NamedTempFile::new().unwrap();
        ask(&request.replace("OUT", out.path().to_str().unwrap()));
        fs::read(out).unwrap()
    };
    let stat = ask(&format!("stat <{inode}>"));
    let word = |label| Some(stat.split_once(label)?.1.split_whitespace().next().unwrap());
    let id = |label| word(label).unwrap().parse::<i64>().unwrap() as u32;
    let kinds = [("FIFO", 1), ("character", 2), ("directory", 4), ("block", 6), ("regular", 8)];
    let kind = BTreeMap::from(kinds).get(word("Type:").unwrap()).copied().unwrap_or(10);
    let content = match word("Fast link dest:") {
        Some(target) => target.trim_matches('"').into(),
        None if kind >= 8 => bytes(&format!("dump <{inode}> OUT")),
        None => Vec::new(),
    };
    let (seconds, extra) = word("mtime: 0x").unwrap().split_once(':').unwrap();
    let [seconds, extra] = [seconds, extra].map(|hex| i64::from_str_radix(hex, 16).unwrap());
    let (major, minor) = word("minor number:").unwrap_or("0:0").split_once(':').unwrap();
    let listed = stat.split_once("Extended attributes:\n").unwrap_or_default().1;
    let xattrs = listed.lines().map_while(|line| line.strip_prefix("  ")?.split_once(' '));
    let xattrs =
        xattrs.map(|(name, _)| xattr(name, bytes(&format!("ea_get -f OUT <{inode}> {name}"))));
    let node = Node {
        mode: (kind << 12) | u32::from_str_radix(word("Mode:").unwrap(), 8).unwrap(),
        owner: (id("User:"), id("Group:")),
        links: id("Links:").into(),
        mtime: (i64::from(seconds as i32) + ((extra & 3) << 32), extra >> 2),
        device: (major.parse().unwrap(), minor.parse().unwrap()),
        content: Digest::sha256(&content),
        xattrs: xattrs.collect(),
        first_name: names.entry(inode).or_insert(path.clone()).clone(),
    };
    nodes.insert(path.clone(), node);
    let listing = if kind == 4 { ask(&format!("ls -p <{inode}>")) } else { String::new() };
    for line in listing.lines().skip(2).filter(|line| !line.is_empty()) {
        let fields: Vec<_> = line.split('/').collect();
        read_inode(
            image,
            fields[1].parse().unwrap(),
            format!("{path}/{}", fields[5]),
            nodes,
            names,
        );
    }
}

/// Where an entry of an access control list has no id, the kernel gives -1 and `debugfs` 0.
fn xattr(name: &str, mut value: Vec<u8>) -> (String, Vec<u8>) {
    if name.starts_with("system.posix_acl") {
        let unnamed = value[4..].chunks_mut(8).filter(|entry| !matches!(entry[0], 2 | 8));
        unnamed.for_each(|entry| entry[4..].fill(0));
    }
    (name.to_owned(), value)
}
