//! The TLS certificate that the proxy presents to a guest in place of a brokered host's.

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use serde::{Deserialize, Serialize};

/// All fields are PEM. Each task gets its own certificate authority, whose key signs this one
/// certificate and is then discarded.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub authority: String,
    pub(crate) certificate: String,
    pub(crate) key: String,
}

impl Identity {
    pub fn of(hosts: Vec<String>) -> anyhow::Result<Self> {
        let mut about = CertificateParams::default();
        about.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        about.distinguished_name.push(DnType::CommonName, "Hotcell broker");
        about.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let signer = KeyPair::generate()?;
        let authority = about.self_signed(&signer)?.pem();

        let (mut leaf, key) = (CertificateParams::new(hosts)?, KeyPair::generate()?);
        leaf.distinguished_name.push(DnType::CommonName, "Hotcell proxy");
        leaf.use_authority_key_identifier_extension = true;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let certificate = leaf.signed_by(&key, &Issuer::new(about, signer))?.pem();
        Ok(Self { authority, certificate, key: key.serialize_pem() })
    }
}
