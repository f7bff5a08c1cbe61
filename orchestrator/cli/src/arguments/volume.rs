//! The command lines of `hotcell volume`.

use std::path::PathBuf;

use clap::Subcommand;
use hotcell_api::{Trust, VolumeMount};

use super::containment::trust;

#[derive(Subcommand)]
pub enum VolumeCommand {
    /// Make a volume, for `sandbox create --volume NAME:PATH`
    #[command(after_help = examples!["hotcell volume create models --from ./models"])]
    Create {
        name: String,
        /// Start it with the files of this directory
        #[arg(long, value_name = "DIR")]
        from: Option<PathBuf>,
        /// The trust of the sandboxes that write it; no more trusted work may read it
        #[arg(long, default_value = "external", value_parser = trust)]
        trust: Trust,
    },
    /// List volumes, each with a tree that `hotcell checkout` takes
    #[command(after_help = examples!["hotcell volume list"])]
    List,
    /// Delete a volume with its files
    #[command(after_help = examples!["hotcell volume rm models"])]
    Rm { name: String },
}

pub(super) fn volume_mount(text: &str) -> Result<VolumeMount, String> {
    let (text, read_only) = text.strip_suffix(":ro").map_or((text, false), |rest| (rest, true));
    let (name, path) = text.split_once(':').ok_or("write NAME:PATH, such as models:/data")?;
    Ok(VolumeMount { name: name.into(), path: path.into(), read_only })
}
