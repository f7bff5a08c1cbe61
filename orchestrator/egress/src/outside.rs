//! Judges a connection that no guest makes, such as a download for a build, as the proxy would judge a guest's.

use std::net::{SocketAddr, ToSocketAddrs};

use crate::address::is_host_address;
use crate::{Policy, Refusal};

impl Policy {
    /// Returns the addresses of `host` if all of them are allowed, or else why not. A name that no
    /// rule allows is not even looked up. This call blocks.
    pub fn resolve(&self, host: &str, port: u16) -> Result<Vec<SocketAddr>, String> {
        let explain = |refusal| explain(host, port, refusal);
        if let Ok(address) = host.parse() {
            let target = SocketAddr::new(address, port);
            return self
                .address(target, is_host_address(address))
                .map(|_| vec![target])
                .map_err(explain);
        }
        self.name(host, port).map_err(explain)?;
        let found = (host, port)
            .to_socket_addrs()
            .map_err(|error| format!("cannot find {host}: {error}"))?;
        found
            .map(|it| self.resolved(it, is_host_address(it.ip())).map(|()| it).map_err(explain))
            .collect()
    }
}

pub(crate) fn explain(host: &str, port: u16, Refusal { rule, allow_with }: Refusal) -> String {
    let advice = allow_with.map(|flag| format!("; to allow it: {flag}")).unwrap_or_default();
    format!("denied {host}:{port}: {rule}{advice}")
}
