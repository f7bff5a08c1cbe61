//! What the receipts of tasks and of sandboxes have in common.

use hotcell_api::{Artifact, Result};
use hotcell_evidence::Sha256;
use hotcell_evidence::ledger::Head;
use hotcell_evidence::receipt::{Envelope, Subject};
use hotcell_guests::LedgerRecorder;
use hotcell_records::Record;
use hotcell_store::{Digest, Nodes, Store};
use serde::{Deserialize, Serialize};

/// A receipt, stored beside the record of its task or sandbox.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredReceipt {
    #[serde(rename = "task")]
    pub owner: String,
    pub receipt: Envelope,
    /// A task's encrypted request, for replays. It has the command's variables, but no secrets.
    pub sealed_request: String,
}

impl Record for StoredReceipt {
    const TABLE: &str = "evidence";

    fn key(&self) -> String {
        self.owner.clone()
    }
}

/// The subjects of a receipt besides its ledger. Each has a SHA-256 too, which other tools need.
#[derive(Default)]
pub struct Subjects {
    result: Option<Subject>,
    artifacts: Vec<Subject>,
}

impl Subjects {
    /// It blocks.
    pub fn of(store: &Store, result: Option<Digest>, artifacts: &[Artifact]) -> Result<Self> {
        let of_tree = |tree: Digest| -> Result<_> {
            let sha256 = Sha256::default().update(&store.node(tree)?.encode()).digest();
            Ok(Subject::new("result", [&tree.to_string(), &sha256]))
        };
        let of_artifact = |Artifact { path, digest, .. }: &Artifact| -> Result<_> {
            let mut sha256 = Sha256::default();
            store.copy_blob(*digest, &mut sha256)?;
            let name = format!("artifacts/{}", path.path);
            Ok(Subject::new(name, [&digest.to_string(), &sha256.digest()]))
        };
        Ok(Self {
            result: result.map(of_tree).transpose()?,
            artifacts: artifacts.iter().map(of_artifact).collect::<Result<_>>()?,
        })
    }

    pub fn with_ledger(self, head: &Head, recorder: &LedgerRecorder) -> Vec<Subject> {
        let ledger = Subject::new("ledger", [&head.head, &recorder.sha256()]);
        self.result.into_iter().chain([ledger]).chain(self.artifacts).collect()
    }
}
