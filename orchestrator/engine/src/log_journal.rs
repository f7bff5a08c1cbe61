//! Makes the output and the ledger of a finished task durable. Small files go into the database with
//! the result, and are synced later, many at a time. After a loss of power the database restores
//! them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;
use hotcell_api::Result;
use hotcell_guests::{HostResources, Log, sync_files};
use hotcell_home::Home;
use hotcell_records::{Durability, Records, UnsyncedFile};
use hotcell_sync::blocking;
use hotcell_tenant::TenantPaths;

/// A larger file is synced at once.
const MAX_FILE_BYTES: u64 = 128 << 10;
const SYNC_INTERVAL: Duration = Duration::from_secs(30);
/// Up to this many files are synced one by one, because `syncfs` also writes out guests' drives.
const FEW_FILES: usize = 32;
/// How many rows are read or deleted while the database is locked once.
const PAGE: u32 = 64;

/// Syncs a task's large files, and returns the names and contents of the others for the journal. It
/// blocks.
pub fn sync_or_read(paths: &TenantPaths, task: &str) -> Result<Vec<(String, Vec<u8>)>> {
    let (mut small, mut large) = (Vec::new(), Vec::new());
    for path in Log::all_paths(&paths.logs_of(task)).into_iter().chain([paths.ledger_of(task)]) {
        match path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Ok(file) if file.len() <= MAX_FILE_BYTES => {
                let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
                small.push((name, fs::read(path)?));
            }
            _ => large.push(path),
        }
    }
    if !large.is_empty() {
        large.push(paths.logs());
    }
    sync_files(&large).map(|()| small)
}

pub struct LogJournal {
    home: Home,
    records: Records,
    /// `syncfs` reports the failed writes since its descriptor was opened, so this one stays open.
    filesystem: File,
    /// Whether the files may differ from the journal: at the start, and after a failed sync.
    must_rewrite: AtomicBool,
}

impl LogJournal {
    /// Restores the files that a loss of power has damaged. It blocks.
    pub fn open(host: &HostResources) -> anyhow::Result<Arc<Self>> {
        let filesystem = File::open(host.home.data())?;
        let (home, records) = (host.home.clone(), host.records.clone());
        let journal = Self { home, records, filesystem, must_rewrite: true.into() };
        // The rows stay until their files are synced, so a full disk need not stop the daemon.
        if let Err(error) = journal.sync() {
            tracing::error!(%error, "cannot restore the logs of the last tasks");
        }
        Ok(journal.into())
    }

    pub async fn sync_regularly(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SYNC_INTERVAL).await;
            let journal = self.clone();
            if let Err(error) = blocking(move || journal.sync()).await {
                tracing::error!(%error, "cannot sync the logs of the last tasks");
            }
        }
    }

    fn sync(&self) -> Result<()> {
        let files = self.list()?;
        if self.must_rewrite.swap(true, Ordering::Relaxed) {
            self.rewrite(&files)?;
        }
        if files.len() > FEW_FILES {
            rustix::fs::syncfs(&self.filesystem).map_err(std::io::Error::from)?;
        } else {
            let with_directory =
                |file| [self.path_of(file), self.path_of(file).with_file_name(".")];
            let paths = BTreeSet::from_iter(files.iter().flat_map(with_directory));
            sync_files(&Vec::from_iter(paths))?;
        }
        self.must_rewrite.store(false, Ordering::Relaxed);
        files.chunks(PAGE as usize).filter_map(<[_]>::last).try_for_each(|last| {
            self.records.write_now(Durability::DaemonCrash, |tables| tables.mark_synced(last))
        })
    }

    fn list(&self) -> Result<Vec<UnsyncedFile>> {
        let mut files = Vec::<UnsyncedFile>::new();
        loop {
            let after = files.last().map_or(0, |file| file.sequence);
            let page = self.records.read_now(|tables| tables.unsynced_files(after, PAGE))?;
            let is_last = page.len() < PAGE as usize;
            files.extend(page);
            if is_last {
                return Ok(files);
            }
        }
    }

    /// Writes each file again, in place, so that a reader never finds a sound one cut short.
    fn rewrite(&self, files: &[UnsyncedFile]) -> Result<()> {
        files.iter().try_for_each(|file| {
            self.records.peek(|tables| {
                let Some(content) = tables.journalled_content(file)? else { return Ok(()) };
                let path = self.path_of(file);
                let write = || {
                    fs::create_dir_all(TenantPaths::of(&self.home, &file.tenant).logs())?;
                    let mut target =
                        File::options().write(true).create(true).truncate(false).open(&path)?;
                    target.write_all(&content)
                };
                Ok(write().with_context(|| format!("cannot write {}", path.display()))?)
            })
        })
    }

    fn path_of(&self, file: &UnsyncedFile) -> PathBuf {
        TenantPaths::of(&self.home, &file.tenant).logs().join(&file.name)
    }
}
