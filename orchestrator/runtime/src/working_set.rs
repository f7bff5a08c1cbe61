//! Puts a template's working set into its snapshot: the pages of its files that a few commands
//! need. The commands come from Hotcell and from the template, and no tenant's task adds to them.

use std::future::ready;

use anyhow::{Context, Result};
use hotcell_protocol::{Command, Request};
use serde::Serialize;
use tokio::time::timeout;

use crate::{Vm, expect_done, rehearsal, run_to_end};

#[derive(Debug, Clone, Default, Serialize)]
pub struct WorkingSet {
    /// The template's `warm_up` command, which must succeed.
    pub declared: Option<Command>,
    /// Commands that start common programs. They fail in an image that lacks the program.
    pub probes: Vec<Command>,
    /// With zero, no command runs.
    pub max_bytes: u64,
}

impl Vm {
    pub(crate) async fn learn_working_set(&self, set: &WorkingSet) -> Result<()> {
        if set.max_bytes == 0 {
            return Ok(());
        }
        self.request_done(Request::RecordWorkingSet).await?;
        let unmasked = Default::default();
        let run = |command: &Command| {
            let title = "the template's warm_up command";
            let ran = run_to_end(self.link(), title, command.clone(), &unmasked, |_| ready(()));
            async {
                timeout(rehearsal::TIMEOUT, ran).await.context("the guest hung in its warm-up")
            }
        };
        if let Some(command) = &set.declared {
            run(command).await??;
        }
        for probe in &set.probes {
            let _ = run(probe).await?;
        }
        self.request_done(Request::KeepWorkingSet { max_bytes: set.max_bytes }).await
    }

    /// Has the guest touch its working set, until that is done or the VM is claimed.
    pub fn touch_working_set(&self) -> impl Future<Output = ()> + use<> {
        let call = self.link().call(Request::TouchWorkingSet);
        // A failure costs only time, and a VM that has died is noticed anyway.
        async move { _ = timeout(rehearsal::TIMEOUT, expect_done(&call)).await }
    }
}
