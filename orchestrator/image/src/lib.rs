//! Turns an OCI image into an ext4 root image, in two halves for two processes.
//!
//! [`fetch`] needs the network and the credentials. [`unpack`] needs only open descriptors, so it
//! can run with neither.

mod compression;
mod decompress;
mod digest;
mod fetch;
mod file_range;
mod unpack;

pub use self::compression::Compression;
pub use self::decompress::decompress;
pub use self::digest::{Digest, Hasher};
pub use self::fetch::{
    Config, FetchError, FetchOptions, Image, Layer, Mirror, Progress, Source, fetch, fetch_through,
};
pub use self::unpack::{
    LayerError, Limits, Summary, UnpackError, unpack, unpack_overlay, write_upper_layer,
};

/// The limit on each long name and pax header in a tar archive.
const MAX_TAR_HEADER_BYTES: u64 = 1 << 20;

/// Text from an image or a registry, made fit for a message.
fn escaped(text: impl AsRef<[u8]>) -> String {
    const LIMIT: usize = 300;
    let text = text.as_ref();
    hotcell_protocol::escape(&text[..text.len().min(LIMIT)])
        + if text.len() > LIMIT { "..." } else { "" }
}
