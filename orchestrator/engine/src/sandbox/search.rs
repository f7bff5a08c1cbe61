//! Lists of sandboxes.

use hotcell_api::{Command, Result, Sandbox, SandboxPage, SandboxState, has_label, word};
use hotcell_records::Paging;
use hotcell_tenant::Tenant;

use super::Sandboxes;
use crate::search::{SCAN_BYTES, Terms, texts_of};

/// A sandbox is found by this many of its newest commands.
const SEARCHED_COMMANDS: usize = 100;

/// The filters of a search. A sandbox must match all.
pub struct SandboxSearch {
    pub states: Vec<SandboxState>,
    /// Each is `NAME=VALUE`, or `NAME` for any value.
    pub labels: Vec<String>,
    pub text: String,
}

impl Sandboxes {
    pub async fn sandboxes(
        &self,
        tenant: &Tenant,
        SandboxSearch { states, labels, text }: SandboxSearch,
        paging: Paging,
    ) -> Result<SandboxPage> {
        let (terms, records, owner) =
            (Terms::parse(&text)?, self.records.clone(), tenant.id.clone());
        let paging = if terms.is_empty() { paging } else { paging.scanning(SCAN_BYTES / 16) };
        let wanted = move |sandbox: &Sandbox| {
            let commands =
                records.all::<Command>(Some(&owner), &sandbox.sandbox).map_while(Result::ok);
            let of_commands =
                commands.take(SEARCHED_COMMANDS).flat_map(|it| Vec::from_iter(texts_of(&it.run)));
            states.contains(&sandbox.state)
                && labels.iter().all(|wanted| has_label(&sandbox.labels, wanted))
                && terms.are_in(own_texts(sandbox).chain(of_commands))
        };
        let (sandboxes, next_cursor) =
            self.records.page(Some(&tenant.id), "", paging, wanted).await?;
        Ok(SandboxPage { sandboxes, next_cursor })
    }
}

fn own_texts(sandbox: &Sandbox) -> impl Iterator<Item = String> {
    [sandbox.sandbox.clone(), sandbox.template.clone(), word(sandbox.profile), word(sandbox.state)]
        .into_iter()
        .chain(sandbox.end_reason.map(word))
        .chain(sandbox.health.iter().map(|health| word(health.state)))
        .chain(sandbox.error.iter().map(|error| error.message.clone()))
        .chain(sandbox.labels.iter().map(|(name, value)| format!("{name}={value}")))
}
