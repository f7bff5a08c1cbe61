//! Streams request bodies of any length. This uses the async client, because if the daemon refuses
//! a body halfway, reqwest's blocking client reports a broken pipe instead of the reason.

use std::io::{self, Read};

use anyhow::Result;
use reqwest::Body;
use reqwest::blocking::RequestBuilder;
use tokio::sync::mpsc;

use super::{Client, transport};

const CHUNK_BYTES: u64 = 256 << 10;

impl Client {
    pub fn upload(
        &self,
        request: RequestBuilder,
        mut content: impl Read + Send + 'static,
    ) -> Result<()> {
        let (sender, mut chunks) = mpsc::channel::<io::Result<Vec<u8>>>(2);
        std::thread::spawn(move || {
            loop {
                let mut chunk = Vec::new();
                let read = content.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk);
                if matches!(read, Ok(0)) || sender.blocking_send(read.map(|_| chunk)).is_err() {
                    return;
                }
            }
        });
        let body = Body::wrap_stream(futures_util::stream::poll_fn(move |context| {
            chunks.poll_recv(context)
        }));
        let (request, (builder, _, _socket_dir)) = (Self::checked(request)?, transport(&self.url)?);
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let streamed =
                builder.build()?.request(request.method().clone(), request.url().clone());
            let response = streamed.headers(request.headers().clone()).body(body).send().await;
            let response = response.map_err(|error| self.transport_error(error))?;
            match response.status() {
                status if status.is_success() => Ok(()),
                status => Err(self.error_response(status, response.json().await)),
            }
        })
    }
}
