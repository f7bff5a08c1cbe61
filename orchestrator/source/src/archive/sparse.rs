//! Sparse files in pax archives, in GNU's formats 0.0, 0.1 and 1.0. The `tar` crate expands only
//! those in the old GNU format.

use std::io::{self, Read};

const BLOCK_BYTES: usize = 512;
const MAX_MAP_NUMBERS: u64 = 2 << 20;

/// What an entry's pax header says of it.
pub(super) struct Sparse {
    /// The entry's own name is then a placeholder.
    pub name: Option<Vec<u8>>,
    pub size: u64,
    /// Offsets and lengths in turn. `None` if they come before the entry's data.
    map: Option<Vec<u64>>,
}

impl Sparse {
    pub fn of(entry: &mut tar::Entry<impl Read>) -> io::Result<Option<Self>> {
        let (mut name, mut size, mut map, mut map_is_in_data) = (None, None, Vec::new(), false);
        // The crate splits records at line ends, so those with binary values do not parse.
        for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
            let value = record.value_bytes();
            match record.key_bytes().strip_prefix(b"GNU.sparse.") {
                Some(b"name") => name = Some(value.to_vec()),
                Some(b"size" | b"realsize") => size = Some(number(value)?),
                Some(b"major") => map_is_in_data = number(value)? > 0,
                Some(b"map" | b"offset" | b"numbytes") => {
                    for part in value.split(|&byte| byte == b',') {
                        map.push(number(part)?);
                    }
                }
                _ => {}
            }
        }
        Ok(size.map(|size| Self { name, size, map: (!map_is_in_data).then_some(map) }))
    }

    /// The file's content, made from the entry's `data`.
    pub fn expand<R: Read>(self, mut data: R) -> io::Result<Expanded<R>> {
        let map = self.map.map_or_else(|| read_map(&mut data), Ok)?;
        let (pairs, []) = map.as_chunks() else { return Err(malformed()) };
        let mut regions = Vec::with_capacity(pairs.len());
        let mut end = 0;
        for &[offset, length] in pairs {
            let next_end = offset.checked_add(length).filter(|&e| end <= offset && e <= self.size);
            end = next_end.ok_or_else(malformed)?;
            regions.push((offset, end));
        }
        regions.reverse();
        Ok(Expanded { data, regions, position: 0, size: self.size })
    }
}

pub(super) struct Expanded<R> {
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

/// Lines of decimal numbers, padded to a block: a count of regions, then two for each.
fn read_map(data: &mut impl Read) -> io::Result<Vec<u64>> {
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
                return Err(malformed());
            }
            if numbers.len() as u64 > wanted {
                return Ok(numbers.split_off(1));
            }
        }
    }
    Err(malformed())
}

fn number(text: &[u8]) -> io::Result<u64> {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or_else(malformed)
}

fn malformed() -> io::Error {
    io::Error::other("the map of a sparse file is malformed or too large")
}
