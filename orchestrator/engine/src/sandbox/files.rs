//! The files of a running sandbox. Content passes through in pieces, and none of it is stored here.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use base64::Engine as _;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as CURSOR;
use hotcell_api::{
    Code, Error, FileChange, FileEntry, FileKind, FilePage, JsonPath, MAX_INPUT_BYTES, Result,
    Scope, text_and_base64, timestamp,
};
use hotcell_guests::{ask, guest_fault, unexpected, with_timeout};
use hotcell_protocol::export::take_record;
use hotcell_protocol::files::{
    FileEvent, FileFault, FileInfo, FileOperation, FileRequest, MAX_METADATA_BYTES, Metadata,
    metadata_bytes,
};
use hotcell_protocol::host::{Call, Link};
use hotcell_protocol::limits::{MAX_NAME_BYTES, MAX_PATH_BYTES};
use hotcell_protocol::{Channel, Reply, Request, escape_start};
use hotcell_records::Paging;
use hotcell_runtime::escape_for_message;
use hotcell_tenant::Caller;

use super::Sandboxes;
use super::live::{LiveSandbox, UseGuard};

/// The end of the year 9999, past which a time has no RFC 3339 form.
const LAST_UNIX_MS: i64 = 253_402_300_799_999;

/// One path of a sandbox, as one user sees it.
#[derive(Clone)]
pub struct Files {
    _in_use: Arc<UseGuard>,
    link: Link,
    user: String,
    is_privileged: bool,
    path: Vec<u8>,
}

pub struct FileReader {
    files: Files,
    call: Call,
    first: Option<Vec<u8>>,
}

/// Writes a file in a guest. Dropping it before `finish` leaves the path unchanged.
pub struct FileWriter {
    files: Files,
    call: Call,
}

pub struct Watcher {
    files: Files,
    call: Call,
    buffer: VecDeque<u8>,
}

impl Sandboxes {
    pub async fn files(
        &self,
        caller: &Caller,
        sandbox: &str,
        user: Option<String>,
        path: Vec<u8>,
    ) -> Result<Files> {
        let live = self.live_sandbox(&caller.tenant, sandbox).await?;
        // Files are not masked, and whoever may run commands could read the secrets anyway.
        if caller.scope < Scope::Run && live.plan.containment.policy.gives_secrets() {
            return Err(Code::Forbidden.because(
                "the sandbox holds secrets, so its files need a key that may run commands",
            ));
        }
        let user = user.or(live.plan.settings.user.clone()).unwrap_or_else(|| "user".into());
        check_path("user", user.as_bytes())?;
        check_path("path", &path)?;
        live.admit_user(Some(&user)).await?;
        let _in_use = live.wake().await?.into();
        Ok(Files { _in_use, link: live.link(), user, is_privileged: false, path })
    }
}

fn check_path(field: &str, path: &[u8]) -> Result<()> {
    if (1..=MAX_PATH_BYTES).contains(&path.len()) && !path.contains(&0) {
        return Ok(());
    }
    Err(Code::InvalidRequest
        .because(format!("{field} must have from 1 to {MAX_PATH_BYTES} bytes, and no NUL")))
}

impl Files {
    /// The workspace, for a caller that has woken the sandbox already.
    pub(super) fn of_workspace(live: &LiveSandbox, in_use: Arc<UseGuard>) -> Self {
        let user = live.plan.settings.user.clone().unwrap_or_else(|| "user".into());
        Self { _in_use: in_use, link: live.link(), user, is_privileged: true, path: b".".into() }
    }

    /// Another path, for the same user.
    pub fn at(&self, path: Vec<u8>) -> Result<Self> {
        check_path("path", &path).map(|()| Self { path, ..self.clone() })
    }

    /// Bypasses file permissions in a microVM. The user still owns the files that are created.
    pub fn privileged(self) -> Self {
        Self { is_privileged: true, ..self }
    }

    /// Returns the user's home directory, or `None` if the guest has no such user.
    pub async fn home(&self) -> Result<Option<String>> {
        match ask(&self.link, Request::Home(self.user.clone())).await? {
            Reply::Home(home) => check_path("the home", home.as_bytes()).map(|()| Some(home)),
            Reply::Refused(_) => Ok(None),
            other => Err(unexpected(other)),
        }
    }

