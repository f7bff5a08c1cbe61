//! The entries of a layer's tar archive.
//!
//! The `tar` crate decodes each header, but does not join them: it would read a long name of any
//! size into memory, and it splits pax records at line breaks, which a file capability can hold.

use std::collections::BTreeMap;

use hotcell_ext4::{Device, Time};
use tar::Header;

use super::LayerError::{self, Malformed};
use super::limits::within;
use super::pax::Pax;
use super::stream::Stream;
use crate::shown;

const BLOCK_BYTES: usize = 512;
const MAX_EXTENSION_BYTES: u64 = 1 << 20;
const MAX_EXTENSIONS: usize = 16;
const BAD_NUMBER: LayerError = Malformed("a header has a number that is damaged or out of range");

pub struct Entry {
    pub path: Vec<u8>,
    pub kind: EntryKind,
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub time: Time,
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

pub enum EntryKind {
    /// The caller reads its content from the stream.
    File {
        size: u64,
    },
    HardLink(Vec<u8>),
    Symlink(Vec<u8>),
    Directory,
    CharacterDevice(Device),
    BlockDevice(Device),
    Fifo,
}

/// What the headers before an entry say about it.
#[derive(Default)]
struct Extensions {
    pax: Option<Pax>,
    path: Option<Vec<u8>>,
    target: Option<Vec<u8>>,
}

pub fn next(stream: &mut Stream<'_>) -> Result<Option<Entry>, LayerError> {
    let mut extensions = Extensions::default();
    for _ in 0..=MAX_EXTENSIONS {
        let Some(header) = header(stream)? else {
            return match extensions {
                Extensions { pax: None, path: None, target: None } => Ok(None),
                _ => Err(LayerError::Truncated),
            };
        };
        match header.as_old().linkflag {
            [b'x'] => extensions.pax = Some(Pax::parse(&extension(&header, stream)?)?),
            [b'L'] => extensions.path = Some(until_nul(extension(&header, stream)?)),
            [b'K'] => extensions.target = Some(until_nul(extension(&header, stream)?)),
            // Container runtimes ignore global headers too.
            [b'g'] => drop(extension(&header, stream)?),
            _ => return entry(&header, extensions).map(Some),
        }
    }
    Err(Malformed("an entry has too many extended headers"))
}

/// Some tools end a layer with no padding or end mark. If more is missing, its diff id tells.
fn header(stream: &mut Stream<'_>) -> Result<Option<Header>, LayerError> {
    let padding = stream.position().wrapping_neg() as usize % BLOCK_BYTES;
    stream.fill(&mut [0; BLOCK_BYTES][..padding])?;
    let mut block = [0; BLOCK_BYTES];
    let read = stream.fill(&mut block)?;
    if block == [0; BLOCK_BYTES] {
        return Ok(None);
    } else if read < BLOCK_BYTES {
        return Err(LayerError::Truncated);
    }
    let header = Header::from_byte_slice(&block).clone();
    block[148..156].fill(b' ');
    if header.cksum().ok() != Some(block.iter().copied().map(u32::from).sum()) {
        return Err(Malformed("a header has a wrong checksum, or this is no tar archive"));
    }
    Ok(Some(header))
}

fn extension(header: &Header, stream: &mut Stream<'_>) -> Result<Vec<u8>, LayerError> {
    let size = unsigned(&header.as_old().size)?;
    within(size, MAX_EXTENSION_BYTES, "bytes in an extended header")?;
    let mut bytes = vec![0; size as usize];
    stream.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn entry(header: &Header, extensions: Extensions) -> Result<Entry, LayerError> {
    let (fields, pax) = (header.as_old(), extensions.pax.unwrap_or_default());
    let text = |key, long: Option<Vec<u8>>| long.or_else(|| pax.get(key).map(<[u8]>::to_vec));
    let path = text("path", extensions.path).unwrap_or_else(|| header.path_bytes().into_owned());
    let target = text("linkpath", extensions.target)
        .unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into_owned());
    let number = |key, field| pax.number(key)?.map_or_else(|| unsigned(field), Ok);
    let id = |key, field| u32::try_from(number(key, field)?).or(Err(BAD_NUMBER));
    let unsupported = |what| LayerError::Unsupported(format!("`{}` is {what}", shown(&path)));
    if fields.linkflag == [b'S'] || !pax.below("GNU.sparse.").is_empty() {
        return Err(unsupported("stored as a sparse file"));
    }
    // Only a file has content, whatever size the others claim.
    let kind = match fields.linkflag[0] {
        0 if path.ends_with(b"/") => EntryKind::Directory,
        0 | b'0' | b'7' => EntryKind::File { size: number("size", &fields.size[..])? },
        b'1' => EntryKind::HardLink(target),
        b'2' => EntryKind::Symlink(target),
        b'3' => EntryKind::CharacterDevice(device(header).ok_or(BAD_NUMBER)?),
        b'4' => EntryKind::BlockDevice(device(header).ok_or(BAD_NUMBER)?),
        b'5' => EntryKind::Directory,
        b'6' => EntryKind::Fifo,
        _ => return Err(unsupported("of an unknown kind")),
    };
    Ok(Entry {
        kind,
        mode: (unsigned(&fields.mode)? & 0o7777) as u16,
        uid: id("uid", &fields.uid[..])?,
        gid: id("gid", &fields.gid[..])?,
        time: match pax.mtime()? {
            Some(time) => time,
            None => Time { seconds: signed(&fields.mtime).ok_or(BAD_NUMBER)?, nanos: 0 },
        },
        xattrs: pax.below("SCHILY.xattr."),
        path,
    })
}

fn device(header: &Header) -> Option<Device> {
    let number = |at: usize| u32::try_from(signed(&header.as_bytes()[at..at + 8])?).ok();
    Device::new(number(329)?, number(337)?)
}

/// Octal, where blank is zero, or two's complement after a leading one bit.
fn signed(field: &[u8]) -> Option<i64> {
    if let [first @ 0x80..=0xff, rest @ ..] = field {
        let top = i64::from((first << 1).cast_signed() >> 1);
        return rest
            .iter()
            .try_fold(top, |sum, &byte| Some(sum.checked_mul(256)? | i64::from(byte)));
    }
    let digits = str::from_utf8(field).ok()?.trim_matches([' ', '\0']);
    digits.chars().try_fold(0, |sum, digit| Some(sum * 8 + i64::from(digit.to_digit(8)?)))
}

fn unsigned(field: &[u8]) -> Result<u64, LayerError> {
    signed(field).and_then(|number| number.try_into().ok()).ok_or(BAD_NUMBER)
}

fn until_nul(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.truncate(bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len()));
    bytes
}
