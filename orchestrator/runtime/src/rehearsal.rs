//! A rehearsal is a trusted dummy task that warms a VM up. It maps the pages and fills the caches
//! that a real task will need.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hotcell_protocol::{
    Access, Channel, Command, ExportOptions, Provisions, Reply, Request, TreePath,
};
use tokio::sync::OnceCell;
use tokio::time::timeout;

use crate::drive::{Drive, Image, ImageEntry};
use crate::{Attachment, Vm, blocking, escape_for_message, expect_done};

pub(crate) const WORKSPACE_BYTES: u64 = 64 << 20;
/// A rehearsal runs at the lowest priority, so on a busy host it may wait long for a core.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(600);

/// The dummy task's repository. Its drive is written on first use, so that a daemon can start on a
/// full disk.
pub(crate) struct Repository {
    path: PathBuf,
    drive: OnceCell<Drive>,
}

impl Repository {
    pub fn at(path: PathBuf) -> Self {
        Self { path, drive: OnceCell::new() }
    }

    pub async fn drive(&self) -> Result<Drive> {
        let path = self.path.clone();
        self.drive.get_or_try_init(|| blocking(move || write_repository(&path))).await.cloned()
    }
}

fn write_repository(path: &Path) -> Result<Drive> {
    let mut image = Image::default();
    for (name, content) in [(".gitignore", "*.o\n"), ("src/file", "rehearsal\n")] {
        let file = ImageEntry::File { executable: false, size: content.len() as u64, content };
        image.add(&TreePath::new(name)?, file);
    }
    image.write(path, |content, target| Ok(target.write_all(content.as_bytes())?))
}

impl Vm {
    /// Runs the dummy task. Afterwards a blank workspace drive of this size is mounted. The guest
    /// also has its default route, unless a service runs in it.
    pub async fn rehearse(&mut self, workspace_bytes: u64) -> Result<()> {
        self.rehearse_with(workspace_bytes, (!self.has_service()).then(Provisions::default)).await
    }

    pub(crate) async fn rehearse_for_snapshot(&mut self) -> Result<()> {
        self.rehearse_with(WORKSPACE_BYTES, None).await?;
        self.unmount().await
    }

    async fn rehearse_with(
        &mut self,
        workspace_bytes: u64,
        provisions: Option<Provisions>,
    ) -> Result<()> {
        let rehearsal = timeout(TIMEOUT, self.run_dummy_task(workspace_bytes, provisions)).await;
        rehearsal.context("no answer").flatten().context("the VM failed its rehearsal")
    }

    async fn run_dummy_task(
        &mut self,
        workspace_bytes: u64,
        provisions: Option<Provisions>,
    ) -> Result<()> {
        let workspace = self.prepare_workspace(workspace_bytes).await?;
        let repository = self.runtime().rehearsal.drive().await?;
        let attachment = Attachment { provisions, ..Attachment::of(repository, Access::ReadWrite) };
        let claim = self.claim(&attachment).await?;
        let link = self.link();
        let observation = link.call(Request::Observe);
        // `Finish` would kill the template's service.
        let artifacts =
            (!self.has_service()).then(|| link.call(Request::WatchArtifacts { max_bytes: 0 }));
        let exec = link.call(Request::Exec(Command {
            argv: ["sh", "-c", "cat src/file; echo edit >> src/file"].map(Vec::from).to_vec(),
            env: Vec::new(),
            directory: Vec::new(),
            user: "user".into(),
            stdin: false,
            terminal: None,
            timeout: Some(TIMEOUT),
            leave_descendants: false,
            max_processes: 1 << 16,
        }));
        expect_done(&claim).await?;
        // Any exit will do: an image need not have a shell.
        if let Reply::Failed(reason) | Reply::Refused(reason) = exec.reply().await? {
            bail!("{}", escape_for_message(&reason));
        }
        expect_done(&observation).await?;
        let finish = artifacts.is_some().then(|| link.call(Request::Finish { sync: false }));
        let export = link.call(Request::Export(ExportOptions::default()));
        if let Some(finish) = &finish {
            expect_done(finish).await?;
        }
        while export.read(Channel::Main).await?.is_some() {}
        expect_done(&export).await?;
        drop((claim, observation, artifacts, exec, finish, export));
        self.stand_by(workspace).await
    }
}
