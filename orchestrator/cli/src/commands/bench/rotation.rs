//! Repositories that take turns, so that the pool never mounts one ahead.

use std::cell::Cell;
use std::fs;

use anyhow::Result;
use hotcell_api::{SandboxSpec, Start, TaskRequest};
use hotcell_source::{GitOptions, Options, Source};

use super::workload::{Workload, command, commit_all, run_task, write_repository};
use crate::commands::input::Input;

/// A pool remembers this many claims, or as many as it has VMs.
const LEAST_REMEMBERED: usize = 8;
const HELLO: &str = "#include <stdio.h>\nint main(void) { printf(\"%d\\n\", 6 * 7); }\n";

pub struct Rotation {
    repositories: Vec<SandboxSpec>,
    turns: Cell<usize>,
}

impl Rotation {
    /// Uploads each repository, and has the daemon build its drives.
    pub fn upload(workload: &Workload) -> Result<Self> {
        let (client, pool) = (&workload.client, workload.await_quiet()?.pool.target);
        let upload = |variant| {
            let root = write_repository(variant)?;
            fs::write(root.path().join("hello.c"), HELLO)?;
            commit_all(root.path())?;
            let options = Options { cache_dir: None, git: Some(GitOptions::default()) };
            let input = Input::capture(&Source::Directory(root.path().into()), &options)?;
            let template = workload.request.sandbox.template.clone();
            let sandbox = SandboxSpec { template, start: Start::Restore, ..input.spec.clone() };
            let first = TaskRequest { command: command(&["true"]), sandbox, ..Default::default() };
            input.with_upload(client, || run_task(client, &first))?;
            Ok(SandboxSpec { start: Start::Pool, ..first.sandbox })
        };
        let repositories =
            (1..=pool.max(LEAST_REMEMBERED) + 1).map(upload).collect::<Result<_>>()?;
        Ok(Self { repositories, turns: Cell::new(0) })
    }

    /// Returns the next repository, with its `.git`.
    pub fn next_with_git(&self) -> SandboxSpec {
        let turn = self.turns.replace(self.turns.get() + 1);
        self.repositories[turn % self.repositories.len()].clone()
    }

    /// Returns the workload's task on the next repository.
    pub fn next(&self, workload: &Workload) -> Workload {
        let mut workload = workload.clone();
        workload.request.sandbox = SandboxSpec { git_dir: None, ..self.next_with_git() };
        workload
    }
}
