//! Mutual TLS between hosts. Each host derives the same identity from the fleet's key, so there is
//! no certificate to distribute or renew.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ED25519};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

const NAME: &str = "peer.hotcell.invalid";
/// What comes before an Ed25519 seed in PKCS #8, by RFC 8410.
const KEY_INFO: [u8; 16] = *b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

#[derive(Clone)]
pub struct PeerIdentity {
    pub acceptor: TlsAcceptor,
    /// How many keys were retired because they had leaked.
    pub revoked: usize,
    connector: TlsConnector,
    verifier: Arc<dyn ClientCertVerifier>,
}

/// Returns the private key, the authority's certificate and the host's.
fn derive(
    seed: &[u8; 32],
) -> anyhow::Result<(PrivatePkcs8KeyDer<'static>, [CertificateDer<'static>; 2])> {
    let private = PrivatePkcs8KeyDer::from([&KEY_INFO[..], seed].concat());
    let key = KeyPair::from_pkcs8_der_and_sign_algo(&private, &PKCS_ED25519)?;
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.distinguished_name.push(DnType::CommonName, "Hotcell fleet");
    let root = authority.self_signed(&key)?;
    let leaf =
        CertificateParams::new([NAME.into()])?.signed_by(&key, &Issuer::new(authority, &key))?;
    Ok((private, [root.into(), leaf.into()]))
}

impl PeerIdentity {
    /// It shows the identity of `own`, and accepts those of `trusted`.
    pub fn new(own: [u8; 32], trusted: &[[u8; 32]]) -> anyhow::Result<Self> {
        let (provider, mut roots) = (crate::choose_cryptography(), RootCertStore::empty());
        for seed in trusted {
            let (_, [root, _]) = derive(seed)?;
            roots.add(root)?;
        }
        let (private, [_, leaf]) = derive(&own)?;
        let (roots, chain) = (Arc::new(roots), vec![leaf]);
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
        let server = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier.clone())
            .with_single_cert(chain.clone(), private.clone_key().into())?;
        let client = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, private.into())?;
        let (acceptor, connector) = (Arc::new(server).into(), Arc::new(client).into());
        Ok(Self { acceptor, revoked: 0, connector, verifier })
    }

    /// Whether a host that has shown this certificate would still be accepted.
    pub fn trusts(&self, certificate: &CertificateDer<'_>) -> bool {
        self.verifier.verify_client_cert(certificate, &[], UnixTime::now()).is_ok()
    }

    pub async fn connect(&self, address: &str) -> std::io::Result<TlsStream<TcpStream>> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let name = ServerName::try_from(NAME).map_err(std::io::Error::other)?;
        self.connector.connect(name, stream).await
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn only_hosts_that_trust_each_others_key_meet() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let identity = |own, trusted: &[u8]| {
            PeerIdentity::new([own; 32], &Vec::from_iter(trusted.iter().map(|&it| [it; 32])))
                .unwrap()
        };
        for (server, client, meets) in [
            (identity(1, &[1]), identity(1, &[1]), true),
            (identity(1, &[1]), identity(2, &[2]), false),
            (identity(1, &[1, 2]), identity(2, &[1, 2]), true),
            (identity(2, &[2]), identity(1, &[1]), false),
        ] {
            let accepted =
                async { server.acceptor.accept(listener.accept().await.unwrap().0).await };
            let (accepted, connected) = tokio::join!(accepted, client.connect(&address));
            assert_eq!((accepted.is_ok(), connected.is_ok()), (meets, meets));
        }
    }
}
