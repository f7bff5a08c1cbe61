use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use hotcell_protocol::Reply;
use hotcell_protocol::files::{FileInfo, metadata_bytes};

use crate::user::Names;

/// Limits the symlink targets and metadata in one reply, which could otherwise overfill a frame.
const MAX_EXTRA_BYTES: usize = 1 << 20;

pub fn one(path: &Path) -> io::Result<Reply> {
    Ok(Reply::Files { entries: vec![describe(path, &Names::read())?], has_more: false })
}

pub fn directory(path: &Path, after: &[u8], limit: u32) -> io::Result<Reply> {
    let names = fs::read_dir(path)?.map(|entry| entry.map(|entry| entry.file_name().into_vec()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| name.as_slice() > after);
    names.sort_unstable();
    let (mut entries, mut extra_bytes, mut names) = (Vec::new(), 0, names.into_iter());
    let owners = Names::read();
    while entries.len() < limit as usize && extra_bytes < MAX_EXTRA_BYTES {
        let Some(name) = names.next() else { break };
        match describe(&path.join(OsStr::from_bytes(&name)), &owners) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            described => {
                let entry = described?;
                extra_bytes += entry.symlink_target.as_ref().map_or(0, Vec::len)
                    + metadata_bytes(&entry.metadata);
                entries.push(entry);
            }
        }
    }
    Ok(Reply::Files { entries, has_more: names.next().is_some() })
}

fn describe(path: &Path, owners: &Names) -> io::Result<FileInfo> {
    let file = fs::symlink_metadata(path)?;
    let target = file.is_symlink().then(|| fs::read_link(path).unwrap_or_default());
    let (owner, group) = owners.of(file.uid(), file.gid());
    Ok(FileInfo {
        owner,
        group,
        target_mode: target.as_ref().and_then(|_| Some(fs::metadata(path).ok()?.mode())),
        metadata: super::metadata::read(path),
        name: path.file_name().unwrap_or_default().as_bytes().to_vec(),
        mode: file.mode(),
        size: file.len(),
        uid: file.uid(),
        gid: file.gid(),
        modified_unix_ms: file
            .mtime()
            .saturating_mul(1000)
            .saturating_add(file.mtime_nsec() / 1_000_000),
        symlink_target: target.map(|target| target.into_os_string().into_vec()),
    })
}
