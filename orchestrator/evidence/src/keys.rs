//! The host's two keys. One signs receipts, and the other encrypts secrets in the database.

use std::io::{self, ErrorKind, Write};
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{SecureRandom, SystemRandom};
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde::{Deserialize, Serialize};

use crate::receipt::PublicKey;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    signing_seed: [u8; 32],
    sealing_key: [u8; 32],
}

pub struct HostKeys {
    pub(crate) signing: Ed25519KeyPair,
    seed: [u8; 32],
    sealing: [u8; 32],
}

impl HostKeys {
    /// Reads the keys from `path`, or generates them if the file does not exist.
    pub fn open(path: &Path) -> io::Result<Self> {
        let stored = match std::fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => create(path)?,
            read => serde_json::from_slice(&read?)
                .map_err(|_| io::Error::other("it is damaged; restore it from a backup"))?,
        };
        if stored.format != FORMAT {
            return Err(io::Error::other("a newer Hotcell wrote it; upgrade Hotcell"));
        }
        Self::from_parts(stored.signing_seed, stored.sealing_key)
    }

    fn from_parts(seed: [u8; 32], sealing: [u8; 32]) -> io::Result<Self> {
        let signing = Ed25519KeyPair::from_seed_unchecked(&seed).map_err(|_| crypto_error())?;
        Ok(Self { signing, seed, sealing })
    }

    /// Returns these keys with another encryption key. The hosts of a fleet share that key, but
    /// each signs with its own.
    pub fn with_sealing_key(&self, key: [u8; 32]) -> io::Result<Self> {
        Self::from_parts(self.seed, key)
    }

    pub fn sealing_key(&self) -> [u8; 32] {
        self.sealing
    }

    pub fn public_key(&self) -> PublicKey {
        PublicKey(self.signing.public_key().as_ref().to_vec())
    }

    /// Encrypts `bytes`, so that they can be decrypted only with the same `owner`.
    pub fn seal(&self, owner: &str, bytes: Vec<u8>) -> io::Result<String> {
        Ok(BASE64_STANDARD.encode(self.seal_bytes(owner, bytes)?))
    }

    pub fn unseal(&self, owner: &str, sealed: &str) -> io::Result<Vec<u8>> {
        self.unseal_bytes(owner, BASE64_STANDARD.decode(sealed).unwrap_or_default())
    }

    pub fn seal_bytes(&self, owner: &str, mut bytes: Vec<u8>) -> io::Result<Vec<u8>> {
        let nonce = random::<NONCE_LEN>()?;
        let (cipher, owner) = (self.cipher()?, Aad::from(owner));
        cipher
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), owner, &mut bytes)
            .map_err(|_| crypto_error())?;
        Ok([&nonce[..], &bytes].concat())
    }

    pub fn unseal_bytes(&self, owner: &str, mut bytes: Vec<u8>) -> io::Result<Vec<u8>> {
        let cipher = self.cipher()?;
        let opened = bytes.split_first_chunk_mut().and_then(|(nonce, rest)| {
            cipher.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(owner), rest).ok()
        });
        opened
            .map(|plain| plain.to_vec())
            .ok_or_else(|| io::Error::other("it was encrypted with another host key"))
    }

    /// Returns a keyed hash, so that nobody without the key can test a guess against it.
    pub fn blind_hash(&self, bytes: &[u8]) -> String {
        blake3::keyed_hash(&blake3::derive_key("hotcell blind hash", &self.sealing), bytes)
            .to_string()
    }

    fn cipher(&self) -> io::Result<LessSafeKey> {
        UnboundKey::new(&CHACHA20_POLY1305, &self.sealing)
            .map(LessSafeKey::new)
            .map_err(|_| crypto_error())
    }
}

fn create(path: &Path) -> io::Result<Stored> {
    let stored = Stored { format: FORMAT, signing_seed: random()?, sealing_key: random()? };
    let directory = path.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(&serde_json::to_vec(&stored)?)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    std::fs::File::open(directory)?.sync_all().map(|()| stored)
}

fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).map(|()| bytes).map_err(|_| crypto_error())
}

fn crypto_error() -> io::Error {
    io::Error::other("the cryptography library failed")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_sealed_opens_only_with_the_same_file_for_the_same_owner() {
        let dir = tempfile::tempdir().unwrap();
        let open = |name| HostKeys::open(&dir.path().join(name)).unwrap();
        let sealed = open("keys").seal("a", b"value".into()).unwrap();
        assert_eq!(open("keys").unseal("a", &sealed).unwrap(), b"value");
        assert!(
            open("keys").unseal("b", &sealed).is_err()
                && open("other").unseal("a", &sealed).is_err()
        );
    }
}
