//! Signs templates. The private key never leaves this process.

use std::path::Path;

use anyhow::{Context, Result};
use hotcell_api::{Signature, TemplateStatus, to_base64};
use hotcell_store::Digest;
use ring::signature::{Ed25519KeyPair, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::pki_types::pem::PemObject;

use crate::client::Client;

pub struct Signer(Ed25519KeyPair);

impl Signer {
    pub fn of(key_file: &Option<std::path::PathBuf>) -> Result<Option<Self>> {
        key_file.as_deref().map(Self::load).transpose()
    }

    pub fn load(path: &Path) -> Result<Self> {
        let text =
            std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let pair = PrivatePkcs8KeyDer::from_pem_slice(&text).ok().and_then(|key| {
            Ed25519KeyPair::from_pkcs8_maybe_unchecked(key.secret_pkcs8_der()).ok()
        });
        pair.map(Self).with_context(|| {
            format!("{} is no unencrypted Ed25519 key; make one with `openssl genpkey -algorithm ed25519 -out FILE`", path.display())
        })
    }

    pub fn public_key(&self) -> String {
        format!("ed25519:{}", to_base64(self.0.public_key().as_ref()))
    }

    pub fn sign(&self, client: &Client, template: Digest) -> Result<TemplateStatus> {
        let signature_base64 =
            to_base64(self.0.sign(Signature::message(template).as_bytes()).as_ref());
        client.post(
            &["templates", &template.to_string(), "signatures"],
            &Signature { public_key: self.public_key(), signature_base64 },
        )
    }
}
