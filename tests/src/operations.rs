//! Seeded sequences of file operations. They use very few names, so that they often collide.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

const NAMES: [&[u8]; 4] = [b"a", b"b", b".wh.c", b"d \n\xff"];

#[derive(Debug, Clone, Copy)]
pub enum Verb {
    Write,
    Append,
    MakeDirectory,
    Remove,
    Rename,
    Link,
    Symlink,
    Chmod,
}

#[derive(Debug, Clone)]
pub struct Operation {
    verb: Verb,
    path: Vec<u8>,
    /// The second path of a rename or a link, or the content of a write.
    other: Vec<u8>,
    flag: bool,
}

/// Returns operations that build a starting tree, full enough that most edits find their path.
pub fn base(seed: u64) -> Vec<Operation> {
    use Verb::*;
    generate(
        seed ^ 0xba5e,
        120,
        &[MakeDirectory, MakeDirectory, MakeDirectory, Write, Write, Chmod, Symlink],
    )
}

pub fn edits(seed: u64) -> Vec<Operation> {
    use Verb::*;
    let verbs = [
        Write,
        Append,
        MakeDirectory,
        MakeDirectory,
        Remove,
        Remove,
        Rename,
        Rename,
        Rename,
        Rename,
        Link,
        Symlink,
        Chmod,
    ];
    generate(seed, 10 + seed as usize % 60, &verbs)
}

fn generate(seed: u64, count: usize, verbs: &[Verb]) -> Vec<Operation> {
    let mut random = fastrand::Rng::with_seed(seed);
    let path = |random: &mut fastrand::Rng| {
        let names: Vec<_> =
            (0..random.usize(1..=3)).map(|_| NAMES[random.usize(..NAMES.len())]).collect();
        names.join(&b'/')
    };
    let operation = |_| Operation {
        verb: verbs[random.usize(..verbs.len())],
        path: path(&mut random),
        other: path(&mut random),
        flag: random.bool(),
    };
    (0..count).map(operation).collect()
}

/// Applies the operations under `root`. Those that fail are skipped, as in [`as_perl`].
pub fn perform(root: &Path, operations: &[Operation]) {
    for operation in operations {
        let _ = perform_one(root, operation);
    }
}

fn perform_one(root: &Path, Operation { verb, path, other, flag }: &Operation) -> io::Result<()> {
    let at = |path: &[u8]| root.join(OsStr::from_bytes(path));
    let path = at(path);
    match verb {
        Verb::Write => fs::write(path, if *flag { other.as_slice() } else { b"" }),
        Verb::Append => fs::File::options().append(true).create(true).open(path)?.write_all(other),
        Verb::MakeDirectory => fs::create_dir(path),
        Verb::Remove if path.symlink_metadata()?.is_dir() => {
            fs::remove_dir_all(path.canonicalize()?)
        }
        Verb::Remove => fs::remove_file(path),
        Verb::Rename => fs::rename(path, at(other)),
        Verb::Link => fs::hard_link(path, at(other)),
        Verb::Symlink => symlink(OsStr::from_bytes(other), path),
        Verb::Chmod if path.is_file() => {
            fs::set_permissions(path, Permissions::from_mode(if *flag { 0o4755 } else { 0o644 }))
        }
        Verb::Chmod => Ok(()),
    }
}

/// Returns the operations as a Perl script for a guest. Perl makes the plain system calls, whereas
/// `mv` would hide a failed rename.
pub fn as_perl(operations: &[Operation]) -> String {
    let literal = |bytes: &[u8]| {
        format!("\"{}\"", bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect::<String>())
    };
    let mut script = String::from(
        "sub remove { my $p = shift; lstat $p; -d _ or return unlink $p; opendir my $d, $p; \
         remove(\"$p/$_\") for grep !/\\A\\.\\.?\\z/, readdir $d; rmdir $p }\n",
    );
    for Operation { verb, path, other, flag } in operations {
        let (path, other) = (literal(path), literal(other));
        script += &match verb {
            Verb::Write => {
                format!("open F, '>', {path} and print F {other} x {}; close F;", u8::from(*flag))
            }
            Verb::Append => format!("open F, '>>', {path} and print F {other}; close F;"),
            Verb::MakeDirectory => format!("mkdir {path};"),
            Verb::Remove => format!("remove({path});"),
            Verb::Rename => format!("rename {path}, {other};"),
            Verb::Link => format!("link {path}, {other};"),
            Verb::Symlink => format!("symlink {other}, {path};"),
            Verb::Chmod => {
                format!("-f {path} and chmod {}, {path};", if *flag { "04755" } else { "0644" })
            }
        };
    }
    script
}
