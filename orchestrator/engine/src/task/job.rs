//! What is stored of a task until it finishes.

use hotcell_api::{CommandSpec, Labels, Task, VetRequest};
use hotcell_guests::{Exported, Placement, Plan};
use hotcell_records::Durability;
use serde::{Deserialize, Serialize};

use crate::receipts::StoredReceipt;

/// What a daemon needs to run a task, or to go on with it. It is stored until the task finishes.
#[derive(Clone, Serialize, Deserialize)]
pub struct TaskJob {
    pub plan: Plan,
    pub command: CommandSpec,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub install: Option<Vec<String>>,
    /// The lengths of the install step's output, once it has succeeded. This is recorded before the
    /// guest gets the command, so that a later daemon keeps the network closed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub installed: Option<[u64; 2]>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vet: Option<VetRequest>,
    pub verify_diff: bool,
    #[serde(default)]
    pub labels: Labels,
    pub places: u64,
    /// Where the task runs. It is recorded before the guest gets the command.
    pub placement: Option<Placement>,
    /// It is recorded before the guest is stopped for the clean room.
    pub clean_room: Option<CleanRoom>,
    #[serde(default)]
    pub retries: u8,
    /// In a fleet, the boot id of the host that claimed the task.
    #[serde(default)]
    pub claimed_in: Option<String>,
    /// In a fleet, a result waits here until the fleet has it.
    #[serde(default, rename = "verdict")]
    pub final_result: Option<Box<FinalResult>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct FinalResult {
    pub task: Task,
    pub evidence: Option<StoredReceipt>,
    /// Whether the result and its logs have been synced to disk.
    pub is_synced: bool,
}

impl TaskJob {
    pub(super) fn install_command(&self) -> Option<CommandSpec> {
        let argv = self.install.clone()?;
        Some(CommandSpec { argv, argv_base64: None, ..self.command.clone() })
    }

    /// How durably the start must be recorded. A command without network access can safely run
    /// again after a power loss.
    pub(super) fn start_durability(&self) -> Durability {
        let is_offline = self.plan.containment.policy.network.allow.is_empty();
        if is_offline { Durability::DaemonCrash } else { Durability::PowerLoss }
    }

    /// Whether a reboot of the host may have lost the task's guest, its result, or the record of
    /// its start.
    pub fn is_lost_in(&self, host_boot: &str) -> bool {
        self.claimed_in.as_deref() != Some(host_boot)
            && self.final_result.as_ref().is_none_or(|it| !it.is_synced)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct CleanRoom {
    pub reported: Option<Exported>,
}
