//! The tools that show a sandbox's changes, and apply them to the user's directory.

use std::io::BufReader;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hotcell_api as api;
use hotcell_api::DiffStat;
use hotcell_store::{Item, patch};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde_json::{Value, json};

use super::guarded;
use super::page::{Page, Window, abridge};
use super::tool::{Call, Effect, Tool};
use crate::commands::subject::Subject;
use crate::commands::summary::left_out;
use crate::commands::{download, patch_file};
use crate::terminal::count;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Diff {
    sandbox: String,
    /// Show this earlier diff, in place of taking a new one. Further pages need it.
    diff: Option<u32>,
    /// Show only what has changed since this earlier diff.
    since: Option<u32>,
    /// Only list the files, with counts of lines.
    #[serde(default)]
    stat: bool,
    /// In bytes: the `next_offset` of the page before.
    #[serde(default)]
    offset: u64,
}

impl Tool for Diff {
    const NAME: &str = "diff";
    const DESCRIPTION: &str = "Show how /workspace differs from what `open` copied, as a patch to \
        read, and return the number of this `diff`. New files that git ignores are left out, and \
        binary ones get one line. If there is more, call again with `diff` and `next_offset`.";
    const EFFECT: Effect = Effect::Reads;

    fn call(self, call: &Call<'_>) -> Result<Value> {
        ensure!(
            self.offset == 0 || self.diff.is_some(),
            "an offset is within one diff; also pass the `diff` that the first page returned"
        );
        let diff = find(call, &self.sandbox, self.diff, self.since)?;
        let bytes = Window::at(self.offset, call.is_cancelled, |window| {
            if self.stat {
                let (tree, base) = (diff.result.to_string(), diff.base.to_string());
                let stat: DiffStat =
                    call.client.get(&["trees", &tree, "stat"], &[("base", &base)])?;
                let files = stat.files.iter().map(|line| line.parse());
                return Ok(patch::write_stat(
                    &files.collect::<Result<Vec<_>, _>>()?,
                    window,
                    false,
                )?);
            }
            let source = BufReader::new(patch_file::fetch(
                &call.client,
                diff.base,
                diff.result,
                &Default::default(),
            )?);
            Ok(patch::write_for_terminal(source, window, false)?)
        })?;
        let mut notes = left_out(&diff.notes);
        notes.extend(
            diff.salvaged.then(|| "salvaged from a failed guest, so work may be missing".into()),
        );
        let mut answer = json!(Page::of(&bytes, self.offset, false));
        answer["diff"] = diff.diff.into();
        answer["changes"] = diff.changes.map_or(0, |changes| changes.len()).into();
        answer["notes"] = abridge(notes).into();
        Ok(answer)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Apply {
    sandbox: String,
    /// The number that `diff` returned. Exactly that is applied, whatever has happened since.
    diff: u32,
    /// If an earlier diff of this sandbox has been applied, its number.
    since: Option<u32>,
}

impl Tool for Apply {
    const NAME: &str = "apply";
    const DESCRIPTION: &str = "Make the changes of a reviewed diff in the user's real repository: \
        this overwrites and deletes their files. If one of those has changed meanwhile, nothing is \
        applied.";
    const EFFECT: Effect = Effect::Destroys;

    fn call(self, call: &Call<'_>) -> Result<Value> {
        let target = call.session.settings.target.as_ref().context("there is no directory")?;
        let diff = find(call, &self.sandbox, Some(self.diff), self.since)?;
        // An escaping symlink would let the model point at any path of the user's machine.
        if let Some(link) = diff.notes.escaping_symlinks.first() {
            bail!(
                "the symlink {link} leads out of the repository or into .git, so nothing was applied; remove it in the sandbox, and take a new diff"
            );
        }
        ensure!(target.is_dir(), "{} is gone; ask the user to put it back", target.display());
        let changes = download::changes(&call.client, diff.base, diff.result)?;
        let read = |item: Item| {
            Ok(call.client.open(&["blobs", &item.digest.to_string()], &[])?.bytes()?.into())
        };
        guarded::check(&changes, read).map_err(|cause| {
            anyhow!(
                "{cause:#}, so nothing was applied; undo that in the sandbox and take a new diff, or ask the user to review it and run `hotcell apply {}@{} {}`",
                self.sandbox, self.diff, target.display()
            )
        })?;
        call.check_not_cancelled()?;
        let written = download::write(&call.client, changes, target)?;
        if !written.conflicts.is_empty() {
            let named = abridge(written.conflicts.iter().map(ToString::to_string).collect());
            bail!(
                "{}, so nothing was applied: {}. If you applied an earlier diff of this sandbox, pass its number as `since`; otherwise `open` a new sandbox, and make the changes there",
                count(written.conflicts.len(), "conflict"),
                named.join("; ")
            );
        }
        let escaping = written.escaping_symlinks.iter();
        let notes = escaping.map(|link| format!("warning: the symlink {link} leads out"));
        Ok(json!({
            "added": written.added,
            "modified": written.modified,
            "deleted": written.deleted,
            "already_applied": written.already_applied,
            "notes": abridge(notes.collect()),
        }))
    }
}

fn find(
    call: &Call<'_>,
    sandbox: &str,
    number: Option<u32>,
    since: Option<u32>,
) -> Result<api::Diff> {
    let name = number.map_or(sandbox.into(), |number| format!("{sandbox}@{number}"));
    match Subject::find(&call.client, &name, since)? {
        Subject::Diff(diff) => Ok(*diff),
        Subject::Task(_) => bail!("{sandbox} is no sandbox; call `open`"),
    }
}
