//! The verdict as GitHub's workflow commands, which become annotations of the job.

use hotcell_api::{Severity, VetResult};

use crate::commands::findings::{command_of, inert};

pub fn commands(vet: &VetResult) -> String {
    let errors = vet.error.iter().map(|error| command("error", "no verdict", error));
    let findings = vet.new.findings.iter().map(|finding| {
        let level = if finding.severity == Severity::High { "error" } else { "warning" };
        let actor = finding.processes.first().map(|it| format!(", by {}", command_of(it)));
        let message =
            format!("{}: {}{}", finding.title, finding.subject, actor.unwrap_or_default());
        command(level, &finding.rule, &message)
    });
    errors.chain(findings).collect()
}

/// `title` is Hotcell's own text. The runner decodes `%0A` and the like in the message.
fn command(level: &str, title: &str, message: &str) -> String {
    format!("::{level} title=Hotcell {title}::{}\n", inert(message).replace('%', "%25"))
}
