//! Pulls an image for a tenant. A registry may be anybody's, so a confined child talks to it,
//! through the proxy that a guest would have.

use std::collections::HashMap;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::process::Child;
use std::sync::Arc;
use std::time::Duration;

use hotcell_api::{Code, ImageLayer, Result};
use hotcell_image::{Config, Digest, FetchOptions, Mirror, Progress, fetch_through};
use hotcell_runtime::{Enclosure, Entrance, Runtime, escape_for_message};
use hotcell_store::pack;
use hotcell_sync::blocking;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::recorder::LedgerRecorder;

pub const PULL_COMMAND: &str = "pull-image";
const PULL_TIMEOUT: Duration = Duration::from_hours(1);
/// The limit on the child's answer, most of which is the image's configuration.
const MAX_ANSWER_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub struct PullJob {
    pub reference: String,
    pub login: Option<(String, String)>,
    pub mirrors: Vec<Mirror>,
    /// The layers that the tenant's store has, by their digests in a registry.
    pub known: HashMap<Digest, ImageLayer>,
    /// The limit on the size of the other layers.
    pub room: u64,
}

#[derive(Serialize, Deserialize)]
pub struct PulledImage {
    pub config: Config,
    pub layers: Vec<(Digest, ImageLayer)>,
}

/// The entry point of the child. Its job comes on stdin, so that no password is in a file. It
/// writes a pack of the new layers to stdout, and then its answer to stderr.
pub fn pull_confined() -> anyhow::Result<()> {
    let (entrance, job): (Entrance, PullJob) = serde_json::from_reader(io::stdin().lock())?;
    let authorities = rustls_native_certs::load_native_certs().certs;
    entrance.enter()?;
    answer(job.pull(authorities.iter().map(|it| it.to_vec()).collect()))
}

fn answer(pulled: anyhow::Result<PulledImage>) -> ! {
    let text = serde_json::json!(pulled.map_err(|error| format!("{error:#}"))).to_string();
    std::process::exit(io::stderr().write_all(text.as_bytes()).is_err().into())
}

impl PullJob {
    /// Stores the image's layers as blobs of the recorder's tenant. This is cancel safe.
    pub async fn run(
        self,
        runtime: &Arc<Runtime>,
        recorder: &Arc<LedgerRecorder>,
    ) -> Result<PulledImage> {
        let (runtime, problems) = (runtime.clone(), recorder.new_problem_log());
        let mut running = blocking(move || Ok(Running::start(&runtime)?)).await?;
        let Some((enclosure, child)) = &mut running.0 else {
            return Err(failed("it did not start"));
        };
        let _proxy =
            recorder.serve_network_of(Some(enclosure.network.clone()), enclosure.proxy_uid())?;
        let job = serde_json::to_vec(&(enclosure.entrance(), self))?;
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((mut stdin, stdout), stderr) = pipes.ok_or_else(|| failed("it has no pipes"))?;
        let tenant = &recorder.tenant;
        let pulled = async {
            // The tenant's turn to upload is taken only once there is something to store.
            let mut pack = BufReader::with_capacity(1 << 18, stdout);
            let pack = blocking(move || {
                stdin.write_all(&job)?;
                drop(stdin);
                Ok((!io::BufRead::fill_buf(&mut pack)?.is_empty()).then_some(pack))
            });
            if let Some(pack) = pack.await? {
                tenant.upload(pack).await?;
            }
            let answer = BufReader::new(stderr.take(MAX_ANSWER_BYTES));
            let answer = blocking(move || Ok(serde_json::from_reader(answer))).await?;
            answer.map_err(|_| failed("the process that pulls it has ended without an answer"))
        };
        let answer: Result<PulledImage, String> = timeout(PULL_TIMEOUT, pulled)
            .await
            .map_err(|_| failed("it took more than an hour"))??;
        let (denials, _) = recorder.problems_of(&problems).await;
        answer.map_err(|cause| {
            let denials = denials.iter().map(|denial| format!("\ndenied {denial}"));
            failed(&(escape_for_message(&cause) + &String::from_iter(denials)))
        })
    }

    fn pull(self, authorities: Vec<Vec<u8>>) -> anyhow::Result<PulledImage> {
        let options = FetchOptions {
            credential_files: Vec::new(),
            login: self.login,
            authorities: Some(authorities),
            known_layers: self.known.keys().cloned().collect(),
            ..FetchOptions::from_environment()
        };
        let mut sizes = HashMap::new();
        let limit_size = |Progress { layer, size, .. }| {
            if sizes.insert(layer, size).is_none() && sizes.values().sum::<u64>() > self.room {
                answer(Err(anyhow::anyhow!(
                    "it passes the tenant's quota, or the room on the host"
                )));
            }
        };
        let source = format!("docker://{}", self.reference).parse()?;
        let image = fetch_through(&self.mirrors, &source, &options, limit_size, |_, _| ())?;
        let mut pack = pack::Writer::new(BufWriter::with_capacity(1 << 18, io::stdout().lock()))?;
        let mut layers = Vec::new();
        for hotcell_image::Layer { mut file, size, compression, digest, diff_id } in image.layers {
            let layer = match self.known.get(&digest) {
                Some(known) => ImageLayer { diff_id, ..known.clone() },
                None => {
                    io::copy(&mut file, pack.blob(size)?).and_then(|_| file.rewind())?;
                    let blob = blake3::Hasher::new().update_reader(file)?.finalize().into();
                    ImageLayer { blob, compression, diff_id }
                }
            };
            layers.push((digest, layer));
        }
        pack.finish()?;
        // The daemon reads the answer only after the end of the pack.
        rustix::stdio::dup2_stdout(tempfile::tempfile()?)?;
        Ok(PulledImage { config: image.config, layers })
    }
}

/// Kills the child and removes its jail when it is dropped.
struct Running(Option<(Enclosure, Child)>);

impl Running {
    fn start(runtime: &Runtime) -> anyhow::Result<Self> {
        let enclosure = Enclosure::new(runtime)?;
        let child = enclosure.spawn(PULL_COMMAND)?;
        Ok(Self(Some((enclosure, child))))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some((enclosure, mut child)) = self.0.take() {
            let _ = child.kill();
            tokio::task::spawn_blocking(move || (child.wait(), drop(enclosure)));
        }
    }
}

fn failed(cause: &str) -> hotcell_api::Error {
    Code::BuildFailed.because(format!("cannot pull the image: {cause}"))
}
