//! `hotcell template import`. The client does the fetching, so the daemon gets only layers, and
//! never paths or credentials.

use std::io::{self, Seek};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use hotcell_api::{DigestList, ImageLayer, TemplateRequest, TemplateSettings};
use hotcell_image::{Config, FetchOptions, Image, Layer, Mirror, Progress, Source};
use hotcell_store::{Digest, pack};
use reqwest::Method;
use reqwest::blocking::Response;

use crate::arguments::Import;
use crate::client::{Client, retry_rate_limited};
use crate::commands::whole_mebibytes;
use crate::places;
use crate::terminal::{note, step};

pub fn start(client: &Client, options: &Import) -> Result<Response> {
    let mirrors = options.mirror.iter().filter(|text| !text.is_empty()).map(|text| text.parse());
    let mirrors: Vec<Mirror> = mirrors.collect::<Result<_, _>>()?;
    let image = fetch_through(&mirrors, &options.source.parse()?)?;
    anyhow::ensure!(
        !image.layers.is_empty(),
        "the image has no layers, so nothing could run in it"
    );
    let layers = step("sending its layers", |_| {
        image.layers.iter().map(|layer| send(client, layer)).collect()
    })?;
    let settings = settings(image.config, options);
    let name: String = options.source.chars().take(400).collect();
    super::submit(
        client,
        &TemplateRequest {
            layers,
            settings,
            source: format!("{name} ({:.71})", image.digest.to_string()),
            ..Default::default()
        },
    )
}

/// Tries each mirror of the image's registry, and then the registry itself, as Docker does.
fn fetch_through(mirrors: &[Mirror], source: &Source) -> Result<Image> {
    for mirror in mirrors {
        match mirror.locate(source).as_ref().map(fetch) {
            Some(Ok(image)) => return Ok(image),
            Some(Err(error)) => {
                note(format_args!("skipping the mirror {}: {error}", mirror.host()))
            }
            None => {}
        }
    }
    fetch(source)
}

fn fetch(source: &Source) -> Result<Image> {
    let cache_dir = places::client_cache().map(|dir| dir.join("layers"));
    let options = FetchOptions { cache_dir, ..FetchOptions::from_environment() };
    step("fetching the image", |spinner| {
        let show = |Progress { layer, layers, bytes, size }| {
            let (bytes, size) = (ByteSize(bytes), ByteSize(size));
            spinner.set_message(format!("layer {layer} of {layers}: {bytes} of {size}"));
        };
        Ok(hotcell_image::fetch(source, &options, show)?)
    })
}

fn settings(config: Config, options: &Import) -> TemplateSettings {
    let user = config.user.filter(|user| !user.is_empty() && options.user.is_none());
    if let Some(user) = user
        .as_deref()
        .filter(|user| !matches!(user.split(':').next(), Some("0" | "root" | "1000")))
    {
        note(format_args!(
            "commands will run as the image's user \"{user}\"; only uid 1000 and root can write /workspace, so see --user"
        ));
    }
    // Image builders write "/" if the Dockerfile sets no working directory.
    let directory = config.working_dir.filter(|directory| {
        directory.len() > 1 && directory.starts_with('/') && options.workdir.is_none()
    });
    if let Some(directory) = directory.as_deref().filter(|directory| *directory != "/workspace") {
        note(format_args!(
            "commands will start in the image's {directory}, and the repository is in /workspace; see --workdir"
        ));
    }
    let variables = config.env.iter().filter_map(|variable| variable.split_once('='));
    TemplateSettings {
        vcpus: options.machine.cpus,
        memory_mib: options.machine.memory.map(whole_mebibytes),
        env: variables.map(|(name, value)| (name.into(), value.into())).collect(),
        user: options.user.clone().or(user),
        directory: options.workdir.clone().or(directory),
        ..Default::default()
    }
}

fn send(client: &Client, layer: &Layer) -> Result<ImageLayer> {
    let mut file = &layer.file;
    file.rewind()?;
    let blob: Digest = blake3::Hasher::new().update_reader(file)?.finalize().into();
    if !client
        .post::<DigestList>(&["objects", "missing"], &DigestList { digests: vec![blob] })?
        .digests
        .is_empty()
    {
        retry_rate_limited(|| {
            let (reader, writer) = io::pipe()?;
            std::thread::scope(|scope| {
                // An error here is ignored, because the daemon then reports a truncated pack.
                scope.spawn(move || -> Result<()> {
                    let mut pack = pack::Writer::new(writer)?;
                    file.rewind()?;
                    io::copy(&mut file, pack.blob(layer.size)?)?;
                    Ok(pack.finish()?)
                });
                client.upload(client.request(Method::POST, &["objects"], &[]), reader)
            })
        })
        .with_context(|| format!("cannot send the layer {}", layer.digest))?;
    }
    Ok(ImageLayer { blob, compression: layer.compression, diff_id: layer.diff_id.clone() })
}
