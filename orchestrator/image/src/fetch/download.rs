//! A response's body that goes on with a new request when its connection breaks.

use std::io::{self, Read};

use reqwest::StatusCode;
use reqwest::blocking::Response;
use reqwest::header::CONTENT_RANGE;

use super::FetchError;
use super::retry::Backoff;

pub struct Download<F> {
    /// Asks for the body from an offset on.
    request: F,
    response: Response,
    /// The offset in the body of the response's next byte.
    position: u64,
    /// How many bytes the reader has had. A server that ignores `Range` sends those again.
    delivered: u64,
    backoff: Backoff,
}

impl<F: FnMut(u64) -> Result<Response, FetchError>> Download<F> {
    pub fn start(mut request: F, backoff: Backoff) -> Result<Self, FetchError> {
        Ok(Self { response: request(0)?, request, position: 0, delivered: 0, backoff })
    }

    fn read_new_bytes(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let repeated = self.delivered - self.position;
        self.position += io::copy(&mut (&mut self.response).take(repeated), &mut io::sink())?;
        let read = self.response.read(buffer)?;
        self.position += read as u64;
        self.delivered += read as u64;
        Ok(read)
    }

    fn resume(&mut self) -> io::Result<()> {
        self.response = (self.request)(self.delivered).map_err(io::Error::other)?;
        self.position = match self.response.status() {
            StatusCode::PARTIAL_CONTENT => range_start(&self.response)
                .filter(|&start| start <= self.delivered)
                .ok_or_else(|| io::Error::other("the registry resumed it at the wrong byte"))?,
            _ => 0,
        };
        Ok(())
    }
}

impl<F: FnMut(u64) -> Result<Response, FetchError>> Read for Download<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.read_new_bytes(buffer) {
                Err(_) if self.backoff.wait(Default::default()) => self.resume()?,
                // Only failures in a row count, so a long download survives a bad connection.
                read => return read.inspect(|_| self.backoff.reset()),
            }
        }
    }
}

/// Parses `Content-Range: bytes START-END/SIZE`.
fn range_start(response: &Response) -> Option<u64> {
    let range = response.headers().get(CONTENT_RANGE)?.to_str().ok()?;
    range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()
}
