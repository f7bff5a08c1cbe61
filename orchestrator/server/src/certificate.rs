//! The daemon's TLS certificate, which follows its files.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hotcell_home::Home;
use hotcell_home::config::Tls;
use hotcell_runtime::warden::read_file;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// The files are polled, since tools replace them in many ways: in place, by a rename, or by a link.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct Files {
    certificate: PathBuf,
    private_key: PathBuf,
}

/// Loads the certificate, and again whenever its files change. A pair that is unusable, as in the
/// middle of a renewal, leaves the last good one in use.
pub fn follow(home: &Home, tls: &Tls) -> Result<watch::Receiver<TlsAcceptor>> {
    let files = Files {
        certificate: home.0.join(&tls.certificate),
        private_key: home.0.join(&tls.private_key),
    };
    let mut seen = files.digests();
    let (sender, receiver) = watch::channel(files.load()?);
    tokio::spawn(async move {
        while !sender.is_closed() {
            sleep(CHECK_INTERVAL).await;
            let files = files.clone();
            let changed = spawn_blocking(move || {
                Some(files.digests()).filter(|now| *now != seen).map(|now| (now, files.load()))
            });
            let Ok(Some((now, loaded))) = changed.await else { continue };
            seen = now;
            match loaded {
                Ok(acceptor) => {
                    sender.send_replace(acceptor);
                    tracing::info!("a new certificate is in use");
                }
                Err(error) => tracing::warn!("the old certificate stays in use: {error:#}"),
            }
        }
    });
    Ok(receiver)
}

impl Files {
    fn digests(&self) -> [Option<blake3::Hash>; 2] {
        [&self.certificate, &self.private_key]
            .map(|path| read_file(path).ok().map(|it| blake3::hash(&it)))
    }

    fn load(&self) -> Result<TlsAcceptor> {
        let Self { certificate, private_key } = self;
        let chain = || {
            let pem = read_file(certificate)?;
            anyhow::Ok(CertificateDer::pem_slice_iter(&pem).collect::<Result<Vec<_>, _>>()?)
        };
        let chain = chain().with_context(|| {
            format!("cannot read PEM certificates from {}", certificate.display())
        })?;
        let key = || anyhow::Ok(PrivateKeyDer::from_pem_slice(&read_file(private_key)?)?);
        let key = key().with_context(|| {
            format!("cannot read a PEM private key from {}", private_key.display())
        })?;
        #[expect(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but builds in seconds"
        )]
        let provider = Arc::new(tokio_rustls::rustls::crypto::ring::default_provider());
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key);
        Ok(Arc::new(config.context("the certificate and the private key are no pair")?).into())
    }
}
