//! The daemon's helper processes that use the client's parsers. Each reads its stdin once it is
//! confined.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::AsFd;

use anyhow::Result;
use hotcell_guests::Child;

/// Writes a pack on stdout, and then the tree's digest and the notices on stderr.
pub fn read_archive(max_bytes: u64) -> Result<()> {
    let (archive, pack) = streams()?;
    let spool = tempfile::tempfile_in(".")?;
    Child::confine(max_bytes)?;
    let capture = hotcell_source::read_archive(archive, "the upload".as_ref(), spool)?;
    capture.plan_upload(|all| anyhow::Ok(all.to_vec()))?.write_pack(pack)?;
    Ok(write!(io::stderr(), "{}", serde_json::json!([capture.tree(), capture.notices()]))?)
}

pub fn inflate_objects() -> Result<()> {
    let (export, records) = streams()?;
    Child::confine(0)?;
    Ok(hotcell_source::inflate_objects(BufReader::new(export), BufWriter::new(records))?)
}

/// Stdin and stdout as files, since the standard handles are made for lines of text.
fn streams() -> io::Result<(File, File)> {
    Ok((
        io::stdin().as_fd().try_clone_to_owned()?.into(),
        io::stdout().as_fd().try_clone_to_owned()?.into(),
    ))
}
