use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use hotcell_protocol::Reply;
use hotcell_protocol::files::FileInfo;

/// Long symlink targets could otherwise overfill a frame.
const MAX_TARGET_BYTES: usize = 1 << 20;

pub fn one(path: &Path) -> io::Result<Reply> {
    Ok(Reply::Files { entries: vec![describe(path)?], has_more: false })
}

pub fn directory(path: &Path, after: &[u8], limit: u32) -> io::Result<Reply> {
    let names = fs::read_dir(path)?.map(|entry| entry.map(|entry| entry.file_name().into_vec()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| name.as_slice() > after);
    names.sort_unstable();
    let (mut entries, mut target_bytes, mut names) = (Vec::new(), 0, names.into_iter());
    while entries.len() < limit as usize && target_bytes < MAX_TARGET_BYTES {
        let Some(name) = names.next() else { break };
        match describe(&path.join(OsStr::from_bytes(&name))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            described => {
                let entry = described?;
                target_bytes += entry.symlink_target.as_ref().map_or(0, Vec::len);
                entries.push(entry);
            }
        }
    }
    Ok(Reply::Files { entries, has_more: names.next().is_some() })
}

fn describe(path: &Path) -> io::Result<FileInfo> {
    let file = fs::symlink_metadata(path)?;
    let target = file.is_symlink().then(|| fs::read_link(path).unwrap_or_default());
    Ok(FileInfo {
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