    pub async fn stat(&self) -> Result<FileEntry> {
        self.entry_of(self.ask(FileOperation::Stat).await?)
    }

    pub async fn list(&self, cursor: Option<&str>, limit: Option<u32>) -> Result<FilePage> {
        let after = CURSOR
            .decode(cursor.unwrap_or_default())
            .ok()
            .filter(|name| name.len() <= MAX_NAME_BYTES);
        let (mut last, limit) = (after.ok_or_else(Paging::bad_cursor)?, Paging::limit(limit)?);
        let (entries, has_more) =
            match self.ask(FileOperation::List { after: last.clone(), limit }).await? {
                Reply::Files { entries, has_more } if entries.len() <= limit as usize => {
                    (entries, has_more)
                }
                other => return Err(self.failure(other)),
            };
        for entry in &entries {
            // Names must ascend, so that a guest cannot make a client page forever.
            if entry.name <= last {
                return Err(Error::violation("a listing is out of order"));
            }
            last.clone_from(&entry.name);
        }
        let next_cursor = (has_more && !entries.is_empty()).then(|| CURSOR.encode(last));
        Ok(FilePage {
            entries: entries.into_iter().map(describe).collect::<Result<_>>()?,
            next_cursor,
        })
    }

    pub async fn make_directory(&self) -> Result<FileEntry> {
        self.entry_of(self.ask(FileOperation::MakeDirectory).await?)
    }

    pub async fn symlink(&self, target: Vec<u8>) -> Result<FileEntry> {
        check_path("target", &target)?;
        self.entry_of(self.ask(FileOperation::Symlink { target }).await?)
    }

    pub async fn rename(&self, to: Vec<u8>) -> Result<FileEntry> {
        check_path("to", &to)?;
        self.entry_of(self.ask(FileOperation::Move { to }).await?)
    }

    pub async fn remove(&self, recursive: bool) -> Result<()> {
        self.done(self.ask(FileOperation::Remove { recursive }).await?)
    }

    /// Starts to read the file. It fails at once if the file cannot be opened.
    pub async fn read(self) -> Result<FileReader> {
        let mut reader =
            FileReader { call: self.start(FileOperation::Read).await?, files: self, first: None };
        reader.first = reader.next().await?;
        Ok(reader)
    }

    pub async fn write(self, mode: Option<u32>) -> Result<FileWriter> {
        Ok(FileWriter { call: self.start(FileOperation::Write { mode }).await?, files: self })
    }

    /// Overwrites the file in place, following symlinks, once all its content has arrived.
    pub async fn overwrite(self, metadata: Metadata) -> Result<FileWriter> {
        if metadata_bytes(&metadata) > MAX_METADATA_BYTES {
            return Err(Code::LimitExceeded.because(format!(
                "a file's metadata can take {MAX_METADATA_BYTES} bytes, with 32 for each entry"
            )));
        }
        let call = self.start(FileOperation::Overwrite { metadata }).await?;
        Ok(FileWriter { call, files: self })
    }

    /// Starts to watch the directory, and returns once the watch is active.
    pub async fn watch(self, recursive: bool) -> Result<Watcher> {
        let call = self.start(FileOperation::Watch { recursive }).await?;
        match with_timeout(call.read(Channel::Main)).await? {
            Some(first) => Ok(Watcher { files: self, call, buffer: first.into() }),
            None => Err(self.failure(with_timeout(call.reply()).await?)),
        }
    }

    fn request(&self, operation: FileOperation) -> Request {
        let Self { user, is_privileged, path, .. } = self.clone();
        Request::File(FileRequest { user, is_privileged, path, operation })
    }

    async fn ask(&self, operation: FileOperation) -> Result<Reply> {
        ask(&self.link, self.request(operation)).await
    }

    async fn start(&self, operation: FileOperation) -> Result<Call> {
        with_timeout(async { Ok(self.link.call_with_backpressure(self.request(operation)).await) })
            .await
    }

    fn done(&self, reply: Reply) -> Result<()> {
        if reply == Reply::Done { Ok(()) } else { Err(self.failure(reply)) }
    }

    fn entry_of(&self, reply: Reply) -> Result<FileEntry> {
        match reply {
            Reply::Files { mut entries, .. } if entries.len() == 1 => describe(entries.remove(0)),
            other => Err(self.failure(other)),
        }
    }

