//! A client of one Firecracker process's HTTP API.

pub mod types;

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::{Method, Request, Response, header};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use hyperlocal::{UnixConnector, Uri};
use tokio::time::{sleep, timeout};

use self::types::{ApiRequest, InstanceInfo};
use crate::host::last_lines;
use crate::jail::{API_SOCKET, Jail, Process};

/// Long enough to write the memory of a large guest to a slow disk.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_RESPONSE_BYTES: usize = 64 << 10;

pub struct ApiClient {
    client: Client<UnixConnector, Full<Bytes>>,
    jail: Jail,
    process: Arc<Process>,
    /// The socket's file, from [`Jail::open_socket`]. It is `None` until Firecracker has made it.
    socket: Option<OwnedFd>,
}

impl ApiClient {
    pub fn new(jail: Jail, process: Arc<Process>) -> Self {
        // Connections stay open while the VM waits in the pool, so that a claim need not connect.
        // Requests go one at a time, but one may start just before the last has freed its connection.
        let client = Client::builder(TokioExecutor::new())
            .pool_idle_timeout(None)
            .pool_max_idle_per_host(2)
            .set_host(false)
            .build(UnixConnector);
        Self { client, jail, process, socket: None }
    }

    pub async fn send<R: ApiRequest>(&mut self, request: R) -> Result<()> {
        let body = serde_json::to_vec(&request)?;
        self.exchange(R::METHOD, &request.path(), body.into()).await.map(drop)
    }

    /// Adds a field that only makes things cheaper. The versions that take it are known only from
    /// reports, so a Firecracker that refuses it gets the request again without.
    pub async fn send_with_hint<R: ApiRequest>(
        &mut self,
        request: R,
        hint: Option<(&str, bool)>,
    ) -> Result<()> {
        let Some((name, value)) = hint else { return self.send(request).await };
        let mut body = serde_json::to_value(&request)?;
        body[name] = value.into();
        match self.exchange(R::METHOD, &request.path(), body.to_string().into()).await {
            Err(error) if format!("{error:#}").contains(&format!("unknown field `{name}`")) => {
                self.send(request).await
            }
            sent => sent.map(drop),
        }
    }

    pub async fn instance_info(&mut self) -> Result<InstanceInfo> {
        Ok(serde_json::from_slice(&self.exchange(Method::GET, "/", Bytes::new()).await?)?)
    }

    async fn exchange(&mut self, method: Method, path: &str, body: Bytes) -> Result<Bytes> {
        let exchange = async {
            let response = self.request_once_listening(&method, path, body).await?;
            let is_success = response.status().is_success();
            let body = Limited::new(response.into_body(), MAX_RESPONSE_BYTES).collect().await;
            let body = body.map_err(|error| anyhow!(error))?.to_bytes();
            if is_success { Ok(body) } else { bail!("{}", last_lines(&body, 3).trim()) }
        };
        let answer =
            timeout(REQUEST_TIMEOUT, exchange).await.unwrap_or_else(|_| Err(anyhow!("no answer")));
        answer.with_context(|| format!("Firecracker failed {method} {path}"))
    }

    /// The jailer returns before Firecracker listens, so a failure to connect is retried.
    async fn request_once_listening(
        &mut self,
        method: &Method,
        path: &str,
        body: Bytes,
    ) -> Result<Response<Incoming>> {
        loop {
            self.socket = self.socket.take().or_else(|| self.jail.open_socket(API_SOCKET).ok());
            if let Some(socket) = &self.socket {
                let request = Request::builder()
                    .method(method)
                    .uri(Uri::new(format!("/proc/self/fd/{}", socket.as_raw_fd()), path))
                    .header(header::CONTENT_TYPE, "application/json")
                    .body(Full::new(body.clone()))?;
                match self.client.request(request).await {
                    Err(error) if error.is_connect() => {}
                    response => return Ok(response?),
                }
            }
            ensure!(!self.process.has_ended(), "Firecracker has ended");
            sleep(Duration::from_millis(2)).await;
        }
    }
}
