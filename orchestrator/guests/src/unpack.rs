//! Turns layers into an image. They come from a tenant or a guest, so a confined child reads them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::Duration;

use hotcell_api::{Code, Result};
use hotcell_image::{Compression, Digest, Limits, unpack, unpack_overlay, write_upper_layer};
use hotcell_runtime::seal::{Sealed, make_immutable};
use hotcell_runtime::{confine, escape_for_message, remove_path};
use hotcell_sync::blocking;
use rustix::process::{Resource, Rlimit, setrlimit};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

pub const UNPACK_COMMAND: &str = "unpack-layers";
const JOB_FILE: &str = "job.json";
const COMPLAINT_FILE: &str = "complaint";
const MAX_MEMORY_BYTES: u64 = 2 << 30;
const UNPACK_TIMEOUT: Duration = Duration::from_hours(1);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Product {
    RootImage,
    StepsImage,
    /// One layer with what the others change in the root image of the `lower` first layers.
    UpperLayer {
        lower: usize,
    },
}

#[derive(Serialize, Deserialize)]
pub struct UnpackJob {
    pub layers: Vec<(PathBuf, Compression, Digest)>,
    pub product: Product,
    pub limits: Limits,
    pub target: PathBuf,
}

/// Runs the unpack job. This is the entry point of the confined child process.
pub fn unpack_confined() -> anyhow::Result<()> {
    let UnpackJob { layers, product, limits, target } =
        serde_json::from_slice(&fs::read(JOB_FILE)?)?;
    let open = |(path, compression, diff_id)| Ok((File::open(path)?, compression, diff_id));
    let layers = layers.into_iter().map(open).collect::<std::io::Result<Vec<_>>>()?;
    let (scratch, target) = (tempfile::tempfile_in(".")?, File::create_new(target)?);
    setrlimit(
        Resource::As,
        Rlimit { current: Some(MAX_MEMORY_BYTES), maximum: Some(MAX_MEMORY_BYTES) },
    )?;
    confine::enter(confine::NOBODY, confine::Helper::Parser)?;
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    Ok(match product {
        Product::RootImage => unpack(&layers, &limits, &scratch, &target).map(drop),
        Product::StepsImage => unpack_overlay(&layers, &limits, &scratch, &target).map(drop),
        Product::UpperLayer { lower } => {
            write_upper_layer(&layers, lower, &limits, &scratch, &target)
        }
    }?)
}

struct Killed(Child);

impl Drop for Killed {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl UnpackJob {
    /// Unpacks the layers in a child process that works in `directory`, which nothing else may use.
    /// This is cancel safe.
    pub async fn run(self, directory: &Path) -> Result<Sealed> {
        remove_path(&self.target)?;
        fs::write(directory.join(JOB_FILE), serde_json::to_vec(&self)?)?;
        let mut command = confine::command(UNPACK_COMMAND, directory);
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(directory.join(COMPLAINT_FILE))?);
        // Spawn from this long-lived thread, because the kernel kills the child when its parent
        // thread ends.
        let mut child = Killed(command.spawn()?);
        let ended = timeout(UNPACK_TIMEOUT, async {
            loop {
                match child.0.try_wait().transpose() {
                    Some(status) => return status,
                    None => sleep(Duration::from_millis(20)).await,
                }
            }
        });
        let status = ended.await.map_err(|_| {
            Code::LimitExceeded.because("the layers took more than an hour to unpack")
        })??;
        if !status.success() {
            let complaint = fs::read_to_string(directory.join(COMPLAINT_FILE)).unwrap_or_default();
            let complaint = complaint
                .trim()
                .strip_prefix("hotcell: ")
                .map_or(format!("the unpacker ended with {status}"), escape_for_message);
            return Err(Code::BuildFailed.because(complaint));
        }
        blocking(move || {
            make_immutable(&self.target)?;
            Ok(Sealed::of(self.target)?)
        })
        .await
    }
}