    fn failure(&self, reply: Reply) -> Error {
        let Reply::FileFailed(fault, cause) = reply else { return unexpected(reply) };
        let (code, advice) = match fault {
            FileFault::NotFound if self.path.starts_with(b"/") => (Code::FileNotFound, ""),
            FileFault::NotFound => {
                (Code::FileNotFound, "; a relative path starts in the workspace")
            }
            FileFault::Denied => (Code::FileDenied, "; choose another path or user"),
            FileFault::Conflict => (Code::Conflict, ""),
            FileFault::NoRoom => {
                (Code::LimitExceeded, "; delete files, or make a sandbox with a larger disk")
            }
        };
        let message = format!(
            "\"{}\": {}{advice}",
            escape_start(&self.path, 300),
            escape_for_message(&cause)
        );
        Error { is_guest_disk_full: fault == FileFault::NoRoom, ..code.because(message) }
    }
}

fn describe(file: FileInfo) -> Result<FileEntry> {
    let name = file.name.as_slice();
    if name.len() > MAX_NAME_BYTES
        || name.contains(&b'/')
        || name.contains(&0)
        || matches!(name, b"." | b"..")
    {
        return Err(Error::violation("a file has an impossible name"));
    }
    if file.owner.len().max(file.group.len()) > MAX_NAME_BYTES
        || metadata_bytes(&file.metadata) > MAX_METADATA_BYTES
    {
        return Err(Error::violation("a file's description is too long"));
    }
    let (name, name_base64) = text_and_base64(name);
    let modified =
        Duration::from_millis(file.modified_unix_ms.clamp(0, LAST_UNIX_MS).cast_unsigned());
    Ok(FileEntry {
        name,
        name_base64,
        kind: kind_of(file.mode),
        size: file.size,
        mode: file.mode & 0o7777,
        uid: file.uid,
        gid: file.gid,
        owner: file.owner,
        group: file.group,
        target_kind: file.target_mode.map(kind_of),
        metadata: file.metadata,
        modified_at: timestamp(UNIX_EPOCH + modified),
        target: file.symlink_target.as_deref().map(JsonPath::of_bytes),
    })
}

fn kind_of(mode: u32) -> FileKind {
    match rustix::fs::FileType::from_raw_mode(mode) {
        rustix::fs::FileType::RegularFile => FileKind::File,
        rustix::fs::FileType::Directory => FileKind::Directory,
        rustix::fs::FileType::Symlink => FileKind::Symlink,
        _ => FileKind::Other,
    }
}

impl FileReader {
    /// Returns the next chunk, or `None` once the guest has confirmed the end of the file.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        match self.first.take() {
            Some(first) => Ok(Some(first)),
            None => match with_timeout(self.call.read(Channel::Main)).await? {
                None => self.files.done(with_timeout(self.call.reply()).await?).map(|()| None),
                bytes => Ok(bytes),
            },
        }
    }
}

impl FileWriter {
    pub async fn write(&self, bytes: &[u8]) -> Result<()> {
        for piece in bytes.chunks(MAX_INPUT_BYTES) {
            self.send(piece.to_vec(), false).await?;
            if let Some(early) = self.call.try_reply() {
                return Err(self.files.failure(early));
            }
        }
        Ok(())
    }

    pub async fn finish(self, last: Vec<u8>) -> Result<FileEntry> {
        let (before, last) = last.split_at(last.len().saturating_sub(MAX_INPUT_BYTES));
        self.write(before).await?;
        self.send(last.to_vec(), true).await?;
        self.files.entry_of(with_timeout(self.call.reply()).await?)
    }

    async fn send(&self, bytes: Vec<u8>, end: bool) -> Result<()> {
        let input = Request::Input { exec: self.call.id(), offset: None, bytes, end };
        self.files.done(ask(&self.files.link, input).await?)
    }
}

impl Watcher {
    /// Returns the next change, or `None` once the directory is gone. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Option<FileChange>> {
        loop {
            if let Some(FileEvent { kind, path }) =
                take_record(&mut self.buffer).map_err(guest_fault)?
            {
                return Ok(Some(FileChange { event: kind, path: JsonPath::of_bytes(&path) }));
            }
            match self.call.read(Channel::Main).await? {
                Some(bytes) => self.buffer.extend(bytes),
                None => {
                    return self.files.done(with_timeout(self.call.reply()).await?).map(|()| None);
                }
            }
        }
    }
}
