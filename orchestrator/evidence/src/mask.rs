//! Finds secrets in bytes and overwrites them with asterisks, so that every offset stays the same.
//!
//! Letter case and line breaks are ignored, because `base64` wraps its lines, a terminal adds
//! carriage returns, and DNS folds the case of names.

use std::sync::Arc;

use aho_corasick::{AhoCorasick, BuildError};
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};

/// Limits the bytes kept for a partial match. Only a long run of line breaks can reach this.
const MAX_RETAINED_BYTES: usize = 128 << 10;
/// A secret's prefix of this length gives nothing away.
const HARMLESS_BYTES: usize = 3;

#[derive(Clone, Default)]
pub struct Masker(Option<Arc<Patterns>>);

struct Patterns {
    /// Every encoding of every secret, folded and sorted.
    all: Vec<Vec<u8>>,
    longest: usize,
    finder: AhoCorasick,
}

impl Masker {
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a [u8]>) -> Result<Self, BuildError> {
        let forms = secrets.into_iter().flat_map(|secret| encodings_of(secret.trim_ascii()));
        let mut all: Vec<_> =
            forms.map(|form| fold(&form).0).filter(|form| !form.is_empty()).collect();
        all.sort();
        all.dedup();
        let Some(longest) = all.iter().map(Vec::len).max() else { return Ok(Self(None)) };
        // For few patterns the default is a DFA, which takes many megabytes for a long secret.
        let finder = AhoCorasick::builder()
            .kind(Some(aho_corasick::AhoCorasickKind::ContiguousNFA))
            .build(&all)?;
        Ok(Self(Some(Arc::new(Patterns { all, longest, finder }))))
    }

    /// Finds the text that all of a guest's decoys share. A thief may encode it twice, or as hex.
    pub fn of_decoy(marker: Option<&str>) -> Result<Self, BuildError> {
        let forms = marker.into_iter().flat_map(|marker| {
            let others = [crate::hex(marker.as_bytes()), marker.chars().rev().collect()];
            encodings_of(marker.as_bytes()).into_iter().chain(others.map(Vec::from))
        });
        Self::new(Vec::from_iter(forms).iter().map(Vec::as_slice))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn finds(&self, bytes: &[u8]) -> bool {
        self.0.as_ref().is_some_and(|forms| forms.finder.is_match(&fold(bytes).0))
    }

    pub fn mask(&self, bytes: &[u8]) -> Vec<u8> {
        let mut stream = self.stream();
        [stream.push(bytes.to_vec()), stream.release()].concat()
    }

    /// Masks bytes that may end in the middle of a secret, including that partial secret.
    pub fn mask_truncated(&self, bytes: &[u8]) -> Vec<u8> {
        let mut stream = self.stream();
        let mut masked = stream.push(bytes.to_vec());
        if stream.can_release_safely() {
            masked.extend(stream.release());
        }
        masked.resize(bytes.len(), b'*');
        masked
    }

    pub fn mask_text(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.mask(text.as_bytes())).into_owned()
    }

    pub fn stream(&self) -> MaskStream {
        MaskStream { masker: self.clone(), ..MaskStream::default() }
    }
}

/// Masks a stream that arrives in pieces, by holding back bytes that may start a secret.
#[derive(Default)]
pub struct MaskStream {
    masker: Masker,
    /// The unmasked bytes that may be the start of a secret.
    retained: Vec<u8>,
    /// The suffix of `retained` that has not been returned yet, with the masking so far.
    held: Vec<u8>,
    has_found: bool,
}

impl MaskStream {
    /// How long a stream may be idle before a harmless prefix that is held back should be released.
    pub const IDLE_TIMEOUT: std::time::Duration = std::time::Duration::from_millis(250);

