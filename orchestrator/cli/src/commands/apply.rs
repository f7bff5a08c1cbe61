//! `hotcell apply`: a result as files in a directory, or as commits.

use std::io::{self, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hotcell_api::{BundleRequest, LEFT_OUT_HEADER};
use hotcell_source::NewBranch;
use hotcell_store::Digest;
use hotcell_store::apply::{Merged, merge_into};
use hotcell_store::merge::Sides;
use reqwest::Method;
use serde_json::json;

use super::download::{self, Written};
use super::results::{report_written, tree_directory};
use super::subject::Subject;
use super::summary::note_left_out;
use crate::arguments::Apply;
use crate::client::Client;
use crate::terminal::{count, note, print_json};

pub fn run(options: &Apply, json: bool) -> Result<u8> {
    if let Some(directory) = &options.directory {
        let shown = directory.display();
        ensure!(
            directory.is_dir(),
            "{shown} is no directory; name the repository, or use `hotcell checkout`"
        );
    }
    let place = options.directory.as_deref().zip(options.branch.as_deref());
    let branch = place.map(|(directory, name)| NewBranch::check(directory, name)).transpose()?;
    let client = Client::connect()?;
    let subject = Subject::find(&client, &options.task, None)?;
    let trees = subject.trees()?;
    match &options.directory {
        Some(directory) if options.branch.is_none() && options.bundle.is_none() => {
            let directory =
                &tree_directory(&subject.repository_context(&client)?.origin, directory)?;
            let written = merge(&client, (&subject.name(), trees), directory, options.markers)?;
            report_written(&written, directory, json)
        }
        _ => commits(&client, &subject, options, branch, json),
    }
}

/// Merges the changes of the result `name` into `directory`. Without `markers`, a conflict leaves it
/// unchanged.
pub fn merge(
    client: &Client,
    (name, (base, result)): (&str, (Digest, Digest)),
    directory: &Path,
    markers: bool,
) -> Result<Written> {
    let changes = download::changes(client, base, result)?;
    let written = download::write(client, changes.clone(), directory)?;
    if written.conflicts.is_empty() {
        return Ok(written);
    }
    let fetch = |blob: Digest| {
        let mut bytes = Vec::new();
        client.open(&["blobs", &blob.to_string()], &[])?.read_to_end(&mut bytes)?;
        ensure!(Digest::of_blob(&bytes) == blob, "{blob} has arrived damaged; try again");
        Ok(bytes)
    };
    let labels = Sides { ours: "yours", theirs: name };
    let Merged { changes, contents, merged, already_applied, conflicts } =
        merge_into(directory, changes, labels, fetch)?;
    let shown = directory.display();
    if !conflicts.is_empty() && !markers {
        let advice = format!(
            "so {shown} is unchanged; `hotcell apply --markers {name} {shown}` applies the rest, and marks conflicting lines"
        );
        return Ok(Written::default().with_conflicts(&conflicts, advice));
    }
    let written = download::write_staged(changes, directory, |plan| {
        for content in plan.needed().iter().filter_map(|blob| contents.get(blob)) {
            plan.stage(content.len() as u64, &mut content.as_slice())?;
        }
        download::stage_from_daemon(client, plan)
    })?;
    if !written.conflicts.is_empty() {
        return Ok(written);
    }
    let advice = format!(
        "and the rest is applied; resolve the lines between <<<<<<< and >>>>>>>. A path without such lines \
         is as you had it, and `hotcell checkout {name} DIR` gives the other version"
    );
    let already_applied = written.already_applied + already_applied;
    Ok(Written { merged, already_applied, ..written }.with_conflicts(&conflicts, advice))
}

fn commits(
    client: &Client,
    subject: &Subject,
    options: &Apply,
    branch: Option<NewBranch<'_>>,
    json: bool,
) -> Result<u8> {
    let request = BundleRequest {
        branch: options.branch.clone(),
        message: options.message.clone(),
        squash: options.squash,
    };
    let route = [subject.route(), vec!["bundle".into()]].concat();
    let route = Vec::from_iter(route.iter().map(String::as_str));
    let mut response = client.send(client.request(Method::POST, &route, &[]).json(&request))?;
    if let Some(paths) = response.headers().get(LEFT_OUT_HEADER).and_then(|it| it.to_str().ok()) {
        note(format_args!(
            "the commits lack changed files that git does not track there, such as {paths}; `hotcell apply` without --branch gives those too"
        ));
    }
    let mut bundle = tempfile::tempfile()?;
    io::copy(&mut response, &mut bundle).context("cannot download the bundle; try again")?;
    note_left_out(subject.notes());
    let mut report = json!({ "branch": options.branch.as_deref().unwrap_or("hotcell"), "bundle": options.bundle });
    if let Some(path) = &options.bundle {
        let saved = bundle
            .rewind()
            .and_then(|()| io::copy(&mut bundle, &mut crate::output_file::create(path)?));
        saved.with_context(|| format!("cannot write {}", path.display()))?;
    }
    if let Some((branch, name)) = branch.zip(options.branch.as_ref()) {
        bundle.rewind()?;
        let (commit, commits) = branch.make_from(bundle)?;
        note(format_args!(
            "the branch {name} is at {commit:.12}, with {}",
            count(commits as usize, "new commit")
        ));
        (report["commit"], report["commits"]) = (commit.into(), commits.into());
    }
    json.then(|| print_json(&report)).transpose().map(|_| 0)
}
