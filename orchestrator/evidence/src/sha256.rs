//! SHA-256, which other tools need in a receipt's subjects.

use std::io::{self, Write};

use ring::digest::{Context, SHA256};

#[derive(Clone)]
pub struct Sha256(Context);

impl Default for Sha256 {
    fn default() -> Self {
        Self(Context::new(&SHA256))
    }
}

impl Sha256 {
    pub fn update(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.update(bytes);
        self
    }

    /// The digest of all bytes so far, as `sha256:HEX`.
    pub fn digest(&self) -> String {
        format!("sha256:{}", crate::hex(self.0.clone().finish().as_ref()))
    }
}

impl Write for Sha256 {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