    /// Adds `bytes`, and returns the masked output that later input can no longer change.
    pub fn push(&mut self, bytes: Vec<u8>) -> Vec<u8> {
        let Some(forms) = &self.masker.0 else { return bytes };
        let emitted = self.retained.len() - self.held.len();
        self.retained.extend(&bytes);
        self.held.extend(bytes);
        let (folded, positions) = fold(&self.retained);
        let mut covered = 0..0;
        for found in forms.finder.find_overlapping_iter(&folded) {
            // Matches arrive in the order of their ends, so the overlap with earlier ones is
            // skipped.
            let from = if covered.contains(&found.start()) { covered.end } else { found.start() };
            covered = if from == found.start() { from } else { covered.start }..found.end();
            for position in positions[from..found.end()]
                .iter()
                .filter_map(|position| position.checked_sub(emitted))
            {
                self.held[position] = b'*';
            }
            self.has_found = true;
        }
        let length = self.retained.len();
        let undecided = (folded.len().saturating_sub(forms.longest)..folded.len())
            .find(|&start| forms.has_proper_prefix(&folded[start..]))
            .map_or(length, |start| positions[start])
            .max(length.saturating_sub(MAX_RETAINED_BYTES));
        self.retained.drain(..undecided);
        let held = self.held.split_off(undecided.saturating_sub(emitted));
        std::mem::replace(&mut self.held, held)
    }

    /// Returns the bytes that are held back. If later input completes a secret, the rest of that
    /// secret is still masked.
    pub fn release(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held)
    }

    /// Returns whether bytes are held back that are few enough to release safely.
    pub fn can_release_safely(&self) -> bool {
        !self.held.is_empty() && fold(&self.retained).0.len() <= HARMLESS_BYTES
    }

    /// Returns how many of the last input bytes a new stream needs in order to continue this one.
    pub fn retained(&self) -> usize {
        self.retained.len()
    }

    /// Adds `piece` and returns whether the stream has contained a secret so far. This is for
    /// callers that search and do not need the output.
    pub fn finds_in(&mut self, piece: &[u8]) -> bool {
        if !self.masker.is_empty() {
            self.push(piece.into());
        }
        self.has_found
    }
}

impl Patterns {
    fn has_proper_prefix(&self, start: &[u8]) -> bool {
        let next = self.all.partition_point(|form| form.as_slice() <= start);
        self.all.get(next).is_some_and(|form| form.starts_with(start))
    }
}

/// Lowercases `bytes` and drops line breaks. Also returns the original index of each byte kept.
fn fold(bytes: &[u8]) -> (Vec<u8>, Vec<usize>) {
    let counted = bytes.iter().zip(0..).filter(|(byte, _)| !matches!(byte, b'\r' | b'\n'));
    counted.map(|(byte, position)| (byte.to_ascii_lowercase(), position)).unzip()
}

