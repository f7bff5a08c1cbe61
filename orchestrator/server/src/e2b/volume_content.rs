//! The files of a volume, read and written without a sandbox. A volume keeps no owners, and of a mode
//! only whether a file is executable.

use axum::extract::State;
use axum::http::{Method, StatusCode};
use axum::response::Response;
use axum::{Extension, Json};
use hotcell_api::{Code, Error, Scope, Volume};
use hotcell_protocol::{DEFAULT_UID, TreePath, escape_git_names, unescape_git_names};
use hotcell_store::{Item, Kind, Nodes, Store, lookup};
use hotcell_tenant::{Caller, Tenant, WorkClass};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::errors::unsupported;
use super::table::Table;
use crate::access::{Access, NeedsTrust};
use crate::body::Incoming;
use crate::extract::{JsonBody, Path, Query};
use crate::{ApiError, App, download};

const MAX_LISTED: usize = 10_000;

pub fn routes() -> anyhow::Result<Table> {
    let (reads, writes) =
        (Access::new(Scope::Read, NeedsTrust::Any), Access::new(Scope::Run, NeedsTrust::Requested));
    let mut table = Table::default();
    table.add(reads, Method::GET, "/volumecontent/{volume}/path", stat)?;
    table.add(reads, Method::GET, "/volumecontent/{volume}/dir", list)?;
    table.add(reads, Method::GET, "/volumecontent/{volume}/file", read)?;
    table.add(writes, Method::PUT, "/volumecontent/{volume}/file", write)?;
    table.add(writes, Method::POST, "/volumecontent/{volume}/dir", make_directory)?;
    table.add(writes, Method::PATCH, "/volumecontent/{volume}/path", set_mode)?;
    table.add(writes, Method::DELETE, "/volumecontent/{volume}/path", remove)?;
    Ok(table)
}

#[derive(Deserialize)]
struct Place {
    #[serde(default)]
    path: String,
    depth: Option<u32>,
    /// Overwrite a file, and make missing directories.
    force: Option<bool>,
}

#[derive(Serialize, Deserialize)]
struct Metadata {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

impl Place {
    /// Returns `None` for the volume's root.
    fn parse(&self) -> Result<Option<TreePath>, Error> {
        let names = Vec::from_iter(self.path.split('/').filter(|name| !matches!(*name, "" | ".")));
        let path = (!names.is_empty())
            .then(|| TreePath::new(escape_git_names(names.join("/").as_bytes())));
        path.transpose().map_err(|error| Code::InvalidRequest.because(error.to_string()))
    }

    fn below_root(&self) -> Result<TreePath, Error> {
        self.parse()?
            .ok_or_else(|| Code::InvalidRequest.because("name a path below the volume's root"))
    }
}

impl Metadata {
    /// Returns whether the mode is that of a program. Ignoring what is not kept would mislead the client.
    fn is_executable(&self) -> Result<Option<bool>, Error> {
        if [self.uid, self.gid].into_iter().flatten().any(|id| id != DEFAULT_UID) {
            return Err(unsupported("owners in a volume"));
        } else if self.mode.is_some_and(|mode| !matches!(mode, 0o644 | 0o755)) {
            return Err(unsupported("modes in a volume other than 0o644 and 0o755"));
        }
        Ok(self.mode.map(|mode| mode == 0o755))
    }
}

fn find(store: &Store, volume: &Volume, path: Option<&TreePath>) -> Result<Item, Error> {
    let Some(path) = path else { return Ok(Item::directory(volume.tree)) };
    let absent = || Code::FileNotFound.because(format!("the volume has no \"{path}\""));
    lookup(store, volume.tree, path)?.ok_or_else(absent)
}

/// Fails unless something new may be put at `path`, and returns what is there.
fn make_way(
    store: &Store,
    volume: &Volume,
    path: &TreePath,
    force: bool,
) -> Result<Option<Item>, Error> {
    if !force {
        find(store, volume, path.parent().as_ref())?;
    }
    match lookup(store, volume.tree, path)? {
        Some(_) if !force => {
            Err(Code::Conflict.because(format!("\"{path}\" exists already; set force")))
        }
        found => Ok(found),
    }
}

fn describe(
    store: &Store,
    volume: &Volume,
    path: Option<&TreePath>,
    item: Item,
) -> Result<Value, Error> {
    let shown = |bytes: &[u8]| String::from_utf8_lossy(&unescape_git_names(bytes)).into_owned();
    let (kind, mode) = match item.kind {
        Kind::Directory => ("directory", 0o755),
        Kind::Symlink => ("symlink", 0o777),
        Kind::Executable => ("file", 0o755),
        Kind::File => ("file", 0o644),
    };
    let (time, mut target) = (&volume.saved_at, Vec::new());
    let mut entry = json!({
        "name": path.map_or("/".into(), |path| shown(path.name())),
        "path": format!("/{}", shown(path.map_or(&[][..], TreePath::as_bytes))),
        "type": kind, "mode": mode, "size": item.size, "uid": DEFAULT_UID, "gid": DEFAULT_UID,
        "atime": time, "mtime": time, "ctime": time,
    });
    if item.kind == Kind::Symlink {
        store.copy_blob(item.digest, &mut target)?;
        entry["target"] = String::from_utf8_lossy(&target).into();
    }
    Ok(entry)
}

/// Runs `look` on the item at `path`, as the volume was last saved.
async fn look_at<T: Send + 'static>(
    (app, caller, name): (&App, &Caller, &str),
    path: Option<TreePath>,
    look: impl FnOnce(&Store, &Volume, Option<&TreePath>, Item) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let volume = app.engine.volumes.volume(&caller.tenant, name).await?;
    let _tree = caller.tenant.fetch_and_pin(&[volume.tree], &[]).await?;
    let look = move |Tenant { store, .. }: &Tenant| {
        look(store, &volume, path.as_ref(), find(store, &volume, path.as_ref())?)
    };
    caller.tenant.compute(WorkClass::Long, look).await
}

