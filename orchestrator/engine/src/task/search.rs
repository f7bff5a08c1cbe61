//! Lists of tasks.

use hotcell_api::{Result, RunState, Task, TaskPage, has_label, word};
use hotcell_records::Paging;
use hotcell_tenant::Tenant;

use super::Tasks;
use crate::search::{SCAN_BYTES, Terms, texts_of};

/// The filters of a task search. A task must match all that are set.
pub struct TaskSearch {
    pub state: Option<RunState>,
    pub finished: Option<bool>,
    pub succeeded: Option<bool>,
    /// Words that must each occur in the task's [`searchable`] text, ignoring case.
    pub text: String,
    /// Each is `NAME=VALUE`, or `NAME` for any value.
    pub labels: Vec<String>,
    /// List only finished tasks, in the order of their ends.
    pub by_end: bool,
    pub vetted: Option<bool>,
}

impl Tasks {
    pub async fn tasks(
        &self,
        tenant: &Tenant,
        TaskSearch { state, finished, succeeded, text, labels, by_end, vetted }: TaskSearch,
        paging: Paging,
    ) -> Result<TaskPage> {
        let words = Terms::parse(&text)?;
        let is_search = !words.is_empty() || succeeded.or(vetted).is_some() || !labels.is_empty();
        let paging = if is_search { paging.scanning(SCAN_BYTES) } else { paging };
        let wanted = move |task: &Task| {
            let is_finished = task.run.state == RunState::Finished;
            state.is_none_or(|state| state == task.run.state)
                && finished.is_none_or(|finished| finished == is_finished)
                && succeeded.is_none_or(|it| is_finished && it == (task.run.exit_code == Some(0)))
                && vetted.is_none_or(|vetted| vetted == task.vet.is_some())
                && labels.iter().all(|wanted| has_label(&task.labels, wanted))
                && (words.is_empty() || words.are_in(searchable(task)))
        };
        // Clients poll for unfinished tasks, so that query must not scan all past ones. A draining
        // daemon must scan, since it has dropped its queued tasks from memory.
        let (tasks, next_cursor) = if by_end {
            self.records.page_by_end(&tenant.id, paging, wanted).await?
        } else if finished == Some(false) && !self.lifecycle.draining.is_cancelled() {
            let live = self.queue.unfinished(tenant, self.live.ids(tenant));
            self.records.page_among(&tenant.id, live, paging, wanted).await?
        } else {
            self.records.page(Some(&tenant.id), "", paging, wanted).await?
        };
        Ok(TaskPage { tasks, next_cursor })
    }
}

fn searchable(task: &Task) -> impl Iterator<Item = String> {
    let verdict = task.vet.as_ref().map(|vet| word(vet.verdict));
    let verdict = verdict.map(|it| format!("vet: {it} {}", it.replace('_', " ")));
    [task.task.clone(), task.template.clone(), task.policy.project.clone(), word(task.profile)]
        .into_iter()
        .chain(verdict)
        .chain(task.emulated.then(|| "emulated".into()))
        .chain(task.labels.iter().map(|(name, value)| format!("{name}={value}")))
        .chain(texts_of(&task.run))
}
