//! Streams file content into and out of a sandbox in bounded memory.

use std::io::Write;
use std::sync::mpsc;
use std::task::Poll;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use flate2::write::MultiGzDecoder;
use futures_util::{FutureExt, stream};
use hotcell_api::{Code, Error, FileEntry, FileKind};
use hotcell_engine::FileWriter;
use hotcell_protocol::escape_start;
use hotcell_protocol::files::Metadata;
use serde::Deserialize;
use serde_json::{Value, json};

use super::filesystem::find;
use super::place::{Place, View};
use crate::body::{self, CHUNK_BYTES, Incoming, OCTETS};
use crate::e2b::errors::unsupported;
use crate::e2b::gate::Target;
use crate::extract::{Query, invalid};
use crate::{ApiError, App};

/// Limits what the multipart parser buffers while it looks for a boundary.
const MAX_UNPARSED_BYTES: usize = 256 << 10;
const MAX_PARTS: usize = 10_000;
/// How much gzip input is inflated at once. It yields at most about 128 KiB.
const GZIP_STEP_BYTES: usize = 128;

#[derive(Deserialize)]
pub struct Named {
    path: Option<String>,
    username: Option<String>,
}

pub async fn download(
    State(app): State<App>,
    target: Target,
    Query(named): Query<Named>,
) -> Result<Response, ApiError> {
    let view = View::of(&app, &target, named.username).await?;
    let place = view.place(&named.path.unwrap_or_default())?;
    let file = match place.files.clone().read().await {
        Ok(file) => file,
        Err(error) => return Err(reword(&place, error).await.into()),
    };
    // A browser must not render a guest's file, since it comes from the dashboard's origin.
    let inert =
        [(header::CONTENT_DISPOSITION, "attachment"), (header::CONTENT_SECURITY_POLICY, "sandbox")];
    Ok((inert, body::of_guest_file(file)).into_response())
}

/// Gives the two usual failures of a transfer the words that programs look for.
async fn reword(place: &Place, error: Error) -> Error {
    let path = escape_start(place.path.as_bytes(), 300);
    let is_directory = |it: FileEntry| it.target_kind.unwrap_or(it.kind) == FileKind::Directory;
    match error.code {
        Code::FileNotFound => error.code.because(format!("path '{path}' does not exist")),
        Code::Conflict if find(place).await.ok().flatten().is_some_and(is_directory) => {
            error.code.because(format!("path '{path}' is a directory"))
        }
        _ => error,
    }
}

pub async fn upload(
    State(app): State<App>,
    target: Target,
    Query(named): Query<Named>,
    headers: HeaderMap,
    mut body: Incoming,
) -> Result<Json<Vec<Value>>, ApiError> {
    let (view, metadata) = (View::of(&app, &target, named.username).await?, metadata_in(&headers));
    let path = named.path.filter(|path| !path.is_empty());
    let text = |name| headers.get(name).and_then(|it| it.to_str().ok()).unwrap_or_default();
    let is_gzip = match text(header::CONTENT_ENCODING) {
        "" | "identity" => false,
        "gzip" => true,
        other => return Err(unsupported(&format!("the encoding {other}")).into()),
    };
    match multer::parse_boundary(text(header::CONTENT_TYPE)) {
        Ok(_) if is_gzip => return Err(unsupported("gzip around a multipart body").into()),
        Ok(boundary) => return parts(&view, path, &metadata, (body, boundary)).await.map(Json),
        Err(_) if text(header::CONTENT_TYPE).starts_with(OCTETS) => {}
        Err(_) => return Err(invalid(&format!("send multipart/form-data or {OCTETS}"))),
    }
    let path = path.ok_or_else(|| invalid("name the file in the query's path"))?;
    let mut upload = Upload::start(&view, &path, &metadata).await?;
    let mut inflater = is_gzip.then(|| MultiGzDecoder::new(Vec::new()));
    let no_gzip = |error| invalid(&format!("the body is not whole gzip: {error}"));
    while let Some(chunk) = body.next().await? {
        let Some(inflater) = &mut inflater else {
            upload.add(&chunk).await?;
            continue;
        };
        for step in chunk.chunks(GZIP_STEP_BYTES) {
            inflater.write_all(step).map_err(no_gzip)?;
            upload.add(&std::mem::take(inflater.get_mut())).await?;
        }
    }
    let rest = inflater.map(MultiGzDecoder::finish).transpose().map_err(no_gzip)?;
    upload.add(&rest.unwrap_or_default()).await?;
    Ok(Json(vec![upload.finish().await?]))
}

