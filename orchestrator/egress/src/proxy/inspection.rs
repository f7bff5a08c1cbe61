//! Inspects what a guest sends through a tunnel, for a host name that its first bytes did not show.
//!
//! Many protocols start TLS after an exchange of their own, and a server that hosts several sites
//! selects one by the name in the ClientHello. So a hello is looked for at every offset. No data is
//! delayed: the chunk that would complete a forbidden message is the first that is not forwarded.

use hotcell_protocol::escape_start;

const HANDSHAKE: u8 = 0x16;
/// Records that a server may skip in the middle of a hello: ChangeCipherSpec and alerts.
const SKIPPED: [u8; 2] = [0x14, 0x15];
const RECORD_HEADER_BYTES: usize = 5;
const MAX_RECORD_BYTES: usize = 1 << 14;
/// Limits on the possible hellos that are still incomplete. Ordinary data has one or two at a time.
const MAX_CANDIDATES: usize = 256;
const MAX_HELD_BYTES: usize = 256 << 10;
/// Most candidates fail within a few bytes, so they are fed in small steps.
const STEP_BYTES: usize = 64;

pub struct Inspector<'a> {
    name: &'a str,
    /// The last bytes of the first line, until that has ended.
    first_line: Option<Vec<u8>>,
    candidates: Vec<Candidate>,
}

/// What may be a ClientHello, put together from its records.
#[derive(Default)]
struct Candidate {
    header: Vec<u8>,
    /// The bytes of the current record that have not arrived yet.
    due: usize,
    message: Vec<u8>,
}

/// Why bytes are not a whole ClientHello.
enum NoHello {
    NotYet,
    Never,
}

impl<'a> Inspector<'a> {
    pub fn new(name: &'a str) -> Self {
        Self { name, first_line: Some(Vec::new()), candidates: Vec::new() }
    }

    /// Fails with the reason if these next bytes must not reach the server.
    pub fn check(&mut self, bytes: &[u8]) -> Result<(), String> {
        self.check_first_line(bytes)?;
        let earlier = std::mem::take(&mut self.candidates).into_iter().map(|it| (it, bytes));
        let starts = memchr::memchr_iter(HANDSHAKE, bytes);
        let mut held = 0;
        for (mut candidate, bytes) in
            earlier.chain(starts.map(|at| (Candidate::default(), &bytes[at..])))
        {
            match candidate.feed(bytes) {
                Ok(extensions) => check_names(&extensions, self.name)?,
                Err(NoHello::Never) => {}
                Err(NoHello::NotYet) => {
                    held += candidate.message.len();
                    self.candidates.push(candidate);
                }
            }
            if held > MAX_HELD_BYTES || self.candidates.len() > MAX_CANDIDATES {
                return Err("its TLS greeting is malformed".into());
            }
        }
        Ok(())
    }

    /// Refuses an HTTP request that was sent late, to pass for another protocol. A prompt one goes
    /// to the HTTP relay instead. Only the first line matters, since a web server hangs up if that
    /// is not a request.
    fn check_first_line(&mut self, bytes: &[u8]) -> Result<(), String> {
        const VERSION: &[u8] = b" http/";
        for &byte in bytes {
            let Some(recent) = &mut self.first_line else { break };
            match byte {
                _ if recent.is_empty() && byte.is_ascii_whitespace() => {}
                b'0'..=b'9' if recent == VERSION => {
                    return Err(
                        "it speaks HTTP in a way that hides the host; send HTTP/1.1 at once, \
                                use TLS, or allow the address and connect to that"
                            .into(),
                    );
                }
                b'\n' | b'\0' => self.first_line = None,
                _ => {
                    recent.drain(..recent.len().saturating_sub(VERSION.len() - 1));
                    recent.push(if byte.is_ascii_graphic() {
                        byte.to_ascii_lowercase()
                    } else {
                        b' '
                    });
                }
            }
        }
        Ok(())
    }
}

impl Candidate {
    /// Returns the extensions of the hello, once it is whole.
    fn feed(&mut self, mut bytes: &[u8]) -> Result<Vec<u8>, NoHello> {
        while !bytes.is_empty() {
            if self.header.len() < RECORD_HEADER_BYTES {
                let wanted = (RECORD_HEADER_BYTES - self.header.len()).min(bytes.len());
                self.header.extend(take(&mut bytes, wanted)?);
                let [kind, _, _, high, low] = self.header[..] else { break };
                self.due = u16::from_be_bytes([high, low]).into();
                if self.due > MAX_RECORD_BYTES || !(kind == HANDSHAKE || SKIPPED.contains(&kind)) {
                    return Err(NoHello::Never);
                }
            }
            let step = self.due.min(bytes.len()).min(STEP_BYTES);
            let piece = take(&mut bytes, step)?;
            self.due -= step;
            if self.header[0] == HANDSHAKE {
                self.message.extend(piece);
                // What follows an empty record is a candidate of its own.
                match extensions_of(&self.message) {
                    Err(NoHello::NotYet) if self.due == 0 && self.message.is_empty() => {
                        return Err(NoHello::Never);
                    }
                    Err(NoHello::NotYet) => {}
                    outcome => return outcome.map(<[u8]>::to_vec),
                }
            }
            if self.due == 0 {
                self.header.clear();
            }
        }
        Err(NoHello::NotYet)
    }
}

