//! The files of a build's `COPY` steps. A client knows each archive by a hash of its own, asks for
//! a URL, and sends the archive there without its key.

use std::collections::HashMap;
use std::io::{Cursor, Read};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::{Extension, Json};
use flate2::bufread::MultiGzDecoder;
use hotcell_api::{Code, Error};
use hotcell_engine::{UPLOAD_TIMEOUT, is_same};
use hotcell_runtime::random_hex;
use hotcell_store::Digest;
use hotcell_sync::lock;
use hotcell_tenant::{Caller, Tenant};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::body::Incoming;
use crate::extract::{Path, Query, invalid};
use crate::{ApiError, App};

const MAX_UPLOADS_OF_A_TENANT: usize = 10_000;
const MAX_HASH_BYTES: usize = 128;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// By the tenant's id, and then by the client's hash.
#[derive(Default)]
pub struct Uploads(Mutex<HashMap<String, HashMap<String, Upload>>>);

struct Upload {
    pass: String,
    /// Weak, since the files of a deleted tenant's store must not stay open.
    tenant: Weak<Tenant>,
    /// Of the key that asked for the pass.
    revoked: CancellationToken,
    asked_at: Instant,
    blob: Option<Digest>,
}

impl Uploads {
    pub(super) fn blob_of(&self, tenant: &Tenant, hash: &str) -> Option<Digest> {
        lock(&self.0).get(&tenant.id)?.get(hash)?.blob
    }

    /// Returns the pass for an upload. Builds that send the same files at once share it.
    fn expect(&self, caller: &Caller, hash: &str) -> Result<String, Error> {
        let mut all = lock(&self.0);
        all.retain(|_, own| {
            own.retain(|_, upload| upload.asked_at.elapsed() < UPLOAD_TIMEOUT);
            !own.is_empty()
        });
        let own = all.entry(caller.tenant.id.clone()).or_default();
        let earlier = own.remove(hash);
        if own.len() >= MAX_UPLOADS_OF_A_TENANT {
            return Err(Code::RateLimited.because(format!(
                "a tenant's builds can copy {MAX_UPLOADS_OF_A_TENANT} different things in an hour; try again later"
            )));
        }
        let blob = earlier.as_ref().and_then(|it| it.blob);
        let pass = earlier.filter(|it| !it.revoked.is_cancelled()).map(|it| it.pass);
        let pass = pass.map_or_else(random_hex::<32>, Ok)?;
        let (tenant, revoked) = (Arc::downgrade(&caller.tenant), caller.revoked.clone());
        own.insert(
            hash.into(),
            Upload { pass: pass.clone(), tenant, revoked, asked_at: Instant::now(), blob },
        );
        Ok(pass)
    }
}

pub async fn link(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path((_, hash)): Path<(String, String)>,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    if hash.len() > MAX_HASH_BYTES || !hash.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(invalid(&format!("the hash has up to {MAX_HASH_BYTES} letters and digits")));
    }
    let (tenant, pass) = (&caller.tenant, app.e2b.uploads.expect(&caller, &hash)?);
    let present = match app.e2b.uploads.blob_of(tenant, &hash) {
        Some(blob) => tenant.missing(vec![blob]).await?.is_empty(),
        None => false,
    };
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let has_tls =
        app.engine.host.config.server.tls.is_some() || text("x-forwarded-proto") == Some("https");
    let (scheme, host) = (
        if has_tls { "https" } else { "http" },
        text(header::HOST.as_str()).unwrap_or("localhost"),
    );
    let url = format!("{scheme}://{host}/template-files/{}?hash={hash}&pass={pass}", tenant.id);
    Ok((StatusCode::CREATED, Json(json!({ "present": present, "url": url }))))
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Signed {
    hash: String,
    pass: String,
}

pub async fn upload(
    State(app): State<App>,
    Path(tenant): Path<String>,
    Query(Signed { hash, pass }): Query<Signed>,
    body: Incoming,
) -> Result<StatusCode, ApiError> {
    let uploads = &app.e2b.uploads.0;
    let found = lock(uploads).get(&tenant).and_then(|own| own.get(&hash)).and_then(|upload| {
        let is_valid = is_same(upload.pass.as_bytes(), pass.as_bytes())
            && upload.asked_at.elapsed() < UPLOAD_TIMEOUT;
        Some((upload.tenant.upgrade()?, upload.revoked.clone())).filter(|_| is_valid)
    });
    let refused =
        || Code::Unauthenticated.because("this URL is not valid any more; start the build again");
    let (owner, revoked) = found.ok_or_else(refused)?;
    let _open = owner.admit_request()?;
    let stored = async { app.engine.uploads.store_blob(&owner, uncompressed(body).await?).await };
    let (blob, _) = revoked.run_until_cancelled(stored).await.ok_or_else(refused)??;
    if let Some(upload) = lock(uploads).get_mut(&tenant).and_then(|own| own.get_mut(&hash)) {
        upload.blob = Some(blob);
    }
    Ok(StatusCode::OK)
}

/// The SDKs compress an archive unless they are told not to, and no header says which it is.
async fn uncompressed(mut body: Incoming) -> Result<Box<dyn Read + Send>, Error> {
    let mut start = Vec::new();
    while start.len() < GZIP_MAGIC.len()
        && let Some(chunk) = body.next().await?
    {
        start.extend_from_slice(&chunk);
    }
    let is_gzip = start.starts_with(&GZIP_MAGIC);
    let archive = Cursor::new(start).chain(body.reader());
    Ok(if is_gzip { Box::new(MultiGzDecoder::new(archive)) } else { Box::new(archive) })
}
