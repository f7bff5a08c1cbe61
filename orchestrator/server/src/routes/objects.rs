//! Blobs and trees.

use std::io::Write;
use std::sync::Arc;

use axum::response::Response;
use axum::{Extension, Json};
use hotcell_api::{
    Change, ChangeList, Code, DiffStat, DigestList, Error, JsonPath, MAX_DIGESTS, Origin, StatLine,
    Uploaded,
};
use hotcell_protocol::limits::MAX_LISTED_PATH_BYTES;
use hotcell_store::{
    Digest, IoContext, Node, Store, diff_in_batches, list_changes, patch as patches,
};
use hotcell_tenant::{Caller, Tenant};
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use super::Reply;
use crate::ApiError;
use crate::body::Incoming;
use crate::download::{self, Pipe};
use crate::extract::{JsonBody, Path, Query};

const JSON: &str = "application/json";

fn checked(list: DigestList) -> Result<Vec<Digest>, Error> {
    if list.digests.len() > MAX_DIGESTS {
        return Err(
            Code::LimitExceeded.because(format!("digests: name at most {MAX_DIGESTS} at a time"))
        );
    }
    Ok(list.digests)
}

/// Find which of these objects must be uploaded. If a tree is present, so is everything in it.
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
    Extension(caller): Extension<Caller>,
    body: Incoming,
) -> Reply<Uploaded> {
    Ok(Json(Uploaded { objects: caller.tenant.upload(body.reader()).await? }))
}

/// Download many blobs as one pack, in the order requested.
#[utoipa::path(
    post, path = "/v1/objects/download", request_body = DigestList,
    responses((status = OK, content_type = "application/octet-stream")),
)]
pub async fn download_blobs(
    Extension(Caller { tenant, .. }): Extension<Caller>,
    JsonBody(list): JsonBody<DigestList>,
) -> Result<Response, ApiError> {
    let mut digests = checked(list)?;
    let mut seen = std::collections::HashSet::new();
    digests.retain(|digest| seen.insert(*digest));
    let held = tenant.fetch_to_read(&[], &digests).await?;
    Ok(download::pack(tenant, digests, held).await?)
}

/// One blob, checked against its digest.
#[utoipa::path(
    get, path = "/v1/blobs/{digest}", params(("digest" = String, Path)),
    responses((status = OK, content_type = "application/octet-stream")),
)]
pub async fn get_blob(
    Extension(Caller { tenant, .. }): Extension<Caller>,
    Path(digest): Path<Digest>,
) -> Result<Response, ApiError> {
    let _held = tenant.fetch_to_read(&[], &[digest]).await?;
    Ok(download::blob(tenant, digest).await?)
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

    /// Streams what `write` makes of the base and `tree`.
    async fn answer(
        self,
        tenant: Arc<Tenant>,
        tree: Digest,
        content_type: &'static str,
        write: impl FnOnce(&Store, Digest, &mut Pipe) -> hotcell_store::Result<()> + Send + 'static,
    ) -> Result<Response, ApiError> {
        let held = tenant.fetch_to_read(&self.trees(tree), &[]).await?;
        let base = self.base.unwrap_or_else(Node::empty_digest);
        let response = download::written(tenant, content_type, move |tenant, pipe| {
            let _held = held;
            tenant.require_tree("base", base)?;
            tenant.require_tree("digest", tree)?;
            require_listable(&tenant.store, base, tree)?;
            Ok(write(&tenant.store, base, pipe)?)
        });
        Ok(response.await?)
    }
}

/// Refuses a diff that is too large before any of it is sent, so that the client learns why.
fn require_listable(store: &Store, base: Digest, tree: Digest) -> hotcell_store::Result<()> {
    let most = |tree| store.totals(tree).map(|totals| totals.entries * totals.longest_path);
    if most(base)? + most(tree)? <= MAX_LISTED_PATH_BYTES as u64 {
        return Ok(());
    }
    list_changes(store, base, tree, |_| Ok(()))
}

/// Writes `{"FIELD":[…]}` an item at a time.
struct JsonList<'a> {
    pipe: &'a mut Pipe,
    separator: &'static str,
}

impl<'a> JsonList<'a> {
    fn start(pipe: &'a mut Pipe, field: &str) -> hotcell_store::Result<Self> {
        write!(pipe, "{{\"{field}\":[").cannot(sending)?;
        Ok(Self { pipe, separator: "" })
    }

    fn push(&mut self, item: &impl Serialize) -> hotcell_store::Result<()> {
        self.pipe
            .write_all(std::mem::replace(&mut self.separator, ",").as_bytes())
            .cannot(sending)?;
        serde_json::to_writer(&mut *self.pipe, item).cannot(sending)
    }

    fn end(self) -> hotcell_store::Result<()> {
        self.pipe.write_all(b"]}").cannot(sending)
    }
}

fn sending() -> &'static str {
    "send a list"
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
) -> Result<Response, ApiError> {
    let answer = since.answer(tenant, tree, JSON, move |store, base, pipe| {
        let mut list = JsonList::start(pipe, "changes")?;
        list_changes(store, base, tree, |change| {
            Change::new(&change).map_or(Ok(()), |change| list.push(&change))
        })?;
        list.end()
    });
    answer.await
}

/// The repository that a patch is for. A task's or a sandbox's `origin` describes it.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Target {
    /// The tree's directory within the repository. Every path of the patch starts with it.
    directory: Option<String>,
    /// The directory's exact bytes, in place of `directory`.
    directory_base64: Option<String>,
    /// The hash that the repository names its objects with. By default `sha1`.
    #[serde(default)]
    #[param(value_type = Option<String>, pattern = "^sha(1|256)$")]
    object_format: patches::ObjectFormat,
}

impl Target {
    fn parse(self) -> Result<patches::Repository, Error> {
        let Self { directory, directory_base64: path_base64, object_format } = self;
        let is_given = directory.is_some() || path_base64.is_some();
        let directory =
            is_given.then(|| JsonPath { path: directory.unwrap_or_default(), path_base64 });
        Origin { directory, object_format }.parse()
    }
}

/// The changes between two trees, as a patch in git's format.
#[utoipa::path(
    get, path = "/v1/trees/{digest}/patch", params(("digest" = String, Path), Since, Target),
    responses((status = OK, content_type = "text/x-diff")),
)]
pub async fn get_tree_patch(
    Extension(Caller { tenant, .. }): Extension<Caller>,
    Path(tree): Path<Digest>,
    Query(since): Query<Since>,
    Query(target): Query<Target>,
) -> Result<Response, ApiError> {
    let repository = target.parse()?;
    let answer = since.answer(tenant, tree, "text/x-diff", move |store, base, pipe| {
        diff_in_batches(store, base, tree, |changes| {
            patches::write_for(&repository, store, changes, pipe)
        })
    });
    answer.await
}

/// The changes between two trees, as counts of added and removed lines for each file.
#[utoipa::path(
    get, path = "/v1/trees/{digest}/stat", params(("digest" = String, Path), Since),
    responses((status = OK, body = DiffStat)),
)]
pub async fn get_tree_stat(
    Extension(Caller { tenant, .. }): Extension<Caller>,
    Path(tree): Path<Digest>,
    Query(since): Query<Since>,
) -> Result<Response, ApiError> {
    let answer = since.answer(tenant, tree, JSON, move |store, base, pipe| {
        let mut list = JsonList::start(pipe, "files")?;
        diff_in_batches(store, base, tree, |changes| {
            let stats = patches::stat(store, changes)?;
            stats.iter().try_for_each(|stat| list.push(&StatLine::from(stat)))
        })?;
        list.end()
    });
    answer.await
}
