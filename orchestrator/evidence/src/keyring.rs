//! The keys that encrypt secrets and that tokens are derived from. A host has a ring of its own, and
//! the hosts of a fleet share another.

use std::io;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{SecureRandom, SystemRandom};
use serde::{Deserialize, Serialize};

pub type Key = [u8; 32];

/// A key's generation is its place in the ring. No key is ever dropped, so backups stay readable.
#[derive(Clone, Serialize, Deserialize)]
pub struct Keyring {
    #[serde(rename = "key", alias = "sealing_key")]
    first: Key,
    #[serde(default)]
    later_keys: Vec<Key>,
    /// The generation that encrypts. In a fleet, a key is known to all hosts before it does.
    #[serde(default)]
    current: usize,
    /// Until tokens are first rotated, they are derived from the first key.
    #[serde(default)]
    token_key: Option<Key>,
}

impl Keyring {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self { first: random()?, later_keys: Vec::new(), current: 0, token_key: None })
    }

    /// Oldest first.
    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        [&self.first].into_iter().chain(&self.later_keys)
    }

    pub fn current(&self) -> &Key {
        self.keys().nth(self.current).unwrap_or(&self.first)
    }

    pub fn add_key(&mut self) -> io::Result<()> {
        random().map(|key| self.later_keys.push(key))
    }

    pub fn use_newest_key(&mut self) {
        self.current = self.later_keys.len();
    }

    pub fn replace_token_key(&mut self) -> io::Result<()> {
        random().map(|key| self.token_key = Some(key))
    }

    /// Encrypts `bytes`, so that they can be decrypted only with the same `owner`.
    pub fn seal(&self, owner: &str, bytes: Vec<u8>) -> io::Result<String> {
        Ok(BASE64_STANDARD.encode(self.seal_bytes(owner, bytes)?))
    }

    pub fn unseal(&self, owner: &str, sealed: &str) -> io::Result<Vec<u8>> {
        Ok(self.unseal_bytes(owner, &BASE64_STANDARD.decode(sealed).unwrap_or_default())?.0)
    }

    pub fn seal_bytes(&self, owner: &str, mut bytes: Vec<u8>) -> io::Result<Vec<u8>> {
        let nonce = random::<NONCE_LEN>()?;
        let (cipher, owner) = (cipher(self.current())?, Aad::from(owner));
        cipher
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), owner, &mut bytes)
            .map_err(|_| crypto_error())?;
        Ok([&nonce[..], &bytes].concat())
    }

    /// Also returns the generation of the key that fits.
    pub fn unseal_bytes(&self, owner: &str, sealed: &[u8]) -> io::Result<(Vec<u8>, usize)> {
        let open = |(generation, key)| {
            let (nonce, rest) = sealed.split_first_chunk()?;
            let (nonce, mut bytes) = (Nonce::assume_unique_for_key(*nonce), rest.to_vec());
            let length = cipher(key).ok()?.open_in_place(nonce, Aad::from(owner), &mut bytes);
            let length = length.ok()?.len();
            bytes.truncate(length);
            Some((bytes, generation))
        };
        let opened = Vec::from_iter(self.keys().enumerate()).into_iter().rev().find_map(open);
        opened.ok_or_else(|| io::Error::other("it was encrypted with another host key"))
    }

    /// Returns a hash that nobody without the ring can test a guess against. No rotation changes it.
    pub fn blind_hash(&self, bytes: &[u8]) -> String {
        keyed_hash(&self.first, bytes)
    }

    /// Like [`Keyring::blind_hash`], for a value that lets its holder in.
    pub fn token(&self, bytes: &[u8]) -> String {
        keyed_hash(self.token_key.as_ref().unwrap_or(&self.first), bytes)
    }
}

pub fn keyed_hash(key: &Key, bytes: &[u8]) -> String {
    blake3::keyed_hash(&blake3::derive_key("hotcell blind hash", key), bytes).to_string()
}

fn cipher(key: &Key) -> io::Result<LessSafeKey> {
    UnboundKey::new(&CHACHA20_POLY1305, key).map(LessSafeKey::new).map_err(|_| crypto_error())
}

pub(crate) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).map(|()| bytes).map_err(|_| crypto_error())
}

pub(crate) fn crypto_error() -> io::Error {
    io::Error::other("the cryptography library failed")
}
