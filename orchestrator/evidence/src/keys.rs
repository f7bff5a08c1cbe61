//! The host's keys and their file. One signs receipts, and a [`Keyring`] holds the others.

use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use ring::signature::{Ed25519KeyPair, KeyPair};
use serde::{Deserialize, Serialize};

use crate::Keyring;
use crate::keyring::{Key, crypto_error, random};
use crate::receipt::PublicKey;

/// The first format lacks the fields that rotation has added.
const FORMAT: u32 = 2;

#[derive(Clone, Serialize, Deserialize)]
struct Stored {
    format: u32,
    signing_seed: Key,
    /// The public halves of earlier signing keys, newest first.
    #[serde(default)]
    earlier_receipt_keys: Vec<String>,
    #[serde(flatten)]
    ring: Keyring,
}

struct Loaded {
    stored: Stored,
    signing: Ed25519KeyPair,
    of_fleet: Option<Arc<Keyring>>,
}

pub struct HostKeys {
    path: PathBuf,
    loaded: RwLock<Loaded>,
}

impl HostKeys {
    /// Reads the keys from `path`, or generates them if the file does not exist.
    pub fn open(path: &Path) -> io::Result<Self> {
        let stored = match std::fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let (signing_seed, ring) = (random()?, Keyring::new()?);
                let stored =
                    Stored { format: FORMAT, signing_seed, earlier_receipt_keys: Vec::new(), ring };
                stored.write(path).map(|()| stored)?
            }
            read => serde_json::from_slice(&read?)
                .map_err(|_| io::Error::other("it is damaged; restore it from a backup"))?,
        };
        if stored.format > FORMAT {
            return Err(io::Error::other("a newer Hotcell wrote it; upgrade Hotcell"));
        }
        let loaded = Loaded { signing: stored.signing_key()?, stored, of_fleet: None };
        Ok(Self { path: path.into(), loaded: loaded.into() })
    }

    /// The ring of this host alone.
    pub fn own_ring(&self) -> Keyring {
        self.read(|it| it.stored.ring.clone())
    }

    /// The ring for what other hosts may have to read: the fleet's, if this host is in one.
    pub fn ring(&self) -> Arc<Keyring> {
        self.read(|it| it.of_fleet.clone()).unwrap_or_else(|| self.own_ring().into())
    }

    pub fn set_fleet_ring(&self, ring: Keyring) {
        self.loaded.write().unwrap_or_else(PoisonError::into_inner).of_fleet = Some(ring.into());
    }

    pub fn public_key(&self) -> PublicKey {
        self.read(|it| public_half(&it.signing))
    }

    /// The key that signs now, and then those that have signed before.
    pub fn receipt_keys(&self) -> Vec<String> {
        self.read(|it| {
            let earlier = it.stored.earlier_receipt_keys.iter().cloned();
            [public_half(&it.signing).to_string()].into_iter().chain(earlier).collect()
        })
    }

    pub(crate) fn sign(&self, message: &[u8]) -> (PublicKey, Vec<u8>) {
        self.read(|it| (public_half(&it.signing), it.signing.sign(message).as_ref().to_vec()))
    }

    /// The private half of the old key is gone afterwards.
    pub fn replace_signing_key(&self) -> io::Result<()> {
        self.change(|stored| {
            stored.earlier_receipt_keys.insert(0, public_half(&stored.signing_key()?).to_string());
            random().map(|seed| stored.signing_seed = seed)
        })
    }

    pub fn change_own_ring(
        &self,
        change: impl FnOnce(&mut Keyring) -> io::Result<()>,
    ) -> io::Result<()> {
        self.change(|stored| change(&mut stored.ring))
    }

    /// A new key is on the disk before anything uses it.
    fn change(&self, change: impl FnOnce(&mut Stored) -> io::Result<()>) -> io::Result<()> {
        let mut loaded = self.loaded.write().unwrap_or_else(PoisonError::into_inner);
        let mut stored = Stored { format: FORMAT, ..loaded.stored.clone() };
        change(&mut stored)?;
        let signing = stored.signing_key()?;
        stored.write(&self.path).map(|()| (loaded.stored, loaded.signing) = (stored, signing))
    }

    fn read<T>(&self, look: impl FnOnce(&Loaded) -> T) -> T {
        look(&self.loaded.read().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Stored {
    fn signing_key(&self) -> io::Result<Ed25519KeyPair> {
        Ed25519KeyPair::from_seed_unchecked(&self.signing_seed).map_err(|_| crypto_error())
    }

    fn write(&self, path: &Path) -> io::Result<()> {
        let directory = path.parent().unwrap_or(Path::new("."));
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(&serde_json::to_vec(self)?)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        std::fs::File::open(directory)?.sync_all()
    }
}

fn public_half(pair: &Ed25519KeyPair) -> PublicKey {
    PublicKey(pair.public_key().as_ref().to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_sealed_opens_only_with_the_same_file_for_the_same_owner() {
        let dir = tempfile::tempdir().unwrap();
        let open = |name| HostKeys::open(&dir.path().join(name)).unwrap().ring();
        let sealed = open("keys").seal("a", b"value".into()).unwrap();
        assert_eq!(open("keys").unseal("a", &sealed).unwrap(), b"value");
        assert!(
            open("keys").unseal("b", &sealed).is_err()
                && open("other").unseal("a", &sealed).is_err()
        );
    }

    #[test]
    fn a_file_of_the_first_format_keeps_all_that_it_could_do_through_a_rotation() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("keys");
        let (seed, key) = ([1; 32], [2; 32]);
        let first = serde_json::json!({ "format": 1, "signing_seed": seed, "sealing_key": key });
        std::fs::write(&path, first.to_string()).unwrap();
        let keys = HostKeys::open(&path).unwrap();
        let (before, signer) = (keys.ring(), keys.public_key().to_string());
        assert_eq!(before.token(b"x"), before.blind_hash(b"x"));
        keys.replace_signing_key().unwrap();
        keys.change_own_ring(|ring| ring.add_key().map(|()| ring.use_newest_key())).unwrap();
        assert_eq!(keys.ring().token(b"x"), before.token(b"x"));
        keys.change_own_ring(Keyring::replace_token_key).unwrap();

        let keys = HostKeys::open(&path).unwrap();
        let after = keys.ring();
        assert_eq!(keys.receipt_keys(), [keys.public_key().to_string(), signer]);
        assert_eq!(after.unseal("a", &before.seal("a", b"old".into()).unwrap()).unwrap(), b"old");
        assert!(before.unseal("a", &after.seal("a", b"new".into()).unwrap()).is_err());
        assert_eq!(after.blind_hash(b"x"), before.blind_hash(b"x"));
        assert_ne!(after.token(b"x"), before.token(b"x"));
    }
}
