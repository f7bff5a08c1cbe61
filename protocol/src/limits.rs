//! The limits on a tree, whether it is an input or a result. `docs/limits.md` lists them for users.

/// The most bytes in one name, as in Linux.
pub const MAX_NAME_BYTES: usize = 255;
/// The most bytes in one path or symlink target, which is the most that a system call accepts.
pub const MAX_PATH_BYTES: usize = 4095;
/// The most names in one path.
pub const MAX_DEPTH: usize = 256;
/// The most bytes in one file.
pub const MAX_FILE_BYTES: u64 = 32 << 30;
/// The most bytes in all the files of one tree.
pub const MAX_TREE_BYTES: u64 = 256 << 30;
/// The most files, symlinks and directories in one tree.
pub const MAX_TREE_ENTRIES: u64 = 4_000_000;
/// The most entries directly inside one directory.
pub const MAX_DIRECTORY_ENTRIES: usize = 500_000;
/// The most bytes in all the paths of one list of changes, such as a checkout.
pub const MAX_LISTED_PATH_BYTES: usize = 256 << 20;
/// The most paths that one task may write, move or delete, not counting ignored ones.
pub const MAX_CHANGED_PATHS: usize = 1_000_000;
/// The most bytes in a task's changed paths and their symlink targets together.
pub const MAX_MANIFEST_BYTES: usize = 128 << 20;
/// The most artifacts that are sent as they are closed. As many again may follow at the task's end.
pub const MAX_ARTIFACTS: usize = 10_000;
