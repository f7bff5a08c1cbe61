//! A frame of the Connect protocol is a flag, a big-endian length and a message. The fuzzers include
//! this file, so it uses nothing else of its crate.

const HEAD_BYTES: usize = 5;
pub const MESSAGE: u8 = 0;

#[derive(Debug, PartialEq, Eq)]
pub enum BadFrame {
    Compressed,
    TooLong,
}

pub fn frame(flag: u8, message: &[u8]) -> Vec<u8> {
    [&[flag][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

/// The flag of the first frame, and where that frame ends.
pub fn head(buffer: &[u8]) -> Option<(u8, usize)> {
    let &[flag, ref length @ ..] = buffer.first_chunk::<HEAD_BYTES>()?;
    Some((flag, HEAD_BYTES + u32::from_be_bytes(*length) as usize))
}

pub fn take_frame(buffer: &mut Vec<u8>, max_bytes: usize) -> Result<Option<Vec<u8>>, BadFrame> {
    match head(buffer) {
        Some((flag, _)) if flag != MESSAGE => Err(BadFrame::Compressed),
        Some((_, end)) if end > max_bytes => Err(BadFrame::TooLong),
        Some((_, end)) if end <= buffer.len() => {
            Ok(Some(buffer.drain(..end).skip(HEAD_BYTES).collect()))
        }
        _ => Ok(None),
    }
}
