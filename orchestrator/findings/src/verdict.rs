//! Compares a change with its base, applies the policy, and gives the verdict.

use std::collections::HashSet;

use hotcell_api::{
    Acceptance, Finding, Outcome, Result, Task, VetBase, VetRequest, VetResult, VetVerdict,
};
use hotcell_protocol::escape_start;
use wildmatch::WildMatchPattern;

use crate::{Analysis, list, rules};

const MAX_NEW_PACKAGES: usize = 200;
const MAX_TEXT_BYTES: usize = 1000;

/// The finished task that ran the base revision.
pub struct Base {
    pub task: Task,
    pub analysis: Analysis,
}

pub fn check_acceptance(
    Acceptance { id, rule, subject, reason }: &Acceptance,
) -> Result<(), String> {
    let quoted = |text: &str| format!("\"{}\"", escape_start(text.as_bytes(), 60));
    if reason.trim().is_empty()
        || subject.iter().chain([reason]).any(|it| it.len() > MAX_TEXT_BYTES)
    {
        return Err(format!(
            "give a reason, and keep it and the subject within {MAX_TEXT_BYTES} bytes"
        ));
    }
    match (id, rule, subject) {
        (Some(id), None, None) if id.len() == 20 && id.bytes().all(|it| it.is_ascii_hexdigit()) => {
            Ok(())
        }
        (Some(id), None, None) => {
            Err(format!("{} is no finding's id, which has 20 hex digits", quoted(id)))
        }
        (None, Some(rule), _) if rules::is_about_evidence(rule) => {
            Err("missing evidence is never a pass, so it cannot be accepted".into())
        }
        (None, Some(rule), _) if rules::position(rule).is_none() => {
            let known =
                rules::ALL.iter().map(|it| it.id).filter(|it| !rules::is_about_evidence(it));
            Err(format!(
                "there is no rule {}; choose one of: {}",
                quoted(rule),
                Vec::from_iter(known).join(", ")
            ))
        }
        (None, Some(_), Some(_)) => Ok(()),
        _ => {
            Err("give either an id, or a rule and a subject; the subject \"*\" stands for all"
                .into())
        }
    }
}

/// `task` has finished. `base` is there if the request names one.
pub fn judge(
    task: &Task,
    request: &VetRequest,
    analysis: Result<Analysis>,
    base: Option<Result<Base>>,
) -> VetResult {
    let of_base = base.as_ref().and_then(|base| match base {
        Ok(base) => unfit(&base.task, task, request),
        Err(error) => Some(format!("the base's task cannot be read: {error}")),
    });
    let base = base.and_then(Result::ok);
    let mut result = VetResult {
        verdict: VetVerdict::Error,
        error: None,
        base: base.as_ref().map(|Base { task, .. }| VetBase {
            task: task.task.clone(),
            tree: task.base,
            revision: task.revision.clone(),
        }),
        new: Default::default(),
        accepted: Vec::new(),
        in_base: 0,
        new_packages: Vec::new(),
    };
    let unread = analysis.as_ref().err().map(|error| format!("the ledger cannot be read: {error}"));
    if let Ok(analysis) = analysis {
        compare(analysis, base.as_ref().map(|it| &it.analysis), &request.accept, &mut result);
    }
    result.error = of_base.or(unread).or(match task.run.outcome {
        Some(Outcome::Cancelled) => Some("the task was cancelled".into()),
        _ => task.run.error.as_ref().map(ToString::to_string),
    });
    result.verdict = match task.run.exit_code {
        _ if result.error.is_some() => VetVerdict::Error,
        _ if result.new.total() > 0 => VetVerdict::Findings,
        _ if task.install.as_ref().is_some_and(|it| !it.succeeded) => VetVerdict::InstallFailed,
        Some(0) => VetVerdict::Pass,
        _ => VetVerdict::TestsFailed,
    };
    result
}

/// Returns why a task cannot serve as the base, if it cannot.
fn unfit(base: &Task, change: &Task, request: &VetRequest) -> Option<String> {
    let (id, status) = (&base.task, base.run.exit_code.unwrap_or_default());
    let inputs = |it: &Task| {
        let install = it.install.as_ref().map(|install| install.argv.clone());
        (it.run.argv.clone(), install, it.template_digest, it.policy.decoys)
    };
    Some(if inputs(base) != inputs(change) {
        format!(
            "the base's task {id} had other commands, another template or no decoys; run it again"
        )
    } else if let Some(error) = &base.run.error {
        format!("the base's task {id} failed: {error}")
    } else if base.run.outcome == Some(Outcome::Cancelled) {
        format!("the base's task {id} was cancelled; run it again")
    } else if base.install.as_ref().is_some_and(|it| !it.succeeded) {
        format!(
            "the base does not build: its install step ended with status {status}; see `hotcell logs {id}`"
        )
    } else if status != 0 && !request.base_may_fail {
        format!(
            "the base does not build or pass: its command ended with status {status}; see `hotcell logs {id}`, or give --base-may-fail"
        )
    } else {
        return None;
    })
}

pub(crate) fn compare(
    change: Analysis,
    base: Option<&Analysis>,
    accept: &[Acceptance],
    result: &mut VetResult,
) {
    let of_base = base.into_iter().flat_map(|it| it.findings.iter().chain(&it.wildcard_hosts));
    let known: HashSet<_> = of_base.map(|finding| &finding.id).collect();
    let mut findings = change.findings;
    findings.extend(
        change.wildcard_hosts.into_iter().filter(|it| base.is_some() && !known.contains(&it.id)),
    );
    findings.sort_by_key(|finding| rules::position(&finding.rule));
    let (mut new, mut accepted) = (Vec::new(), Vec::new());
    for finding in findings {
        if rules::is_about_evidence(&finding.rule) {
            new.push(finding);
        } else if known.contains(&finding.id) {
            result.in_base += 1;
        } else if let Some(acceptance) = accept.iter().find(|it| accepts(it, &finding)) {
            accepted.push(Finding { accepted_because: Some(acceptance.reason.clone()), ..finding });
        } else {
            new.push(finding);
        }
    }
    result.new = list(new.into_iter(), change.blind_spots);
    result.accepted = list(accepted.into_iter(), Vec::new()).findings;
    let is_new = |package: &_| base.is_none_or(|base| !base.packages.contains(package));
    result.new_packages =
        change.packages.into_iter().filter(is_new).take(MAX_NEW_PACKAGES).collect();
}

fn accepts(Acceptance { id, rule, subject, .. }: &Acceptance, finding: &Finding) -> bool {
    // Only `*` is special, since a subject may hold a `?`.
    let matches =
        |pattern: &String| WildMatchPattern::<'*', '\0'>::new(pattern).matches(&finding.subject);
    id.as_ref().is_some_and(|id| id.eq_ignore_ascii_case(&finding.id))
        || (rule.as_ref() == Some(&finding.rule) && subject.as_ref().is_some_and(matches))
}
