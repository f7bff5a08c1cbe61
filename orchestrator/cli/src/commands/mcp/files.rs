//! The tools for a sandbox's files. Every path is a path in the guest.

use std::io::{BufRead, BufReader, Cursor, Write as _};

use anyhow::{Error, Result};
use hotcell_api::{Code, FileEntry, FileKind, FilePage, JsonPath, from_base64};
use hotcell_evidence::Masker;
use hotcell_protocol::{escape, escape_start};
use reqwest::Method;
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde_json::{Value, json};

use super::page::{PAGE_BYTES, Page, Window};
use super::tool::{Call, Effect, Tool};
use crate::client::has_code;
use crate::commands::sandbox::files::GuestPath;

const PAGE_ENTRIES: usize = 200;
const MAX_TARGET_BYTES: usize = 500;

fn guest_path<'a>(call: &'a Call<'_>, sandbox: &str, path: &str) -> GuestPath<'a> {
    GuestPath::of(&call.client, format!("{sandbox}:{path}").as_ref(), &call.session.settings.user)
}

/// Adds advice for a path of the wrong kind, for which the daemon's error has none.
fn advise(error: Error) -> Error {
    match has_code(&error, Code::Conflict) {
        true => error.context("give `read` and `write` a file, and `list` a directory"),
        false => error,
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Read {
    sandbox: String,
    /// In the sandbox: absolute, or relative to /workspace.
    path: String,
    /// In bytes: the `next_offset` of the page before.
    #[serde(default)]
    offset: u64,
    /// Return the exact bytes, as base64.
    #[serde(default)]
    base64: bool,
}

impl Tool for Read {
    const NAME: &str = "read";
    const DESCRIPTION: &str = "Read a file of a sandbox, up to 16 KiB at a time. If there is more, \
        call again with `next_offset`.";
    const EFFECT: Effect = Effect::Reads;

    fn call(self, call: &Call<'_>) -> Result<Value> {
        let request = guest_path(call, &self.sandbox, &self.path).request(Method::GET, None, &[]);
        let mut content =
            BufReader::with_capacity(64 << 10, call.client.send(request).map_err(advise)?);
        let bytes = Window::at(self.offset, call.is_cancelled, |window| {
            let mut masking = call.session.settings.masker.stream();
            while let piece @ [_, ..] = content.fill_buf()? {
                let piece = piece.to_vec();
                content.consume(piece.len());
                window.write_all(&masking.push(piece))?;
            }
            Ok(window.write_all(&masking.release())?)
        })?;
        Ok(json!(Page::of(&bytes, self.offset, self.base64)))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Write {
    sandbox: String,
    /// In the sandbox: absolute, or relative to /workspace.
    path: String,
    /// The whole new content.
    content: String,
    /// The content is base64.
    #[serde(default)]
    base64: bool,
    /// By default a replaced file keeps its mode, and a new one is not executable.
    executable: Option<bool>,
}

impl Tool for Write {
    const NAME: &str = "write";
    const DESCRIPTION: &str = "Create or replace a file in a sandbox, with the directories that it \
        needs. The user's own files do not change.";
    const EFFECT: Effect = Effect::Contained;

    fn call(self, call: &Call<'_>) -> Result<Value> {
        let content =
            if self.base64 { from_base64("content", &self.content)? } else { self.content.into() };
        let mode = self.executable.map(|wanted| ("mode", if wanted { "755" } else { "644" }));
        let (file, length) = (guest_path(call, &self.sandbox, &self.path), content.len());
        call.client
            .upload(file.request(Method::PUT, None, mode.as_slice()), Cursor::new(content))
            .map_err(advise)?;
        Ok(json!({ "written_bytes": length }))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct List {
    sandbox: String,
    /// In the sandbox; /workspace by default.
    #[serde(default)]
    path: String,
    /// The `next_cursor` of the page before.
    cursor: Option<String>,
}

impl Tool for List {
    const NAME: &str = "list";
    const DESCRIPTION: &str = "List one directory of a sandbox, up to 200 entries at a time. If \
        there are more, call again with `next_cursor`.";
    const EFFECT: Effect = Effect::Reads;

    fn call(self, call: &Call<'_>) -> Result<Value> {
        let (directory, mut limit) = (guest_path(call, &self.sandbox, &self.path), PAGE_ENTRIES);
        loop {
            let wanted = limit.to_string();
            let mut query = vec![("limit", wanted.as_str())];
            query.extend(self.cursor.as_deref().map(|cursor| ("cursor", cursor)));
            let page: FilePage = call
                .client
                .exchange(directory.request(Method::GET, Some("list"), &query))
                .map_err(advise)?;
            let masker = &call.session.settings.masker;
            let entries = page.entries.into_iter().map(|entry| describe(entry, masker));
            let entries = Value::from(entries.collect::<Result<Vec<_>>>()?);
            // A page that is too large is requested again with fewer entries, because only the
            // daemon can make a cursor.
            if limit == 1 || entries.to_string().len() <= PAGE_BYTES {
                let count = entries.as_array().map(Vec::len);
                return Ok(
                    json!({ "count": count, "entries": entries, "next_cursor": page.next_cursor }),
                );
            }
            limit /= 2;
        }
    }
}

fn describe(entry: FileEntry, masker: &Masker) -> Result<Value> {
    let name = JsonPath { path: entry.name, path_base64: entry.name_base64 };
    let target = entry.target.map(|target| target.bytes()).transpose()?;
    let is_text = name.path_base64.is_none();
    Ok(json!({
        "name": if is_text { masker.mask_text(&name.path) } else { escape(&masker.mask(&name.bytes()?)) },
        "kind": entry.kind,
        "size": (entry.kind == FileKind::File).then_some(entry.size),
        "target": target.map(|target| escape_start(&masker.mask(&target), MAX_TARGET_BYTES)),
        "warning": (!is_text).then_some("the name is not UTF-8, and is escaped; reach it with `run`"),
    }))
}
