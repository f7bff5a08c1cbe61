//! What the routes of tasks and of commands share.

use std::time::Duration;

use axum::http::StatusCode;
use axum::response::Response;
use futures_util::stream;
use hotcell_api::{Change, Error, Event, MAX_INPUT_BYTES, RunState, Runs};
use hotcell_guests::{Execution, Follower};
use hotcell_tenant::{BodyKind, Tenant, Unsent};
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use crate::ApiError;
use crate::body::{self, Incoming};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Attach {
    /// Answer with a stream of events, starting at the first byte of output.
    #[serde(default)]
    pub attach: bool,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct InState {
    pub state: Option<RunState>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Wait {
    /// Wait up to this long for the task or command to finish.
    #[serde(default)]
    wait_ms: u32,
}

impl Wait {
    pub fn limit(&self) -> Duration {
        Duration::from_millis(self.wait_ms.into())
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Offsets {
    /// How many bytes to skip at the start of stdout.
    #[serde(default)]
    stdout_offset: u64,
    #[serde(default)]
    stderr_offset: u64,
}

impl Offsets {
    pub fn both(&self) -> [u64; 2] {
        [self.stdout_offset, self.stderr_offset]
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Input {
    /// The position of these bytes in the whole of stdin. With it, a retry sends nothing twice.
    offset: Option<u64>,
    /// Close stdin after these bytes.
    #[serde(default)]
    end: bool,
}

impl Input {
    pub async fn send(
        &self,
        execution: &Execution<impl Runs>,
        body: Incoming,
    ) -> Result<StatusCode, ApiError> {
        execution
            .send_input(self.offset, body.read(BodyKind::Raw, MAX_INPUT_BYTES).await?, self.end)
            .await?;
        Ok(StatusCode::NO_CONTENT)
    }
}

/// Counts a finished run's record against the tenant's memory, since each follower holds its own
/// copy until the last event.
pub fn count_result(
    tenant: &Tenant,
    record: &impl Runs,
    changes: &[Change],
) -> Result<Option<Unsent>, Error> {
    let run = record.run();
    let arguments = run.argv.iter().map(|it| size_of::<String>() + it.len());
    let changes = changes.iter().map(|it| size_of::<Change>() + it.path.path.len());
    let count = || tenant.count_unsent(arguments.chain(changes).sum(), false);
    (run.state == RunState::Finished).then(count).transpose()
}

pub fn events(follower: Follower<impl Runs + Serialize>, result: Option<Unsent>) -> Response {
    body::of_events(stream::try_unfold((follower, result), |(mut follower, result)| async move {
        let event = follower.next().await?;
        // From the last event on, the serialized line is counted in place of the record.
        let result = result.filter(|_| !matches!(event, Some(Event::Finished { .. })));
        Ok(event.map(|event| (event, (follower, result))))
    }))
}
