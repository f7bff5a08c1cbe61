//! A build's guest. It has no workspace, runs one step after another, and gives a layer for each.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::Path;
use std::sync::Arc;

use hotcell_api::{Code, Error, Profile, Result, Start};
use hotcell_evidence::{Event, Kind, Source};
use hotcell_image::Digest;
use hotcell_protocol::build::BuildRequest;
use hotcell_protocol::limits::MAX_TREE_BYTES;
use hotcell_protocol::{Channel, Command, Provisions, Reply, Request};
use hotcell_runtime::{
    Cell, Container, Machine, OciRuntime, RootBaseline, Vm, escape_for_message, run_to_end,
};
use hotcell_store::Node;
use hotcell_sync::blocking;
use tokio::time::timeout;
use tokio_util::sync::DropGuard;

use super::Guests;
use crate::agent::{GRACE, ask, expect_done, unexpected, with_timeout, write_failed};
use crate::export::archive::{self, Receiver};
use crate::export::{StreamReader, import, malformed};
use crate::pool::Lease;
use crate::recorder::LedgerRecorder;

const CHUNK_BYTES: u64 = 256 << 10;

pub struct Builder {
    cell: Lease,
    recorder: Arc<LedgerRecorder>,
    _network: DropGuard,
    /// For a container, whose changes the host exports. A microVM's agent keeps its own.
    baseline: RootBaseline,
}

impl Builder {
    /// Do not cancel this future: a half-started guest is removed only by the next sweep.
    pub async fn start(
        guests: &Guests,
        recorder: &Arc<LedgerRecorder>,
        machine: Machine,
        profile: Profile,
    ) -> Result<Self> {
        guests.profiles.require(profile)?;
        recorder.require_sound()?;
        let machine = Machine { is_for_build: true, service: Default::default(), ..machine };
        let (runtime, max_processes) = (&guests.runtime, guests.config.tasks.max_processes);
        let cell = match OciRuntime::of(profile) {
            None => Vm::boot(runtime, &machine).await.map(|vm| Cell::Vm(vm.into())),
            Some(oci) => Container::start_for_build(runtime, oci, &machine, max_processes)
                .await
                .map(|container| Cell::Container(container.into())),
        };
        let cell = cell.map_err(|error| guests.disk.blame(error))?;
        let cell = Lease::of(cell, Start::Boot, &guests.lifecycle.background);
        let (_network, recorder) = (recorder.serve_network(&cell)?, recorder.clone());
        let builder = Self { cell, recorder, _network, baseline: RootBaseline::default() };
        // What the agent has written for its own start belongs in no layer.
        builder.provision().await?;
        builder.finish_step(&runtime.scratch(), u64::MAX).await?;
        Ok(builder)
    }

    /// Sends a request that has no input or output.
    pub async fn request(&self, request: BuildRequest) -> Result<()> {
        done(self.cell.link().call(Request::Build(request)).reply().await?)
    }

    /// Returns the uid and the gid of `USER[:GROUP]`.
    pub async fn ids_of(&self, user: &str) -> Result<(u32, u32)> {
        match ask(self.cell.link(), Request::Build(BuildRequest::FindUser(user.into()))).await? {
            Reply::Ids { uid, gid } => Ok((uid, gid)),
            other => Err(failure(other)),
        }
    }

    /// Runs a command, and kills what it leaves running. A failure names what the proxy refused.
    pub async fn run<F: Future<Output = ()>>(
        &self,
        command: Command,
        is_offline: bool,
        show: impl Fn(Vec<u8>) -> F,
    ) -> Result<()> {
        let (recorder, problems) = (&self.recorder, self.recorder.new_problem_log());
        let argv = command.argv.iter().map(|word| String::from_utf8_lossy(word).into_owned());
        recorder.record([Event {
            argv: Some(argv.collect()),
            ..Event::new(Kind::Exec, Source::Host, "step")
        }]);
        // An earlier step may have installed the system's certificates.
        self.provision().await?;
        let rules = recorder.rules();
        if is_offline {
            recorder.set_rules(Default::default()).await;
        }
        let limit = command.timeout.unwrap_or_default() + GRACE;
        let ran = run_to_end(self.cell.link(), "it", command, &recorder.masker, show);
        let hung = |_| Code::BuildFailed.because("it did not end, as its guest hung");
        let ran = timeout(limit, ran).await.map_err(hung)?;
        let (denials, notices) = recorder.problems_of(&problems).await;
        if let Err(error) = ran.map_err(Error::from) {
            let denials = denials.iter().map(|denial| match is_offline {
                true => format!("\ndenied {}: this step has no network", denial.subject),
                false => format!("\ndenied {denial}"),
            });
            let notices = notices.iter().map(|notice| format!("\n{notice}"));
            return Err(error
                .code
                .because(denials.chain(notices).fold(error.message, |all, it| all + &it)));
        }
        if is_offline {
            recorder.set_rules(rules).await;
        }
        expect_done(ask(self.cell.link(), Request::KillAll).await?)
    }

