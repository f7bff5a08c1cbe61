//! What is stored of a task until it finishes.

use hotcell_api::{CommandSpec, Task};
use hotcell_guests::{Exported, Placement, Plan};
use hotcell_records::Durability;
use serde::{Deserialize, Serialize};

use super::receipt::StoredReceipt;

/// What a daemon needs to run a task, or to go on with it. It is stored until the task finishes.
#[derive(Clone, Serialize, Deserialize)]
pub struct TaskJob {
    pub plan: Plan,
    pub command: CommandSpec,
    pub verify_diff: bool,
    pub places: u64,
    /// Written before the guest gets the command.
    pub placement: Option<Placement>,
    /// Written before the guest is stopped for the clean room.
    pub clean_room: Option<CleanRoom>,
    #[serde(default)]
    pub retries: u8,
    /// In a fleet: the boot of the host that has taken it.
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
    /// It is on the disk, and so are its logs.
    pub is_synced: bool,
}

impl TaskJob {
    /// Without a network, a command that runs again after a loss of power repeats no effect.
    pub(super) fn start_durability(&self) -> Durability {
        let is_offline = self.plan.containment.policy.network.allow.is_empty();
        if is_offline { Durability::DaemonCrash } else { Durability::PowerLoss }
    }

    /// Whether a restart of the host has taken its guest, its result, or the note that it has started.
    pub fn is_lost_in(&self, host_boot: &str) -> bool {
        self.claimed_in.as_deref() != Some(host_boot)
            && self.final_result.as_ref().is_none_or(|it| !it.is_synced)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct CleanRoom {
    pub reported: Option<Exported>,
}
