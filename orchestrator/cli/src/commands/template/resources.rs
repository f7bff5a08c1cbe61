//! Fetches images and downloads on the client, and sends them to the daemon as blobs. So the daemon
//! never gets a path or a registry's credentials.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use hotcell_api::{
    DigestList, ImageLayer, Rule, StageBase, Status, TemplateSettings, TemplateStatus, TenantReport,
};
use hotcell_dockerfile::Resources;
use hotcell_image::{Config, FetchOptions, Image, Limits, Mirror, Progress, Source, fetch_through};
use hotcell_store::{Digest, pack};
use reqwest::header::LOCATION;
use reqwest::{Method, Url, redirect};

use crate::client::{Client, retry_rate_limited};
use crate::commands::input::Input;
use crate::places;
use crate::terminal::{note, step};

const MAX_REDIRECTS: usize = 10;
/// This applies to each read, so a long download only has to keep moving.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Fetcher<'a> {
    client: &'a Client,
    mirrors: Vec<Mirror>,
    /// What the build may reach, which also bounds its downloads.
    pub allow: Vec<Rule>,
    images: HashMap<String, (StageBase, Config)>,
}

impl<'a> Fetcher<'a> {
    pub fn new(client: &'a Client, mirrors: &[String]) -> Result<Self> {
        let mirrors = mirrors.iter().filter(|text| !text.is_empty()).map(|text| text.parse());
        Ok(Self {
            client,
            mirrors: mirrors.collect::<Result<_, _>>()?,
            allow: Vec::new(),
            images: HashMap::new(),
        })
    }

    pub fn fetch(&self, source: &Source) -> Result<Image> {
        let cache_dir = places::client_cache().map(|dir| dir.join("layers"));
        let options = FetchOptions { cache_dir, ..FetchOptions::from_environment() };
        step("fetching the image", |spinner| {
            let show = |Progress { layer, layers, bytes, size }| {
                let (bytes, size) = (ByteSize(bytes), ByteSize(size));
                spinner.set_message(format!("layer {layer} of {layers}: {bytes} of {size}"));
            };
            let skipped = |mirror: &Mirror, error| {
                spinner.suspend(|| {
                    note(format_args!("skipping the mirror {}: {error}", mirror.host()))
                });
            };
            Ok(fetch_through(&self.mirrors, source, &options, show, skipped)?)
        })
    }

    pub fn send_layers(&self, image: &Image) -> Result<Vec<ImageLayer>> {
        let send = |layer: &hotcell_image::Layer| {
            let blob = self
                .send(&layer.file)
                .with_context(|| format!("cannot send the layer {}", layer.digest))?;
            Ok(ImageLayer { blob, compression: layer.compression, diff_id: layer.diff_id.clone() })
        };
        step("sending its layers", |_| image.layers.iter().map(send).collect())
    }

    fn send(&self, mut file: &File) -> Result<Digest> {
        file.rewind()?;
        let (client, size) = (self.client, file.metadata()?.len());
        let blob: Digest = blake3::Hasher::new().update_reader(file)?.finalize().into();
        let missing: DigestList =
            client.post(&["objects", "missing"], &DigestList { digests: vec![blob] })?;
        if missing.digests.is_empty() {
            return Ok(blob);
        }
        retry_rate_limited(|| {
            let (reader, writer) = io::pipe()?;
            std::thread::scope(|scope| {
                // An error here is ignored, because the daemon then reports a truncated pack.
                scope.spawn(move || -> Result<()> {
                    let mut pack = pack::Writer::new(writer)?;
                    file.rewind()?;
                    io::copy(&mut file, pack.blob(size)?)?;
                    Ok(pack.finish()?)
                });
                client.upload(client.request(Method::POST, &["objects"], &[]), reader)
            })
        })
        .map(|()| blob)
    }

    /// Returns the addresses of a URL's host that the build's rules and the tenant's ceiling allow,
    /// as the proxy would judge them. A stranger's Dockerfile must not read this machine's network.
    fn addresses_of(&self, url: &Url) -> Result<Vec<std::net::SocketAddr>> {
        let status: Status = self.client.get(&["status"], &[])?;
        let TenantReport { ceiling, name: tenant, .. } =
            self.client.get(&["tenants", &status.tenant], &[])?;
        let rules = status.rule_sets.expand(&self.allow).map_err(anyhow::Error::msg)?;
        let policy = hotcell_egress::Policy { rules, ceiling, tenant, ..Default::default() };
        let (host, port) =
            url.host_str().zip(url.port_or_known_default()).context("the URL has no host")?;
        policy.resolve(host.trim_matches(['[', ']']), port).map_err(anyhow::Error::msg)
    }
}

impl Resources for Fetcher<'_> {
    fn image(&mut self, reference: &str) -> Result<(StageBase, Config)> {
        if !self.images.contains_key(reference) {
            // The scheme keeps a Dockerfile from naming an archive on this machine.
            let image = self.fetch(&format!("docker://{reference}").parse()?)?;
            self.images.insert(
                reference.into(),
                (StageBase::Image(self.send_layers(&image)?), image.config),
            );
        }
        Ok(self.images[reference].clone())
    }

    fn template(&mut self, name: &str) -> Result<TemplateSettings> {
        Ok(self.client.get::<TemplateStatus>(&["templates", name], &[])?.settings)
    }

    fn download(&mut self, url: &str) -> Result<File> {
        let mut url: Url = url.parse().context("the URL is malformed")?;
        for _ in 0..=MAX_REDIRECTS {
            let (addresses, origin) =
                (self.addresses_of(&url)?, url.origin().ascii_serialization());
            let http = reqwest::blocking::Client::builder()
                .redirect(redirect::Policy::none())
                .timeout(READ_TIMEOUT);
            let http =
                http.resolve_to_addrs(url.host_str().unwrap_or_default(), &addresses).build()?;
            let failed = || format!("cannot download from {origin}");
            let response = http
                .get(url.clone())
                .send()
                .map_err(reqwest::Error::without_url)
                .with_context(failed)?;
            match response.headers().get(LOCATION).filter(|_| response.status().is_redirection()) {
                Some(next) => url = url.join(next.to_str()?)?,
                None => {
                    ensure!(
                        response.status().is_success(),
                        "{origin} answered {}",
                        response.status()
                    );
                    let (mut file, limit) = (tempfile::tempfile()?, Limits::default().bytes);
                    let length =
                        io::copy(&mut response.take(limit), &mut file).with_context(failed)?;
                    ensure!(length < limit, "the download passes the limit of {}", ByteSize(limit));
                    return Ok(file);
                }
            }
        }
        bail!("the URL redirects too often")
    }

    fn store_archive(&mut self, archive: File) -> Result<Digest> {
        self.send(&archive)
    }

    fn store_tree(&mut self, directory: &Path) -> Result<Digest> {
        Input::of_directory(directory)?.send(self.client)
    }
}
