//! The TLS certificates that the proxy presents to a guest in place of a server's.

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use serde::{Deserialize, Serialize};

/// All fields are PEM. Each task gets its own certificate authority, which only its guest trusts.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub authority: String,
    pub(crate) certificate: String,
    pub(crate) key: String,
    /// The authority's key. It is kept only for download-only rules, whose hosts are not known ahead.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    signer: Option<String>,
}

impl Identity {
    pub fn of(hosts: Vec<String>, covers_any_host: bool) -> Result<Self> {
        let (signer, key) = (KeyPair::generate()?, KeyPair::generate()?);
        Ok(Self {
            authority: authority().self_signed(&signer)?.pem(),
            certificate: certify(hosts, &key, &signer)?,
            key: key.serialize_pem(),
            signer: covers_any_host.then(|| signer.serialize_pem()),
        })
    }

    /// Returns a certificate for `host`, with the same key.
    pub(crate) fn certify(&self, host: &str) -> Result<String> {
        let signer = self.signer.as_ref().context("its guest trusts no certificate for it")?;
        certify(vec![host.into()], &KeyPair::from_pem(&self.key)?, &KeyPair::from_pem(signer)?)
    }
}

fn authority() -> CertificateParams {
    let mut about = CertificateParams::default();
    about.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    about.distinguished_name.push(DnType::CommonName, "Hotcell broker");
    about.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    about
}

fn certify(hosts: Vec<String>, key: &KeyPair, signer: &KeyPair) -> Result<String> {
    let mut leaf = CertificateParams::new(hosts)?;
    leaf.distinguished_name.push(DnType::CommonName, "Hotcell proxy");
    leaf.use_authority_key_identifier_extension = true;
    leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    Ok(leaf.signed_by(key, &Issuer::new(authority(), signer))?.pem())
}
