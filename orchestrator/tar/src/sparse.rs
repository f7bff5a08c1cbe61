//! Sparse files, in the old GNU format and in GNU's pax formats 0.0, 0.1 and 1.0.

use std::io::{self, Read};

use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use crate::entry::unsigned;
use crate::pax::{self, Pax};
use crate::{BLOCK_BYTES, Error, Result};

const MAX_MAP_NUMBERS: u64 = 2 << 20;
const MALFORMED: Error = Error::Malformed("the map of a sparse file is malformed or too large");

/// Where a file has data. The archive stores only those regions, one after another.
#[derive(Clone)]
pub struct Sparse {
    pub size: u64,
    /// The offset and the length of each region. `None` if this map is at the start of the content.
    map: Option<Vec<u64>>,
}

/// Reads the old GNU format's map, which starts in the header and goes on in the blocks after it.
pub fn read_gnu_map(header: &Header, input: &mut impl Read, max_bytes: u64) -> Result<Sparse> {
    let header = header.as_gnu().ok_or(MALFORMED)?;
    let mut map = Vec::new();
    let mut add = |regions: &[GnuSparseHeader]| -> Result<()> {
        for region in regions.iter().filter(|region| !region.is_empty()) {
            map.extend([unsigned(&region.offset)?, unsigned(&region.numbytes)?]);
        }
        Ok(())
    };
    add(&header.sparse)?;
    let (mut has_more, mut bytes_left) = (header.is_extended(), max_bytes);
    while has_more {
        bytes_left = bytes_left.checked_sub(BLOCK_BYTES as u64).ok_or(Error::HeaderTooLarge)?;
        let mut block = GnuExtSparseHeader::new();
        input.read_exact(block.as_mut_bytes())?;
        add(block.sparse())?;
        has_more = block.is_extended();
    }
    Ok(Sparse { size: unsigned(&header.realsize)?, map: Some(map) })
}

impl Sparse {
    pub fn without_holes(size: u64) -> Self {
        Self { size, map: Some(vec![0, size]) }
    }

    /// Returns `None` for a file that is not sparse.
    pub fn from_pax(pax: &Pax) -> Result<Option<Self>> {
        let (mut size, mut map, mut map_is_in_data) = (None, Vec::new(), false);
        for (key, value) in pax.with_prefix("GNU.sparse.") {
            match key {
                b"size" | b"realsize" => size = Some(number(value)?),
                b"major" => map_is_in_data = number(value)? > 0,
                b"map" | b"offset" | b"numbytes" => {
                    for part in value.split(|&byte| byte == b',') {
                        map.push(number(part)?);
                    }
                }
                _ => {}
            }
        }
        Ok(size.map(|size| Self { size, map: (!map_is_in_data).then_some(map) }))
    }

    /// Returns the file's content: the entry's `data`, with zeros for the holes.
    pub fn expand<R: Read>(self, mut data: R) -> Result<Expanded<R>> {
        let map = self.map.map_or_else(|| read_map(&mut data), Ok)?;
        let (pairs, []) = map.as_chunks() else { return Err(MALFORMED) };
        let mut regions = Vec::with_capacity(pairs.len());
        let mut end = 0;
        for &[offset, length] in pairs {
            let next_end = offset.checked_add(length).filter(|&e| end <= offset && e <= self.size);
            end = next_end.ok_or(MALFORMED)?;
            regions.push((offset, end));
        }
        regions.reverse();
        Ok(Expanded { data, regions, position: 0, size: self.size })
    }
}

pub struct Expanded<R> {
    data: R,
    /// The starts and ends of the data that is still to come, the nearest last.
    regions: Vec<(u64, u64)>,
    position: u64,
    size: u64,
}

impl<R: Read> Read for Expanded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.regions.pop_if(|(_, end)| *end <= self.position).is_some() {}
        let (start, end) = self.regions.last().copied().unwrap_or((self.size, self.size));
        let length = if self.position < start {
            io::repeat(0).take(start - self.position).read(buffer)?
        } else {
            self.data.by_ref().take(end - self.position).read(buffer)?
        };
        self.position += length as u64;
        Ok(length)
    }
}

/// Reads the map of format 1.0. It has one decimal number on each line, and is padded to a block:
/// first the count of regions, and then two numbers for each.
fn read_map(data: &mut impl Read) -> Result<Vec<u64>> {
    let (mut numbers, mut line) = (Vec::new(), Vec::new());
    let mut block = [0; BLOCK_BYTES];
    while line.len() < BLOCK_BYTES {
        data.read_exact(&mut block)?;
        for &byte in &block {
            if byte != b'\n' {
                line.push(byte);
                continue;
            }
            numbers.push(number(&line)?);
            line.clear();
            let wanted = numbers[0].saturating_mul(2);
            if wanted > MAX_MAP_NUMBERS {
                return Err(MALFORMED);
            }
            if numbers.len() as u64 > wanted {
                return Ok(numbers.split_off(1));
            }
        }
    }
    Err(MALFORMED)
}

fn number(text: &[u8]) -> Result<u64> {
    pax::number(text).ok_or(MALFORMED)
}
