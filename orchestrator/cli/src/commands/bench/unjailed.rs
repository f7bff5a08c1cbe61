//! A baseline: Firecracker by itself restores the daemon's snapshot of `base` and runs a shell. It
//! has no jail, repository, ledger, diff or record, and its files are ready before the clock starts.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use hotcell_api::{DEFAULT_TEMPLATE, Status};
use hotcell_protocol::host::Link;
use hotcell_protocol::{AGENT_PORT, Slot};
use hotcell_runtime::host::run_tool;
use hotcell_runtime::{assets, confine, run_to_end};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use super::runtimes::require_same_host;
use super::samples::timed;
use super::workload::Workload;
use crate::places;

const SCRIPT: &str = "read id < /proc/sys/kernel/random/uuid; echo $id >> 0.txt";
const TIMEOUT: Duration = Duration::from_mins(1);
/// A connection that is opened just after a restore may never get an answer.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(2);

pub struct Unjailed {
    firecracker: PathBuf,
    root_image: PathBuf,
    snapshot: PathBuf,
}

impl Unjailed {
    pub fn prepare(workload: &Workload, daemon: &Status) -> Result<Self> {
        require_same_host(workload, daemon)?;
        ensure!(
            workload.template() == DEFAULT_TEMPLATE,
            "only {DEFAULT_TEMPLATE} runs without a jail"
        );
        let name = workload.pooled()?.pop().and_then(|guest| guest.snapshot);
        let name =
            name.filter(|it| Path::new(it).file_name().is_some_and(|last| last == it.as_str()));
        let snapshots = places::serving_home()?.cache().join("snapshots");
        let file = |asset: &str, name| anyhow::Ok(places::assets()?.require(asset)?.dir.join(name));
        let unjailed = Self {
            firecracker: file(assets::FIRECRACKER, "firecracker")?,
            root_image: file(&assets::template(DEFAULT_TEMPLATE), assets::ROOT_FILE)?,
            snapshot: snapshots.join(name.context("the pool is empty")?),
        };
        // A first run loads Firecracker from the disk.
        unjailed.run().map(|_| unjailed)
    }

    /// Returns the milliseconds from the start of Firecracker to the end of the command.
    pub fn run(&self) -> Result<f64> {
        // The thread gets namespaces of its own, in which Firecracker makes its TAP device.
        let measure = || {
            confine::isolate_from_host(&[])?;
            let dir = tempfile::tempdir_in("/var/tmp")?;
            self.lay_out_drives(dir.path())?;
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let api = reqwest::Client::builder().unix_socket(dir.path().join("api.sock"));
            let api = api.tls_certs_only([]).build()?;
            let mut command = Command::new(&self.firecracker);
            command.args(["--api-sock", "api.sock", "--no-seccomp"]).current_dir(&dir);
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
            let (mut firecracker, start_ms) = timed(|| Ok(command.spawn()?))?;
            let served = async { timeout(TIMEOUT, self.restore_and_run(&api, dir.path())).await? };
            let served = timed(|| runtime.block_on(served));
            firecracker.kill().and_then(|()| firecracker.wait())?;
            Ok(start_ms + served?.1)
        };
        std::thread::scope(|scope| {
            scope.spawn(measure).join().map_err(|_| anyhow!("it panicked"))?
        })
    }

    fn lay_out_drives(&self, dir: &Path) -> Result<()> {
        Slot::ALL.into_iter().try_for_each(|slot| {
            let name = format!("{}.img", slot.name());
            match slot {
                Slot::Root => symlink(&self.root_image, dir.join(name))?,
                Slot::Scratch => {
                    _ = run_tool(Command::new("cp").arg(self.snapshot.join(name)).arg(dir))?
                }
                _ => fs::write(dir.join(name), "")?,
            }
            Ok(())
        })
    }

    async fn restore_and_run(&self, api: &reqwest::Client, dir: &Path) -> Result<()> {
        let load = json!({
            "snapshot_path": self.snapshot.join("state"),
            "mem_backend": { "backend_type": "File", "backend_path": self.snapshot.join("memory") },
            "resume_vm": true,
        });
        let loaded = loop {
            match api.put("http://localhost/snapshot/load").json(&load).send().await {
                Err(error) if error.is_connect() => sleep(POLL).await,
                loaded => break loaded?,
            }
        };
        ensure!(loaded.status().is_success(), "Firecracker says {}", loaded.text().await?);
        let link = Link::default();
        let command = hotcell_protocol::Command {
            argv: ["sh", "-c", SCRIPT].map(Vec::from).to_vec(),
            env: Vec::new(),
            directory: "/tmp".into(),
            user: "user".into(),
            stdin: false,
            terminal: None,
            timeout: None,
            leave_descendants: false,
            max_processes: 4096,
        };
        let unmasked = Default::default();
        let run = async {
            link.connected().await?;
            run_to_end(&link, "the command", command, &unmasked, |_| async {}).await
        };
        tokio::select! {
            ran = run => ran,
            never = stay_connected(&link, dir) => never,
        }
    }
}

async fn stay_connected(link: &Link, dir: &Path) -> Result<()> {
    loop {
        let dial = async {
            let mut socket = UnixStream::connect(dir.join("vsock.sock")).await?;
            socket.write_all(format!("CONNECT {AGENT_PORT}\n").as_bytes()).await?;
            let mut answer = Vec::with_capacity(32);
            while !answer.ends_with(b"\n") {
                ensure!(socket.read_buf(&mut answer).await? > 0, "the agent does not listen");
            }
            Ok(socket)
        };
        if let Ok(Ok(mut socket)) = timeout(CONNECT_TIMEOUT, dial).await {
            let (reader, writer) = socket.split();
            tokio::select! {
                _ = link.serve(reader, writer) => {}
                Err(_) = timeout(CONNECT_TIMEOUT, link.connected()) => {}
            }
        }
        sleep(POLL).await;
    }
}
