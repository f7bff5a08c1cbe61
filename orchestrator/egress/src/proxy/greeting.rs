//! Classifies the first bytes that a guest sends on a connection, and finds the server name in TLS.

use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::timeout;
use tokio_rustls::rustls::server::Acceptor;

const HANDSHAKE_RECORD: u8 = 0x16;
const MAX_BYTES: usize = 64 << 10;
const LINE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq, Eq)]
pub enum Greeting {
    Tls {
        server_name: Option<String>,
    },
    Http,
    Other,
    Malformed,
    /// The guest sent nothing.
    Silent,
}

/// Reads enough to classify the connection. Every byte read is appended to `seen`, to be forwarded
/// later.
pub async fn read(guest: &mut (impl AsyncRead + Unpin), seen: &mut Vec<u8>) -> Greeting {
    let (mut acceptor, mut fed) = (Acceptor::default(), 0);
    while seen.len() < MAX_BYTES {
        seen.reserve(4096);
        match guest.read_buf(seen).await {
            Ok(1..) => {}
            _ if seen.is_empty() => return Greeting::Silent,
            _ => break,
        }
        if seen[0] != HANDSHAKE_RECORD {
            await_first_line(guest, seen).await;
            let line =
                seen.split(|&byte| byte == b'\n').next().unwrap_or_default().trim_ascii_end();
            return if line.ends_with(b" HTTP/1.1") || line.ends_with(b" HTTP/1.0") {
                Greeting::Http
            } else {
                Greeting::Other
            };
        }
        while fed < seen.len() {
            let Ok(count @ 1..) = acceptor.read_tls(&mut &seen[fed..]) else {
                return Greeting::Malformed;
            };
            fed += count;
            match acceptor.accept() {
                Ok(Some(hello)) => {
                    return Greeting::Tls {
                        server_name: hello
                            .client_hello()
                            .server_name()
                            .map(str::to_ascii_lowercase),
                    };
                }
                Ok(None) => {}
                Err(_) => return Greeting::Malformed,
            }
        }
    }
    Greeting::Malformed
}

/// Reads on while the bytes could be the start of an HTTP request line. The wait is short, because
/// another protocol may expect an answer before it ends a line.
async fn await_first_line(guest: &mut (impl AsyncRead + Unpin), seen: &mut Vec<u8>) {
    let may_be_request = |seen: &[u8]| {
        let method = seen.split(|&byte| byte == b' ').next().unwrap_or_default();
        method.iter().all(u8::is_ascii_uppercase) && !seen.contains(&b'\n') && !seen.contains(&0)
    };
    while seen.len() < MAX_BYTES && may_be_request(seen) {
        seen.reserve(4096);
        if !matches!(timeout(LINE_TIMEOUT, guest.read_buf(seen)).await, Ok(Ok(1..))) {
            break;
        }
    }
}

#[cfg(test)]
pub mod tests {
    use std::sync::Arc;

    use futures_util::FutureExt;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use tokio_rustls::rustls::{ClientConfig, ClientConnection, RootCertStore};

    use super::*;

    pub fn hello() -> Vec<u8> {
        let config = ClientConfig::builder_with_provider(crate::tls::provider());
        let config = config
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(RootCertStore::empty());
        let mut bytes = Vec::new();
        let mut client = ClientConnection::new(
            Arc::new(config.with_no_client_auth()),
            "a.example".try_into().unwrap(),
        )
        .unwrap();
        client.write_tls(&mut bytes).unwrap();
        bytes
    }

    fn greet(bytes: &[u8], split: usize) -> Greeting {
        let ((first, rest), mut seen) = (bytes.split_at(split), Vec::new());
        let greeting = read(&mut first.chain(rest), &mut seen).now_or_never().unwrap();
        assert!(bytes.starts_with(&seen));
        greeting
    }

    #[test]
    fn the_name_is_found_however_the_hello_is_split() {
        let hello = hello();
        for split in 1..hello.len() {
            assert_eq!(
                greet(&hello, split),
                Greeting::Tls { server_name: Some("a.example".into()) }
            );
            assert_eq!(greet(&hello[..split], 0), Greeting::Malformed);
        }
    }

    proptest! {
        #![proptest_config(crate::cases(1000))]

        #[test]
        fn a_mutated_hello_never_passes_for_another_protocol(changes in vec((1..200_usize, any::<u8>()), 1..4), split in 0..200_usize) {
            let mut bytes = hello();
            changes.into_iter().for_each(|(place, byte)| bytes[place] = byte);
            let is_judged_as_tls = matches!(greet(&bytes, split), Greeting::Tls { .. } | Greeting::Malformed);
            prop_assert!(is_judged_as_tls);
        }
    }
}