/// Writes the files of a multipart body. `path` overrides each part's own name, since a URL may be
/// signed for that path alone.
async fn parts(
    view: &View,
    path: Option<String>,
    metadata: &Metadata,
    (body, boundary): (Incoming, String),
) -> Result<Vec<Value>, ApiError> {
    let (sender, receiver) = mpsc::channel();
    let chunks = stream::poll_fn(move |_| match receiver.try_recv() {
        Err(mpsc::TryRecvError::Empty) => Poll::Pending,
        chunk => Poll::Ready(chunk.ok().map(Ok::<_, Error>)),
    });
    let mut feeder = Feeder { body, sender: Some(sender) };
    let (mut parts, mut written) = (multer::Multipart::new(chunks, boundary), Vec::new());
    while let Some(mut part) = feeder.drive(parts.next_field()).await? {
        if part.name() != Some("file") {
            continue;
        } else if written.len() == MAX_PARTS {
            return Err(invalid(&format!("one request can write at most {MAX_PARTS} files")));
        }
        let name = path.as_deref().or(part.file_name());
        let name = name.ok_or_else(|| invalid("a part needs a filename"))?;
        let mut upload = Upload::start(view, name, metadata).await?;
        while let Some(chunk) = feeder.drive(part.chunk()).await? {
            upload.add(&chunk).await?;
        }
        written.push(upload.finish().await?);
    }
    Ok(written)
}

/// Feeds the multipart parser a chunk only when it needs one, since it would buffer all available
/// input.
struct Feeder {
    body: Incoming,
    sender: Option<mpsc::Sender<Bytes>>,
}

impl Feeder {
    async fn drive<T>(
        &mut self,
        step: impl Future<Output = multer::Result<T>>,
    ) -> Result<T, ApiError> {
        let (mut step, mut unparsed) = (std::pin::pin!(step), 0);
        loop {
            if let Some(done) = step.as_mut().now_or_never() {
                return done.map_err(|error| invalid(&format!("the multipart body: {error}")));
            }
            let Some(sender) = self.sender.as_ref().filter(|_| unparsed < MAX_UNPARSED_BYTES)
            else {
                return Err(invalid("the multipart body has no boundary where one must be"));
            };
            match self.body.next().await? {
                Some(chunk) => {
                    unparsed += chunk.len();
                    let _ = sender.send(chunk);
                }
                None => self.sender = None,
            }
        }
    }
}

fn metadata_in(headers: &HeaderMap) -> Metadata {
    let entries = headers.iter().filter_map(|(name, value)| {
        let name = name.as_str().strip_prefix("x-metadata-").filter(|name| !name.is_empty())?;
        Some((name.into(), String::from_utf8_lossy(value.as_bytes()).into()))
    });
    entries.collect()
}

struct Upload {
    writer: FileWriter,
    place: Place,
    pending: Vec<u8>,
}

impl Upload {
    async fn start(view: &View, path: &str, metadata: &Metadata) -> Result<Self, Error> {
        let place = view.place(path)?;
        let writer = place.files.clone().overwrite(metadata.clone()).await?;
        Ok(Self { writer, place, pending: Vec::new() })
    }

    async fn add(&mut self, bytes: &[u8]) -> Result<(), Error> {
        if self.pending.len() >= CHUNK_BYTES {
            self.writer.write(&std::mem::take(&mut self.pending)).await?;
        }
        self.pending.extend(bytes);
        Ok(())
    }

    async fn finish(self) -> Result<Value, Error> {
        let entry = match self.writer.finish(self.pending).await {
            Ok(entry) => entry,
            Err(error) => return Err(reword(&self.place, error).await),
        };
        let mut written = json!({ "name": entry.name, "path": self.place.path, "type": "file" });
        if !entry.metadata.is_empty() {
            written["metadata"] = json!(entry.metadata);
        }
        Ok(written)
    }
}
