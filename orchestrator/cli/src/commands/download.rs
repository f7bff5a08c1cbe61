//! Downloads results from the daemon to this machine's disk.

use std::io::BufReader;
use std::path::Path;
use std::{fmt, fs};

use anyhow::{Context, Result};
use hotcell_api::{Artifact, ChangeList, DigestList, JsonPath, MAX_DIGESTS};
use hotcell_store::apply::{Applied, Checked, Plan};
use hotcell_store::pack::{self, Object};
use hotcell_store::{Change, Digest, Error, Item, Kind, MemoryNodes, Node, TreeBuilder};
use reqwest::Method;
use serde::Serialize;

use crate::client::Client;
use crate::terminal::{count, note};

/// The exit status after a conflict.
pub const CONFLICT: u8 = 1;

#[derive(Default, Serialize)]
pub struct Written {
    pub added: u64,
    pub modified: u64,
    pub deleted: u64,
    /// Of the modified files, those whose lines were merged with edits in the directory.
    pub merged: u64,
    pub already_applied: u64,
    pub escaping_symlinks: Vec<JsonPath>,
    /// If there are any conflicts, nothing was changed, unless markers were asked for.
    pub conflicts: Vec<Conflict>,
    /// What the conflicts have led to, and what to do next.
    #[serde(skip)]
    pub advice: Option<String>,
}

#[derive(Serialize)]
pub struct Conflict {
    #[serde(flatten)]
    path: JsonPath,
    reason: String,
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.path, self.reason)
    }
}

impl Written {
    pub fn with_conflicts(
        self,
        conflicts: &[hotcell_store::apply::Conflict],
        advice: String,
    ) -> Self {
        Self { conflicts: Self::prevented_by(conflicts).conflicts, advice: Some(advice), ..self }
    }

    fn prevented_by(conflicts: &[hotcell_store::apply::Conflict]) -> Self {
        let describe = |conflict: &hotcell_store::apply::Conflict| Conflict {
            path: (&conflict.path).into(),
            reason: conflict.reason.to_string(),
        };
        Self { conflicts: conflicts.iter().map(describe).collect(), ..Self::default() }
    }

    /// Prints the outcome on stderr, and returns the exit status.
    pub fn report(&self, directory: &Path) -> u8 {
        let Self { added, modified, deleted, already_applied, .. } = self;
        let directory = directory.display();
        if !self.conflicts.is_empty() {
            for conflict in &self.conflicts {
                note(format_args!("conflict: {conflict}"));
            }
            let conflicts = count(self.conflicts.len(), "conflict");
            let usual = || format!("so {directory} is unchanged; move those paths away and retry");
            note(format_args!("{conflicts}, {}", self.advice.clone().unwrap_or_else(usual)));
            return CONFLICT;
        }
        for path in &self.escaping_symlinks {
            note(format_args!("warning: the symlink {path} leads out of {directory} or into .git"));
        }
        let earlier = match already_applied {
            0 => String::new(),
            count => format!(", {count} already there"),
        };
        let merged = match self.merged {
            0 => String::new(),
            count => format!(" ({count} merged with your edits)"),
        };
        note(format_args!(
            "{directory}: {added} added, {modified} modified{merged}, {deleted} deleted{earlier}"
        ));
        0
    }
}

pub fn changes(client: &Client, base: Digest, result: Digest) -> Result<Vec<Change>> {
    let list: ChangeList =
        client.get(&["trees", &result.to_string(), "changes"], &[("base", &base.to_string())])?;
    Ok(list.changes.into_iter().map(|change| change.parse()).collect::<Result<_, _>>()?)
}

/// Writes the newest version of each artifact, without overwriting a file that differs.
pub fn artifacts(client: &Client, artifacts: &[Artifact], directory: &Path) -> Result<Written> {
    let (nothing, mut nodes) = (MemoryNodes::default(), MemoryNodes::default());
    let mut tree = TreeBuilder::new(&nothing, Node::empty_digest());
    for artifact in artifacts {
        // If a later artifact needs a directory where an earlier one is a file, the later one wins.
        let path = artifact.path.parse()?;
        let parents: Vec<_> = std::iter::successors(path.parent(), |path| path.parent()).collect();
        parents.iter().rev().try_for_each(|parent| tree.ensure_directory(parent))?;
        tree.insert(
            &path,
            Item { kind: Kind::File, size: artifact.size, digest: artifact.digest },
        )?;
    }
    let root = tree.finish(|node| Ok(nodes.insert(node)))?;
    fs::create_dir_all(directory)
        .with_context(|| format!("cannot make {}", directory.display()))?;
    write(client, hotcell_store::diff(&nodes, Node::empty_digest(), root)?, directory)
}

pub fn write(client: &Client, changes: Vec<Change>, directory: &Path) -> Result<Written> {
    write_staged(changes, directory, |plan| stage_from_daemon(client, plan))
}

pub fn stage_from_daemon(client: &Client, plan: &mut Plan) -> Result<()> {
    for digests in plan.needed().chunks(MAX_DIGESTS) {
        let wanted = DigestList { digests: digests.to_vec() };
        let blobs = client
            .send(client.request(Method::POST, &["objects", "download"], &[]).json(&wanted))?;
        pack::read(BufReader::with_capacity(256 << 10, blobs), |object| match object {
            Object::Blob { size, content } => plan.stage(size, content),
            Object::Tree(_) => Err(Error::Invalid("the daemon sent a tree for a blob".into())),
        })?;
    }
    Ok(())
}

/// Applies all the changes or none. `stage` supplies the blobs that the plan needs.
pub fn write_staged(
    changes: Vec<Change>,
    directory: &Path,
    stage: impl FnOnce(&mut Plan) -> Result<()>,
) -> Result<Written> {
    let mut plan = match Plan::new(directory, changes)? {
        Checked::Ready(plan) => plan,
        Checked::Conflicts(conflicts) => return Ok(Written::prevented_by(&conflicts)),
    };
    stage(&mut plan)?;
    let Applied { added, modified, deleted, already_applied, escaping_symlinks } =
        match plan.commit()? {
            Ok(applied) => applied,
            Err(conflicts) => return Ok(Written::prevented_by(&conflicts)),
        };
    let escaping_symlinks = escaping_symlinks.iter().map(JsonPath::from).collect();
    Ok(Written {
        added,
        modified,
        deleted,
        already_applied,
        escaping_symlinks,
        ..Written::default()
    })
}
