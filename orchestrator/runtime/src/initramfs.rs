//! Writes cpio archives. The kernel unpacks several in a row as one, so a part that changes often,
//! such as the agent, is appended to a part that `setup` built.

use std::io::{self, Write};

use cpio::newc::{Builder, trailer};

#[derive(Default)]
pub struct Archive(Vec<u8>);

impl Archive {
    pub fn directory(&mut self, path: &str) -> io::Result<()> {
        self.add(path, 0o040_755, &[])
    }

    pub fn file(&mut self, path: &str, content: &[u8]) -> io::Result<()> {
        self.add(path, 0o100_755, content)
    }

    pub fn finish(self) -> io::Result<Vec<u8>> {
        trailer(self.0)
    }

    fn add(&mut self, path: &str, mode: u32, content: &[u8]) -> io::Result<()> {
        let size = u32::try_from(content.len()).map_err(io::Error::other)?;
        let mut entry = Builder::new(path).mode(mode).write(&mut self.0, size);
        entry.write_all(content)?;
        entry.finish().map(drop)
    }
}
