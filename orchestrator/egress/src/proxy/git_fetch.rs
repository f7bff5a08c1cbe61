//! Tells the POST with which git fetches from an upload that poses as one.

use std::io::Read;

use flate2::bufread::GzDecoder;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE};
use hyper::{HeaderMap, Method, Request};

/// About 80,000 references.
pub const MAX_BODY_BYTES: usize = 4 << 20;
/// The longest line is the first `want` of protocol version 0, which has the capabilities.
const MAX_LINE_BYTES: usize = 500;
/// The first words of a client's lines, from `gitprotocol-v2(5)` and `gitprotocol-pack(5)`.
const COMMANDS: &str = "agent command deepen deepen-not deepen-relative deepen-since done filter have \
    include-tag no-progress object-format ofs-delta packfile-uris peel ref-prefix session-id shallow \
    sideband-all symrefs thin-pack unborn wait-for-done want want-ref";

pub fn has_its_head<B>(request: &Request<B>) -> bool {
    let kind = request.headers().get(CONTENT_TYPE);
    request.method() == Method::POST
        && request.uri().path().ends_with("/git-upload-pack")
        && request.uri().query().is_none()
        && kind.is_some_and(|kind| kind == "application/x-git-upload-pack-request")
}

/// Git compresses all but the smallest requests.
pub fn decompressed(headers: &HeaderMap, body: &[u8]) -> Option<Vec<u8>> {
    if !headers.contains_key(CONTENT_ENCODING) {
        return Some(body.into());
    }
    let (mut decoder, mut plain) = (GzDecoder::new(body), Vec::new());
    decoder.by_ref().take(MAX_BODY_BYTES as u64).read_to_end(&mut plain).ok()?;
    decoder.into_inner().is_empty().then_some(plain)
}

/// Whether it is nothing but pkt-lines with the commands of a fetch.
pub fn has_only_commands(mut body: &[u8]) -> bool {
    while let Some((digits, rest)) = body.split_first_chunk::<4>() {
        let length = str::from_utf8(digits).ok().and_then(|it| usize::from_str_radix(it, 16).ok());
        let Some(length @ ..=MAX_LINE_BYTES) = length else { return false };
        let Some((line, rest)) = rest.split_at_checked(length.saturating_sub(4)) else {
            return false;
        };
        let word = line.split(|it| b" =\n".contains(it)).next().unwrap_or_default();
        if !line.is_empty() && !COMMANDS.split(' ').any(|it| it.as_bytes() == word) {
            return false;
        }
        body = rest;
    }
    body.is_empty()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const FETCH: &[u8] = b"0012command=fetch\n0001000dthin-pack0009done\n0000";

    #[test]
    fn only_the_head_of_a_fetch_passes() {
        for (method, target, expected) in [
            ("POST", "/a.git/git-upload-pack", true),
            ("POST", "/a.git/git-receive-pack", false),
            ("POST", "/a?/git-upload-pack", false),
            ("PUT", "/a.git/git-upload-pack", false),
        ] {
            let request = Request::builder().method(method).uri(target);
            let request = request.header(CONTENT_TYPE, "application/x-git-upload-pack-request");
            assert_eq!(has_its_head(&request.body(()).unwrap()), expected, "{method} {target}");
        }
    }

    #[test]
    fn nothing_can_hide_in_or_behind_its_body() {
        assert!(has_only_commands(FETCH) && has_only_commands(b"0000"));
        for body in ["HOME=/root", "000eHOME=/root", "0000ab", "0012command"] {
            assert!(!has_only_commands(body.as_bytes()), "{body}");
        }
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(FETCH).unwrap();
        let body = encoder.finish().unwrap();
        let headers = HeaderMap::from_iter([(CONTENT_ENCODING, "gzip".parse().unwrap())]);
        assert_eq!(decompressed(&headers, &body).as_deref(), Some(FETCH));
        assert_eq!(decompressed(&headers, &[&body[..], b"more"].concat()), None);
    }
}