async fn stat(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Query(place): Query<Place>,
) -> Result<Json<Value>, ApiError> {
    Ok(Json(look_at((&app, &caller, &name), place.parse()?, describe).await?))
}

async fn list(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Query(place): Query<Place>,
) -> Result<Json<Vec<Value>>, ApiError> {
    let depth = place.depth.unwrap_or(1);
    let listed =
        look_at((&app, &caller, &name), place.parse()?, move |store, volume, path, item| {
            if !item.is_directory() {
                return Err(Code::InvalidRequest.because("that path is no directory"));
            }
            let (mut entries, mut pending) = (Vec::new(), vec![(path.cloned(), item, depth)]);
            while let Some((parent, directory, depth)) = pending.pop() {
                for (name, item) in store.node(directory.digest)?.into_entries() {
                    let path = TreePath::child(parent.as_ref(), &name)
                        .map_err(hotcell_store::Error::from)?;
                    entries.push(describe(store, volume, Some(&path), item)?);
                    pending.extend(
                        (item.is_directory() && depth > 1).then(|| (Some(path), item, depth - 1)),
                    );
                    if entries.len() > MAX_LISTED {
                        return Err(Code::LimitExceeded.because(format!(
                            "that is more than {MAX_LISTED} entries; list less, or mount the volume"
                        )));
                    }
                }
            }
            Ok(entries)
        });
    Ok(Json(listed.await?))
}

async fn read(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Query(place): Query<Place>,
) -> Result<Response, ApiError> {
    let item = look_at((&app, &caller, &name), place.parse()?, |_, _, _, item| Ok(item)).await?;
    if matches!(item.kind, Kind::Directory | Kind::Symlink) {
        return Err(Code::InvalidRequest.because("that path is no regular file").into());
    }
    Ok(download::blob(caller.tenant, item.digest).await?)
}

/// Edits the path, and describes it afterwards.
async fn put(
    (app, caller, name): (&App, &Caller, &str),
    place: &Place,
    change: impl FnOnce(&Store, &Volume, &TreePath) -> Result<Item, Error> + Send + 'static,
) -> Result<Json<Value>, Error> {
    let path = place.below_root()?;
    let edit = move |store: &Store, volume: &Volume| change(store, volume, &path).map(Some);
    app.engine.volumes.edit(caller, (name, place.below_root()?), edit).await?;
    look_at((app, caller, name), place.parse()?, describe).await.map(Json)
}

async fn write(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    (Query(place), Query(metadata)): (Query<Place>, Query<Metadata>),
    body: Incoming,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let (is_executable, force) = (metadata.is_executable()?, place.force.unwrap_or(true));
    caller.may_claim(app.engine.volumes.volume(&caller.tenant, &name).await?.trust)?;
    let (digest, size) = app.engine.uploads.store_blob(&caller.tenant, body.reader()).await?;
    let written = put((&app, &caller, &name), &place, move |store, volume, path| {
        let old = make_way(store, volume, path, force)?.map(|old| old.kind);
        if old == Some(Kind::Directory) {
            return Err(Code::Conflict.because(format!("\"{path}\" is a directory")));
        }
        Ok(Item {
            kind: Kind::file(is_executable.unwrap_or(old == Some(Kind::Executable))),
            size,
            digest,
        })
    });
    Ok((StatusCode::CREATED, written.await?))
}

async fn make_directory(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    (Query(place), Query(metadata)): (Query<Place>, Query<Metadata>),
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let force = metadata.is_executable().map(|_| place.force.unwrap_or(false))?;
    let made = put((&app, &caller, &name), &place, move |store, volume, path| {
        let found = make_way(store, volume, path, force)?.unwrap_or_else(Item::empty_directory);
        Some(found)
            .filter(Item::is_directory)
            .ok_or_else(|| Code::Conflict.because(format!("\"{path}\" is a file")))
    });
    Ok((StatusCode::CREATED, made.await?))
}

async fn set_mode(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Query(place): Query<Place>,
    JsonBody(metadata): JsonBody<Metadata>,
) -> Result<Json<Value>, ApiError> {
    let is_executable = metadata.is_executable()?;
    let changed = put((&app, &caller, &name), &place, move |store, volume, path| {
        let item = find(store, volume, Some(path))?;
        let kind = is_executable.filter(|_| matches!(item.kind, Kind::File | Kind::Executable));
        Ok(Item { kind: kind.map_or(item.kind, Kind::file), ..item })
    });
    Ok(changed.await?)
}

async fn remove(
    State(app): State<App>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Query(place): Query<Place>,
) -> Result<StatusCode, ApiError> {
    let path = place.below_root()?;
    let edit = move |store: &Store, volume: &Volume| find(store, volume, Some(&path)).map(|_| None);
    app.engine.volumes.edit(&caller, (&name, place.below_root()?), edit).await?;
    Ok(StatusCode::NO_CONTENT)
}
