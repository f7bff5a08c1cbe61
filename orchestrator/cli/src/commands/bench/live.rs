//! A sandbox that the benchmark uses, and removes again.

use anyhow::{Result, ensure};
use hotcell_api::{ForkRequest, Forks, Sandbox, SandboxRequest, SandboxSpec};

use super::samples::timed;
use super::workload::command;
use crate::client::Client;
use crate::terminal::note;

pub struct LiveSandbox<'a> {
    client: &'a Client,
    pub id: String,
}

impl<'a> LiveSandbox<'a> {
    pub fn create(client: &'a Client, sandbox: SandboxSpec) -> Result<Self> {
        let request = SandboxRequest { sandbox, ..Default::default() };
        Ok(Self { client, id: client.post::<Sandbox>(&["sandboxes"], &request)?.sandbox })
    }

    /// Runs a command that must succeed, and returns its milliseconds.
    pub fn run(&self, argv: &[&str]) -> Result<f64> {
        let (ran, ms) = timed(|| self.client.run_command(&self.id, &command(argv), |_| Ok(())))?;
        ensure!(ran.run.exit_code == Some(0), "`{}` fails in this template", argv.join(" "));
        Ok(ms)
    }

    pub fn fork(&self, count: u32) -> Result<Vec<Self>> {
        let request = ForkRequest { count: Some(count), ..Default::default() };
        let forks: Forks = self.client.post(&["sandboxes", &self.id, "fork"], &request)?;
        let own = |fork: Sandbox| Self { client: self.client, id: fork.sandbox };
        Ok(forks.sandboxes.into_iter().map(own).collect())
    }
}

impl Drop for LiveSandbox<'_> {
    fn drop(&mut self) {
        self.client.delete(&["sandboxes", &self.id]).unwrap_or_else(note);
    }
}
