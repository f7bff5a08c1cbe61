//! What a guest sends to its proxy, and what a client of E2B's API sends to the daemon.

#[path = "../../orchestrator/server/src/e2b/envd/framing.rs"]
mod framing;

use hotcell_egress::proxy::fuzzing;

use self::framing::{MESSAGE, frame, take_frame};
use crate::{block_on, made_by};

pub fn dns_seeds() -> Vec<Vec<u8>> {
    vec![b"\x12\x34\x01\x00\0\x01\0\0\0\0\0\x01\x01a\x07example\0\0\x01\0\x01\0\0\x29\x04\xd0\0\0\0\0\0\0".into()]
}

/// The first byte says where the rest is cut.
pub fn greeting(input: &[u8]) -> bool {
    let Some((cut, bytes)) = input.split_first() else { return false };
    let (first, second) = bytes.split_at(usize::from(*cut).min(bytes.len()));
    block_on(fuzzing::greeting(first, second))
}

pub fn greeting_seeds() -> Vec<Vec<u8>> {
    made_by(
        r#"python3 - > out/hello <<END
import contextlib, ssl, sys
sent = ssl.MemoryBIO()
client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), sent, server_hostname="a.example")
with contextlib.suppress(ssl.SSLWantReadError):
    client.do_handshake()
sys.stdout.buffer.write(b"\7" + sent.read())
END"#,
    )
}

/// The first byte chooses between an ordinary rule and a download-only one.
pub fn http(input: &[u8]) -> bool {
    let Some((rule, bytes)) = input.split_first() else { return false };
    block_on(fuzzing::requests(bytes, rule % 2 == 1)).unwrap()
}

pub fn http_seeds() -> Vec<Vec<u8>> {
    let seeds = [
        "0GET / HTTP/1.1\r\nHost: a.example\r\n\r\nGET http://a.example:80/?q HTTP/1.0\r\nHost: A.example.\r\n\r\n",
        "0PUT / HTTP/1.1\r\nHost: a.example\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n1\r\na\r\n0\r\nT: 1\r\n\r\n",
        "0GET / HTTP/1.1\r\nHost: a.example\r\nConnection: upgrade\r\nUpgrade: websocket\r\nAuthorization: Basic YTpi\r\n\r\n",
        "1POST /git-upload-pack HTTP/1.1\r\nHost: a.example\r\nContent-Type: application/x-git-upload-pack-request\r\nContent-Length: 13\r\n\r\n0009done\n0000",
    ];
    Vec::from(seeds.map(Into::into))
}

/// The first byte is the size of the pieces in which the rest arrives. No byte may get lost.
pub fn frames(input: &[u8]) -> bool {
    let Some((size, bytes)) = input.split_first() else { return false };
    let (mut buffer, mut again) = (Vec::new(), Vec::new());
    for piece in bytes.chunks(usize::from(*size) + 1) {
        buffer.extend(piece);
        loop {
            match take_frame(&mut buffer, 1 << 20) {
                Ok(Some(message)) => again.extend(frame(MESSAGE, &message)),
                Ok(None) => break,
                Err(_) => return false,
            }
        }
    }
    assert_eq!([&again[..], &buffer].concat(), bytes);
    !again.is_empty()
}

pub fn frames_seeds() -> Vec<Vec<u8>> {
    vec![[vec![2], frame(MESSAGE, b"{}"), frame(MESSAGE, b"")].concat()]
}
