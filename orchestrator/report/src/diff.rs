//! The list of changed files, and the start of each one's patch.

use bytesize::ByteSize;
use hotcell_api::Result;
use hotcell_store::patch::{self, Delta};
use hotcell_store::{Change, Digest, Kind, Store, list_changes, supervision};
use maud::{Markup, html};

use crate::count;
use crate::text::{sanitise, without_partial_token};

const MAX_FILES: usize = 10_000;
/// The files share this much, so that a large one hides no other.
const PATCH_BYTES: usize = 4 << 20;
const BYTES_OF_A_FILE: std::ops::RangeInclusive<usize> = 512..=64 << 10;

pub fn files(store: &Store, base: Digest, result: Option<Digest>) -> Result<Markup> {
    let Some(result) = result else { return Ok(html! { p.dim { "There is no diff." } }) };
    let (mut changes, mut total) = (Vec::new(), 0);
    list_changes(store, base, result, |change| {
        if change.before.iter().chain(&change.after).any(|item| !item.is_directory()) {
            total += 1;
            changes.extend((total <= MAX_FILES).then_some(change));
        }
        Ok(())
    })?;
    let limit = (PATCH_BYTES / changes.len().max(1))
        .clamp(*BYTES_OF_A_FILE.start(), *BYTES_OF_A_FILE.end());
    let (mut rows, mut patches) = (Vec::new(), Vec::new());
    for change in &changes {
        // This estimates the memory for a line diff, which holds both texts and its own tables.
        let sizes = change.before.iter().chain(&change.after).map(|item| item.size);
        supervision::before_step(2 * sizes.filter(|it| *it <= patch::MAX_TEXT_BYTES).sum::<u64>())?;
        let delta = patch::stat(store, std::slice::from_ref(change))?.pop().map(|stat| stat.delta);
        let path = sanitise(&change.path.to_string());
        rows.push(html! { tr { td.text { (path) } td { (describe(change)) } td.number { (size(delta)) } } });
        if matches!(delta, Some(Delta::Lines { added, removed }) if added + removed > 0) {
            patches.push(html! { h3 { code { (path) } } (hunks(store, change, limit)?) });
        }
    }
    Ok(html! {
        @if total == 0 { p.dim { "Nothing has changed." } } @else {
            table { thead { tr { th { (count(total, "file")) } th { "Change" } th.number { "Size" } } } @for row in rows { (row) } }
            @if total > MAX_FILES { p.bad { "and " (total - MAX_FILES) " more, which " code { "hotcell diff --stat" } " lists" } }
            @for patch in patches { (patch) }
        }
    })
}

fn describe(change: &Change) -> String {
    let [before, after] = [change.before, change.after]
        .map(|side| side.map(|item| item.kind).filter(|it| *it != Kind::Directory));
    let kind = |kind| match kind {
        Kind::Executable => "executable",
        Kind::Symlink => "symlink",
        _ => "file",
    };
    match (before, after) {
        (_, None) => "deleted".into(),
        (None, Some(after)) => format!("new {}", kind(after)),
        (Some(before), Some(after)) if before != after => {
            format!("{} to {}", kind(before), kind(after))
        }
        _ => "modified".into(),
    }
}

fn size(delta: Option<Delta>) -> String {
    match delta {
        Some(Delta::Lines { added, removed }) => format!("+{added} −{removed}"),
        Some(Delta::Binary { size_before, size_after }) => {
            format!("binary, {} to {}", ByteSize(size_before), ByteSize(size_after))
        }
        None => String::new(),
    }
}

fn hunks(store: &Store, change: &Change, limit: usize) -> Result<Markup> {
    // Git's header quotes the path up to four times, at four bytes for one.
    let mut bytes = vec![0; limit + 400 + 16 * change.path.as_bytes().len()];
    let mut room = bytes.as_mut_slice();
    let written = patch::write(store, std::slice::from_ref(change), &mut room);
    // A full buffer stops the writer with an error, which is expected.
    let unused = room.len();
    let is_cut = written.is_err() && unused == 0;
    written.or_else(|error| if is_cut { Ok(()) } else { Err(error) })?;
    let text = String::from_utf8_lossy(&bytes[..bytes.len() - unused]);
    let text = text.find("\n@@").map_or("", |at| &text[at + 1..]);
    let text = sanitise(if is_cut { without_partial_token(text) } else { text });
    let class = |line: &str| match line.bytes().next() {
        Some(b'+') => "added",
        Some(b'-') => "removed",
        Some(b'@') => "dim",
        _ => "",
    };
    let lines = Vec::from_iter(text.split_inclusive('\n'));
    Ok(html! {
        pre.patch { @for run in lines.chunk_by(|one, other| class(one) == class(other)) { span class=(class(run[0])) { (run.concat()) } } }
        @if is_cut { p.bad { "This is only the start. " code { "hotcell diff" } " has the rest." } }
    })
}
