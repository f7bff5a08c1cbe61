//! Reads the user's input as a tree and uploads it. The daemon never sees a path of this machine.

use std::io::pipe;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use hotcell_api::{Code, CommandSpec, DigestList, Revision, SandboxSpec, to_base64};
use hotcell_protocol::TreePath;
use hotcell_source::{Capture, GitOptions, Options, Source};
use reqwest::Method;

use super::subject::{RepositoryContext, stored_tree};
use super::whole_milliseconds;
use crate::arguments::{Process, Tree, Workspace};
use crate::client::{Client, has_code, retry_rate_limited};
use crate::{places, terminal};

/// An upload is retried, because garbage collection can remove an object that the daemon has just
/// reported as present.
const ATTEMPTS: u32 = 3;

pub struct Input {
    pub spec: SandboxSpec,
    /// The tree as it was read here, or `None` if the daemon already has it.
    capture: Option<Capture>,
}

impl Workspace {
    pub fn directory(&self) -> PathBuf {
        self.tree.directory()
    }

    /// Whether the tree is read from [`Self::directory`].
    pub fn is_local(&self) -> bool {
        !self.names_other_input() && !self.is_of_template()
    }

    /// Whether the workspace starts as what the template has at its path.
    fn is_of_template(&self) -> bool {
        self.workspace.is_some()
            && self.tree.repo.is_none()
            && self.tree.rev.is_none()
            && !self.names_other_input()
    }

    fn names_other_input(&self) -> bool {
        self.tree.git.is_some() || self.tree.tar.is_some() || self.from.is_some()
    }
}

impl Tree {
    fn directory(&self) -> PathBuf {
        self.repo.clone().unwrap_or_else(|| ".".into())
    }

    pub fn capture(&self) -> Result<Input> {
        let source = match (&self.git, &self.tar, self.rev.clone()) {
            (Some(url), _, revision) => Source::Remote { url: url.clone(), revision },
            (_, Some(archive), _) => Source::Archive(archive.clone()),
            (_, _, Some(revision)) => Source::Revision { repository: self.directory(), revision },
            _ => Source::Directory(self.directory()),
        };
        let git =
            GitOptions { depth: self.depth.unwrap_or_default(), author: self.git_author.clone() };
        let (cache_dir, git) = (places::client_cache(), self.with_git.then_some(git));
        Input::capture(&source, &Options { cache_dir, git })
    }
}

impl Process {
    pub fn spec(&self) -> CommandSpec {
        let is_text = self.command.iter().all(|word| word.to_str().is_some());
        let exact = self.command.iter().map(|word| to_base64(word.as_bytes()));
        let terminal_type =
            std::env::var("TERM").ok().filter(|_| self.tty).map(|name| ("TERM".into(), name));
        CommandSpec {
            argv: self.command.iter().map(|word| word.to_string_lossy().into_owned()).collect(),
            argv_base64: (!is_text).then(|| exact.collect()),
            env: terminal_type.into_iter().chain(self.env.iter().cloned()).collect(),
            directory: self.workdir.clone(),
            user: self.user.clone(),
            stdin: self.interactive,
            terminal: self.tty.then(super::tty::size),
            timeout_ms: self.timeout.map(whole_milliseconds),
        }
    }
}

pub fn shell_command(script: &str) -> Vec<String> {
    ["sh", "-ec", script].map(String::from).into()
}

impl Input {
    pub fn read(client: &Client, workspace: &Workspace) -> Result<Self> {
        Self::read_with_containment(client, workspace, workspace.containment.spec()?)
    }

    /// Like [`Input::read`], for a caller that has already read the policy file and the secrets.
    pub fn read_with_containment(
        client: &Client,
        workspace: &Workspace,
        containment: SandboxSpec,
    ) -> Result<Self> {
        let SandboxSpec { network, secrets, trust, project, profile, .. } = containment;
        let mut input = match &workspace.from {
            Some(earlier) => {
                let (tree, RepositoryContext { ignore_rules, origin }) =
                    stored_tree(client, earlier)?;
                let spec =
                    SandboxSpec { base: Some(tree), ignore_rules, origin, ..Default::default() };
                Self::of_spec(spec)
            }
            None if workspace.is_of_template() => Self::of_spec(SandboxSpec::default()),
            None => workspace.tree.capture()?,
        };
        input.spec = SandboxSpec { network, secrets, trust, project, profile, ..input.spec };
        (input.spec.caches, input.spec.workspace) =
            (workspace.cache.clone(), workspace.workspace.clone());
        input.spec.volumes = workspace.volume.clone();
        input.spec.template = workspace.template.clone();
        input.spec.vcpus = workspace.machine.cpus;
        input.spec.memory_mib = workspace.machine.memory.map(super::whole_mebibytes);
        input.spec.disk_bytes = workspace.disk.map(|size| size.0);
        input.spec.read_only = workspace.read_only;
        input.spec.include_ignored = workspace.include_ignored;
        Ok(input)
    }

