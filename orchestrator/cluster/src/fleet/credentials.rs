//! The files that let a host into NATS. They may be root's alone, and the client library opens them
//! at each connection. So it gets copies, which follow the files.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use hotcell_runtime::{blocking, warden};

const REFRESH_INTERVAL: Duration = Duration::from_secs(10);

/// Returns the path of the copy of `file`, which is called `name` in the directory `scratch`.
pub fn follow(file: PathBuf, scratch: &Path, name: &str) -> Result<PathBuf> {
    let (scratch, copy) = (scratch.to_owned(), scratch.join(name));
    let (target, shown) = (copy.clone(), file.display().to_string());
    let refresh = move || {
        let mut partial = tempfile::NamedTempFile::new_in(&scratch)?;
        partial.write_all(&warden::read_file(&file)?)?;
        anyhow::Ok(partial.persist(&target).map(drop)?)
    };
    refresh().with_context(|| format!("fleet.{name}: cannot use {shown}"))?;
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(REFRESH_INTERVAL).await;
            // In the middle of a renewal, the last copy stays.
            let _ = blocking(refresh.clone()).await;
        }
    });
    Ok(copy)
}
