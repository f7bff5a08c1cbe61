//! The limits on a tree, whether it is an input or a result. `docs/limits.md` lists them for users.

/// Bytes in one name, as in Linux.
pub const MAX_NAME_BYTES: usize = 255;
/// Bytes in one path or symlink target: the longest that a system call takes.
pub const MAX_PATH_BYTES: usize = 4095;
/// Names in one path.
pub const MAX_DEPTH: usize = 256;
/// Bytes in one file.
pub const MAX_FILE_BYTES: u64 = 32 << 30;
/// Bytes in all the files of one tree.
pub const MAX_TREE_BYTES: u64 = 256 << 30;
/// Files, symlinks and directories in one tree.
pub const MAX_TREE_ENTRIES: u64 = 4_000_000;
/// Entries directly inside one directory.
pub const MAX_DIRECTORY_ENTRIES: usize = 500_000;
/// Bytes in all the paths of one list of changes, such as a checkout.
pub const MAX_LISTED_PATH_BYTES: usize = 256 << 20;
/// Paths that one task may write, move or delete, ignored ones apart.
pub const MAX_CHANGED_PATHS: usize = 1_000_000;
/// Bytes in those paths and their symlink targets together.
pub const MAX_MANIFEST_BYTES: usize = 128 << 20;
/// Artifacts that are sent as they are closed, and as many again at the task's end.
pub const MAX_ARTIFACTS: usize = 10_000;