    pub fn of_directory(directory: &Path) -> Result<Self> {
        Self::capture(&Source::Directory(directory.to_owned()), &Options::default())
    }

    pub fn capture(source: &Source, options: &Options) -> Result<Self> {
        let capture = hotcell_source::read(source, options)?;
        capture.notices().iter().for_each(terminal::note);
        let spec = SandboxSpec {
            base: Some(capture.tree()),
            git_dir: capture.git_dir(),
            origin: capture.repository().into(),
            revision: capture.provenance().map(|it| Revision {
                repository: it.repository.clone(),
                commit: it.commit.clone(),
            }),
            ignore_rules: capture.outer_ignore_rules().clone(),
            ..Default::default()
        };
        Ok(Self { spec, capture: Some(capture) })
    }

    /// An input for which the client has nothing to upload.
    pub fn of_spec(spec: SandboxSpec) -> Self {
        Self { spec, capture: None }
    }

    /// Reads a small file of a tree that was read here.
    pub fn read_file(&self, path: &TreePath, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        let read = self.capture.as_ref().map(|capture| capture.read_file(path, max_bytes));
        Ok(read.transpose()?.flatten())
    }

    /// Skips freeing the tree. Use it just before exit, which releases the memory much faster.
    pub fn leak(self) {
        self.capture.into_iter().for_each(Capture::leak_memory);
    }

    /// Makes sure that the daemon has the tree.
    pub fn send(&self, client: &Client) -> Result<hotcell_store::Digest> {
        self.capture
            .iter()
            .try_for_each(|capture| retry_rate_limited(|| upload(client, capture)))?;
        Ok(self.spec.base.unwrap_or_else(hotcell_store::Node::empty_digest))
    }

    /// Calls `start`. If the daemon lacks the tree, uploads what is missing and calls `start`
    /// again. So a tree that is already stored costs no extra request, and a refused request
    /// uploads nothing.
    pub fn with_upload<T>(
        &self,
        client: &Client,
        mut start: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let lacks_objects = |error: &anyhow::Error| has_code(error, Code::ObjectsMissing);
        let mut outcome = start();
        for _ in 0..ATTEMPTS {
            match (&outcome, &self.capture) {
                (Err(error), Some(capture)) if lacks_objects(error) => {
                    outcome = retry_rate_limited(|| upload(client, capture)).and_then(|()| start());
                }
                _ => break,
            }
        }
        outcome
    }
}

/// Implements `hotcell upload`. Its JSON also has the input as a request to the API names it.
pub fn store(tree: &Tree, json: bool) -> Result<u8> {
    let client = Client::connect()?;
    let input = tree.capture()?;
    let tree = input.send(&client)?;
    match json {
        true => terminal::print_json(&serde_json::json!({ "tree": tree, "sandbox": input.spec }))?,
        false => terminal::print_line(tree)?,
    }
    Ok(0)
}

fn upload(client: &Client, capture: &Capture) -> Result<()> {
    let upload = capture.plan_upload(|digests| -> Result<_> {
        let asked = DigestList { digests: digests.to_vec() };
        Ok(client.post::<DigestList>(&["objects", "missing"], &asked)?.digests)
    })?;
    let (reader, writer) = pipe()?;
    std::thread::scope(|scope| {
        let packing = scope.spawn(|| upload.write_pack(writer));
        let sent = client.upload(client.request(Method::POST, &["objects"], &[]), reader);
        match packing.join() {
            // A local read error is the real cause. The daemon only saw a truncated pack.
            Ok(Err(error)) if !matches!(error, hotcell_source::Error::Send(_)) => Err(error.into()),
            _ => sent,
        }
    })
}
