//! The top of the page: the verdict and the findings.

use hotcell_api::{Finding, FindingList, VetVerdict, word};
use hotcell_evidence::Denials;
use maud::{Markup, html};

use crate::{Facts, command_line, count, describe_verdict, sanitise};

pub fn section(
    facts: &Facts,
    list: &FindingList,
    signer: Option<&Result<String, String>>,
) -> Markup {
    let (vet, unverified) = (facts.vet.as_ref(), signer.and_then(|it| it.as_ref().err()));
    let heading = match vet {
        _ if unverified.is_some() => "The evidence does not verify".into(),
        Some(vet) => describe_verdict(vet),
        None if list.total() == 0 => "Nothing stands out".into(),
        None => format!("Review this: {}", count(list.total(), "finding")),
    };
    let needs_attention = unverified.is_some()
        || list.total() > 0
        || vet.is_some_and(|it| it.verdict != VetVerdict::Pass);
    html! {
        section #verdict.attention[needs_attention] {
            h2 { (heading) " " small { (facts.outcome) } }
            @for problem in unverified.into_iter().chain(vet.and_then(|it| it.error.as_ref())) { p.bad { (sanitise(problem)) } }
            (findings(&list.findings))
            @if list.unlisted > 0 { p.dim { "and " (count(list.unlisted, "more finding")) " of these rules" } }
            @if let Some(vet) = vet {
                @if !vet.accepted.is_empty() { details { summary { "Accepted by the policy" } (findings(&vet.accepted)) } }
                @if vet.in_base > 0 { p.dim { "Left out: " (count(vet.in_base, "finding")) " that the base has too." } }
            }
            @for blind_spot in &list.blind_spots { p.dim { (blind_spot) } }
        }
    }
}

fn findings(findings: &[Finding]) -> Markup {
    html! {
        @for group in findings.chunk_by(|one, other| one.rule == other.rule) {
            h3 { (group[0].title) " " small { (word(group[0].severity)) ", " (group[0].rule) } }
            ul { @for finding in group { (item(finding)) } }
        }
    }
}

fn item(finding: &Finding) -> Markup {
    let lines = Vec::from_iter(finding.lines.iter().map(u64::to_string)).join(", ");
    html! {
        li {
            code { (sanitise(&finding.subject)) }
            @for detail in finding.detail.iter().chain(&finding.accepted_because) { ": " (sanitise(detail)) }
            @for (depth, process) in finding.processes.iter().enumerate() {
                div.dim { @if depth == 0 { "by " } @else { "under " } code { (sanitise(&command_line(&process.argv))) } }
            }
            div.dim { "id " code { (finding.id) } @if !lines.is_empty() { ", in the ledger at " (lines) } }
        }
    }
}

pub fn refused(denials: &Denials) -> Markup {
    html! { ul { @for denial in &denials.0 { li { (sanitise(&denial.to_string())) } } } }
}
