//! Lists of tasks.

use hotcell_api::{Code, Result, RunState, Task, TaskPage, has_label, word};
use hotcell_records::Paging;
use hotcell_tenant::Tenant;

use super::Tasks;

const MAX_SEARCH_CHARACTERS: usize = 200;
/// A page of a search ends early after scanning this many bytes.
const SCAN_BYTES: usize = 16 << 20;

/// The filters of a task search. A task must match all that are set.
pub struct TaskSearch {
    pub state: Option<RunState>,
    pub finished: Option<bool>,
    pub succeeded: Option<bool>,
    /// Words that must each occur in the task's [`searchable`] text, ignoring case.
    pub text: String,
    /// Each is `NAME=VALUE`, or `NAME` for any value.
    pub labels: Vec<String>,
}

impl Tasks {
    pub async fn tasks(
        &self,
        tenant: &Tenant,
        TaskSearch { state, finished, succeeded, text, labels }: TaskSearch,
        paging: Paging,
    ) -> Result<TaskPage> {
        if text.chars().count() > MAX_SEARCH_CHARACTERS {
            return Err(Code::InvalidRequest.because(format!(
                "search has more than {MAX_SEARCH_CHARACTERS} characters; use fewer words"
            )));
        }
        let words: Vec<_> = text.split_whitespace().map(str::to_lowercase).collect();
        let is_search = !words.is_empty() || succeeded.is_some() || !labels.is_empty();
        let paging = if is_search { paging.scanning(SCAN_BYTES) } else { paging };
        let wanted = move |task: &Task| {
            let is_finished = task.run.state == RunState::Finished;
            let has_words = || {
                let text = searchable(task);
                words.iter().all(|word| text.contains(word))
            };
            state.is_none_or(|state| state == task.run.state)
                && finished.is_none_or(|finished| finished == is_finished)
                && succeeded.is_none_or(|it| is_finished && it == (task.run.exit_code == Some(0)))
                && labels.iter().all(|wanted| has_label(&task.labels, wanted))
                && (words.is_empty() || has_words())
        };
        // Clients poll for unfinished tasks, so that query must not scan all past ones. A draining
        // daemon must scan, since it has dropped its queued tasks from memory.
        let (tasks, next_cursor) =
            if finished == Some(false) && !self.lifecycle.draining.is_cancelled() {
                let live = self.queue.unfinished(tenant, self.live.ids(tenant));
                self.records.page_among(&tenant.id, live, paging, wanted).await?
            } else {
                self.records.page(Some(&tenant.id), "", paging, wanted).await?
            };
        Ok(TaskPage { tasks, next_cursor })
    }
}

fn searchable(task: &Task) -> String {
    let Task { run, .. } = task;
    let (profile, outcome) = (word(task.profile), run.outcome.map(word));
    let verdict = task.vet.as_ref().map(|vet| format!("vet {}", word(vet.verdict)));
    let texts = [&task.task, &task.template, &task.policy.project, &profile]
        .into_iter()
        .chain(&run.argv)
        .chain(&outcome)
        .chain(&verdict)
        .chain(run.error.iter().map(|error| &error.message))
        .chain(run.denials.iter().map(|denial| &denial.subject));
    texts.map(|text| text.to_lowercase()).collect::<Vec<_>>().join("\n")
}
