//! The commands that look at tasks and use their results.

use std::io::{self, BufReader, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use bytesize::ByteSize;
use hotcell_api::{DiffStat, Origin, Sandbox, Task};
use hotcell_store::{Node, patch};
use serde_json::json;

use super::attached::print_logs;
use super::download::{self, Written};
use super::patch_file;
use super::subject::{Subject, stored_tree};
use super::summary::{describe_command, describe_outcome, note_left_out};
use crate::arguments::DiffForm;
use crate::client::Client;
use crate::terminal::{print_json, print_line, print_list, short_time, wants_colour};

pub fn tasks(limit: u32, labels: &[String], json: bool) -> Result<u8> {
    let query = Vec::from_iter(labels.iter().map(|label| ("label", label.as_str())));
    let tasks = Client::connect()?.list(&["tasks"], &query, "tasks", limit)?;
    print_list(
        &tasks,
        json,
        ["TASK", "CREATED (UTC)", "STATE", "COMMAND"],
        |Task { task, run, .. }| {
            [
                task.clone(),
                short_time(&run.created_at),
                describe_outcome(run),
                describe_command(run),
            ]
        },
    )
}

pub fn logs(id: &str, json: bool) -> Result<u8> {
    let client = Client::connect()?;
    print_logs(&client, &["tasks", id], &client.task(id)?.run, json)
}

pub fn cancel(id: &str, json: bool) -> Result<u8> {
    let task: Task = Client::connect()?.post(&["tasks", id, "cancel"], &json!({}))?;
    json.then(|| print_json(&task)).transpose().map(|_| 0)
}

pub fn delete(id: &str) -> Result<u8> {
    Client::connect()?.delete(&["tasks", id]).map(|()| 0)
}

pub fn diff(name: &str, since: Option<u32>, form: &DiffForm, json: bool) -> Result<u8> {
    let client = Client::connect()?;
    let subject = Subject::find(&client, name, since)?;
    let (base, result) = subject.trees()?;
    let mut out = BufWriter::new(io::stdout());
    if form.stat {
        let (tree, base) = (result.to_string(), base.to_string());
        let stat: DiffStat = client.get(&["trees", &tree, "stat"], &[("base", &base)])?;
        if json {
            return print_json(&stat).map(|()| 0);
        }
        let files = stat.files.iter().map(|line| line.parse()).collect::<Result<Vec<_>, _>>()?;
        patch::write_stat(&files, &mut out, wants_colour()).map_err(output_error)?;
    } else if json {
        return print_json(&subject).map(|()| 0);
    } else {
        let origin = subject.repository_context(&client)?.origin;
        let mut source = BufReader::new(patch_file::fetch(&client, base, result, &origin)?);
        if !io::stdout().is_terminal() {
            io::copy(&mut source, &mut out)?;
            patch_file::warn_if_unpatchable(
                name,
                subject.changes(),
                &tree_directory(&origin, ".".as_ref())?,
            );
        } else {
            patch::write_for_terminal(source, &mut out, wants_colour()).map_err(output_error)?;
        }
    }
    out.flush()?;
    note_left_out(subject.notes());
    subject.note_name();
    Ok(0)
}

/// Returns the directory that a tree came from, given that directory or the top of its repository.
pub(super) fn tree_directory(origin: &Origin, directory: &Path) -> Result<PathBuf> {
    let is_top = directory.join(".git").exists();
    let below = origin.parse()?.directory.filter(|below| {
        let mut levels = below.as_path().ancestors().filter(|it| !it.as_os_str().is_empty());
        is_top && levels.all(|it| directory.join(it).symlink_metadata().is_ok_and(|it| it.is_dir()))
    });
    Ok(below.map_or_else(|| directory.to_owned(), |below| directory.join(below.as_path())))
}

pub fn checkout(name: &str, directory: &Path, json: bool) -> Result<u8> {
    if std::fs::read_dir(directory).is_ok_and(|mut entries| entries.next().is_some()) {
        bail!("{} is not empty; name a new directory, or use `hotcell apply`", directory.display());
    }
    let client = Client::connect()?;
    let (tree, _) = stored_tree(&client, name)?;
    report_written(
        &download::write(
            &client,
            download::changes(&client, Node::empty_digest(), tree)?,
            directory,
        )?,
        directory,
        json,
    )
}

pub fn artifacts(id: &str, directory: Option<&Path>, json: bool) -> Result<u8> {
    let client = Client::connect()?;
    let artifacts = match id.starts_with('s') {
        true => client.post::<Sandbox>(&["sandboxes", id, "artifacts"], &json!({}))?.artifacts,
        false => client.task(id)?.artifacts,
    };
    if let Some(directory) = directory {
        return report_written(
            &download::artifacts(&client, &artifacts, directory)?,
            directory,
            json,
        );
    }
    if json {
        return print_json(&json!({ "artifacts": artifacts })).map(|()| 0);
    }
    for artifact in artifacts {
        let size = ByteSize(artifact.size).to_string();
        print_line(format_args!(
            "{}  v{}  {size:>10}  {}",
            artifact.digest, artifact.version, artifact.path
        ))?;
    }
    Ok(0)
}

pub(super) fn report_written(written: &Written, directory: &Path, json: bool) -> Result<u8> {
    if json {
        print_json(written)?;
    }
    Ok(written.report(directory))
}

/// Unwraps an I/O error, so that `main` can recognise a broken pipe.
fn output_error(error: hotcell_store::Error) -> anyhow::Error {
    match error {
        hotcell_store::Error::Io { cause, .. } => cause.into(),
        other => other.into(),
    }
}
