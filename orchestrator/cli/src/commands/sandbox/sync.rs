//! `hotcell sandbox sync`.

use anyhow::{Result, ensure};
use hotcell_api::{Sandbox, SyncRequest, Synced};
use hotcell_store::Node;

use crate::arguments::Tree;
use crate::client::Client;
use crate::commands::download::CONFLICT;
use crate::terminal::{note, print_json};

pub fn run(client: &Client, id: &str, mut tree: Tree, markers: bool, json: bool) -> Result<u8> {
    let sandbox: Sandbox = client.get(&["sandboxes", id], &[])?;
    tree.with_git |= sandbox.git_dir.is_some() && tree.tar.is_none();
    let input = tree.capture()?;
    // Otherwise, a sync from the wrong directory would replace nearly every file.
    ensure!(
        tree.tar.is_some() || input.spec.origin.directory == sandbox.origin.directory,
        "the sandbox was made from another directory of the repository; name that one with --repo"
    );
    let base = input.spec.base.unwrap_or_else(Node::empty_digest);
    let request = SyncRequest { base, git_dir: input.spec.git_dir, markers };
    let synced: Synced =
        input.with_upload(client, || client.post(&["sandboxes", id, "sync"], &request))?;
    synced.conflicts.iter().for_each(|path| note(format_args!("conflict: {path}")));
    synced.notices.iter().for_each(note);
    note(match synced.conflicts.is_empty() {
        true => format!("the sandbox {id} is synced"),
        false => format!(
            "the sandbox {id} is synced; resolve the lines between <<<<<<< and >>>>>>> there. A path without such lines is as the sandbox had it"
        ),
    });
    json.then(|| print_json(&synced)).transpose()?;
    Ok(if synced.conflicts.is_empty() { 0 } else { CONFLICT })
}
