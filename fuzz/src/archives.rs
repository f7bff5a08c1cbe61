//! The layers of images, and the archives that tenants upload.

use std::fs::File;
use std::io::sink;

use hotcell_image::{Compression, Digest, Limits};

use crate::{file_with, made_by};

const FILES: &str = "mkdir -p t/d/e; cd t; echo a > d/f; ln d/f hard; ln -s d/e link; : > d/.wh.gone; : > d/e/.wh..wh..opq
    echo b > d/$(printf %0120d 0); truncate -s 100k sparse; echo c >> sparse";

/// Gives each tar header the checksum that no mutation would find.
fn with_checksums(input: &[u8]) -> Vec<u8> {
    let mut bytes = input.to_vec();
    for header in
        bytes.as_chunks_mut::<512>().0.iter_mut().filter(|it| it[257..].starts_with(b"ustar"))
    {
        header[148..156].fill(b' ');
        let sum: u32 = header.iter().copied().map(u32::from).sum();
        header[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    bytes
}

/// Unpacks a layer twice over, so that it also replaces and removes its own files.
pub fn unpack(input: &[u8], image: &File) -> bool {
    let (bytes, scratch) = (with_checksums(input), file_with(b""));
    let layers = [(); 2].map(|()| (file_with(&bytes), Compression::None, Digest::sha256(&bytes)));
    let limits =
        Limits { bytes: 4 << 20, entries: 5000, metadata_bytes: 1 << 20, ..Limits::default() };
    let _ = hotcell_image::write_upper_layer(&layers, 1, &limits, &scratch, sink());
    hotcell_image::unpack_overlay(&layers, &limits, &scratch, image).is_ok()
}

pub fn layer(input: &[u8]) -> bool {
    unpack(input, &file_with(b""))
}

pub fn tar_seeds() -> Vec<Vec<u8>> {
    made_by(&format!(
        "{FILES}; rm sparse; mkfifo fifo; tar -cb1 --format=gnu -f ../out/gnu .
        tar -cb1 --format=pax --pax-option=SCHILY.xattr.user.a:=b -f ../out/pax ."
    ))
}

pub fn upload(input: &[u8]) -> bool {
    let archive = file_with(&with_checksums(input));
    let Ok(capture) = hotcell_source::read_archive(archive, "upload".as_ref(), file_with(b""))
    else {
        return false;
    };
    let upload = capture.plan_upload(|all| Ok::<_, hotcell_source::Error>(all.to_vec())).unwrap();
    upload.write_pack(sink()).unwrap();
    true
}

pub fn upload_seeds() -> Vec<Vec<u8>> {
    made_by(&format!(
        "{FILES}; tar -cSb1 --format=gnu -f ../out/gnu .; tar -cb1 --format=pax -f ../out/pax d
        tar -czf ../out/gzip d; python3 -m zipfile -c ../out/zip d"
    ))
}
