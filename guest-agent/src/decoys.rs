//! Plants worthless files that look like a user's credentials.

use std::fs::{DirBuilder, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use hotcell_protocol::Decoys;

use crate::clock::CLOCK_TICK;
use crate::user::User;

/// Returns the files that it has made. A file that the template has stays as it is.
pub fn plant(Decoys { user, files }: &Decoys) -> Result<Vec<PathBuf>> {
    let (user, mut planted) = (User::find(user).map_err(|it| anyhow!(it))?, Vec::new());
    for (path, content) in files {
        let path = Path::new(&user.home).join(path);
        match create(&path, content, &user) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            created => planted.push(created.context("cannot plant a decoy").map(|()| path)?),
        }
    }
    // The ledger must not take these writes for a command's.
    std::thread::sleep(CLOCK_TICK);
    Ok(planted)
}

fn create(path: &Path, content: &str, user: &User) -> io::Result<()> {
    let missing = Vec::from_iter(path.ancestors().skip(1).take_while(|it| !it.exists()));
    for directory in missing.into_iter().rev() {
        DirBuilder::new().mode(0o700).create(directory)?;
        chown(directory, Some(user.uid), Some(user.gid))?;
    }
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(content.as_bytes())?;
    chown(path, Some(user.uid), Some(user.gid))
}
