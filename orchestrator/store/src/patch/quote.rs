//! Names as git writes them with `core.quotePath` on.

use hotcell_protocol::TreePath;

/// Returns the full path as printable ASCII, in quotes if anything had to be escaped.
pub(super) fn quote(prefix: &str, directory: Option<&TreePath>, path: &TreePath) -> String {
    let mut text = String::from(prefix);
    let above = directory.into_iter().flat_map(|directory| directory.as_bytes().iter().chain(b"/"));
    for &byte in above.chain(path.as_bytes()) {
        match byte {
            b'"' | b'\\' => text.extend(['\\', char::from(byte)]),
            0x07..=0x0d => text.extend(['\\', char::from(b"abtnvfr"[usize::from(byte - 0x07)])]),
            b' '..=b'~' => text.push(char::from(byte)),
            _ => text.push_str(&format!("\\{byte:03o}")),
        }
    }
    if text.contains('\\') { format!("\"{text}\"") } else { text }
}