fn encodings_of(secret: &[u8]) -> Vec<Vec<u8>> {
    let mut forms = vec![secret.to_vec(), BASE64_STANDARD.encode(secret).into()];
    // Inside a longer text, the secret can start at any of three offsets in a base64 group.
    for (lead, shared) in [(0, 0), (1, 2), (2, 3)] {
        let shifted = [&[0; 2][..lead], secret].concat();
        for alphabet in [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD] {
            let text = alphabet.encode(&shifted);
            forms.extend(text.get(shared..shifted.len() * 4 / 3).map(Vec::from));
        }
    }
    // URL encoders differ in which characters they keep, and in how they write a space.
    for (kept, space) in [
        ("~", "%20"),
        ("~/", "%20"),
        ("~!*'()", "%20"),
        ("~", "+"),
        ("*", "+"),
        ("", "+"),
        ("", "%20"),
    ] {
        let encode = |&byte: &u8| match char::from(byte) {
            ' ' => space.into(),
            plain
                if plain.is_ascii_alphanumeric()
                    || "-_.".contains(plain)
                    || kept.contains(plain) =>
            {
                plain.into()
            }
            _ => format!("%{byte:02x}"),
        };
        forms.push(secret.iter().map(encode).collect::<String>().into());
    }
    // The proxy uses this escaping when it records a DNS name.
    let spell = |&byte: &u8| match byte.is_ascii_alphanumeric() || b"-_.".contains(&byte) {
        true => char::from(byte).into(),
        false => format!("\\x{byte:02x}"),
    };
    forms.push(secret.iter().map(spell).collect::<String>().into());
    forms
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn each_form_is_covered_and_nothing_else() {
        let masker = Masker::new([b"p@ss/w0rd 1?>\n".as_slice()]).unwrap();
        for (text, expected) in [
            ("x p@ss/w0rd 1?> y", "x ************* y"),
            ("cEBzcy93MHJkIDE/Pg==", "********************"),
            ("cEBzcy93\r\nMHJkIDE_Pgo", "********\r\n*********go"),
            ("dXNlcjpwQHNzL3cwcmQgMT8+", "dXNlcjp*****************"),
            ("?k=p%40ss%2Fw0rd+1%3F%3E&", "?k=*********************&"),
            ("p%40ss/w0rd%201%3f%3e", "*********************"),
            ("p@ss/w0rd 1? p@ss", "p@ss/w0rd 1? p@ss"),
        ] {
            assert_eq!(masker.mask_text(text), expected);
            assert_eq!(masker.finds(text.as_bytes()), text != expected);
        }
        assert_eq!(masker.mask_truncated(b"cut at p@ss/w"), b"cut at ******");
    }

    #[test]
    fn a_decoy_is_found_at_any_offset_though_encoded_twice() {
        let (marker, encode) = ("0f1e2d3c4b5a69788796", |it: &str| BASE64_STANDARD.encode(it));
        let finder = Masker::of_decoy(Some(marker)).unwrap();
        for text in (0..9).map(|length| format!("{}{marker}\n", "=".repeat(length))) {
            let forms = [encode(&encode(&text)), encode(&text), crate::hex(text.as_bytes()), text];
            assert!(forms.iter().all(|form| finder.finds(form.as_bytes())), "{forms:?}");
        }
        assert!(!finder.finds(&marker.as_bytes()[1..]));
    }

    #[test]
    fn a_start_that_was_released_still_gets_its_rest_masked() {
        let mut stream = Masker::new([b"yellow-key".as_slice()]).unwrap().stream();
        assert_eq!(stream.push(b"ready\n".into()), b"read");
        assert!(stream.can_release_safely());
        assert_eq!(stream.release(), b"y\n");
        assert_eq!(stream.push(b"ellow".into()), b"");
        assert!(!stream.can_release_safely());
        assert_eq!(stream.push(b"-key!".into()), b"*********!");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 300, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn however_it_is_split_every_occurrence_is_covered(
            secrets in vec("[xz]{3,7}", 1..3), pieces in vec("[xz-]{0,9}", 0..12),
        ) {
            let masker = Masker::new(secrets.iter().map(String::as_bytes)).unwrap();
            let (text, mut stream) = (pieces.concat().into_bytes(), masker.stream());
            let mut expected = text.clone();
            for secret in &secrets {
                for start in (0..text.len()).filter(|&start| text[start..].starts_with(secret.as_bytes())) {
                    expected[start..start + secret.len()].fill(b'*');
                }
            }
            let mut masked: Vec<_> = pieces.into_iter().flat_map(|piece| stream.push(piece.into())).collect();
            masked.extend(stream.release());
            prop_assert_eq!(stream.finds_in(b""), expected != text);
            prop_assert_eq!(masked, expected);
        }

        #[test]
        fn base64_is_found_at_any_offset(secret in "[!-~]{6,40}", before in "[ -~]{0,5}", after in "[ -~]{0,5}") {
            let encoded = BASE64_STANDARD.encode([before, secret.clone(), after].concat());
            prop_assert!(Masker::new([secret.as_bytes()]).unwrap().finds(encoded.as_bytes()));
        }
    }
}
