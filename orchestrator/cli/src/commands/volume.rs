//! `hotcell volume`.

use anyhow::Result;
use hotcell_api::{Volume, VolumeRequest, word};

use super::input::Input;
use crate::arguments::VolumeCommand;
use crate::client::Client;
use crate::terminal::{print_json, print_line, print_list, short_time};

pub fn run(command: VolumeCommand, json: bool) -> Result<u8> {
    let client = Client::connect()?;
    match command {
        VolumeCommand::Create { name, from, trust } => {
            let tree =
                from.map(|directory| Input::of_directory(&directory)?.send(&client)).transpose()?;
            let volume: Volume = client.post(&["volumes"], &VolumeRequest { name, trust, tree })?;
            if json { print_json(&volume) } else { print_line(volume.name) }.map(|()| 0)
        }
        VolumeCommand::List => {
            let volumes: Vec<Volume> = client.list(&["volumes"], &[], "volumes", u32::MAX)?;
            print_list(&volumes, json, ["VOLUME", "TRUST", "SAVED (UTC)", "WRITER", "TREE"], |it| {
                let writer = it.writer.clone().unwrap_or_else(|| "-".into());
                [
                    it.name.clone(),
                    word(it.trust),
                    short_time(&it.saved_at),
                    writer,
                    it.tree.to_string(),
                ]
            })
        }
        VolumeCommand::Rm { name } => client.delete(&["volumes", &name]).map(|()| 0),
    }
}
