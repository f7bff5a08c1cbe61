//! What `ADD` does beyond `COPY`: URLs, and the unpacking of tar archives.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use anyhow::{Result, ensure};
use hotcell_copy::TOP;
use hotcell_image::{Hasher, Limits};
use hotcell_tar::{Attributes, EMPTY_ARCHIVE_BYTES, NewEntry, Reader, Writer};

use crate::shown;

const MAX_HEADER_BYTES: u64 = 1 << 20;

pub fn is_remote(source: &str) -> bool {
    ["http://", "https://", "git@", "git://", "ssh://"]
        .iter()
        .any(|start| source.starts_with(start))
}

/// The name that a download gets in a directory.
pub fn file_name(url: &str) -> Result<&str> {
    let path = url.split(['?', '#']).next().unwrap_or_default();
    ensure!(
        url.starts_with("http") && !path.ends_with(".git"),
        "ADD of a git repository is not supported; use RUN git clone"
    );
    let name = path.splitn(4, '/').nth(3).and_then(|path| path.rsplit('/').next());
    Ok(name.filter(|name| !matches!(*name, "" | "." | "..")).unwrap_or("__unnamed__"))
}

pub fn verify(mut file: &File, expected: &str) -> Result<()> {
    file.rewind()?;
    let found = Hasher::sha256().digest_of_reader(file)?;
    ensure!(
        found.to_string() == expected,
        "the download is {found}, but --checksum is {}",
        shown(expected)
    );
    Ok(())
}

/// If `file` is a tar archive, returns it decompressed, and marked as a directory's contents. As in
/// Docker, its content decides that and its name does not.
pub fn unpack(file: &File) -> Result<Option<File>> {
    let first = decompress(file).map(|it| Reader::new(it, MAX_HEADER_BYTES).next_entry());
    if !matches!(first, Ok(Ok(Some(_)))) {
        return Ok(None);
    }
    let mut archive = tempfile::tempfile()?;
    let mut writer = Writer::new(&archive);
    writer.append(TOP, NewEntry::Directory, &Attributes::with_mode(0o755))?;
    writer.finish()?;
    archive.seek(SeekFrom::End(-EMPTY_ARCHIVE_BYTES.cast_signed()))?;
    let limit = Limits::default().bytes;
    let length = io::copy(&mut decompress(file)?.take(limit), &mut archive)?;
    ensure!(length < limit, "it passes the limit of {} GiB", limit >> 30);
    Ok(Some(archive))
}

fn decompress(mut file: &File) -> io::Result<Box<dyn Read + '_>> {
    file.rewind()?;
    hotcell_image::decompress(file)
}
