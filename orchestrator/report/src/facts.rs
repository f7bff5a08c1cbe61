//! What the report says of a task or a sandbox itself.

use hotcell_api::{
    Artifact, Diff, Policy, Revision, Routing, Sandbox, Task, VetResult, age_of, word,
};
use hotcell_evidence::Event;
use hotcell_evidence::ledger::Head;
use hotcell_findings::Work;
use hotcell_store::Digest;
use maud::{Markup, html};

use crate::{count, describe_outcome, sanitise};

const MAX_ARTIFACTS: usize = 20;

pub struct Facts {
    pub(crate) noun: &'static str,
    pub(crate) work: Work,
    /// A task's install step and its command.
    pub(crate) commands: Vec<Vec<String>>,
    pub(crate) outcome: String,
    created_at: String,
    pub(crate) seconds: f64,
    emulated: bool,
    routing: Routing,
    template: (String, Option<Digest>),
    revision: Option<Revision>,
    pub(crate) base: Digest,
    pub(crate) result: Option<Digest>,
    is_result_verified: bool,
    policy: Policy,
    artifacts: Vec<Artifact>,
    ledger: Option<Head>,
    pub(crate) vet: Option<VetResult>,
}

impl Facts {
    pub fn of_task(task: Task) -> Self {
        Self {
            noun: "Task",
            work: Work::of_task(&task),
            outcome: describe_outcome(&task.run),
            commands: task.install.map(|it| it.argv).into_iter().chain([task.run.argv]).collect(),
            created_at: task.run.created_at,
            seconds: task.timings_ms.total / 1000.0,
            emulated: task.emulated,
            routing: task.routing,
            template: (task.template, task.template_digest),
            revision: task.revision,
            base: task.base,
            result: task.result,
            is_result_verified: task.diff_verified == Some(true),
            policy: task.policy,
            artifacts: task.artifacts,
            ledger: task.ledger,
            vet: task.vet,
        }
    }

    pub fn of_sandbox(sandbox: Sandbox, last: Option<&Diff>) -> Self {
        let ended_ago = sandbox.ended_at.as_deref().map(age_of).unwrap_or_default();
        Self {
            noun: "Sandbox",
            work: Work::of_sandbox(&sandbox, last),
            outcome: sandbox.end_reason.map_or_else(|| word(sandbox.state), word),
            commands: Vec::new(),
            seconds: age_of(&sandbox.created_at).saturating_sub(ended_ago).as_secs_f64(),
            created_at: sandbox.created_at,
            emulated: sandbox.emulated,
            routing: sandbox.routing,
            template: (sandbox.template, sandbox.template_digest),
            revision: sandbox.revision,
            base: last.map_or(sandbox.base, |diff| diff.base),
            result: last.map(|diff| diff.result),
            is_result_verified: false,
            policy: sandbox.policy,
            artifacts: sandbox.artifacts,
            ledger: sandbox.ledger,
            vet: None,
        }
    }

    /// The trees that the report reads.
    pub fn trees(&self) -> Vec<Digest> {
        self.result.into_iter().flat_map(|result| [self.base, result]).collect()
    }

    /// Returns the event's time since the start. A guest's clock is untrusted, so an earlier or
    /// invalid time counts as zero.
    pub(crate) fn seconds_until(&self, event: &Event) -> f64 {
        let [start, at] = [&self.created_at, &event.at].map(|it| humantime::parse_rfc3339(it).ok());
        let since = at.zip(start).and_then(|(at, start)| at.duration_since(start).ok());
        since.unwrap_or_default().as_secs_f64()
    }

    pub(crate) fn list(&self, signer: Option<&Result<String, String>>) -> Markup {
        let Self { policy, template: (template, digest), .. } = self;
        let emulated =
            if self.emulated { ", in an emulated host, which is no security boundary" } else { "" };
        let verified = if self.is_result_verified { ", confirmed by a clean VM" } else { "" };
        let base = self.vet.iter().flat_map(|vet| &vet.base);
        let artifacts = self.artifacts.iter().take(MAX_ARTIFACTS);
        let receipt = match signer {
            Some(Ok(key)) => format!("holds for this ledger, signed by {key}"),
            Some(Err(_)) => "does not verify".into(),
            None => "none; a sandbox gets its receipt when it ends".into(),
        };
        let rows = [
            ("Time", format!("{}, for {:.1} s", self.created_at, self.seconds)),
            ("Boundary", format!("{}{emulated}", self.work.profile)),
            ("Routing", self.routing.reasons.join("; ")),
            ("Template", format!("{template} {}", joined(digest))),
            ("Revision", joined(self.revision.iter().map(describe_revision))),
            (
                "Compared with",
                joined(base.map(|it| {
                    format!(
                        "{}, in the task {}",
                        it.revision.as_ref().map_or(it.tree.to_string(), describe_revision),
                        it.task
                    )
                })),
            ),
            ("Base", self.base.to_string()),
            ("Result", joined(self.result.map(|tree| format!("{tree}{verified}")))),
            ("Trust", word(policy.trust)),
            ("Network rules", joined(&policy.network.allow)),
            ("Secrets", joined(&policy.secrets)),
            ("Caches", joined(&policy.caches)),
            ("Artifacts", joined(artifacts.map(|file| &file.path.path))),
            (
                "Ledger",
                joined(
                    self.ledger
                        .iter()
                        .map(|it| format!("{}, {}", it.head, count(it.events, "event"))),
                ),
            ),
            ("Receipt", receipt),
        ];
        html! { dl { @for (name, value) in rows { dt { (name) } dd { (sanitise(&value)) } } } }
    }
}

fn describe_revision(Revision { repository, commit }: &Revision) -> String {
    format!("{repository} at {}", commit.as_deref().unwrap_or("its working tree"))
}

fn joined(items: impl IntoIterator<Item = impl ToString>) -> String {
    let items = Vec::from_iter(items.into_iter().map(|it| it.to_string()));
    if items.is_empty() { "none".into() } else { items.join(", ") }
}
