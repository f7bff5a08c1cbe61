//! Mutual TLS between hosts. Each host derives the same identity from the fleet's key, so there is
//! no certificate to distribute or renew.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ED25519};
use rustls::pki_types::{PrivatePkcs8KeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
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
    connector: TlsConnector,
}

impl PeerIdentity {
    pub fn new(seed: [u8; 32]) -> anyhow::Result<Self> {
        let provider = crate::choose_cryptography();
        let private = PrivatePkcs8KeyDer::from([&KEY_INFO[..], &seed].concat());
        let key = KeyPair::from_pkcs8_der_and_sign_algo(&private, &PKCS_ED25519)?;
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.distinguished_name.push(DnType::CommonName, "Hotcell fleet");
        let mut roots = RootCertStore::empty();
        roots.add(authority.self_signed(&key)?.into())?;
        let leaf = CertificateParams::new([NAME.into()])?;
        let chain = vec![leaf.signed_by(&key, &Issuer::new(authority, &key))?.into()];

        let roots = Arc::new(roots);
        let server = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(
                WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone())
                    .build()?,
            )
            .with_single_cert(chain.clone(), private.clone_key().into())?;
        let client = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, private.into())?;
        Ok(Self { acceptor: Arc::new(server).into(), connector: Arc::new(client).into() })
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
    async fn only_hosts_with_the_same_key_meet() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        for (seed, meets) in [(1, true), (2, false)] {
            let [server, client] = [1, seed].map(|it| PeerIdentity::new([it; 32]).unwrap());
            let accepted =
                async { server.acceptor.accept(listener.accept().await.unwrap().0).await };
            let (accepted, connected) = tokio::join!(accepted, client.connect(&address));
            assert_eq!((accepted.is_ok(), connected.is_ok()), (meets, meets));
        }
    }
}
