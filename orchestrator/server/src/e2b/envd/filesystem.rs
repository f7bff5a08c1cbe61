//! Describing, listing, moving and removing files.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use hotcell_api::{Code, Error, FileEntry, FileKind};
use hotcell_protocol::escape_start;
use hotcell_records::Paging;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::place::{Place, View};
use crate::ApiError;
use crate::e2b::errors::refused_call;
use crate::extract::JsonBody;

/// A listing is one message and is held in memory, so its size is limited.
const MAX_LISTING_BYTES: usize = 16 << 20;
/// Each step through a path with symlinks is a request to the guest.
const MAX_STEPS_OF_A_PATH: usize = 256;

pub type Answer = Result<Json<Value>, ApiError>;

pub async fn describe(place: &Place, entry: FileEntry) -> Result<Value, Error> {
    let (kind, letter) = (entry.target_kind.unwrap_or(entry.kind), letter_of(entry.kind));
    let bit = |index: usize| {
        if entry.mode & (0o400 >> index) == 0 { '-' } else { ['r', 'w', 'x'][index % 3] }
    };
    let mut described = json!({
        "name": entry.name,
        "path": place.path,
        "type": if kind == FileKind::Directory { "FILE_TYPE_DIRECTORY" } else { "FILE_TYPE_FILE" },
        "size": entry.size.min(i64::MAX.cast_unsigned()).to_string(),
        "mode": entry.mode & 0o777,
        "permissions": std::iter::once(letter).chain((0..9).map(bit)).collect::<String>(),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": entry.modified_at,
        "metadata": entry.metadata,
    });
    if entry.target.is_some() {
        // As at E2B, this is where the last link leads or, for a broken link, its own path.
        let target = if entry.target_kind.is_some() { follow(place).await? } else { None };
        described["symlinkTarget"] = target.unwrap_or(place.path.clone()).into();
        described["isSymlink"] = true.into();
    }
    Ok(described)
}

/// Resolves every symlink in a path, as `realpath` does.
async fn follow(place: &Place) -> Result<Option<String>, Error> {
    let (mut done, mut steps) = (String::new(), 0..MAX_STEPS_OF_A_PATH);
    let mut rest = Vec::from_iter(place.path.rsplit('/').map(String::from));
    while let Some(name) = rest.pop() {
        match name.as_str() {
            "" | "." => {}
            ".." => done.truncate(done.rfind('/').unwrap_or(0)),
            _ if steps.next().is_none() => return Ok(None),
            _ => match find(&place.at(format!("{done}/{name}"))?).await?.map(|it| it.target) {
                None => return Ok(None),
                Some(None) => done = format!("{done}/{name}"),
                Some(Some(target)) => {
                    done.truncate(if target.path.starts_with('/') { 0 } else { done.len() });
                    rest.extend(target.path.rsplit('/').map(String::from));
                }
            },
        }
    }
    Ok(Some(if done.is_empty() { "/".into() } else { done }))
}

fn letter_of(kind: FileKind) -> char {
    match kind {
        FileKind::Directory => 'd',
        FileKind::Symlink => 'L',
        FileKind::File | FileKind::Other => '-',
    }
}

/// Stats a path. Returns `None` if nothing is there.
pub async fn find(place: &Place) -> Result<Option<FileEntry>, Error> {
    match place.files.stat().await {
        // A conflict here means that a parent in the path is a file, not a directory.
        Err(error) if matches!(error.code, Code::FileNotFound | Code::Conflict) => Ok(None),
        found => found.map(Some),
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AtPath {
    path: String,
    depth: u32,
}

pub async fn stat(view: View, JsonBody(wanted): JsonBody<AtPath>) -> Answer {
    let place = view.place(&wanted.path)?;
    let path = escape_start(place.path.as_bytes(), 300);
    let entry = find(&place).await?;
    let entry =
        entry.ok_or_else(|| Code::FileNotFound.because(format!("file not found: {path}")))?;
    Ok(Json(json!({ "entry": describe(&place, entry).await? })))
}

pub async fn make_directory(
    view: View,
    JsonBody(wanted): JsonBody<AtPath>,
) -> Result<Response, ApiError> {
    let place = view.place(&wanted.path)?;
    if find(&place)
        .await?
        .is_some_and(|it| it.target_kind.unwrap_or(it.kind) == FileKind::Directory)
    {
        let path = escape_start(place.path.as_bytes(), 300);
        return Ok(refused_call(
            StatusCode::CONFLICT,
            "already_exists",
            &format!("directory already exists: {path}"),
        ));
    }
    let entry = describe(&place, place.files.make_directory().await?).await?;
    Ok(Json(json!({ "entry": entry })).into_response())
}

/// Lists a directory to the requested depth. Each subdirectory is followed by its contents.
pub async fn list(view: View, JsonBody(wanted): JsonBody<AtPath>) -> Result<Response, ApiError> {
    let (mut entries, mut bytes) = (Vec::new(), 0);
    let mut pending = vec![(view.place(&wanted.path)?, 1)];
    while let Some((directory, depth)) = pending.pop() {
        let mut cursor = None;
        loop {
            let page = match directory.files.list(cursor.as_deref(), Some(Paging::MAX_LIMIT)).await
            {
                Err(error) if depth > 1 && error.code == Code::FileNotFound => break,
                page => page?,
            };
            for entry in page.entries {
                let (child, goes_on) = (directory.child(&entry.name)?, depth < wanted.depth);
                let (path, is_directory) = (child.path.clone(), entry.kind == FileKind::Directory);
                let text = describe(&child, entry).await?.to_string();
                pending.extend((goes_on && is_directory).then_some((child, depth + 1)));
                bytes += text.len();
                entries.push((path.replace('/', "\0"), text));
            }
            if bytes > MAX_LISTING_BYTES {
                let advice =
                    "the listing is past the limit of 16 MiB; lower its depth, or run find";
                return Err(Code::LimitExceeded.because(advice).into());
            }
            cursor = page.next_cursor;
            if cursor.is_none() {
                break;
            }
        }
    }
    entries.sort();
    let entries: Vec<_> = entries.into_iter().map(|(_, text)| text).collect();
    let body = format!(r#"{{"entries":[{}]}}"#, entries.join(","));
    Ok((crate::body::typed("application/json"), body).into_response())
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Move {
    source: String,
    destination: String,
}

pub async fn rename(view: View, JsonBody(wanted): JsonBody<Move>) -> Answer {
    let (from, to) = (view.place(&wanted.source)?, view.place(&wanted.destination)?);
    Ok(Json(
        json!({ "entry": describe(&to, from.files.rename(to.path.clone().into()).await?).await? }),
    ))
}

pub async fn remove(view: View, JsonBody(wanted): JsonBody<AtPath>) -> Answer {
    match view.place(&wanted.path)?.files.remove(true).await {
        Err(error) if error.code != Code::FileNotFound => Err(error.into()),
        _ => Ok(Json(json!({}))),
    }
}
