//! Responses that are read from the store or a file as the client takes them, and never kept whole.
//! An error after the first bytes cuts the connection, so that no client takes a partial body for a
//! complete one.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::sync::Arc;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use hotcell_api::Error;
use hotcell_store::{Digest, IoContext, pack};
use hotcell_tenant::{Tenant, WorkClass};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::body::{self, CHUNK_BYTES, OCTETS};

/// This much is generated before the status is sent, so that most failures get an error response.
const FIRST_CHUNK_BYTES: usize = 256 << 10;

/// Marks a response that is cut off if its client stops reading.
#[derive(Clone, Copy)]
pub struct Download;

/// Passes written bytes on to the client, and blocks while the client is not reading.
pub struct Pipe {
    pending: Vec<u8>,
    chunk_bytes: usize,
    chunks: mpsc::Sender<Vec<u8>>,
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.pending.len() == self.chunk_bytes {
            let chunk = std::mem::replace(&mut self.pending, Vec::with_capacity(CHUNK_BYTES));
            self.chunks.blocking_send(chunk).map_err(|_| io::ErrorKind::BrokenPipe)?;
            self.chunk_bytes = CHUNK_BYTES;
        }
        let taken = bytes.len().min(self.chunk_bytes - self.pending.len());
        self.pending.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Runs `write` on one of the tenant's threads, for as long as the client stays.
pub async fn written(
    tenant: Arc<Tenant>,
    content_type: &'static str,
    write: impl FnOnce(&Tenant, &mut Pipe) -> Result<(), Error> + Send + 'static,
) -> Result<Response, Error> {
    let (chunks, mut receiver) = mpsc::channel(1);
    let write_all = move |tenant: &Tenant| {
        let mut pipe = Pipe { pending: Vec::new(), chunk_bytes: FIRST_CHUNK_BYTES, chunks };
        write(tenant, &mut pipe).map(|()| pipe.pending)
    };
    let writer = tokio::spawn(async move { tenant.compute(WorkClass::Streaming, write_all).await });
    let writer = AbortOnDropHandle::new(writer);
    let last = async { writer.await.map_err(anyhow::Error::from)? };
    let Some(first) = receiver.recv().await else {
        return Ok((body::typed(content_type), last.await?).into_response());
    };
    let middle = stream::poll_fn(move |context| receiver.poll_recv(context));
    let chunks = stream::iter([first]).chain(middle).map(Ok).chain(stream::once(last));
    Ok(marked(body::of_stream(content_type, chunks)))
}

/// One blob, checked against its digest before the first byte goes out.
pub async fn blob(tenant: Arc<Tenant>, digest: Digest) -> Result<Response, Error> {
    let (size, content) =
        tenant.compute(WorkClass::Long, move |it| Ok(it.store.blob(digest)?)).await?;
    Ok(marked(of_reader(tenant, OCTETS, size, content)))
}

/// Sends a log or a ledger up to its current length. It is not cut off, since a person may be
/// paging through it.
pub fn file(
    tenant: Arc<Tenant>,
    content_type: &'static str,
    file: Option<File>,
) -> Result<Response, Error> {
    let Some(mut file) = file else { return Ok(body::typed(content_type).into_response()) };
    let length = file.metadata()?.len().saturating_sub(file.stream_position()?);
    Ok(of_reader(tenant, content_type, length, file))
}

fn of_reader(
    tenant: Arc<Tenant>,
    content_type: &'static str,
    length: u64,
    content: impl Read + Send + 'static,
) -> Response {
    let response = pulled(tenant, content_type, content.take(length), |_, content| {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        content.take(CHUNK_BYTES as u64).read_to_end(&mut chunk)?;
        Ok(chunk)
    });
    ([(header::CONTENT_LENGTH, length)], response).into_response()
}

/// Sends blobs as a pack, checking each before the first byte goes out. `held` is kept until the
/// response ends.
pub async fn pack(
    tenant: Arc<Tenant>,
    digests: Vec<Digest>,
    held: impl Send + 'static,
) -> Result<Response, Error> {
    let check = move |tenant: &Tenant| {
        digests.iter().try_for_each(|digest| tenant.store.copy_blob(*digest, &mut io::sink()))?;
        Ok(digests)
    };
    let digests = Some(tenant.compute(WorkClass::Long, check).await?.into_iter());
    let packer =
        Packer { digests, content: Box::new(io::empty()), pack: pack::Writer::new(Vec::new())? };
    Ok(marked(pulled(tenant, OCTETS, (packer, held), |tenant, (packer, _)| {
        packer.next_chunk(tenant)
    })))
}

struct Packer {
    /// The blobs still to send, or `None` once the pack has ended.
    digests: Option<std::vec::IntoIter<Digest>>,
    /// The rest of the current blob.
    content: Box<dyn Read + Send>,
    pack: pack::Writer<Vec<u8>>,
}

impl Packer {
    fn next_chunk(&mut self, tenant: &Tenant) -> Result<Vec<u8>, Error> {
        while let Some(digests) = &mut self.digests {
            let room = CHUNK_BYTES.saturating_sub(self.pack.target().len());
            let mut content = self.content.by_ref().take(room as u64);
            if content.read_to_end(self.pack.target()).cannot(|| "read a blob")? == room {
                break;
            } else if let Some(digest) = digests.next() {
                let (size, content) = tenant.store.reopen_blob(digest)?;
                self.pack.blob(size)?;
                self.content = content;
            } else {
                self.pack.end()?;
                self.digests = None;
            }
        }
        Ok(std::mem::take(self.pack.target()))
    }
}

/// Calls `next` on one of the tenant's threads for each chunk, until one is empty. No thread waits
/// for the client.
fn pulled<S: Send + 'static>(
    tenant: Arc<Tenant>,
    content_type: &'static str,
    source: S,
    next: fn(&Tenant, &mut S) -> Result<Vec<u8>, Error>,
) -> Response {
    let chunks = stream::try_unfold((tenant, source), move |(tenant, mut source)| async move {
        let step = move |tenant: &Tenant| Ok((next(tenant, &mut source)?, source));
        let (chunk, source) = tenant.compute(WorkClass::Short, step).await?;
        Ok((!chunk.is_empty()).then_some((chunk, (tenant, source))))
    });
    body::of_stream(content_type, chunks)
}

fn marked(mut response: Response) -> Response {
    response.extensions_mut().insert(Download);
    response
}
