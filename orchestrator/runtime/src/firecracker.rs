//! A client of Firecracker's API, on one connection that stays open.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Method, Request, header};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::host::last_lines;

/// Long enough to write the memory of a large guest to a slow disk.
const PATIENCE: Duration = Duration::from_secs(300);
const MAX_RESPONSE_BYTES: usize = 64 << 10;

pub struct Api(SendRequest<Full<Bytes>>);

impl Api {
    pub async fn over(socket: UnixStream) -> Result<Self> {
        let (sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    pub async fn put(&mut self, path: &str, body: Value) -> Result<()> {
        self.send(Method::PUT, path, body.to_string()).await.map(drop)
    }

    pub async fn patch(&mut self, path: &str, body: Value) -> Result<()> {
        self.send(Method::PATCH, path, body.to_string()).await.map(drop)
    }

    pub async fn get(&mut self, path: &str) -> Result<Value> {
        Ok(serde_json::from_slice(&self.send(Method::GET, path, String::new()).await?)?)
    }

    async fn send(&mut self, method: Method, path: &str, body: String) -> Result<Bytes> {
        let request = Request::builder()
            .method(&method)
            .uri(path)
            .header(header::CONTENT_TYPE, "application/json")
            .body(Full::from(body))?;
        let exchange = async {
            self.0.ready().await?;
            let response = self.0.send_request(request).await?;
            let is_success = response.status().is_success();
            let body = Limited::new(response.into_body(), MAX_RESPONSE_BYTES).collect().await;
            let body = body.map_err(|error| anyhow!(error))?.to_bytes();
            if is_success { Ok(body) } else { bail!("{}", last_lines(&body, 3).trim()) }
        };
        let answer =
            timeout(PATIENCE, exchange).await.unwrap_or_else(|_| Err(anyhow!("no answer")));
        answer.with_context(|| format!("Firecracker failed {method} {path}"))
    }
}
