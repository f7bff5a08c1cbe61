//! What the hosts of a fleet share: tables and a queue in NATS JetStream, and files in S3. Nothing
//! here knows what a task is. `docs/fleet.md` describes what is kept where.

mod bucket;
mod identity;
mod nats;
mod queue;
mod table;
mod watch;

pub use bucket::{Bucket, Download, Listed};
pub use identity::PeerIdentity;
pub use nats::{Nats, NatsSettings};
pub use queue::{Delivery, Queue};
pub use table::{Entry, KvTable, Swap};
pub use watch::Watch;

pub type Result<T> = std::result::Result<T, Unavailable>;

/// NATS or S3 failed or did not answer. The operation may still have taken effect.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{service} is unreachable or refuses: {cause}")]
pub struct Unavailable {
    service: &'static str,
    cause: String,
}

/// Installs the process-wide TLS provider, which the NATS and S3 clients both use.
fn choose_cryptography() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    #[expect(deprecated, reason = "the daemon's listener has the same provider")]
    let provider = rustls::crypto::ring::default_provider();
    let _ = provider.clone().install_default();
    provider.into()
}

impl From<Unavailable> for hotcell_api::Error {
    fn from(outage: Unavailable) -> Self {
        hotcell_api::Code::Unavailable.because(format!("{outage}; try again when it is back"))
    }
}
