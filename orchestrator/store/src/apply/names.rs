//! Recognises names that some file system treats as `.git` or as the staging directory.

/// The staging directory in the target's root. No change may use a name with this prefix.
pub(super) const STAGING: &str = ".hotcell-apply";

/// A temporary name for an exchange, on file systems that cannot swap two names atomically.
pub(super) const EXCHANGE_TEMP: &str = ".hotcell-apply-aside";

pub(super) fn is_reserved(name: &[u8]) -> bool {
    let folded = fold(name);
    folded.starts_with(STAGING) || is_git(&folded)
}

pub(super) fn folds_to_git(name: &[u8]) -> bool {
    is_git(&fold(name))
}

/// Windows file systems split at backslashes, read `:` as the start of a stream's name, drop
/// trailing dots and spaces, and give `.git` a short name such as `git~1`.
fn is_git(folded: &str) -> bool {
    folded.split('\\').any(|part| {
        let stem = part.split(':').next().unwrap_or(part).trim_end_matches(['.', ' ']);
        let number = stem.strip_prefix("git~");
        stem == ".git" || number.is_some_and(|number| number.parse::<u32>().is_ok())
    })
}

fn fold(name: &[u8]) -> String {
    if name.is_ascii() {
        return String::from_utf8_lossy(name).to_ascii_lowercase();
    }
    String::from_utf8_lossy(name)
        .chars()
        .filter(|&character| !is_ignorable(character))
        .map(|character| if matches!(character, 'ı' | 'İ') { 'i' } else { character })
        .flat_map(char::to_lowercase)
        .collect()
}

/// Unicode's default-ignorable characters, which HFS+ and case-folding ext4 skip some or all of.
fn is_ignorable(character: char) -> bool {
    matches!(
        u32::from(character),
        0xad | 0x34f
            | 0x61c
            | 0x115f..=0x1160
            | 0x17b4..=0x17b5
            | 0x180b..=0x180f
            | 0x200b..=0x200f
            | 0x202a..=0x202e
            | 0x2060..=0x206f
            | 0x3164
            | 0xfe00..=0xfe0f
            | 0xfeff
            | 0xffa0
            | 0xfff0..=0xfff8
            | 0x1bca0..=0x1bca3
            | 0x1d173..=0x1d17a
            | 0xe0000..=0xe0fff
    )
}
