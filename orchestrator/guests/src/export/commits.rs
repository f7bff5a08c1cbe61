//! Stores what a guest has added to its `.git`, as files that the daemon does not parse. If the guest
//! has secrets, an object is stored only once it has been inflated and searched.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};

use hotcell_api::Result;
use hotcell_protocol::TreePath;
use hotcell_protocol::export::{Entry, Inflated, read_record};
use hotcell_protocol::limits::{MAX_CHANGED_PATHS, MAX_MANIFEST_BYTES};
use hotcell_store::Digest;

use super::import::{Exported, import_withholding};
use super::importer::Importer;
use super::reader::guest_fault;
use crate::child::{Child, INFLATE_COMMAND};

/// Objects past this are not searched, and so are withheld.
const MAX_INFLATED_BYTES: usize = 4 << 30;

pub(super) fn import(importer: &Importer, git_dir: Digest, stream: impl Read) -> Result<Exported> {
    let Importer { tenant, masker, max_bytes, .. } = importer;
    let import = |cleared: &dyn Fn(&TreePath) -> bool, stream: &mut dyn Read| {
        import_withholding(&tenant.store, (git_dir, git_dir), *max_bytes, (masker, cleared), stream)
    };
    if masker.is_empty() {
        return import(&|_| true, &mut { stream });
    }
    // The file has no name, and only the daemon could read it.
    let mut spool = tempfile::tempfile_in(&importer.scratch)?;
    let room = tenant.room_for_layers().min(*max_bytes) + MAX_MANIFEST_BYTES as u64;
    io::copy(&mut stream.take(room), &mut spool).map_err(guest_fault)?;
    spool.rewind()?;
    let is_unchanged = matches!(read_record(&mut spool), Ok(Some((Entry::End, _))));
    let clean =
        if is_unchanged { HashSet::new() } else { find_clean(importer, spool.try_clone()?)? };
    spool.rewind()?;
    let cleared = |path: &TreePath| !holds_objects(path) || clean.contains(path);
    import(&cleared, &mut BufReader::new(spool))
}

fn holds_objects(path: &TreePath) -> bool {
    let is_of_a_pack = |ending: &str| path.name().ends_with(ending.as_bytes());
    path.as_bytes().starts_with(b"objects/")
        && !path.as_bytes().starts_with(b"objects/info/")
        && ![".bitmap", ".idx", ".keep", ".mtimes", ".rev"].into_iter().any(is_of_a_pack)
}

/// Returns the files that inflate whole, to no secret. Whatever stops the search leaves the rest out.
fn find_clean(importer: &Importer, export: File) -> Result<HashSet<TreePath>> {
    let (_child, records) = Child::spawn((INFLATE_COMMAND, &[]), &importer.scratch, export)?;
    let (mut records, mut clean, mut inflated) = (BufReader::new(records), HashSet::new(), 0);
    let (mut search, mut has_secret) = (importer.masker.stream(), false);
    while inflated < MAX_INFLATED_BYTES
        && clean.len() < MAX_CHANGED_PATHS
        && let Ok(Some((record, length))) = read_record(&mut records)
    {
        inflated += length;
        match record {
            Inflated::Bytes(bytes) => has_secret = has_secret || search.finds_in(&bytes),
            Inflated::End(path) => {
                clean.extend(path.filter(|_| !has_secret));
                (search, has_secret) = (importer.masker.stream(), false);
            }
        }
    }
    Ok(clean)
}
