//! `hotcell template import`.

use anyhow::{Result, ensure};
use hotcell_api::{ImageService, TemplateRequest, TemplateSettings};

use super::resources::Fetcher;
use crate::arguments::Import;
use crate::client::Client;

pub fn request(client: &Client, options: &Import) -> Result<TemplateRequest> {
    let fetcher = Fetcher::new(client, &options.template.mirror)?;
    let image = fetcher.fetch(&options.source.parse()?)?;
    ensure!(!image.layers.is_empty(), "the image has no layers, so nothing could run in it");
    let (layers, config) = (fetcher.send_layers(&image)?, image.config);
    let settings = TemplateSettings {
        env: config.variables(),
        image_service: ImageService::from(&config).unless_empty(),
        user: config.user,
        // Image builders write "/" if the Dockerfile sets no working directory.
        image_directory: config.working_dir.filter(|it| it.len() > 1 && it.starts_with('/')),
        ..Default::default()
    };
    let name: String = options.source.chars().take(400).collect();
    Ok(TemplateRequest {
        layers,
        settings: options.template.settings().over(&settings),
        source: format!("{name} ({:.71})", image.digest.to_string()),
        ..Default::default()
    })
}
