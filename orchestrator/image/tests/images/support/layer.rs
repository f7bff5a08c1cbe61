//! Layers with any entry, well-formed or not.

use std::fs::File;
use std::io::Write;

use hotcell_image::{Compression, Digest, Limits, Summary, UnpackError, unpack};
use tar::{EntryType, Header};
use tempfile::NamedTempFile;

#[derive(Clone)]
pub struct Item {
    pub header: Header,
    pax: Vec<(String, Vec<u8>)>,
    content: Vec<u8>,
}

pub fn item(kind: EntryType, path: &str) -> Item {
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_size(0);
    header.set_mode(0o750);
    header.set_mtime(1_000_000);
    Item { header, pax: Vec::new(), content: Vec::new() }.pax("path", path)
}

pub fn file(path: &str, content: impl Into<Vec<u8>>) -> Item {
    let mut file = Item { content: content.into(), ..item(EntryType::Regular, path) };
    file.header.set_size(file.content.len() as u64);
    file
}

pub fn dir(path: &str) -> Item {
    item(EntryType::Directory, path)
}

pub fn symlink(path: &str, target: &str) -> Item {
    item(EntryType::Symlink, path).pax("linkpath", target)
}

pub fn link(path: &str, target: &str) -> Item {
    item(EntryType::Link, path).pax("linkpath", target)
}

pub fn device(kind: EntryType, path: &str, major: u32, minor: u32) -> Item {
    let mut device = item(kind, path);
    device.header.set_device_major(major).unwrap();
    device.header.set_device_minor(minor).unwrap();
    device
}

impl Item {
    pub fn pax(mut self, key: &str, value: impl Into<Vec<u8>>) -> Self {
        self.pax.push((key.to_owned(), value.into()));
        self
    }

    pub fn xattr(self, name: &str, value: impl Into<Vec<u8>>) -> Self {
        self.pax(&format!("SCHILY.xattr.{name}"), value)
    }

    pub fn mode(mut self, mode: u32) -> Self {
        self.header.set_mode(mode);
        self
    }
}

pub fn tar(items: &[Item]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for Item { mut header, pax, content } in items.iter().cloned() {
        let records = pax.iter().map(|(key, value)| (key.as_str(), value.as_slice()));
        builder.append_pax_extensions(records).unwrap();
        header.set_cksum();
        builder.append(&header, content.as_slice()).unwrap();
    }
    builder.into_inner().unwrap()
}

pub fn compress(tar: &[u8], compression: Compression) -> Vec<u8> {
    match compression {
        Compression::None => tar.to_vec(),
        Compression::Zstd => zstd::encode_all(tar, 1).unwrap(),
        Compression::Gzip => {
            let mut encoder =
                flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            encoder.write_all(tar).unwrap();
            encoder.finish().unwrap()
        }
    }
}

pub type Layer = (File, Compression, Digest);

/// Leaves the file's position at its end, which must not matter.
pub fn stored(bytes: &[u8], compression: Compression, diff_id: Digest) -> Layer {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    (file, compression, diff_id)
}

pub fn plain(tar: &[u8]) -> Layer {
    stored(tar, Compression::None, Digest::sha256(tar))
}

pub fn unpacked(layers: &[Layer], limits: Limits) -> Result<(NamedTempFile, Summary), UnpackError> {
    let target = NamedTempFile::new().unwrap();
    let summary = unpack(layers, &limits, &tempfile::tempfile().unwrap(), target.as_file())?;
    Ok((target, summary))
}

pub fn unpacked_tars(tars: &[Vec<u8>]) -> Result<(NamedTempFile, Summary), UnpackError> {
    unpacked(&Vec::from_iter(tars.iter().map(|tar| plain(tar))), Limits::default())
}