/// Returns the extensions of a ClientHello. It checks only that the lengths add up: every server
/// requires that, and other data does not match by chance.
fn extensions_of(mut message: &[u8]) -> Result<&[u8], NoHello> {
    let require = |holds: bool| if holds { Ok(()) } else { Err(NoHello::Never) };
    let rest = &mut message;
    require(number(rest, 1)? == 1)?;
    let length = number(rest, 3)?;
    require(length < 3 << 16)?;
    let _version_and_random = take(rest, 34)?;
    let session = number(rest, 1)?;
    require(session <= 32)?;
    take(rest, session)?;
    let suites = number(rest, 2)?;
    require(suites > 0 && suites % 2 == 0 && suites < length)?;
    take(rest, suites)?;
    let compressions = number(rest, 1)?;
    take(rest, compressions)?;
    let extensions = number(rest, 2)?;
    require(34 + 1 + session + 2 + suites + 1 + compressions + 2 + extensions == length)?;
    take(rest, extensions)
}

/// A hello without a name passes. Database clients often send none, and it selects no other site.
fn check_names(mut extensions: &[u8], allowed: &str) -> Result<(), String> {
    while let (Ok(kind), Ok(content)) = (number(&mut extensions, 2), prefixed(&mut extensions)) {
        let mut names = if kind == 0 { content.get(2..).unwrap_or_default() } else { &[] };
        while !names.is_empty() {
            let name = take(&mut names, 1).and_then(|_| prefixed(&mut names));
            let name = name.map_err(|_| "its TLS greeting is malformed")?;
            if !name.strip_suffix(b".").unwrap_or(name).eq_ignore_ascii_case(allowed.as_bytes()) {
                return Err(format!("its TLS greeting names {}", escape_start(name, 100)));
            }
        }
    }
    Ok(())
}

fn take<'a>(bytes: &mut &'a [u8], count: usize) -> Result<&'a [u8], NoHello> {
    bytes.split_off(..count).ok_or(NoHello::NotYet)
}

fn number(bytes: &mut &[u8], width: usize) -> Result<usize, NoHello> {
    Ok(take(bytes, width)?.iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
}

fn prefixed<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8], NoHello> {
    number(bytes, 2).and_then(|length| take(bytes, length))
}

#[cfg(test)]
mod tests {
    use super::super::greeting::tests::hello;
    use super::*;

    fn inspect(name: &str, bytes: &[u8], piece: usize) -> Result<(), String> {
        let mut inspector = Inspector::new(name);
        bytes.chunks(piece).try_for_each(|piece| inspector.check(piece))
    }

    #[test]
    fn a_hello_is_judged_wherever_it_starts_and_however_it_is_cut() {
        let postgres = b"\0\0\0\x08\x04\xd2\x16\x2f";
        for start in [&b""[..], postgres, b"EHLO a\r\nSTARTTLS\r\n", b"\x15\x03\x01\0\x02\x01\x5a"]
        {
            for (record, piece) in [(1, 1), (1, 4096), (7, 3), (4096, 1), (4096, 4096)] {
                let mut bytes = start.to_vec();
                for fragment in hello()[RECORD_HEADER_BYTES..].chunks(record) {
                    bytes.extend([HANDSHAKE, 3, 1]);
                    bytes.extend((fragment.len() as u16).to_be_bytes().iter().chain(fragment));
                }
                assert_eq!(inspect("a.example", &bytes, piece), Ok(()));
                let refusal = Err("its TLS greeting names a.example".into());
                assert_eq!(inspect("b.example", &bytes, piece), refusal);
            }
        }
    }

    #[test]
    fn a_request_cannot_pass_for_another_protocol() {
        for request in ["GET / HTTP/1.1\r\n", "\r\n\r\nGET /\thttp/1.2\n", "PRI * HTTP/2.0\r\n"] {
            for piece in [1, 5, 100] {
                assert!(inspect("a.example", request.as_bytes(), piece).is_err(), "{request}");
            }
        }
    }

    #[test]
    fn other_protocols_pass_with_whatever_they_carry() {
        let mut noise = vec![0; 8 << 20];
        blake3::Hasher::new().finalize_xof().fill(&mut noise);
        for start in [&b"SSH-2.0-OpenSSH_9.2\r\n"[..], b"*2\r\n$3\r\nSET\r\n", b"\0\0\0\x08"] {
            assert_eq!(inspect("a.example", &[start, b"GET / HTTP/1.1\r\n"].concat(), 100), Ok(()));
        }
        for data in [noise, vec![HANDSHAKE; 1 << 16], b"\x16\0\0\0\0".repeat(1 << 12)] {
            assert_eq!(inspect("a.example", &data, 1 << 16), Ok(()));
        }
    }
}
