//! A stream of objects, for sending many in one request. It carries no digests: the receiver
//! hashes everything itself.

use std::io::{self, Read, Write};

use crate::{Digest, Error, IoContext, Node, Result, Store, supervision};

const MAGIC: &[u8; 8] = b"hcpack1\n";
const END: u8 = 0;
const BLOB: u8 = 1;
const TREE: u8 = 2;
/// Limits a node's size, because storing it takes several copies in memory.
const MAX_NODE_BYTES: u64 = 40 << 20;

pub struct Writer<W>(W);

impl<W: Write> Writer<W> {
    pub fn new(mut target: W) -> Result<Self> {
        target.write_all(MAGIC).cannot(sending)?;
        Ok(Self(target))
    }

    /// Starts a blob. The caller must write exactly `size` bytes to the returned writer.
    pub fn blob(&mut self, size: u64) -> Result<&mut W> {
        self.header(BLOB, size)?;
        Ok(&mut self.0)
    }

    pub fn node(&mut self, node: &Node) -> Result<()> {
        let encoding = node.encode();
        self.header(TREE, encoding.len() as u64)?;
        self.0.write_all(&encoding).cannot(sending)
    }

    pub fn finish(mut self) -> Result<()> {
        self.end()
    }

    /// Like [`Writer::finish`], for a caller that still needs the target.
    pub fn end(&mut self) -> Result<()> {
        self.header(END, 0)?;
        self.0.flush().cannot(sending)
    }

    /// Returns the underlying writer.
    pub fn target(&mut self) -> &mut W {
        &mut self.0
    }

    fn header(&mut self, tag: u8, size: u64) -> Result<()> {
        self.0
            .write_all(&[tag])
            .and_then(|()| self.0.write_all(&size.to_le_bytes()))
            .cannot(sending)
    }
}

pub enum Object<'a> {
    Blob { size: u64, content: &'a mut dyn Read },
    Tree(Node),
}

/// Passes each object to `receive`, which must read each blob to its end.
pub fn read(
    mut source: impl Read,
    mut receive: impl FnMut(Object<'_>) -> Result<()>,
) -> Result<()> {
    if read_array(&mut source)? != *MAGIC {
        return Err(Error::Invalid("this is no Hotcell pack of version 1".into()));
    }
    loop {
        let [tag] = read_array(&mut source)?;
        let size = u64::from_le_bytes(read_array(&mut source)?);
        let mut content = source.by_ref().take(size);
        match tag {
            END => return Ok(()),
            BLOB => {
                receive(Object::Blob { size, content: &mut content }).map_err(explain_truncation)?
            }
            TREE if size > MAX_NODE_BYTES => {
                return Err(Error::Limit(format!(
                    "a directory's listing, which has 42 bytes and a name for each entry, is past the \
                     limit of {MAX_NODE_BYTES} bytes; spread its files over several directories"
                )));
            }
            TREE => {
                supervision::before_step(size)?;
                let mut encoding = Vec::new();
                content.read_to_end(&mut encoding).cannot(receiving)?;
                if content.limit() == 0 {
                    let node = Node::decode(&encoding)?;
                    drop(encoding);
                    receive(Object::Tree(node))?;
                }
            }
            _ => return Err(Error::Invalid("the pack has an unknown object".into())),
        }
        if content.limit() > 0 {
            return Err(truncated_error());
        }
    }
}

/// Stores a pack, in which each tree must follow its children, and returns the number of objects.
/// `admit` sees the size of each object before it is stored, and may refuse it.
pub fn import(
    store: &Store,
    source: impl Read,
    admit: impl FnMut(u64) -> io::Result<()>,
) -> Result<u64> {
    import_observed(store, source, admit, |_, _| Ok(()))
}

/// Like [`import`], and calls `observe` for each object. For a tree, that happens before it is
/// stored.
pub fn import_observed(
    store: &Store,
    source: impl Read,
    mut admit: impl FnMut(u64) -> io::Result<()>,
    mut observe: impl FnMut(Digest, Option<&Node>) -> io::Result<()>,
) -> Result<u64> {
    let mut batch = store.batch();
    let mut count = 0;
    read(source, |object| {
        count += 1;
        let size = match &object {
            Object::Blob { size, .. } => *size,
            Object::Tree(node) => node.encode().len() as u64,
        };
        admit(size.saturating_add(Store::OBJECT_OVERHEAD_BYTES)).cannot(receiving)?;
        match object {
            Object::Blob { size, content } => {
                observe(batch.put_blob(content, size)?, None).cannot(receiving)
            }
            Object::Tree(node) => {
                observe(node.digest(), Some(&node)).cannot(receiving)?;
                batch.put_node(node).map(drop)
            }
        }
    })?;
    batch.commit()?;
    Ok(count)
}

fn read_array<const N: usize>(source: &mut impl Read) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    source.read_exact(&mut bytes).cannot(receiving).map_err(explain_truncation)?;
    Ok(bytes)
}

fn explain_truncation(error: Error) -> Error {
    match error {
        Error::Io { cause, .. } if cause.kind() == io::ErrorKind::UnexpectedEof => {
            truncated_error()
        }
        other => other,
    }
}

fn truncated_error() -> Error {
    Error::Invalid("the pack is cut short; send it again".into())
}

fn sending() -> &'static str {
    "send a pack"
}

fn receiving() -> &'static str {
    "receive a pack"
}