    /// Sends an archive to an `Extract` request.
    pub async fn extract(&self, request: BuildRequest, archive: &Path) -> Result<()> {
        let (link, mut archive) = (self.cell.link(), File::open(archive)?);
        let call = link.call(Request::Build(request));
        while call.try_reply().is_none() {
            let mut bytes = Vec::new();
            let end = (&mut archive).take(CHUNK_BYTES).read_to_end(&mut bytes)? == 0;
            expect_done(
                ask(link, Request::Input { exec: call.id(), offset: None, bytes, end }).await?,
            )?;
            if end {
                break;
            }
        }
        done(with_timeout(call.reply()).await?)
    }

    /// Saves the archive of a `Pack` request as `target`, within `room` bytes.
    pub async fn pack(&self, request: BuildRequest, target: &Path, room: u64) -> Result<Digest> {
        let call = self.cell.link().call(Request::Build(request));
        archive::receive(&call, target, room, "what it copies", &self.recorder.masker).await
    }

    /// Ends a step, and saves what it has changed in a new file in `directory`.
    pub async fn finish_step(
        &self,
        directory: &Path,
        room: u64,
    ) -> Result<(tempfile::TempPath, Digest)> {
        const WHAT: &str = "what it wrote";
        self.request(BuildRequest::EndStep).await?;
        let layer = tempfile::NamedTempFile::new_in(directory)?.into_temp_path();
        let digest = match self.cell.container() {
            Some(container) => {
                let baseline = self.baseline.clone();
                export_root(container, &self.recorder, baseline, (&layer, room, WHAT)).await?
            }
            None => {
                let call = self.cell.link().call(Request::Build(BuildRequest::ExportChanges));
                archive::receive(&call, &layer, room, WHAT, &self.recorder.masker).await?
            }
        };
        let drives = self.cell.drives();
        match blocking(move || Ok(drives.have_failed()?)).await? {
            true => Err(write_failed()),
            false => Ok((layer, digest)),
        }
    }

    /// Stores a directory of the image as a tree, without its `.git`.
    pub async fn store_tree(&self, path: &str) -> Result<hotcell_store::Digest> {
        let request = Request::Build(BuildRequest::ExportTree { path: path.into() });
        let (call, tenant) =
            (Arc::new(self.cell.link().call(request)), self.recorder.tenant.clone());
        let Some(first_bytes) = with_timeout(call.read(Channel::Main)).await? else {
            return Err(done(call.reply().await?)
                .err()
                .unwrap_or_else(|| malformed(&"an empty export")));
        };
        let stream = StreamReader::new(call.clone(), first_bytes);
        let stored = blocking(move || {
            let room = tenant.room_for_layers().min(MAX_TREE_BYTES);
            import(&tenant.store, Node::empty_digest(), room, stream)
        });
        let stored = stored.await;
        call.try_reply().map_or(Ok(()), done)?;
        Ok(stored?.tree)
    }

    /// Gives the guest its route and its trust in the brokers. Each step gets its own secrets.
    async fn provision(&self) -> Result<()> {
        let provisions = Provisions { secrets: Vec::new(), ..self.recorder.provisions() };
        expect_done(ask(self.cell.link(), Request::Enter(provisions)).await?)
    }
}

/// Saves what a container has changed in its root as `target`. Errors refer to it as `what`.
pub(super) async fn export_root(
    container: &Container,
    recorder: &Arc<LedgerRecorder>,
    baseline: RootBaseline,
    (target, room, what): (&Path, u64, &'static str),
) -> Result<Digest> {
    let (drives, recorder, target) =
        (container.drives_on_host(), recorder.clone(), target.to_owned());
    blocking(move || {
        let mut receiver = Receiver::create(&target, room, what, &recorder.masker)?;
        let mut buffered = BufWriter::with_capacity(CHUNK_BYTES as usize, &mut receiver);
        let exported =
            drives.export_root(&baseline, &mut buffered).and_then(|()| Ok(buffered.flush()?));
        drop(buffered);
        let digest = receiver.finish()?;
        let unreadable =
            |error| Code::BuildFailed.because(format!("cannot keep {what}: {error:#}"));
        exported.map(|()| digest).map_err(unreadable)
    })
    .await
}

fn done(reply: Reply) -> Result<()> {
    if reply == Reply::Done { Ok(()) } else { Err(failure(reply)) }
}

fn failure(reply: Reply) -> Error {
    match reply {
        Reply::Refused(cause) => Code::BuildFailed.because(escape_for_message(&cause)),
        other => unexpected(other),
    }
}
