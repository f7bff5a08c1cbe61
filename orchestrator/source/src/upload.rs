//! Finds the objects that the receiver lacks, and writes them as a pack.

use std::collections::HashSet;
use std::io::{BufWriter, Write};

use hotcell_store::{Digest, pack};

use crate::error::{Error, Result};
use crate::objects::{Object, Objects};

const MAX_DIGESTS_PER_QUESTION: usize = 10_000;
const BUFFER_BYTES: usize = 64 << 10;

/// The objects to send.
pub struct Upload<'a> {
    /// Every tree comes after what it names.
    ordered: Vec<(Digest, &'a Object)>,
    bytes: u64,
}

impl<'a> Upload<'a> {
    pub(crate) fn plan<E: From<Error>>(
        objects: &'a Objects,
        roots: &[Digest],
        mut missing: impl FnMut(&[Digest]) -> Result<Vec<Digest>, E>,
    ) -> Result<Self, E> {
        let mut asked = HashSet::new();
        let mut wanted = HashSet::new();
        let mut level = roots.to_vec();
        while !level.is_empty() {
            level.retain(|digest| asked.insert(*digest));
            let mut below = Vec::new();
            for question in level.chunks(MAX_DIGESTS_PER_QUESTION) {
                let answer: HashSet<Digest> = missing(question)?.into_iter().collect();
                for &digest in question.iter().filter(|digest| answer.contains(digest)) {
                    wanted.insert(digest);
                    if let Object::Tree(node) = objects.get(digest)? {
                        below.extend(node.entries().values().map(|item| item.digest));
                    }
                }
            }
            level = below;
        }
        let mut upload = Self { ordered: Vec::with_capacity(wanted.len()), bytes: 0 };
        for &root in roots {
            upload.add_children_first(objects, root, &mut wanted)?;
        }
        Ok(upload)
    }

    pub fn is_empty(&self) -> bool {
        self.ordered.is_empty()
    }

    pub fn objects(&self) -> u64 {
        self.ordered.len() as u64
    }

    /// The size of the objects, without the pack's framing.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Writes a [`hotcell_store::pack`] stream: each object once, every tree after what it names.
    /// Blobs are hashed again; if one has changed, the stream stops short of its end mark.
    pub fn write_pack(&self, out: impl Write) -> Result<(), Error> {
        let mut writer = pack::Writer::new(BufWriter::with_capacity(BUFFER_BYTES, out))?;
        for &(digest, object) in &self.ordered {
            match object {
                Object::Tree(node) => writer.node(node)?,
                Object::Blob { size, origin } => origin.send(digest, *size, writer.blob(*size)?)?,
            }
        }
        Ok(writer.finish()?)
    }

    fn add_children_first(
        &mut self,
        objects: &'a Objects,
        digest: Digest,
        wanted: &mut HashSet<Digest>,
    ) -> Result<()> {
        if !wanted.remove(&digest) {
            return Ok(());
        }
        let object = objects.get(digest)?;
        match object {
            Object::Tree(node) => {
                for item in node.entries().values() {
                    self.add_children_first(objects, item.digest, wanted)?;
                }
                self.bytes += node.encode().len() as u64;
            }
            Object::Blob { size, .. } => self.bytes += size,
        }
        self.ordered.push((digest, object));
        Ok(())
    }
}
