//! What a guest runs for its template once it has been claimed: the service, and `on_claim`.

use std::future::ready;

use hotcell_api::{Code, Result};
use hotcell_protocol::Request;
use hotcell_protocol::host::Link;
use hotcell_runtime::run_to_end;
use tokio::time::timeout;

use crate::agent::REQUEST_TIMEOUT;
use crate::plan::Plan;
use crate::recorder::LedgerRecorder;
use crate::template::SettingsExt;

/// Starts the service if `starts_service`, and then runs `on_claim`. Both get the claim's variables.
pub async fn set_up(
    recorder: &LedgerRecorder,
    plan: &Plan,
    link: &Link,
    starts_service: bool,
) -> Result<()> {
    let (settings, limits, masker) =
        (plan.claimed_settings(), &recorder.config.tasks, &recorder.masker);
    let service = starts_service.then(|| settings.service(limits)).transpose()?;
    match service.as_ref().map(|service| (service, service.start.clone())) {
        // An agent of an earlier release runs a service as any other command.
        Some((service, Some(start))) if !plan.agent_is_current => {
            service.await_start(link, &link.call(Request::Exec(start)), masker).await?
        }
        Some((service, _)) => service.start_masked(link, masker).await?,
        None => {}
    }
    let Some(command) = settings.claim_command(limits)? else { return Ok(()) };
    let ran = run_to_end(link, "the template's on_claim command", command, masker, |_| ready(()));
    let hung = |_| Code::GuestFailed.because("the guest hung in the template's on_claim command");
    Ok(timeout(REQUEST_TIMEOUT, ran).await.map_err(hung)??)
}
