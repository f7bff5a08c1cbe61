//! Blobs and trees.

use axum::extract::State;
use axum::response::Response;
use axum::{Extension, Json};
use hotcell_engine::model::{Change, ChangeList, DiffStat, DigestList, Uploaded};
use hotcell_engine::{Caller, Code, Error, Tenant, blocking};
use hotcell_store::{Digest, Node, pack, patch as patches};
use serde::Deserialize;
use utoipa::IntoParams;

use super::Reply;
use crate::body::{self, Incoming, OCTETS};
use crate::extract::{JsonBody, Path, Query};
use crate::{App, Problem};

/// How many digests one request may name.
pub const MAX_DIGESTS: usize = 10_000;

fn checked(list: DigestList) -> Result<Vec<Digest>, Error> {
    if list.digests.len() > MAX_DIGESTS {
        return Err(
            Code::LimitExceeded.because(format!("digests: name at most {MAX_DIGESTS} at a time"))
        );
    }
    Ok(list.digests)
}

/// Which of these objects must be uploaded. Below a tree that is not missing, nothing is.
#[utoipa::path(
    post, path = "/v1/objects/missing", request_body = DigestList,
    responses((status = OK, body = DigestList)),
)]
pub async fn find_missing_objects(
    Extension(Caller { tenant, .. }): Extension<Caller>,
    JsonBody(list): JsonBody<DigestList>,
) -> Reply<DigestList> {
    Ok(Json(DigestList { digests: tenant.missing(checked(list)?).await? }))
}

/// Store a pack of blobs and trees.
#[utoipa::path(
    post, path = "/v1/objects", request_body(content_type = "application/octet-stream"),
    responses((status = OK, body = Uploaded)),
)]
pub async fn upload_objects(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    body: Incoming,
) -> Reply<Uploaded> {
    Ok(Json(Uploaded { objects: app.engine.upload(&caller.tenant, body.reader()).await? }))
}

/// Many blobs as one pack, in the order asked.
#[utoipa::path(
    post, path = "/v1/objects/download", request_body = DigestList,
    responses((status = OK, content_type = "application/octet-stream")),
)]
pub async fn download_blobs(
    State(app): State<App>,
    Extension(Caller { tenant, .. }): Extension<Caller>,
    JsonBody(list): JsonBody<DigestList>,
) -> Result<Response, Problem> {
    let mut digests = checked(list)?;
    let mut seen = std::collections::HashSet::new();
    digests.retain(|digest| seen.insert(*digest));
    let (engine, _held) = (app.engine.clone(), tenant.gather_to_read(&[], &digests).await?);
    body::spooled(&app, OCTETS, move |spool| {
        let mut pack = pack::Writer::new(spool)?;
        for digest in digests {
            let (size, mut content) = tenant.store.blob(digest)?;
            engine.require_scratch(size)?;
            std::io::copy(&mut content, pack.blob(size)?)?;
        }
        Ok(pack.finish()?)
    })
    .await
}

/// One blob, checked against its digest.
#[utoipa::path(
    get, path = "/v1/blobs/{digest}", params(("digest" = String, Path)),
    responses((status = OK, content_type = "application/octet-stream")),
)]
pub async fn get_blob(
    State(app): State<App>,
    Extension(Caller { tenant, .. }): Extension<Caller>,
    Path(digest): Path<Digest>,
) -> Result<Response, Problem> {
    let _held = tenant.gather_to_read(&[], &[digest]).await?;
    body::spooled(&app, OCTETS, move |spool| Ok(tenant.store.copy_blob(digest, spool)?)).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Since {
    /// The tree to compare with. By default it is the empty one.
    #[param(value_type = Option<String>)]
    base: Option<Digest>,
}

impl Since {
    fn trees(&self, tree: Digest) -> Vec<Digest> {
        self.base.into_iter().chain([tree]).collect()
    }

    fn diff(&self, tenant: &Tenant, tree: Digest) -> Result<Vec<hotcell_store::Change>, Error> {
        let base = self.base.unwrap_or_else(Node::empty_digest);
        tenant.require_tree("base", base)?;
        tenant.require_tree("digest", tree)?;
        Ok(hotcell_store::diff(&tenant.store, base, tree)?)
    }
}

/// How a tree differs from another.
#[utoipa::path(
    get, path = "/v1/trees/{digest}/changes", params(("digest" = String, Path), Since),
    responses((status = OK, body = ChangeList)),
)]
pub async fn get_tree_changes(
    Extension(Caller { tenant, .. }): Extension<Caller>,
    Path(tree): Path<Digest>,
    Query(since): Query<Since>,
) -> Reply<ChangeList> {
    let _held = tenant.gather_to_read(&since.trees(tree), &[]).await?;
    let changes = blocking(move || since.diff(&tenant, tree)).await?;
    Ok(Json(ChangeList { changes: changes.iter().filter_map(Change::new).collect() }))
}

/// The same as a patch in git's format.
#[utoipa::path(
    get, path = "/v1/trees/{digest}/patch", params(("digest" = String, Path), Since),
    responses((status = OK, content_type = "text/x-diff")),
)]
pub async fn get_tree_patch(
    State(app): State<App>,
    Extension(Caller { tenant, .. }): Extension<Caller>,
    Path(tree): Path<Digest>,
    Query(since): Query<Since>,
) -> Result<Response, Problem> {
    let (engine, _held) =
        (app.engine.clone(), tenant.gather_to_read(&since.trees(tree), &[]).await?);
    body::spooled(&app, "text/x-diff", move |spool| {
        let changes = since.diff(&tenant, tree)?;
        // A tree can name one blob many times, so its patch can be far larger than the store.
        let sides = changes.iter().flat_map(|change| change.before.iter().chain(&change.after));
        engine.require_scratch(sides.map(|item| item.size).sum())?;
        Ok(patches::write(&tenant.store, &changes, spool)?)
    })
    .await
}

/// The same as counts of lines.
#[utoipa::path(
    get, path = "/v1/trees/{digest}/stat", params(("digest" = String, Path), Since),
    responses((status = OK, body = DiffStat)),
)]
pub async fn get_tree_stat(
    Extension(Caller { tenant, .. }): Extension<Caller>,
    Path(tree): Path<Digest>,
    Query(since): Query<Since>,
) -> Reply<DiffStat> {
    let _held = tenant.gather_to_read(&since.trees(tree), &[]).await?;
    let stats = blocking(move || Ok(patches::stat(&tenant.store, &since.diff(&tenant, tree)?)?));
    Ok(Json(DiffStat { files: stats.await?.iter().map(Into::into).collect() }))
}
