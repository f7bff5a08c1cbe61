//! Describes tasks and events in words, for the report and the CLI.

use hotcell_api::{Outcome, Run, VetResult, VetVerdict, word};
use hotcell_evidence::Event;

/// Formats a number with its noun, as in "1 file" or "2 files".
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    let plural = if noun.ends_with('x') { "es" } else { "s" };
    format!("{number} {noun}{}", if number == 1 { "" } else { plural })
}

pub fn describe_outcome(run: &Run) -> String {
    let code = run.exit_code.unwrap_or_default();
    match run.outcome {
        None => word(run.state),
        Some(Outcome::Exited) => format!("exited {code}"),
        Some(Outcome::Signaled) => format!("killed by signal {}", code & 127),
        Some(Outcome::TimedOut) => "timed out".into(),
        Some(Outcome::OutOfMemory) => "out of memory".into(),
        Some(Outcome::Cancelled) => "cancelled".into(),
        Some(Outcome::Failed) => "failed".into(),
    }
}

pub fn describe_verdict(vet: &VetResult) -> String {
    match vet.verdict {
        VetVerdict::Pass if vet.base.is_some() => "Pass: no finding that the base lacks".into(),
        VetVerdict::Pass => "Pass: no finding".into(),
        VetVerdict::Findings => format!("Review this: {}", count(vet.new.total(), "finding")),
        VetVerdict::InstallFailed => "The install step failed, with no finding".into(),
        VetVerdict::TestsFailed => "The tests failed, with no finding".into(),
        VetVerdict::Error => "No verdict".into(),
    }
}

/// Describes an event in one line, which the caller must escape.
pub fn describe_event(event: &Event) -> String {
    if let Some(denial) = &event.denial {
        let request = event.method.iter().chain(&event.url).map(|word| format!("{word} "));
        return request.chain([denial.to_string()]).collect();
    }
    let place = event.host.as_ref().or(event.address.as_ref()).filter(|_| event.url.is_none());
    let words = [
        Some(event.action.clone()).filter(|action| action != "start"),
        event.argv.as_deref().map(command_line),
        event.name.clone(),
        place.map(|place| event.port.map_or(place.clone(), |port| format!("{place}:{port}"))),
        event.method.clone(),
        event.url.clone(),
        event.path.clone(),
        event.class.map(|class| format!("({})", word(class))),
        event.verdict.map(word),
        event.rule.as_ref().map(|rule| format!("by the rule {rule}")),
        event.status.map(|status| status.to_string()),
        event
            .sent
            .zip(event.received)
            .map(|(sent, received)| format!("{sent} bytes sent, {received} received")),
        event.dropped.map(|count| format!("{count} dropped")),
        event.detail.as_ref().map(|detail| format!("({detail})")),
        event
            .program
            .as_ref()
            .filter(|_| event.argv.is_none())
            .map(|program| format!("[{program}]")),
    ];
    words.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

/// Joins arguments, quoting those that are empty or contain whitespace or a single quote.
pub fn command_line(argv: &[String]) -> String {
    let quote = |word: &String| match word.is_empty()
        || word.contains(|character: char| character.is_whitespace() || character == '\'')
    {
        true => format!("'{}'", word.replace('\'', r"'\''")),
        false => word.clone(),
    };
    argv.iter().map(quote).collect::<Vec<_>>().join(" ")
}
