//! One entry: its header, joined with the extended headers before it.

use std::collections::BTreeMap;
use std::io::Read;

use tar::Header;

use crate::pax::Pax;
use crate::sparse::Sparse;
use crate::{Error, Result};

const BAD_NUMBER: Error = Error::Malformed("a header has a number that is damaged or out of range");

/// Numbers are parsed on demand, so a damaged field matters only to a caller that uses it.
pub struct Entry {
    pub path: Vec<u8>,
    pub kind: EntryKind,
    header: Header,
    pax: Pax,
    gnu_sparse: Option<Sparse>,
}

pub enum EntryKind {
    File,
    HardLink(Vec<u8>),
    Symlink(Vec<u8>),
    Directory,
    CharacterDevice,
    BlockDevice,
    Fifo,
    /// Any other type flag.
    Other(u8),
}

/// What the extended headers of an entry say about it.
#[derive(Default)]
pub(crate) struct Extensions {
    pub pax: Option<Pax>,
    pub path: Option<Vec<u8>>,
    pub target: Option<Vec<u8>>,
    pub gnu_sparse: Option<Sparse>,
}

impl Entry {
    pub(crate) fn new(header: Header, extensions: Extensions) -> Self {
        let pax = extensions.pax.unwrap_or_default();
        let from_pax = |key| pax.get(key).map(<[u8]>::to_vec);
        // The ordinary name of a sparse file in a pax archive is only a placeholder.
        let path = from_pax("GNU.sparse.name")
            .or(extensions.path)
            .or_else(|| from_pax("path"))
            .unwrap_or_else(|| header.path_bytes().into_owned());
        let target = (extensions.target.or_else(|| from_pax("linkpath")))
            .unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into_owned());
        let kind = match header.as_old().linkflag[0] {
            0 if path.ends_with(b"/") => EntryKind::Directory,
            0 | b'0' | b'7' | b'S' => EntryKind::File,
            b'1' => EntryKind::HardLink(target),
            b'2' => EntryKind::Symlink(target),
            b'3' => EntryKind::CharacterDevice,
            b'4' => EntryKind::BlockDevice,
            b'5' => EntryKind::Directory,
            b'6' => EntryKind::Fifo,
            flag => EntryKind::Other(flag),
        };
        Self { path, kind, header, pax, gnu_sparse: extensions.gnu_sparse }
    }

    /// The bytes that follow the header, without padding. A sparse file is larger once expanded.
    pub fn stored_size(&self) -> Result<u64> {
        self.number("size", &self.header.as_old().size)
    }

    /// The permissions, with the setuid, setgid and sticky bits.
    pub fn mode(&self) -> Result<u16> {
        Ok((unsigned(&self.header.as_old().mode)? & 0o7777) as u16)
    }

    /// The user and group ids.
    pub fn owner(&self) -> Result<(u32, u32)> {
        let id = |key, field| u32::try_from(self.number(key, field)?).or(Err(BAD_NUMBER));
        Ok((id("uid", &self.header.as_old().uid)?, id("gid", &self.header.as_old().gid)?))
    }

    /// Seconds since 1970, and nanoseconds.
    pub fn mtime(&self) -> Result<(i64, u32)> {
        match self.pax.mtime()? {
            Some(time) => Ok(time),
            None => Ok((signed(&self.header.as_old().mtime).ok_or(BAD_NUMBER)?, 0)),
        }
    }

    /// Passes a device's major and minor numbers to `make`, which refuses those out of its range.
    pub fn device<T>(&self, make: impl FnOnce(u32, u32) -> Option<T>) -> Result<T> {
        let number = |at: usize| u32::try_from(signed(&self.header.as_bytes()[at..at + 8])?).ok();
        number(329).zip(number(337)).and_then(|(major, minor)| make(major, minor)).ok_or(BAD_NUMBER)
    }

    pub fn xattrs(&self) -> BTreeMap<Vec<u8>, Vec<u8>> {
        let records = self.pax.with_prefix("SCHILY.xattr.");
        records.map(|(name, value)| (name.to_vec(), value.to_vec())).collect()
    }

    pub fn is_sparse(&self) -> bool {
        self.gnu_sparse.is_some() || self.pax.with_prefix("GNU.sparse.").next().is_some()
    }

    /// Returns a file's size and its content, with any holes filled in. `stored` must give the
    /// entry's [`Entry::stored_size`] bytes.
    pub fn content<R: Read>(&self, stored: R) -> Result<(u64, impl Read + use<R>)> {
        let layout = match &self.gnu_sparse {
            Some(sparse) => sparse.clone(),
            None => {
                Sparse::from_pax(&self.pax)?.unwrap_or(Sparse::without_holes(self.stored_size()?))
            }
        };
        Ok((layout.size, layout.expand(stored)?))
    }

    fn number(&self, pax_key: &str, field: &[u8]) -> Result<u64> {
        self.pax.number(pax_key)?.map_or_else(|| unsigned(field), Ok)
    }
}

/// A field is octal, and blank for zero. If its first bit is set, it is in two's complement instead.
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

pub(crate) fn unsigned(field: &[u8]) -> Result<u64> {
    signed(field).and_then(|number| number.try_into().ok()).ok_or(BAD_NUMBER)
}
