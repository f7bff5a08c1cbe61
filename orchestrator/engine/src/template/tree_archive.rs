//! Writes a part of a stored tree as the archive that a step extracts.

use std::io::{Read, Write};

use hotcell_api::{Code, Result};
use hotcell_copy::TOP;
use hotcell_protocol::escape_start;
use hotcell_store::{Digest, Item, Kind, Nodes, Store};
use hotcell_tar::{Attributes, NewEntry, Writer};

pub fn write(store: &Store, tree: Digest, path: &str, target: impl Write) -> Result<()> {
    let (mut item, mut name) = (Item::directory(tree), TOP);
    for next in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
        let node = item.is_directory().then(|| store.node(item.digest)).transpose()?;
        let missing = || format!("the tree has no \"{}\"", escape_start(path.as_bytes(), 200));
        item = node
            .and_then(|node| node.entries().get(next.as_bytes()).copied())
            .ok_or_else(|| Code::BuildFailed.because(missing()))?;
        name = if item.is_directory() { TOP } else { next.as_bytes() };
    }
    let mut archive = Writer::new(target);
    add(store, &mut archive, name, item)?;
    Ok(archive.finish()?)
}

fn add(store: &Store, archive: &mut Writer<impl Write>, path: &[u8], item: Item) -> Result<()> {
    let attributes = &Attributes::with_mode(if item.kind == Kind::File { 0o644 } else { 0o755 });
    if item.is_directory() {
        archive.append(path, NewEntry::Directory, attributes)?;
        let entries = store.node(item.digest)?.into_entries().into_iter();
        return entries
            .into_iter()
            .try_for_each(|(name, item)| add(store, archive, &[path, b"/", &name].concat(), item));
    }
    let (size, mut content) = store.blob(item.digest)?;
    if item.kind != Kind::Symlink {
        return Ok(archive.append(
            path,
            NewEntry::File { size, content: &mut content },
            attributes,
        )?);
    }
    let mut target = Vec::new();
    content.read_to_end(&mut target)?;
    Ok(archive.append(path, NewEntry::Symlink(&target), attributes)?)
}
