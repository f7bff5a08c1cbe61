//! TLS towards the servers outside.

use std::sync::Arc;

use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::{ClientConfig, Error, RootCertStore};

pub fn provider() -> Arc<CryptoProvider> {
    #[expect(deprecated, reason = "the daemon has the same provider")]
    Arc::new(ring::default_provider())
}

/// Reads the host's root certificates.
pub fn connector() -> Result<TlsConnector, Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let client =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(Arc::new(client.with_root_certificates(roots).with_no_client_auth()).into())
}
