//! Writes the changes between two stored trees into a running sandbox.

use std::io::Read;
use std::sync::Arc;

use hotcell_api::{Code, MAX_INPUT_BYTES, Result};
use hotcell_store::{Change, Digest, Item, Kind};
use hotcell_tenant::{Tenant, WorkClass};

use super::files::Files;

/// Makes `changes` below the directory `prefix` of the workspace. Repeating it is harmless.
pub(super) async fn push(
    tenant: &Arc<Tenant>,
    files: &Files,
    prefix: &str,
    changes: &[Change],
) -> Result<()> {
    let at = |change: &Change| files.at([prefix.as_bytes(), change.path.as_bytes()].concat());
    let is_file = |side: Option<Item>| {
        side.is_some_and(|it| matches!(it.kind, Kind::File | Kind::Executable))
    };
    // Backwards, so that a directory is empty when its turn comes.
    for change in changes
        .iter()
        .rev()
        .filter(|it| it.before.is_some() && !(is_file(it.before) && is_file(it.after)))
    {
        // As in git, ignored files give way to a file that replaces their directory.
        match at(change)?.remove(change.after.is_some()).await {
            Err(error) if error.code == Code::FileNotFound => {}
            // As in git, a directory stays if it holds ignored files.
            Err(error) if error.code == Code::Conflict && change.after.is_none() => {}
            removed => removed?,
        }
    }
    for (change, item) in changes.iter().filter_map(|change| Some((change, change.after?))) {
        let file = at(change)?;
        match item.kind {
            Kind::Directory => drop(file.make_directory().await?),
            Kind::Symlink => {
                let target = next_piece(tenant, open(tenant, item.digest).await?).await?.1;
                file.symlink(target).await?;
            }
            Kind::File | Kind::Executable => {
                let mode = if item.kind == Kind::Executable { 0o755 } else { 0o644 };
                let keeps_mode = change.before.is_some_and(|before| before.kind == item.kind);
                let mut content = open(tenant, item.digest).await?;
                let writer = file.write((!keeps_mode).then_some(mode)).await?;
                loop {
                    let piece;
                    (content, piece) = next_piece(tenant, content).await?;
                    if piece.len() < MAX_INPUT_BYTES {
                        writer.finish(piece).await?;
                        break;
                    }
                    writer.write(&piece).await?;
                }
            }
        }
    }
    Ok(())
}

type Content = Box<dyn Read + Send>;

async fn open(tenant: &Arc<Tenant>, blob: Digest) -> Result<Content> {
    tenant.compute(WorkClass::Long, move |it| Ok(it.store.blob(blob)?.1)).await
}

async fn next_piece(tenant: &Arc<Tenant>, mut content: Content) -> Result<(Content, Vec<u8>)> {
    let read = move |_: &Tenant| {
        let mut piece = Vec::new();
        (&mut content).take(MAX_INPUT_BYTES as u64).read_to_end(&mut piece)?;
        Ok((content, piece))
    };
    tenant.compute(WorkClass::Short, read).await
}
