//! Tunnels plain TCP through the API.

use anyhow::Result;
use reqwest::{Method, StatusCode, header};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};

use super::{Client, transport};
use crate::terminal::note;

impl Client {
    /// Forwards each accepted connection through an HTTP upgrade of `route`. Returns only on
    /// failure.
    pub fn forward(&self, listener: std::net::TcpListener, route: &[&str]) -> Result<()> {
        let (builder, _, _socket_dir) = transport(&self.url)?;
        listener.set_nonblocking(true)?;
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let (http, listener) = (builder.build()?, TcpListener::from_std(listener)?);
            loop {
                let (stream, _) = listener.accept().await?;
                anyhow::ensure!(
                    self.refreshed()?.url == self.url,
                    "the daemon has moved; run this again"
                );
                let request = Self::checked(self.request(Method::POST, route, &[]))?;
                let upgrade = http.post(request.url().clone()).headers(request.headers().clone());
                let (client, upgrade) = (
                    self.clone(),
                    upgrade.header(header::CONNECTION, "upgrade").header(header::UPGRADE, "tcp"),
                );
                tokio::spawn(async move {
                    client
                        .join(stream, upgrade)
                        .await
                        .map_err(|error| note(format_args!("{error:#}")))
                });
            }
        })
    }

    async fn join(&self, mut stream: TcpStream, upgrade: reqwest::RequestBuilder) -> Result<()> {
        let response = upgrade.send().await.map_err(|error| self.transport_error(error))?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Err(self.error_response(response.status(), response.json().await));
        }
        stream.set_nodelay(true)?;
        // An error here concerns only the programs at the two ends, which both see it.
        let _ = copy_bidirectional(&mut stream, &mut response.upgrade().await?).await;
        Ok(())
    }
}
